"""Recognise rotary position embedding as PyTorch's exporters spell it, which takes four kernels.

x * cos + concat(-x[..., half:], x[..., :half]) * sin  ->  rotate(x, cos, sin)

Models with fixed shapes keep the kernels of their stored plans.
"""

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import matches
from strop.ir.dtypes import FLOAT32
from strop.ir.sizes import is_open
from strop.ir.substitution import has_open_sizes
from strop.ops import Concat, Expand
from strop.ops.movement import slice_along
from strop.ops.rotary import Rotate

_PATTERN = ("add", ("mul", "x", "cos"), ("mul", "swapped", "sin"))


def recognise_rotary(graph: Graph) -> Graph:
    def recognise(node: Node, _: Node) -> Value:
        if node.dtype != FLOAT32 or not has_open_sizes(node.shape) or is_open(node.shape[-1]):
            return node
        for match in matches(_PATTERN, node):
            x, swapped, cos, sin = (match.values[name] for name in ("x", "swapped", "cos", "sin"))
            fits = x.shape == swapped.shape == node.shape and cos.shape[-1:] == sin.shape[-1:] == node.shape[-1:]
            origins = _swap_origins(_unexpanded(swapped), _unexpanded(x)) if fits else None
            if origins and _unexpanded(x).shape[-1] == node.shape[-1]:
                return Node.of(Rotate(node.shape[-1] // 2), (x, cos, sin), [*match.origins, *origins])
        return node

    return graph.rewrite(recognise)


def _unexpanded(x: Value) -> Value:
    """Look through the view that broadcasts an operand in some runs."""
    return x.inputs[0] if isinstance(x, Node) and isinstance(x.op, Expand) else x


def _swap_origins(swapped: Value, x: Value) -> list[str] | None:
    """If `swapped` is the negated second half of `x` and then its first half, return the names of its nodes."""
    rank = len(x.shape)
    if not isinstance(swapped, Node) or swapped.op != Concat(rank - 1) or len(swapped.inputs) != 2:
        return None
    if swapped.shape != x.shape or is_open(x.shape[-1]) or x.shape[-1] % 2:
        return None
    half = x.shape[-1] // 2
    negated, first = swapped.inputs
    for match in matches(("neg", "second"), negated):
        origins = [*match.origins, *swapped.origins]
        for part, start in ((first, 0), (match.values["second"], half)):
            wanted = slice_along(x.shape, -1, start, half)
            if not isinstance(part, Node) or part.op != wanted or part.inputs[0] is not x:
                return None
            origins += part.origins
        return origins
    return None
