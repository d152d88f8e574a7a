"""A nest with no reduction that transposes: its output is contiguous along one axis, and an input along another.

It goes in squares, such as 8 x 8. A square of that input is loaded as whole vectors and transposed in registers, where
a plain sweep would load each element by itself.
"""

from dataclasses import replace
from math import isqrt, log2
from typing import NamedTuple

from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import BOOL
from strop.ir.expr import Expr, Var, minimum
from strop.ir.loops import Load, ceil_div
from strop.ir.rewrite import rewrite_from_root
from strop.ir.sizes import Dim, greatest, indicator, least, maybe
from strop.templates.auto.axes import calls
from strop.templates.auto.lanes import arithmetic, store, vectorised
from strop.templates.auto.nest import Nest, extent, loads, stride_along
from strop.templates.auto.sweep import emit_sweep, pass_cycles
from strop.templates.auto.tiling import Tiling, vector_axis
from strop.templates.quantized_epilogue import TOGETHER
from strop.templates.register_tile import RegisterTile
from strop.templates.template import Workload
from strop.templates.vectors import transposed

SIDES = (4, 8, 16)
_MOST_ARITHMETIC = 8  # instructions for one vector; their code is repeated for each row of a square
_MOST_WITH_ROUNDING = 48  # a rounding counts as many, and bytes that are loaded one by one cost far more


class Squares(NamedTuple):
    nest: Nest
    side: int
    columns: Var  # along which the output is contiguous
    rows: Var  # along which the `crossing` loads are
    crossing: tuple[Load, ...]


def squares_of(nest: Nest, tiling: Tiling, lanes: int) -> Squares | None:
    """Return how the nest goes in squares, if it can and the tile has rows enough."""
    if nest.writes_bytes:
        lanes *= TOGETHER
    side = max((side for side in SIDES if side <= min(tiling.tile.rows, lanes)), default=0)
    columns = vector_axis(nest, tiling.vector)
    if not side or nest.reduced or columns is None or stride_along(nest.destination.offset, columns) != 1:
        return None
    most_arithmetic = _MOST_WITH_ROUNDING if list(calls(nest, "round_to")) else _MOST_ARITHMETIC
    if not maybe(extent(columns) >= side) or arithmetic(nest.value) > most_arithmetic:
        return None
    strided = [x for x in loads(nest.value) if stride_along(x.offset, columns) not in (0, 1, None) and x.dtype != BOOL]
    for rows in nest.axes:
        crossing = tuple(load for load in strided if stride_along(load.offset, rows) == 1)
        if crossing and maybe(extent(rows) >= side):
            return Squares(nest, side, columns, rows, crossing)
    return None


class _Cuts(NamedTuple):
    """How one axis of the squares is shared among work items."""

    length: Dim
    side: int
    squares: Dim  # in one item

    @property
    def items(self) -> Dim:
        return ceil_div(self.length, self.side * self.squares)

    def turns(self, k: KernelBuilder, item: Expr) -> tuple[Expr, Expr]:
        """Return the end and the start of an item's loop."""
        end = minimum((item + 1) * self.squares, ceil_div(self.length, self.side))
        return k.let(end, "end"), k.let(item * self.squares, "first")

    def start(self, k: KernelBuilder, number: Expr) -> Expr:
        """The last square is moved back to fit."""
        return k.let(minimum(number * self.side, self.length - self.side), "start")


def _cuts(squares: Squares, block: int) -> tuple[_Cuts, _Cuts]:
    """Return those of the rows and of the columns. An item is about square, unless the columns are few."""
    side = squares.side
    in_item = max(block // side**2, 1)
    across = least(isqrt(in_item), greatest(ceil_div(extent(squares.columns), side), 1))
    return _Cuts(extent(squares.rows), side, greatest(in_item // across, 1)), _Cuts(
        extent(squares.columns), side, across
    )


def emit_squares(k: KernelBuilder, squares: Squares, tiling: Tiling) -> None:
    nest = squares.nest
    outer = [axis for axis in nest.axes if axis not in (squares.rows, squares.columns)]
    down, across = _cuts(squares, tiling.block)
    fits = indicator(least(down.length, across.length) >= squares.side)
    for _, *indices, row_item, column_item in k.parallel(
        fits * nest.exists, *map(extent, outer), down.items, across.items
    ):
        at = {axis: Span(index, 1) for axis, index in zip(outer, indices)}
        column_turns = across.turns(k, column_item)
        for row in k.loop(*down.turns(k, row_item), "rows"):
            first_row = down.start(k, row)
            for column in k.loop(*column_turns, "columns"):
                _emit_square(k, squares, at, Span(first_row, squares.side), Span(across.start(k, column), squares.side))
    if fits != 1:  # an open axis may be shorter than a square
        emit_sweep(k, nest, tiling._replace(tile=RegisterTile(1, 1)), lanes=1, runs=1 - fits)


def _emit_square(k: KernelBuilder, squares: Squares, at: dict[Var, Span], rows: Span, columns: Span) -> None:
    by_row: dict[Expr, list[Expr]] = {}
    for load in squares.crossing:
        places = [at | {squares.rows: rows, squares.columns: Span(column, 1)} for column in columns.indices()]
        by_row[load] = transposed(k, [vectorised(load, place) for place in places])
    for number, row in enumerate(rows.indices()):
        loaded = {load: vectors[number] for load, vectors in by_row.items()}
        nest = replace(squares.nest, value=rewrite_from_root(squares.nest.value, loaded.get))
        store(k, nest, at | {squares.rows: Span(row, 1), squares.columns: columns}, squares.columns)


def squares_cycles(squares: Squares, tiling: Tiling, workload: Workload) -> float:
    """The nest's sizes must be numbers."""
    nest = squares.nest
    down, across = _cuts(squares, tiling.block)
    matrices = nest.work // (down.length * across.length)
    vectors = matrices * ceil_div(down.length, squares.side) * ceil_div(across.length, squares.side) * squares.side
    shuffles = len(squares.crossing) * log2(squares.side)
    one_vector = 1 + (shuffles + len(loads(nest.value)) + arithmetic(nest.value)) / 2  # two run in each cycle
    return pass_cycles(nest, tiling, workload, vectors * one_vector, matrices * down.items * across.items)
