"""The template that needs no knowledge of its operator."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import ceil_div
from strop.ops.procedure import Procedure
from strop.targets import Target
from strop.templates import cost
from strop.templates.auto.estimate import tile_cycles
from strop.templates.auto.flatten import Program, flatten
from strop.templates.auto.nest import Nest, extent, volume
from strop.templates.auto.placing import placed_nests
from strop.templates.auto.sweep import ITEM_ELEMENTS, emit_sweep, sweep_cycles
from strop.templates.auto.tiles import emit_tiles
from strop.templates.auto.tiling import Order, Pack, Roles, Tiling, roles, vector_choices, ways_to_share
from strop.templates.operands import Operands
from strop.templates.register_tile import RegisterTile, block_sizes, register_tiles
from strop.templates.template import Template, Workload, knob

_DOUBT = 1.04  # so that a template wins where the estimates are level
_USUAL_THREADS = 4  # for the lesser nests, whose code may not depend on the real number
_FEW_RESULTS, _LEAST_PIECE = 1024, 8192  # elements: for which, and into what, a reduction is split


def _mains(workload: Workload) -> list[Nest]:
    if isinstance(workload.task.op, Procedure):
        return []
    programs = (flatten(workload.variant, stores, 1) for stores in _stores(workload))
    return [program.main for program in programs if program.main]


def _ways(workload: Workload) -> list[Roles]:
    nests = (nest for nest in _mains(workload) if nest.reduced)
    return [way for nest in nests for vector in vector_choices(nest) for way in ways_to_share(nest, vector)]


def _stores(workload: Workload) -> list[bool]:
    if isinstance(workload.task.op, Procedure):
        return [False]
    inlined, stored = (flatten(workload.variant, stores, 1) for stores in (False, True))
    return [False, True][: 1 + (len(stored.scratch) > len(inlined.scratch))]


def _vectors(workload: Workload) -> list[int]:
    return sorted({vector for nest in _mains(workload) for vector in vector_choices(nest)}) or [0]


def _shares(workload: Workload) -> list[int]:
    nests = [nest for nest in _mains(workload) if nest.reduced]
    return list(range(max((len(ways_to_share(n, v)) for n in nests for v in vector_choices(n)), default=1)))


def _tiles_for(way: Roles, target: Target) -> list[RegisterTile]:
    tiles = register_tiles(target, way.height, extent(way.vector))
    if way.is_along_reduction or not any(way.is_shared(access) and access.stride != 0 for access in way.accesses):
        tiles += [RegisterTile(min(rows, way.height), vectors) for rows, vectors in ((1, 4), (2, 4), (4, 1), (4, 2))]
    return tiles


def _tiles(workload: Workload) -> list[RegisterTile]:
    tiles = {tile for way in _ways(workload) for tile in _tiles_for(way, workload.target)}
    return sorted(tiles, key=lambda tile: tile[::-1]) or [RegisterTile(1, vectors) for vectors in (1, 2, 4)]


def _blocks(workload: Workload) -> list[int]:
    if not _ways(workload):
        return [ITEM_ELEMENTS // 4, ITEM_ELEMENTS, 8 * ITEM_ELEMENTS]
    return block_sizes(max(way.height for way in _ways(workload)), least=4, most=4096)


def _panels(workload: Workload) -> list[int]:
    most = max((extent(way.vector) for way in _ways(workload) if not way.is_along_reduction), default=1)
    return [count for count in (1, 2, 4, 16, 64) if count == 1 or count * workload.target.lanes < most]


def _orders(workload: Workload) -> list[Order]:
    return ["panels", "rows"] if len(_panels(workload)) > 1 else ["panels"]


def _unrolls(workload: Workload) -> list[int]:
    return [2, 4, 9] if _ways(workload) else [4]


def _packs(workload: Workload) -> list[Pack]:
    copyable = any(way.is_worth_copying(access) for way in _ways(workload) for access in way.accesses)
    return ["none", "ahead", "panel"] if copyable else ["none"]


def _prefetches(workload: Workload) -> list[bool]:
    return [False, True] if len(_packs(workload)) > 1 else [False]


def _splits(workload: Workload) -> list[int]:
    nests = [nest for nest in _mains(workload) if nest.reduced and volume(nest.axes) <= _FEW_RESULTS]
    most = max((min(extent(nest.reduced[0]), nest.work // _LEAST_PIECE) for nest in nests), default=1)
    return [parts for parts in (1, 4, 16, 64) if parts <= max(most, 1)]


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

    vector: int = knob(
        _vectors, "the axis of the vectors, counted from the output's innermost; -1 is the reduction", least=-1
    )
    store: bool = knob(_stores, "compute values that have several uses once, into scratch")
    share: int = knob(_shares, "which operand's vectors the rows of a tile share, from the most used", least=0)
    tile: RegisterTile = knob(_tiles, "rows x vectors held in registers")
    block: int = knob(_blocks, "rows in one work item; with no reduction, elements")
    panels: int = knob(_panels, "panels of vectors in one work item")
    order: Order = knob(_orders, "which of the loops over an item's panels and rows is outside")
    unroll: int = knob(_unrolls, "steps of the reduction in one turn of its loop, across its axes")
    pack: Pack = knob(_packs, "copy shared operands that are not constant: never, ahead, or panel by panel")
    prefetch: bool = knob(_prefetches, "fetch the next packed panel while this one is in use")
    split: int = knob(_splits, "pieces of the reduction that threads take side by side")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return True

    @classmethod
    def has_good_estimates(cls) -> bool:
        return False

    def _tilings(self, variant: Variant, target: Target) -> tuple[Program, dict[Nest, Tiling]]:
        program = flatten(variant, self.store, self.split)
        own = Tiling(*(getattr(self, name) for name in Tiling._fields))
        usual = Workload(variant, target, _USUAL_THREADS)
        return program, {nest: own if nest is program.main else _plain(program, nest, usual) for nest in program.runs}

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        if isinstance(op := io.variant.task.op, Procedure):
            op.emit(k, io.inputs, io.output)
            return
        program, tilings = self._tilings(io.variant, io.target)
        for nest, placed in placed_nests(k, io, program):
            if nest.reduced:
                emit_tiles(k, placed, tilings[nest], io.target, program.constants)
            else:
                emit_sweep(k, placed, tilings[nest], io.target.lanes)

    def estimate(self, workload: Workload) -> float:
        if isinstance(workload.task.op, Procedure):
            return cost.BARRIER + 2.0 * workload.task.flops
        program, tilings = self._tilings(workload.variant, workload.target)
        alone = replace(workload, threads=1)  # a recurrence is one work item
        return 1 + _DOUBT * sum(
            runs * _cycles(program, nest, tilings[nest], workload if nest in program.steps else alone)
            for nest, runs in program.runs.items()
        )

    def work(self, workload: Workload) -> tuple[int, int]:
        """Of a table, only what is looked up is read."""
        flops, constant_bytes = super().work(workload)
        return flops, min(constant_bytes, 4 * flops)

    def _main(self, workload: Workload) -> tuple[Program, Roles, Tiling] | None:
        if isinstance(workload.task.op, Procedure):
            return None
        program, tilings = self._tilings(workload.variant, workload.target)
        main = program.main
        return (program, roles(main, tilings[main]), tilings[main]) if main and main.reduced else None

    def essence(self, workload: Workload) -> Hashable:
        if (found := self._main(workload)) is None:
            return self
        (program, part, tiling), lanes = found, workload.target.lanes
        blocks, panels = part.blocks(tiling), min(self.panels, part.panels(tiling, lanes))
        shared = [access.load.base in program.constants for access in part.accesses if part.is_worth_copying(access)]
        order = self.order if panels > 1 and blocks.tiles > blocks.count else None
        packing = self.pack if not all(shared) else None, self.prefetch and bool(shared) and self.order == "panels"
        return part, part.columns(tiling, lanes), blocks.tile, blocks.count, panels, order, self.unroll, packing

    def traits(self, workload: Workload) -> dict[str, float]:
        if (found := self._main(workload)) is None:
            return {}
        (_, part, tiling), target = found, workload.target
        columns, blocks, depth = part.columns(tiling, target.lanes), part.blocks(tiling), volume(part.nest.reduced)
        items = volume(part.outer) * blocks.count * ceil_div(part.panels(tiling, target.lanes), self.panels)
        return {
            "accumulators": blocks.tile * columns.vectors,
            "row_fill": part.height / (blocks.tiles * blocks.tile),
            "column_fill": columns.length / (columns.panels * columns.width),
            "items_a_thread": items / workload.threads,
            "tiles_a_block": blocks.tiles / blocks.count,
            "panel_in_l1": 4 * depth * columns.width / target.l1_bytes,
            "block_in_l2": 4 * blocks.most_rows * (depth + columns.length) / target.l2_bytes,
        }


def _cycles(program: Program, nest: Nest, tiling: Tiling, workload: Workload) -> float:
    if nest.reduced:
        return tile_cycles(nest, tiling, workload, program.constants)
    return sweep_cycles(nest, tiling, workload)


@lru_cache(maxsize=2048)
def _plain(program: Program, nest: Nest, workload: Workload) -> Tiling:
    """For a lesser nest: the best estimate among a few tilings that are quick to build."""
    tilings = [Tiling(vector, 0, RegisterTile(1, 1), ITEM_ELEMENTS) for vector in vector_choices(nest)]
    if nest.reduced:
        tiles, rows = (RegisterTile(1, 4), RegisterTile(4, 2)), max(ITEM_ELEMENTS // volume(nest.reduced), 16)
        packs: tuple[Pack, ...] = ("none", "ahead")
        tilings = [
            Tiling(t.vector, 0, tile, rows, 4, unroll=2, pack=p) for t in tilings for tile in tiles for p in packs
        ]
    return min(tilings, key=lambda tiling: _cycles(program, nest, tiling, workload))
