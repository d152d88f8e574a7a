"""Evaluate a scalar expression on vectors, and what that costs."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from strop.ir.builder import KernelBuilder, MaskedSpan, Span
from strop.ir.dtypes import BOOL, INDEX
from strop.ir.expr import Call, Expr, Var, constant, iota, linear, minimum, shuffle, split, static, where, with_lanes
from strop.ir.loops import Load, Pointer, ceil_div
from strop.ir.rewrite import rewrite, substitute, walk
from strop.ir.sizes import Dim, is_open, least, surely
from strop.templates import fitted
from strop.templates.auto.nest import Nest, loads, stride_along
from strop.templates.operands import operations

LaneSpan: TypeAlias = Span | MaskedSpan

_SHORT_STRIDE = 4  # up to which whole vectors are loaded, and their lanes picked
_LEAST_SHUFFLED = 4  # lanes; fewer are loaded one by one


def tiled_length(length: Dim, width: int) -> Dim:
    """Return how much of the vectors' axis is cut into tiles. Of an open one, `LastVectors` covers the rest."""
    return length // width * width if is_open(length) else length


class LastVectors:
    """What the tiles of `width` leave of an open axis, for a work item whose tiles end before number `end`.

    The last vector is moved back to fit, so some results are computed twice. An axis that is shorter than one vector
    takes a masked one, or else single elements. Make this outside the loops that use it.
    """

    def __init__(self, k: KernelBuilder, length: Dim, width: int, lanes: int, end: Expr) -> None:
        self.k = k
        self.length = length
        self.lanes = lanes
        self.start = tiled_length(length, width)
        self.vectors = self.elements = constant(0)
        if self.start == length:
            return
        fills_vector = constant(length) >= lanes
        is_due = fills_vector & (end > length // width)
        self.vectors = k.let(where(is_due, ceil_div(length - self.start, lanes), 0), "vectors")
        if length % lanes != 0:
            self.elements = k.let(where(fills_vector, 0, least(length, lanes - 1)), "elements")

    def spans(self, masks: bool = False) -> Iterator[LaneSpan]:
        k = self.k
        for number in k.loop(self.vectors, name="tail"):
            yield Span(minimum(number * self.lanes + self.start, self.length - self.lanes), self.lanes)
        if masks and static(self.elements) != 0:
            with k.when(self.elements > 0):
                yield MaskedSpan(constant(0), self.lanes, self.elements)
        else:
            for index in k.loop(self.elements, name="tail"):
                yield Span(index, 1)


def suits_masks(offsets: Iterable[Expr], axis: Var) -> bool:
    """Whether all lanes along an axis are contiguous or alike. Any others would need a test each."""
    strides = (stride_along(offset, axis) for offset in offsets)
    return all(stride is not None and surely(stride >= 0) and surely(stride <= 1) for stride in strides)


def active_lanes(span: LaneSpan) -> Expr | None:
    return span.active if isinstance(span, MaskedSpan) else None


def load_lanes(start: Pointer, lanes: int, stride: Dim, active: Expr | None = None) -> Expr:
    """Load a vector whose lanes lie `stride` apart. For a stride of 2, that is two whole vectors and a shuffle."""
    if is_open(stride) or not 1 < stride <= _SHORT_STRIDE or lanes < _LEAST_SHUFFLED or start.dtype == BOOL:
        return start.load(lanes, stride, active)
    assert active is None
    reach = (lanes - 1) * stride + 1
    result = start.load(lanes)
    picks = [min(lane * stride, lanes - 1) for lane in range(lanes)]
    for number in range(1, ceil_div(reach, lanes)):
        first = min(number * lanes, reach - lanes)  # nothing past the last element may be read
        for lane in range(lanes):
            in_new_vector = lane * stride - first
            if 0 <= in_new_vector < lanes:
                picks[lane] = lanes + in_new_vector
        result = shuffle(result, (start + first).load(lanes), picks)
        picks = list(range(lanes))
    return result


def vectorised(expr: Expr, at: Mapping[Var, LaneSpan], known: Mapping[Expr, Expr] | None = None) -> Expr:
    """Put a span in the place of each axis, and `known` values in the place of their names."""
    values: dict[Expr, Expr] = {axis: span.start + iota(span.size) for axis, span in at.items()}
    values.update(known or {})
    active = next((span.active for span in at.values() if isinstance(span, MaskedSpan)), None)
    return rewrite(substitute(expr, values), partial(_as_strided_load, active))


def _as_strided_load(active: Expr | None, node: Expr) -> Expr | None:
    """Turn a gather whose lanes move evenly, such as `x[start + 2 * iota]`, into a vector load."""
    if not isinstance(node, Load) or node.offset.lanes == 1:
        return None
    terms, offset = split(node.offset)
    vector_terms = [term for term in terms if term[0].lanes > 1]
    ramp, stride = vector_terms[0]
    if len(vector_terms) > 1 or not isinstance(ramp, Call) or ramp.name != "iota":
        return None
    start = linear([term for term in terms if term[0] is not ramp], offset)
    return load_lanes(Pointer(node.base, node.dtype, start), ramp.lanes, stride, active)


def store(
    k: KernelBuilder, nest: Nest, at: Mapping[Var, LaneSpan], axis: Var | None, total: Expr | None = None
) -> None:
    """Finish and store the results that lie along `axis`. `total` is their reduction, if the nest has one."""
    known: dict[Expr, Expr] = {}
    if nest.total is not None and total is not None:
        known[nest.total] = total
    lanes = 1 if axis is None else at[axis].size
    stride = 1 if axis is None else stride_along(nest.destination.offset, axis)
    assert stride is not None
    value = with_lanes(vectorised(nest.value, at, known), lanes)
    offset = substitute(nest.destination.offset, {var: span.start for var, span in at.items()})
    active = None if axis is None else active_lanes(at[axis])
    k.store(Pointer(nest.destination.base, nest.destination.dtype, offset), value, stride, active)


def load_count(stride: int | None, lanes: int) -> float:
    """Return how many plain loads it costs to load lanes that lie `stride` apart, or unevenly if that is None."""
    if stride in (0, 1) or lanes == 1:
        return 1
    if stride is None:
        return lanes * fitted.AUTO_GATHER_LOADS
    if 1 < stride <= _SHORT_STRIDE:
        return stride * fitted.AUTO_SHUFFLED_LOADS
    return lanes * fitted.AUTO_STRIDED_LOADS


def arithmetic(expr: Expr) -> float:
    """Return the instructions that one vector takes, apart from addresses."""
    return sum(operations(node.name) for node in walk(expr) if isinstance(node, Call) and node.dtype != INDEX)


def store_cycles(nest: Nest, axis: Var | None, lanes: int, is_interleaved: bool = False) -> float:
    """Return the time to finish and store one vector, by itself or interleaved with others."""

    def stride_of(offset: Expr) -> int | None:
        return 1 if axis is None else stride_along(offset, axis)

    storing = 1 if stride_of(nest.destination.offset) == 1 else lanes * fitted.AUTO_STRIDED_STORE
    if is_interleaved:
        storing = fitted.AUTO_SHUFFLED_LOADS
    instructions = arithmetic(nest.value) + sum(load_count(stride_of(load.offset), lanes) for load in loads(nest.value))
    return storing + instructions / 2  # two run in each cycle
