"""Fuse attention, so that its scores never leave the cache.

softmax(matmul(q * a, k * b) + mask) @ v  ->  attention(q, k, v, mask)

Between the first product and the softmax there may be any elementwise nodes, and anywhere reshapes
of the batch axes. The softmax may be followed by where(is_nan(p), 0, p). If the lengths are open, the kernel also
computes the masks, as far as `masks.py` can take them apart.

If the weights are needed elsewhere too, as when they are an output, the first half alone is fused:

softmax(matmul(q * a, k * b) + mask)  ->  attention_weights(q, k, mask)
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from strop.graph.fusion import epilogue_of
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.passes.masks import Masks
from strop.graph.passes.views import merge_views
from strop.graph.patterns import before_views, function_of, matches, scalar
from strop.ir.dtypes import FLOAT32
from strop.ir.sizes import nominal
from strop.ir.tensor import Shape
from strop.ops import Elementwise, Expand, MatMul, Op, Reshape, Softmax, Transpose
from strop.ops.attention import Attention, AttentionWeights, MaskedSoftmax
from strop.ops.epilogue import Argument, EpilogueStep

_MOST_NODES = 16  # between the two products
_LEAST_WEIGHTS = 1 << 20  # elements; fewer scores stay in the cache between a product and a softmax anyway


def fuse_attention(graph: Graph) -> Graph:
    graph = _fuse_chains(graph, MatMul, partial(_attention_node, masks=Masks())).without_dead_nodes()
    graph = _fuse_chains(graph, Softmax, _weights_node)
    has_weights = any(isinstance(node.op, AttentionWeights) for node in graph.nodes)
    return merge_views(graph) if has_weights else graph  # so that an output is at most one reshape away from them


def _fuse_chains(
    graph: Graph, last_op: type[Op], fused_node: Callable[[Sequence[Node], Mapping[Value, Value]], Node | None]
) -> Graph:
    """Replace each chain from a product to a `last_op` by what `fused_node` makes of it, if anything."""
    consumers = graph.consumers()
    results = set(graph.results)
    current: dict[Value, Value] = {}  # what each original node has become

    def fuse(node: Node, original: Node) -> Value:
        chain = _chain(original, consumers, results) if isinstance(node.op, last_op) else None
        fused = fused_node(chain, current) if chain else None
        if fused and fused.shape != node.shape:
            fused = Node.of(Reshape(node.shape), [fused], node.origins)
        current[original] = fused or node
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
                elif isinstance(value.op, Elementwise | Reshape | Softmax | MaskedSoftmax):
                    through_inputs = [leads_to_product(x, depth - 1) for x in value.inputs]  # all must be visited
                    found[value] = any(through_inputs)
                if found[value]:
                    chain.append(value)
        return found[value]

    if last.dtype != FLOAT32 or 0 in (last.type.size, scores.type.size) or not leads_to_product(scores, _MOST_NODES):
        return None
    is_private = all(reader is last or found.get(reader) for node in chain for reader in consumers[node])
    return [*chain, last] if is_private and not any(x in chain for x in last.inputs[1:]) else None


def _attention_node(chain: Sequence[Node], current: Mapping[Value, Value], masks: Masks) -> Node | None:
    """Return one node that computes the chain, or None if it is not attention."""
    *_, last = chain
    work = [node for node in chain[1:-1] if not isinstance(node.op, Reshape)]
    softmaxes = [node for node in work if isinstance(node.op, Softmax | MaskedSoftmax)]
    if len(softmaxes) != 1 or not _is_along_keys(softmaxes[0]):
        return None
    before = work[: work.index(softmaxes[0])]
    after = work[work.index(softmaxes[0]) + 1 :]
    guards = matches(("where", ("is_nan", "p"), 0, "p"), after[-1]) if len(after) == 2 else ()
    if after and not any(before_views(match.values["p"], Reshape) is softmaxes[0] for match in guards):
        return None
    scores = _scores(chain, before, current, masks)
    is_masked = isinstance(softmaxes[0].op, MaskedSoftmax)
    sinks = [current.get(x, x) for x in softmaxes[0].inputs[1:]]
    if scores is None or (sinks and softmaxes[0].shape[:-2] != scores.batch):
        return None
    values = _with_batch_axes(
        current.get(last.inputs[1], last.inputs[1]), last.shape[:-2], scores.batch, scores.origins
    )
    if values is None:
        return None
    op = Attention(tuple(map(_renumber_masks, scores.steps)), bool(after), is_masked, bool(sinks))
    fused = Node.of(op, (scores.queries, scores.keys, values, *scores.masks, *sinks), scores.origins)
    if fused.shape[:-2] != scores.batch:  # the masks that were taken apart had batch axes which nothing else has
        return Node.of(Expand((*scores.batch, *fused.shape[-2:])), [fused], scores.origins)
    return fused


def _weights_node(chain: Sequence[Node], current: Mapping[Value, Value]) -> Node | None:
    """Return one node that computes a chain which ends in a softmax, or None if that would gain nothing."""
    first, *between, last = chain
    if not _is_along_keys(last) or nominal(last.type.size) < _LEAST_WEIGHTS or isinstance(first.inputs[1], Constant):
        return None
    before = [node for node in between if not isinstance(node.op, Reshape)]
    scores = _scores(chain, before, current) if all(isinstance(node.op, Elementwise) for node in before) else None
    if scores is None:
        return None
    return Node.of(AttentionWeights(scores.steps), (scores.queries, scores.keys, *scores.masks), scores.origins)


def _is_along_keys(softmax: Node) -> bool:
    return softmax.op in (Softmax((len(softmax.shape) - 1,)), MaskedSoftmax())


class _Scores(NamedTuple):
    """What a softmax reads, as one product with an epilogue."""

    batch: Shape
    queries: Value
    keys: Value
    masks: list[Value]
    steps: tuple[EpilogueStep, ...]
    origins: list[str]


def _scores(
    chain: Sequence[Node], before: Sequence[Node], current: Mapping[Value, Value], masks: Masks | None = None
) -> _Scores | None:
    """`before` are the chain's elementwise nodes ahead of its softmax. Return None if the batch axes do not agree."""
    first, *between, last = chain
    if first.dtype != last.dtype or any(node.type.size != last.inputs[0].type.size for node in (first, *between)):
        return None
    origins = [name for node in chain for name in node.origins]
    masked = [node.shape for node in before if any(x not in chain and x.type.size != 1 for x in node.inputs)]
    batch = (masked or [first.shape])[0][:-2]
    if any(shape[:-2] != batch for shape in masked):
        return None
    operands = []
    scale = 1.0
    for value in first.inputs:
        x, factor = _without_scale(current.get(value, value), origins)
        operand = _with_batch_axes(x, first.shape[:-2], batch, origins)
        if operand is None:
            return None
        operands.append(operand)
        scale *= factor

    # What happens to the scores becomes an epilogue of the first product.
    group = [Node.of(MatMul(), operands, origins)]
    renamed: dict[Value, Value] = {x: current[x] for node in before for x in node.inputs if x in current}
    if scale != 1:
        group.append(Node.of(Elementwise("mul"), (group[0], Constant.of(np.array(scale, FLOAT32))), origins))
    renamed[first] = group[-1]

    def operand_for(x: Value) -> Value:
        if x in chain:
            return renamed[before_views(x, Reshape)]
        mask = _without_extra_axes(renamed.get(x, x), batch)
        mask, nodes = masks.taken_apart(mask) if masks else (mask, [])
        group.extend([node for node in nodes if node not in group])
        origins.extend(name for node in nodes for name in node.origins)
        return mask

    for node in before:
        inputs = list(map(operand_for, node.inputs))
        group.append(_without_division(Node.of(node.op, inputs, origins)))
        renamed[node] = group[-1]
    (queries, keys, *read), steps = epilogue_of(group)
    return _Scores(batch, queries, keys, read, steps, origins)


def _without_scale(x: Value, origins: list[str], depth: int = _MOST_NODES) -> tuple[Value, float]:
    """Return `x` without its multiplication by a scalar, and that scalar. After a view, it would need a kernel."""
    if isinstance(x, Node) and isinstance(x.op, Reshape | Transpose | Expand) and depth:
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
