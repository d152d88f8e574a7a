"""Take the maximum along some axes before a costly activation, which then has far fewer elements to work on.

max(sigmoid(x))  ->  sigmoid(max(x))
max(gelu(x))     ->  the greater of gelu(max(x)) and gelu(min(x))
"""

from math import prod

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import function_of, with_one_reader
from strop.ir.sizes import surely
from strop.ops import Elementwise, Reduce

_RISING = ("sigmoid", "tanh", "softplus", "exp", "erf")
_FALLING_THEN_RISING = ("gelu", "gelu_tanh", "mish")  # so they are greatest at one end of any range
_LEAST_REDUCED = 16  # elements that go into one result; a maximum of none would also be wrong


def take_maxima_early(graph: Graph) -> Graph:
    has_one_reader = with_one_reader(graph)

    def swap(node: Node, original: Node) -> Value:
        if not isinstance(node.op, Reduce) or node.op.reducer != "max":
            return node
        (activation,) = node.inputs
        function = function_of(activation)
        if not isinstance(activation, Node) or function not in (*_RISING, *_FALLING_THEN_RISING):
            return node
        (x,) = activation.inputs
        axes = node.op.axes
        is_read_once = original.inputs[0] in has_one_reader
        if not is_read_once or not surely(prod(x.shape[axis] for axis in axes) >= _LEAST_REDUCED):
            return node

        def at_end(extreme: Reduce) -> Node:
            return Node.of(activation.op, [Node.of(extreme, [x], node.origins)], activation.origins)

        if function in _RISING:
            return at_end(node.op)
        return Node.of(Elementwise("max"), [at_end(Reduce("min", axes)), at_end(node.op)], node.origins)

    return graph.rewrite(swap)
