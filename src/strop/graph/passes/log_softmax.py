"""Keep the digits of a written-out log-softmax whose sum is nearly 1.

log(sum(exp(x - max(x))))  ->  log_partition(x - max(x))
"""

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import matches
from strop.ops import Reduce
from strop.ops.reduction import LogPartition


def recognise_log_partition(graph: Graph) -> Graph:
    def recognise(node: Node, _: Node) -> Value:
        for match in matches(("log", ("sum", ("exp", ("sub", "x", ("max", "x"))))), node):
            total = match.nodes[1].op
            shifted = match.nodes[3]
            peak = match.nodes[4].op
            if isinstance(total, Reduce) and peak == Reduce("max", total.axes) and shifted.type.size:
                return Node.of(LogPartition(total.axes), [shifted], match.origins)
        return node

    return graph.rewrite(recognise)
