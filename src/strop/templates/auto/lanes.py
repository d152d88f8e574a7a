"""Evaluate a scalar expression on vectors, and what that costs."""

from collections.abc import Mapping

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import BOOL, INDEX, Call, Expr, Var, iota, linear, shuffle, split, with_lanes
from strop.ir.loops import Load, Pointer, ceil_div
from strop.ir.rewrite import rewrite, substitute, walk
from strop.templates.auto.nest import Nest, loads, stride_along
from strop.templates.operands import operations

_SHORT_STRIDE = 4  # up to which whole vectors are loaded, and their lanes picked


def load_lanes(start: Pointer, lanes: int, stride: int) -> Expr:
    if not 1 < stride <= _SHORT_STRIDE or lanes < 4 or start.dtype == BOOL:
        return start.load(lanes, stride)
    reach, result = (lanes - 1) * stride + 1, start.load(lanes)
    picks = [min(lane * stride, lanes - 1) for lane in range(lanes)]
    for number in range(1, ceil_div(reach, lanes)):
        first = min(number * lanes, reach - lanes)  # nothing past the last element may be read
        picks = [lanes + at * stride - first if 0 <= at * stride - first < lanes else picks[at] for at in range(lanes)]
        result, picks = shuffle(result, (start + first).load(lanes), picks), list(range(lanes))
    return result


def vectorised(expr: Expr, at: Mapping[Var, Span], known: Mapping[Expr, Expr] | None = None) -> Expr:
    """Put a span in the place of each axis. Loads that then move evenly become vector loads."""

    def strided(node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.offset.lanes > 1:
            terms, offset = split(node.offset)
            (ramp, stride), *more = [term for term in terms if term[0].lanes > 1]
            if not more and isinstance(ramp, Call) and ramp.name == "iota":
                start = linear([term for term in terms if term[0] is not ramp], offset)
                return load_lanes(Pointer(node.base, node.dtype, start), ramp.lanes, stride)
        return None

    values: dict[Expr, Expr] = {axis: span.start + iota(span.size) for axis, span in at.items()}
    return rewrite(substitute(expr, values | dict(known or {})), strided)


def store(k: KernelBuilder, nest: Nest, at: Mapping[Var, Span], axis: Var | None, total: Expr | None = None) -> None:
    """Finish and store the results that lie along `axis`."""
    value = vectorised(nest.value, at, None if nest.total is None or total is None else {nest.total: total})
    start = substitute(nest.destination.offset, {var: span.start for var, span in at.items()})
    lanes, stride = (1, 1) if axis is None else (at[axis].size, stride_along(nest.destination.offset, axis))
    assert stride is not None
    k.store(Pointer(nest.destination.base, nest.destination.dtype, start), with_lanes(value, lanes), stride)


def accesses(stride: int | None, lanes: int) -> float:
    """Loading a vector whose lanes lie that far apart, in plain loads."""
    if stride in (0, 1) or lanes == 1:
        return 1
    return 3.0 * lanes if stride is None else 1.8 * stride if 1 < stride <= _SHORT_STRIDE else 1.5 * lanes


def arithmetic(expr: Expr) -> float:
    """The instructions that one vector takes, apart from addresses."""
    return sum(operations(node.name) for node in walk(expr) if isinstance(node, Call) and node.dtype != INDEX)


def store_cycles(nest: Nest, axis: Var | None, lanes: int) -> float:
    """Finishing and storing one vector."""
    offsets = [nest.destination.offset, *(load.offset for load in loads(nest.value))]
    written, *read = (1 if axis is None else stride_along(offset, axis) for offset in offsets)
    return (1 if written == 1 else 1.2 * lanes) + (sum(accesses(s, lanes) for s in read) + arithmetic(nest.value)) / 2
