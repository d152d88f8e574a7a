"""Fuse attention, so that its scores never leave the cache.

softmax(matmul(q * a, k * b) + mask) @ v  ->  attention(q, k, v, mask)

Between the first product and the softmax there may be any elementwise nodes, and anywhere reshapes
of the batch axes. The softmax may be followed by where(is_nan(p), 0, p).
"""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from strop.graph.fusion import epilogue_of
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.patterns import function_of, matches, scalar
from strop.ir.dtypes import FLOAT32
from strop.ir.tensor import Shape
from strop.ops import Elementwise, MatMul, Reshape, Softmax, Transpose
from strop.ops.attention import Attention
from strop.ops.epilogue import Argument, EpilogueStep

_MOST_NODES = 16  # between the two products


def fuse_attention(graph: Graph) -> Graph:
    consumers = graph.consumers()
    results = set(graph.results)
    current: dict[Value, Value] = {}  # what each original node has become

    def fuse(node: Node, original: Node) -> Value:
        chain = _chain(original, consumers, results) if isinstance(node.op, MatMul) else None
        attention = _attention_node(chain, current) if chain else None
        current[original] = attention or node
        return current[original]

    return graph.rewrite(fuse)


def _chain(last: Node, consumers: Mapping[Value, list[Node]], results: set[Value]) -> list[Node] | None:
    """Return the nodes from the first product to the `last`, producers first, if nothing else reads any of them."""
    scores = last.inputs[0]
    found: dict[Value, bool] = {}
    chain: list[Node] = []

    def leads_to_product(value: Value, depth: int) -> bool:
        if value not in found:
            found[value] = False
            if isinstance(value, Node) and value.shape[-2:] == scores.shape[-2:] and depth and value not in results:
                if isinstance(value.op, MatMul):
                    found[value] = not chain
                elif isinstance(value.op, Elementwise | Reshape | Softmax):
                    through_inputs = [leads_to_product(x, depth - 1) for x in value.inputs]  # all must be visited
                    found[value] = any(through_inputs)
                if found[value]:
                    chain.append(value)
        return found[value]

    if last.dtype != FLOAT32 or 0 in (last.type.size, scores.type.size) or not leads_to_product(scores, _MOST_NODES):
        return None
    is_private = all(reader is last or found.get(reader) for node in chain for reader in consumers[node])
    return [*chain, last] if is_private and last.inputs[1] not in chain else None


def _attention_node(chain: Sequence[Node], current: Mapping[Value, Value]) -> Value | None:
    """Return one node that computes the chain, or None if it is not attention."""
    first, *between, last = chain
    work = [node for node in between if not isinstance(node.op, Reshape)]
    softmaxes = [node for node in work if isinstance(node.op, Softmax)]
    if len(softmaxes) != 1 or softmaxes[0].op != Softmax((len(softmaxes[0].shape) - 1,)):
        return None
    before = work[: work.index(softmaxes[0])]
    after = work[work.index(softmaxes[0]) + 1 :]
    guards = matches(("where", ("is_nan", "p"), 0, "p"), after[-1]) if len(after) == 2 else ()
    if after and not any(_before_reshapes(match.values["p"]) is softmaxes[0] for match in guards):
        return None
    if first.dtype != last.dtype or any(node.type.size != last.inputs[0].type.size for node in (first, *between)):
        return None

    origins = [name for node in chain for name in node.origins]
    masked = [node.shape for node in before if any(x not in chain and x.type.size > 1 for x in node.inputs)]
    batch = (masked or [first.shape])[0][:-2]
    if any(shape[:-2] != batch for shape in masked):
        return None
    operands = []
    scale = 1.0
    for value, product in ((first.inputs[0], first), (first.inputs[1], first), (last.inputs[1], last)):
        x = current.get(value, value)
        factor = 1.0
        if product is first:
            x, factor = _without_scale(x, origins)
        operand = _with_batch_axes(x, product.shape[:-2], batch, origins)
        if operand is None:
            return None
        operands.append(operand)
        scale *= factor

    # What happens to the scores becomes an epilogue of the first product.
    group = [Node.of(MatMul(), operands[:2], origins)]
    renamed: dict[Value, Value] = {x: current[x] for node in before for x in node.inputs if x in current}
    if scale != 1:
        group.append(Node.of(Elementwise("mul"), (group[0], Constant.of(np.array(scale, FLOAT32))), origins))
    renamed[first] = group[-1]
    for node in before:
        inputs = [
            renamed[_before_reshapes(x)] if x in chain else _without_extra_axes(renamed.get(x, x), batch)
            for x in node.inputs
        ]
        group.append(_without_division(Node.of(node.op, inputs, origins)))
        renamed[node] = group[-1]
    (_, _, *masks), steps = epilogue_of(group)
    fused = Node.of(Attention(tuple(map(_renumber_masks, steps)), bool(after)), (*operands, *masks), origins)
    return fused if fused.shape == last.shape else Node.of(Reshape(last.shape), [fused], last.origins)


def _before_reshapes(value: Value) -> Value:
    while isinstance(value, Node) and isinstance(value.op, Reshape):
        value = value.inputs[0]
    return value


def _without_scale(x: Value, origins: list[str], depth: int = _MOST_NODES) -> tuple[Value, float]:
    """Return `x` without its multiplication by a scalar, and that scalar. After a view, it would need a kernel."""
    if isinstance(x, Node) and isinstance(x.op, Reshape | Transpose) and depth:
        source, factor = _without_scale(x.inputs[0], origins, depth - 1)
        return x if source is x.inputs[0] else Node.of(x.op, [source], x.origins), factor
    for match in matches(("mul", "x", "factor"), x):
        amount = scalar(match.values["factor"]) or 0
        if 1e-6 < abs(amount) < 1e6 and match.values["x"].shape == x.shape:
            origins += match.origins
            return match.values["x"], amount
    return x, 1.0


def _with_batch_axes(x: Value, own: Shape, batch: Shape, origins: Sequence[str]) -> Value | None:
    """Reshape an operand of a product whose batch axes are `own`, to suit one whose batch axes are `batch`."""
    if prod(own) != prod(batch):
        return None
    if own == batch:
        return x
    return Node.of(Reshape((*batch, *x.shape[-2:])), [x], origins[:1]) if prod(x.shape[:-2]) == prod(own) else None


def _without_extra_axes(x: Value, batch: Shape) -> Value:
    """Drop the axes of a single element that would otherwise add axes to the scores."""
    if len(x.shape) <= len(batch) + 2:
        return x
    return Constant.of(x.array.reshape(())) if isinstance(x, Constant) else Node.of(Reshape(()), [x], ["scalar"])


def _without_division(node: Node) -> Node:
    divisor = scalar(node.inputs[-1]) if function_of(node) == "div" and node.dtype == FLOAT32 else None
    if not divisor or not 1e-6 < abs(divisor) < 1e6:
        return node
    return Node.of(Elementwise("mul"), (node.inputs[0], Constant.of(np.array(1 / divisor, FLOAT32))), node.origins)


def _renumber_masks(step: EpilogueStep) -> EpilogueStep:
    """Masks follow two inputs in the product's epilogue, and three in attention."""
    return EpilogueStep(
        step.function, tuple(Argument(x.number + 1) if isinstance(x, Argument) else x for x in step.args)
    )
