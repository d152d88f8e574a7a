"""Find the keys that attention's mask leaves visible to each query, so that a template can skip the others.

The mask is computed without the product, for a score of 0. A key is hidden if that gives minus infinity. It is also
hidden if that gives a huge negative number, such as the lowest float, while another key is visible: its weight is then
exactly 0. A query whose keys are all hidden skips none, since a finite mask gives them all some weight.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, MaskedSpan, Piece
from strop.ir.dtypes import INDEX, INT32
from strop.ir.expr import Expr, Index, cast, clamp, constant, iota, lane, maximum, minimum, where, with_lanes
from strop.ir.loops import View, ceil_div, dense_strides, only_active
from strop.ir.tensor import Shape
from strop.ops.attention import Attention
from strop.ops.epilogue import Argument, EpilogueStep, Scalar, StepResult, apply_epilogue
from strop.templates.operands import Operands
from strop.templates.vectors import across_lanes

_HUGE = 1e30  # floats of this size lie 7e22 apart, which no difference of scores makes up for
_ITEM_QUERIES = 32

Source: TypeAlias = StepResult | Argument | Scalar


class _Bias(NamedTuple):
    """The last steps of attention, which only add to a score or replace it."""

    steps: tuple[EpilogueStep, ...]  # they give what those make of a score of 0
    inputs: frozenset[int]  # that they read
    limit: float  # up to which a key is hidden


def _bias_of(variant: Variant) -> _Bias | None:
    """Return None unless a mask that is made of vectors tells keys apart. To read a stored one costs too much."""
    op = variant.task.op
    if not isinstance(op, Attention):
        return None
    reads: list[frozenset[int]] = [frozenset({0})]  # the inputs that each result depends on; 0 stands for the product

    def inputs_of(*sources: Source) -> frozenset[int]:
        results = [reads[x.number] for x in sources if isinstance(x, StepResult)]
        return frozenset(x.number for x in sources if isinstance(x, Argument)).union(*results)

    for step in op.steps:
        reads.append(inputs_of(*step.args))

    # Walk back from the last step, and make each step that is left out pass the score on unchanged.
    stored = {number for number, x in enumerate(variant.inputs) if len(x.shape) > 1 and 0 not in x.strides[-2:]}
    steps = list(op.steps)
    used: frozenset[int] = frozenset()
    is_whole_mask = True
    number = len(steps)
    while number:
        step = steps[number - 1]
        scores = [x for x in step.args if 0 in inputs_of(x)]
        masks = inputs_of(*(x for x in step.args if x not in scores))
        if len(scores) != 1 or not isinstance(scores[0], StepResult):
            break
        if step.function == "where" and step.args[0] in scores:
            break
        if masks.isdisjoint(stored) and step.function in ("add", "where", "max"):
            used |= masks
        elif step.function == "add":
            steps[number - 1] = EpilogueStep("identity", (scores[0],))
            is_whole_mask = False
        else:
            break
        number = scores[0].number
    if number:
        steps[number - 1] = EpilogueStep("identity", (Scalar(0.0, variant.inputs[0].dtype),))
        is_whole_mask = is_whole_mask and reads[number] == {0}
    if all(variant.inputs[number].strides[-1:] in ((), (0,)) for number in used):
        return None
    # What is left out may hide the other keys just as well. Only minus infinity is then sure to leave no weight.
    return _Bias(tuple(steps), used, -_HUGE if is_whole_mask else -math.inf)


def hides_keys_by_query(variant: Variant) -> bool:
    """Whether queries may skip different keys, as under a causal mask."""
    bias = _bias_of(variant)
    return bias is not None and any(variant.inputs[n].strides[-2:-1] not in ((), (0,)) for n in bias.inputs)


class VisibleKeys:
    """The range of keys outside which a query's weights are 0."""

    def __init__(self, k: KernelBuilder, io: Operands, skips: bool = True) -> None:
        """Emit the stage that finds the ranges, if there is a mask and the template `skips` what it hides."""
        self.k = k
        self.io = io
        self.key_count = io.inputs[1].shape[-1]
        self.ranges: View | None = None  # (*head, query, 2): the first key, and how many follow the last
        bias = _bias_of(io.variant) if skips else None
        if bias is None:
            return
        # Heads, and perhaps queries, have the same mask. It is looked at once for all of them.
        rank = len(io.output.shape)
        strides = [broadcast_strides(io.inputs[number], rank) for number in bias.inputs]
        shape = [size if any(x[axis] for x in strides) else 1 for axis, size in enumerate(io.output.shape[:-1])]
        start = k.scratch("visible", math.prod(shape) * 2, "shared", INT32)
        self.ranges = View(start, (*shape, 2), dense_strides((*shape, 2)))
        *heads, queries = shape
        for *head, number in k.parallel(*heads, ceil_div(queries, _ITEM_QUERIES)):
            for block in k.piece(queries, _ITEM_QUERIES, number):
                for query in k.loop(block.start + block.size, block.start, "query"):
                    for side, hidden in enumerate(self._hidden_ends(bias, head, query)):
                        k.store(self.ranges.at(*head, query, side), hidden)

    def _hidden_ends(self, bias: _Bias, head: Sequence[Expr], query: Expr) -> list[Expr]:
        """Return how many keys are hidden before a query's first visible one, and after its last."""
        k = self.k
        lanes = self.io.target.lanes
        none = with_lanes(constant(INT32.max, INT32), lanes)
        ends = [k.register(none, "before"), k.register(none, "after")]
        zero = constant(0, self.io.inputs[0].start.dtype)
        for keys in k.masked_tiles(self.key_count, lanes, lanes, name="keys"):
            scores = apply_epilogue(bias.steps, zero, mask_reader(self.io, head, query, keys))
            is_hidden = with_lanes(with_lanes(scores, keys.size) <= bias.limit, lanes)
            active = keys.size if keys.active is None else keys.active
            before = cast(iota(lanes), INT32) + cast(keys.start, INT32)
            after = cast(constant(self.key_count - 1), INT32) - before
            for least, distance in zip(ends, (before, after)):
                k.assign(least, minimum(least, only_active(where(is_hidden, none, distance), active, none)))
        fits = constant(self.key_count) < INT32.max
        counts = [k.let(lane(across_lanes("min", k.let(least)), 0)) for least in ends]
        return [where(fits & (count < INT32.max), count, 0) for count in counts]

    def of(self, index: Sequence[Expr], axis: int, count: Index) -> Piece:
        """Return the keys that any of `count` queries sees. They lie along `axis` from `index`, (*head, query)."""
        if self.ranges is None:
            return Piece(constant(0), self.key_count)
        k = self.k
        place = self.ranges.at(*index, 0)
        stride = self.ranges.strides[axis]
        ends = [k.register((place + side).load()) for side in range(2)]
        for number in k.loop(count if stride != 0 else 1, 1, "query"):
            for side, least in enumerate(ends):
                k.assign(least, minimum(least, (place + number * stride + side).load()))
        before, after = (k.let(clamp(cast(least, INDEX), 0, self.key_count)) for least in ends)
        return Piece(before, k.let(maximum(self.key_count - before - after, 0), "visible"))


def mask_reader(io: Operands, head: Sequence[Expr], query: Expr, keys: MaskedSpan) -> Callable[[int], Expr]:
    """Return a function that loads an input's values for one query and a vector of keys, given its number."""

    def read(number: int) -> Expr:
        mask = head_matrix(io.inputs[number], head)
        if mask.strides[1] == 0:
            return mask.at(query, 0).load()
        return mask.load((query, keys.start), 1, keys.size, keys.active)

    return read


def broadcast_strides(tensor: View, rank: int) -> Shape:
    return (0,) * (rank - len(tensor.shape)) + tensor.strides


def head_matrix(tensor: View, head: Sequence[Expr]) -> View:
    """Return one head's matrix, of a tensor that may broadcast along any axis."""
    strides = broadcast_strides(tensor, len(head) + 2)
    start = tensor.start + sum(at * stride for at, stride in zip(head, strides))
    return View(start, (1, 1, *tensor.shape)[-2:], strides[-2:])
