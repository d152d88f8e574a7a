"""The template that needs no knowledge of its operator.

`flatten` turns the operator's definition into loop nests. A nest with a reduction is computed in register tiles
(`tiles`), and one without in a single pass (`sweep`, or `squares` if it transposes).
The knobs shape the *main* nest, which has the most work.

A variant with open sizes may have other nests than the same variant at fixed sizes, where an axis of 1 is dropped and
more axes join. So the knobs always refer to the open nests, and estimates put numbers into those.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar

from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.formulas import symbols_in
from strop.ir.loops import axis_order, ceil_div
from strop.ir.sizes import nominal, symbol, value_of
from strop.ir.substitution import open_sizes_in
from strop.ops import Reduce
from strop.ops.procedure import Procedure
from strop.targets import Target
from strop.templates import cost, fitted
from strop.templates.auto.estimate import tile_cycles
from strop.templates.auto.flatten import FlatKernel, flatten, reductions_like, store_choices
from strop.templates.auto.nest import Nest, extent, sized, volume
from strop.templates.auto.placing import placed_nests
from strop.templates.auto.squares import SIDES, emit_squares, squares_cycles, squares_of
from strop.templates.auto.sweep import ITEM_ELEMENTS, emit_sweep, sweep_cycles
from strop.templates.auto.tiles import emit_tiles
from strop.templates.auto.tiling import (
    AxisRoles,
    Order,
    Pack,
    Tiling,
    chosen_roles,
    role_choices,
    sized_roles,
    vector_axis,
    vector_choices,
)
from strop.templates.operands import Operands
from strop.templates.quantized_epilogue import TOGETHER
from strop.templates.register_tile import RegisterTile, block_sizes, narrowest_first, register_tiles
from strop.templates.template import Template, Workload, knob

_USUAL_THREADS = 4  # for which the other nests are tiled, since code may not depend on the real number
_FEW_RESULTS = 1024  # a reduction that has more gives the threads enough to do without being split
_LEAST_PIECE = 8192  # elements in one piece of a split reduction
_LEAST_ROWS = 128  # of a tensor that two threads divide by its rows; they divide a smaller one by its columns
_PROCEDURE_OPERATION = 2.0  # cycles; a procedure has one schedule, so this ranks nothing


def _flattened(workload: Workload, stores: bool, parts: int = 1, splits_all: bool = False) -> FlatKernel:
    """Return the kernel that `emit` will write. Its sizes may be open, though the workload's are not."""
    return flatten(workload.kernel_variant, stores, parts, splits_all=splits_all)


def _sizes(workload: Workload) -> SymbolValues:
    """Return the value of each symbol of the `_flattened` kernel."""
    return workload.origin[1] if workload.origin else ()


def _at_nominal_sizes(variant: Variant, target: Target) -> Workload:
    """Return the workload for which the nests other than the main one are tiled."""
    workload = Workload(variant, target, _USUAL_THREADS)
    if not variant.is_open:
        return workload
    count = 1 + max(number for size in open_sizes_in(variant) for number in symbols_in(size))
    return replace(workload, origin=(variant, (nominal(symbol(0)),) * count))


def _sized(nest: Nest, workload: Workload) -> Nest:
    return sized(nest, _sizes(workload)) if workload.origin else nest


def _sized_roles(roles: AxisRoles, workload: Workload) -> AxisRoles:
    return sized_roles(roles, _sizes(workload)) if workload.origin else roles


def _vector_choices(nest: Nest, workload: Workload) -> list[int]:
    """Leave out the axes that have one step at these sizes, unless all have."""
    fixed = _sized(nest, workload)
    axes = {vector: vector_axis(fixed, vector) for vector in vector_choices(nest)}
    return [vector for vector, axis in axes.items() if axis is not None and extent(axis) > 1] or list(axes)


def _main_nests(workload: Workload) -> list[Nest]:
    """Return the main nest for each value of the knob `store`."""
    if isinstance(workload.task.op, Procedure):
        return []
    kernels = (_flattened(workload, stores) for stores in _stores(workload))
    return [kernel.main for kernel in kernels if kernel.main]


def _main_reductions(workload: Workload) -> list[Nest]:
    return [nest for nest in _main_nests(workload) if nest.reduced]


def _all_roles(workload: Workload) -> list[AxisRoles]:
    return [
        _sized_roles(roles, workload)
        for nest in _main_reductions(workload)
        for vector in _vector_choices(nest, workload)
        for roles in role_choices(nest, vector)
    ]


def _stores(workload: Workload) -> list[bool]:
    if isinstance(workload.task.op, Procedure):
        return [False]
    return store_choices(_flattened(workload, stores=False), _flattened(workload, stores=True))


def _vectors(workload: Workload) -> list[int]:
    return sorted({vector for nest in _main_nests(workload) for vector in _vector_choices(nest, workload)}) or [0]


def _shares(workload: Workload) -> list[int]:
    nests = _main_reductions(workload)
    counts = [len(role_choices(nest, vector)) for nest in nests for vector in _vector_choices(nest, workload)]
    return list(range(max(counts, default=1)))


def _tiles_for(roles: AxisRoles, target: Target) -> list[RegisterTile]:
    tiles = register_tiles(target, roles.height, extent(roles.vector))
    shares_vectors = any(roles.is_shared(access) and access.stride != 0 for access in roles.accesses)
    if roles.is_along_reduction or not shares_vectors:  # then a large tile saves no loads
        tiles += [RegisterTile(min(rows, roles.height), vectors) for rows, vectors in ((1, 4), (2, 4), (4, 1), (4, 2))]
    widest = RegisterTile(1, target.registers // 2)  # it reads a long row in the fewest pieces
    if not shares_vectors and not roles.is_along_reduction and extent(roles.vector) >= widest.vectors * target.lanes:
        tiles.append(widest)
    return tiles


def _square_tiles(workload: Workload) -> list[RegisterTile]:
    """Return the tiles with which a main nest goes in squares."""
    sides = set()
    for nest in _main_nests(workload):
        for side in SIDES:
            tiling = Tiling(vector=0, share=0, tile=RegisterTile(side, 1), block=ITEM_ELEMENTS)
            squares = squares_of(_sized(nest, workload), tiling, workload.target.lanes)
            if squares and squares_of(nest, tiling, workload.target.lanes):
                sides.add(squares.side)
    return [RegisterTile(side, 1) for side in sorted(sides)]


def _tiles(workload: Workload) -> list[RegisterTile]:
    tiles = {tile for roles in _all_roles(workload) for tile in _tiles_for(roles, workload.target)}
    if not tiles:
        return [*(RegisterTile(1, vectors) for vectors in (1, 2, 4)), *_square_tiles(workload)]
    return narrowest_first(tiles)


def _reduces_rows_of_two_threads(workload: Workload) -> bool:
    """Whether it reduces the outermost axis of a tensor, of which two threads will each have written one half.

    The mean of a channels-last image is such a reduction. Each thread should then reduce its own half.
    """
    op = workload.task.op
    if workload.threads != cost.FEW_THREADS or not isinstance(op, Reduce) or workload.origin:
        return False
    x = workload.variant.inputs[0]
    results = workload.task.output.size
    if x.block or x.type.size < max(workload.threads * _LEAST_PIECE, _LEAST_ROWS * results):
        return False
    outermost, *others = (axis for axis in axis_order(x.strides) if x.shape[axis] > 1)
    return outermost in op.axes and bool(others) and others[-1] not in op.axes


def _blocks(workload: Workload) -> list[int]:
    heights = [roles.height for roles in _all_roles(workload)]
    if not heights:
        return [ITEM_ELEMENTS // 4, ITEM_ELEMENTS, 8 * ITEM_ELEMENTS]
    sizes = block_sizes(max(heights), least=4, most=4096)
    return sorted({1, *sizes}) if _reduces_rows_of_two_threads(workload) else sizes


def _panels(workload: Workload) -> list[int]:
    columns = max((extent(roles.vector) for roles in _all_roles(workload) if not roles.is_along_reduction), default=1)
    return [count for count in (1, 2, 4, 16, 64) if count == 1 or count * workload.target.lanes < columns]


def _orders(workload: Workload) -> list[Order]:
    return ["panels", "rows"] if len(_panels(workload)) > 1 else ["panels"]


def _unrolls(workload: Workload) -> list[int]:
    return [2, 4, 9] if _main_reductions(workload) else [4]


def _packs(workload: Workload) -> list[Pack]:
    can_copy = any(roles.is_worth_copying(access) for roles in _all_roles(workload) for access in roles.accesses)
    return ["none", "ahead", "panel"] if can_copy else ["none"]


def _prefetches(workload: Workload) -> list[bool]:
    return [False, True] if len(_packs(workload)) > 1 else [False]


def _splits(workload: Workload) -> list[int]:
    reductions = [_sized(nest, workload) for nest in _main_reductions(workload)]
    nests = [nest for nest in reductions if volume(nest.axes) <= _FEW_RESULTS]
    most = max((min(extent(nest.reduced[0]), nest.work // _LEAST_PIECE) for nest in nests), default=1)
    splits = [parts for parts in (1, 4, 16, 64) if parts <= max(most, 1)]
    return sorted({*splits, workload.threads}) if _reduces_rows_of_two_threads(workload) else splits


def _split_all(workload: Workload) -> list[bool]:
    if not cost.has_many_threads(workload) or isinstance(workload.task.op, Procedure):
        return [False]
    kernels = (_flattened(workload, stores) for stores in _stores(workload))
    has_others = any(kernel.main and len(reductions_like(kernel.main, kernel.body)) > 1 for kernel in kernels)
    return [False, True] if has_others else [False]


@dataclass(frozen=True)
class Auto(Template):
    """An automatic schedule, derived from the operator's definition alone. The definition becomes loop nests, with
    cheap producers inlined and the fused steps applied in registers. The knobs shape the nest with the most work.

    for each block of rows and group of panels (parallel):
        for each panel of vectors, and each tile of rows in the block:
            reduce in registers, from operands that are packed or read in place
            finish and store
    """

    template: ClassVar[str] = "auto"
    handles_open_sizes: ClassVar[bool] = True

    vector: int = knob(
        _vectors, "the axis of the vectors, counted from the output's innermost; -1 is the reduction", least=-1
    )
    store: bool = knob(_stores, "compute values that have several uses once, into scratch")
    share: int = knob(_shares, "which operand's vectors the rows of a tile share, from the most used", least=0)
    tile: RegisterTile = knob(_tiles, "rows x vectors held in registers; in a transpose, the rows are a square's side")
    block: int = knob(_blocks, "rows in one work item; with no reduction, elements")
    panels: int = knob(_panels, "panels of vectors in one work item")
    order: Order = knob(_orders, "which of the loops over an item's panels and rows is outside")
    unroll: int = knob(_unrolls, "steps of the reduction in one turn of its loop, across its axes")
    pack: Pack = knob(_packs, "copy shared operands that are not constant: never, ahead, or panel by panel")
    prefetch: bool = knob(_prefetches, "fetch the next packed panel while this one is in use")
    split: int = knob(_splits, "pieces of the reduction that threads take side by side")
    split_all: bool = knob(_split_all, "split and tile each reduction of the main one's shape alike", default=False)

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return True

    @classmethod
    def has_good_estimates(cls) -> bool:
        return False

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op = io.variant.task.op
        if isinstance(op, Procedure):
            op.emit(k, io.inputs, io.output)
            return
        kernel = flatten(io.variant, self.store, self.split, splits_all=self.split_all)
        for nest, placed in placed_nests(k, io, kernel):
            tiling = self._tiling_of(nest, kernel, io.target)
            squares = squares_of(placed, tiling, io.target.lanes)
            if nest.reduced:
                emit_tiles(k, placed, tiling, io.target, kernel.constants)
            elif squares:
                emit_squares(k, squares, tiling)
            else:
                emit_sweep(k, placed, tiling, io.target.lanes)

    def _main_tiling(self) -> Tiling:
        return Tiling(*(getattr(self, name) for name in Tiling._fields))

    def _tiling_of(self, nest: Nest, kernel: FlatKernel, target: Target) -> Tiling:
        is_like_main = self.split_all and kernel.main and nest in reductions_like(kernel.main, kernel.body)
        if nest is kernel.main or is_like_main:
            return self._main_tiling()
        return _default_tiling(kernel, nest, target)

    def estimate(self, workload: Workload) -> float:
        if isinstance(workload.task.op, Procedure):
            return 1 + fitted.BARRIER + _PROCEDURE_OPERATION * workload.task.flops
        kernel = _flattened(workload, self.store, self.split, self.split_all)
        cycles = 0.0
        for nest, runs in kernel.runs.items():
            tiling = self._tiling_of(nest, kernel, workload.target)
            setting = replace(workload, threads=1) if kernel.is_in_recurrence(nest) else workload
            cycles += value_of(runs, _sizes(workload)) * _nest_cycles(kernel, nest, tiling, setting)
        if _reduces_rows_of_two_threads(workload) and self.block >= self.split:  # each reads the other's half too
            cycles += cost.exchange(workload, workload.task.inputs[0].size) / workload.threads
        return 1 + cycles * (1 + fitted.AUTO_OVERHEAD)  # it must be positive for an empty tensor too

    def _forms(self, workload: Workload) -> list[Template]:
        if not _reduces_rows_of_two_threads(workload.usual):
            return [self]
        return [self, replace(self, split=workload.threads, block=1)]

    def work(self, workload: Workload) -> tuple[int, int]:
        """Of a table, only what is looked up is read."""
        flops, constant_bytes = super().work(workload)
        return flops, min(constant_bytes, flops * workload.element_bytes)

    def _main_roles(self, workload: Workload) -> AxisRoles | None:
        """Return None unless the main nest is a reduction."""
        if isinstance(workload.task.op, Procedure):
            return None
        main = _flattened(workload, self.store, self.split, self.split_all).main
        if main is None or not main.reduced:
            return None
        return _sized_roles(chosen_roles(main, self._main_tiling()), workload)

    def code_key(self, workload: Workload) -> Hashable:
        roles = self._main_roles(workload)
        if roles is None:
            return self
        tiling = self._main_tiling()
        columns = roles.columns(tiling, workload.target.lanes)
        blocks = roles.blocks(tiling)
        panels = min(self.panels, roles.panels(tiling, workload.target.lanes))
        constants = _flattened(workload, self.store, self.split, self.split_all).constants
        in_panels = [access.load.base for access in roles.accesses if roles.is_worth_copying(access)]

        # A knob that has nothing to act on is left out.
        order = self.order if panels > 1 and blocks.tiles > blocks.count else None
        pack = self.pack if any(operand not in constants for operand in in_panels) else None
        prefetch = self.prefetch and bool(in_panels) and self.order == "panels"
        return roles, columns, blocks.tile, blocks.count, panels, order, self.unroll, pack, prefetch, self.split_all

    def traits(self, workload: Workload) -> dict[str, float]:
        roles = self._main_roles(workload)
        if roles is None:
            return {}
        target = workload.target
        tiling = self._main_tiling()
        columns = roles.columns(tiling, target.lanes)
        blocks = roles.blocks(tiling)
        depth = volume(roles.nest.reduced)
        items = volume(roles.outer) * blocks.count * ceil_div(roles.panels(tiling, target.lanes), self.panels)
        return {
            "accumulators": blocks.tile * columns.vectors,
            "row_fill": roles.height / (blocks.tiles * blocks.tile),
            "column_fill": columns.length / (columns.panels * columns.width),
            "items_a_thread": items / workload.threads,
            "tiles_a_block": blocks.tiles / blocks.count,
            "panel_in_l1": workload.element_bytes * depth * columns.width / target.l1_bytes,
            "block_in_l2": workload.element_bytes * blocks.most_rows * (depth + columns.length) / target.l2_bytes,
        }


def _nest_cycles(kernel: FlatKernel, nest: Nest, tiling: Tiling, workload: Workload) -> float:
    if nest.reduced:
        return tile_cycles(_sized_roles(chosen_roles(nest, tiling), workload), tiling, workload, kernel.constants)
    fixed = _sized(nest, workload)
    target = workload.target
    if squares_of(nest, tiling, target.lanes) is None:
        return sweep_cycles(fixed, tiling, workload)
    squares = squares_of(fixed, tiling, target.lanes)
    if squares is None:  # it is too small for one, and goes an element at a time
        return sweep_cycles(fixed, tiling, replace(workload, target=replace(target, lanes=1)))
    return squares_cycles(squares, tiling, workload)


@lru_cache(maxsize=2048)
def _default_tiling(kernel: FlatKernel, nest: Nest, target: Target) -> Tiling:
    """For a nest other than the main one, return the best estimate among a few tilings that are quick to build."""
    workload = _at_nominal_sizes(kernel.variant, target)
    if nest.reduced:
        rows = max(ITEM_ELEMENTS // volume(_sized(nest, workload).reduced), 16)
        packs: tuple[Pack, ...] = ("none", "ahead")
        tilings = [
            Tiling(vector, share=0, tile=tile, block=rows, panels=4, unroll=2, pack=pack)
            for vector in vector_choices(nest)
            for tile in (RegisterTile(1, 4), RegisterTile(1, 8), RegisterTile(4, 2))
            for pack in packs
        ]
    else:
        tiles = [RegisterTile(1, vectors) for vectors in ((1, TOGETHER) if nest.writes_bytes else (1,))]
        tilings = [Tiling(vector, 0, tile, ITEM_ELEMENTS) for vector in vector_choices(nest) for tile in tiles]
    return min(tilings, key=lambda tiling: _nest_cycles(kernel, nest, tiling, workload))
