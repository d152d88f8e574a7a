"""Evaluate the nodes whose inputs are all constant.

matmul(x, transpose(W))  ->  matmul(x, W')
"""

from strop.graph.graph import Constant, Graph, Node, Value


def fold_constants(graph: Graph) -> Graph:
    def fold(node: Node, _: Node) -> Value:
        arrays = [value.array for value in node.inputs if isinstance(value, Constant)]
        return Constant.of(node.op.evaluate(*arrays)) if len(arrays) == len(node.inputs) else node

    return graph.rewrite(fold)
