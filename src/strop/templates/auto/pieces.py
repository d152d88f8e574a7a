"""Cut a nest that has no reduction where its bounds checks change their answer, so that each piece needs none.

A row of `n` elements that is padded by 2 becomes three nests: fill 2, copy `n`, and fill 2. A concatenation becomes
one copy for each input.
"""

from itertools import pairwise
from typing import NamedTuple

from strop.ir.dtypes import INDEX
from strop.ir.expr import FALSE, TRUE, Call, Expr, Var, as_dim, require_dim, split
from strop.ir.rewrite import rewrite_from_root
from strop.ir.sizes import Dim, greatest, is_open, least, maybe, nominal
from strop.templates.auto.axes import calls, joined, restricted
from strop.templates.auto.nest import Nest, extent, volume

_MOST_PIECES = 8  # each is a stage, with code of its own
_LONGEST_END = 48  # characters in the formula of a piece's end; those of the stages' sizes multiply
_LEAST_RUN = 32  # elements along the axis that is cut, with the axes inside it


class _Cases(NamedTuple):
    """What a call comes to along an axis: `values[0]` before `cuts[0]`, `values[1]` from there on, and so on."""

    call: Call
    cuts: list[Dim]
    values: list[Expr]


class _Piece(NamedTuple):
    start: Dim
    stop: Dim
    nest: Nest  # still over the whole axis, but right only from `start` up to `stop`
    settled: frozenset[Call] = frozenset()  # the calls that have been looked at


def in_pieces(nest: Nest) -> list[Nest]:
    """Cut each axis that has checks and is long enough, from the innermost. Only the largest piece is cut again."""
    smaller: list[Nest] = []
    for number, axis in reversed(list(enumerate(nest.axes))):
        whole = _Piece(0, extent(axis), nest)
        if axis in nest.axes and nominal(volume(nest.axes[number:])) >= _LEAST_RUN and _next_cases(whole, axis):
            pieces = [restricted(x.nest, axis, x.start, x.stop) for x in _all_pieces(whole, axis)]
            nest, *others = sorted(pieces, key=lambda piece: -nominal(piece.work))
            smaller += others
    return [joined(piece) for piece in (nest, *smaller)]


def _all_pieces(whole: _Piece, axis: Var) -> list[_Piece]:
    pending = [whole]
    finished: list[_Piece] = []
    while pending:
        piece = pending.pop(0)
        cases = _next_cases(piece, axis)
        if cases is None:
            finished.append(piece)
            continue
        parts = _cut(piece, cases)
        is_intricate = any(len(str(part.stop)) > _LONGEST_END for part in parts)
        if is_intricate or len(finished) + len(pending) + len(parts) > _MOST_PIECES:
            parts = [piece._replace(settled=piece.settled | {cases.call})]
        pending += parts
    return finished


def _cut(piece: _Piece, cases: _Cases) -> list[_Piece]:
    ends = [piece.start]
    for cut in cases.cuts:
        ends.append(greatest(least(cut, piece.stop), ends[-1]))
    ends.append(piece.stop)
    parts = []
    for (start, stop), value in zip(pairwise(ends), cases.values):
        if maybe(start < stop):
            nest = piece.nest.mapped(lambda expr: _replaced(expr, cases.call, value))
            parts.append(_Piece(start, stop, nest, piece.settled | ({cases.call} if value is cases.call else set())))
    return parts


def _replaced(expr: Expr, call: Call, value: Expr) -> Expr:
    return rewrite_from_root(expr, lambda node: value if node.dtype == call.dtype and node == call else None)


def _next_cases(piece: _Piece, axis: Var) -> _Cases | None:
    """Comparisons come first, since they may leave no use for the clamps."""
    for call in (*calls(piece.nest, "lt", "le", "within"), *calls(piece.nest, "min", "max", "mod")):
        cases = None if call.args[0].dtype != INDEX or call in piece.settled else _cases(call, axis)
        if cases:
            return cases
    return None


def _cases(call: Call, axis: Var) -> _Cases | None:
    """Return None unless the call depends on this axis alone, and linearly."""
    left, right = call.args
    index = left if call.name in ("within", "mod") else left - right
    stride = dict(split(index)[0]).get(axis, 0)
    offset = as_dim(index - axis * stride)
    if not stride or is_open(stride) or offset is None:
        return None

    # The call has another value from each of the `steps` on, as `index` rises.
    steps: list[Dim]
    values: list[Expr]
    match call.name:
        case "lt" | "le":
            steps = [0 if call.name == "lt" else 1]
            values = [TRUE, FALSE]
        case "max":
            steps = [0]
            values = [right, left]
        case "min":
            steps = [1]
            values = [left, right]
        case "within":
            steps = [0, require_dim(right)]
            values = [FALSE, TRUE, FALSE]
        case _:
            if 2 * nominal(require_dim(right)) < nominal(extent(axis)):  # most of the axis would keep its remainder
                return None
            steps = [0, require_dim(right)]
            values = [call, left, call]
    if stride > 0:
        return _Cases(call, [-((offset - step) // stride) for step in steps], values)
    return _Cases(call, [(offset - step) // -stride + 1 for step in reversed(steps)], values[::-1])
