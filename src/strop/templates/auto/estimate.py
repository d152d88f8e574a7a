"""The cycles that a reduction takes in register tiles. The terms match the templates', so that the two compare."""

from collections.abc import Container
from functools import lru_cache

from strop.ir.expr import Expr
from strop.ir.loops import ceil_div
from strop.templates import cost
from strop.templates.auto.lanes import accesses, arithmetic, store_cycles
from strop.templates.auto.nest import Nest, extent, volume
from strop.templates.auto.streams import packing_of
from strop.templates.auto.tiles import is_product_sum
from strop.templates.auto.tiling import Roles, Tiling, roles
from strop.templates.template import Workload

_UNALIGNED = 1.35  # loads; a sliding vector often lies in two cache lines
_IRREGULAR = 2  # instructions for an address that is not a pointer and an offset


@lru_cache(maxsize=1024)
def _work(part: Roles, lanes: int) -> tuple[float, float]:
    """For one vector: the instructions of one step, and the cycles of finishing."""
    nest = part.nest
    step = arithmetic(nest.element) + (not is_product_sum(nest))
    return step, store_cycles(nest, None, 1) + 4 if part.is_along_reduction else store_cycles(nest, part.vector, lanes)


def _step_cycles(part: Roles, packed: list[bool], height: int, width: int, lanes: int, workload: Workload) -> float:
    operations, loads, held = height * width * _work(part, lanes)[0], 0.0, 1
    for access, is_packed in zip(part.accesses, packed):
        count = (1 if part.is_shared(access) else height) * (1 if access.stride == 0 else width)
        each = 1 if is_packed else accesses(access.stride, lanes)
        each *= _UNALIGNED if each == 1 and access.stride and access.overlaps else 1
        each += 2 * bool(access.stride and not is_packed and lanes & (lanes - 1))
        loads += count * (each + _IRREGULAR * (not access.is_regular))
        held += width * bool(access.stride != 0 and part.is_shared(access) and height > 1)
    loads += 2 * max(height * width + held - workload.target.registers, 0)
    step = max(operations / cost.FMA_PER_CYCLE, loads / 1.8, cost.FMA_LATENCY * 1.1)
    return step * (1 + 0.06 * max(height - 8, 0) * (width == 1)) + 0.02 * loads


def _memory_cycles(part: Roles, tiling: Tiling, workload: Workload) -> float:
    lanes, outer = workload.target.lanes, part.outer
    blocks, panels = part.blocks(tiling), part.panels(tiling, lanes)
    shared = [a for a in part.accesses if part.is_shared(a)]
    own = [a for a in part.accesses if not part.is_shared(a)]

    def seen(access_size: int, axes: Container[Expr], overlaps: bool) -> float:
        """By one position of the outer axes."""
        size = access_size / volume(axis for axis in outer if axis in axes)
        return min(3 * size, access_size) if overlaps and outer else size

    matrix = sum(seen(a.size, a.axes, a.overlaps) for a in shared)
    block = sum(seen(a.size, a.axes, a.overlaps) for a in own) * blocks.most_rows / part.height
    streamed = sum(a.size for a in part.accesses) + volume(part.nest.axes)
    group = min(tiling.panels, panels)
    if tiling.order == "rows":
        again = 0.6 * cost.fetch(workload, matrix * (blocks.tiles - 1), matrix * group / panels)
        again += cost.fetch(workload, block * blocks.count * (ceil_div(panels, group) - 1), block + matrix / panels)
    else:
        again = 0.3 * cost.fetch(workload, matrix * blocks.tiles, matrix / panels + block / blocks.tiles * blocks.count)
        again += cost.fetch(workload, block * blocks.count * (panels - 1), block + matrix / panels)
    again += cost.fetch(workload, matrix * (blocks.count - 1), matrix + block)
    return volume(outer) * again + cost.fetch(workload, streamed, streamed)


def tile_cycles(nest: Nest, tiling: Tiling, workload: Workload, constants: Container[Expr]) -> float:
    part, depth = roles(nest, tiling), volume(nest.reduced)
    columns, blocks = part.columns(tiling, workload.target.lanes), part.blocks(tiling)
    panels, vectors = part.panels(tiling, workload.target.lanes), ceil_div(columns.length, columns.lanes)
    packs = [packing_of(part, access, tiling, access.load.base in constants) for access in part.accesses]
    packed, finish = [pack != "none" for pack in packs], _work(part, columns.size)[1]
    run = extent(nest.reduced[-1]) // (columns.width if part.is_along_reduction else 1)
    looping = 0.3 / tiling.unroll + 0.002 * tiling.unroll + (1.5 / max(run, tiling.unroll) if run < depth else 0)
    addressing = 1 + 3 * max(len(part.rows) - 1, 0)

    compute = 0.0
    for height, down in ((blocks.tile, part.height // blocks.tile), (part.height % blocks.tile, 1)):
        for width, across in ((columns.vectors, vectors // columns.vectors), (vectors % columns.vectors, 1)):
            if height and width:
                step = _step_cycles(part, packed, height, width, columns.size, workload) + looping
                if part.is_along_reduction:
                    compute += down * across * step * depth / columns.length
                else:
                    compute += down * across * (depth * step + 10 + height * (addressing + width * finish))
        if part.is_along_reduction and height:
            compute += down * (10 + height * (addressing + columns.vectors + finish))
    items = volume(part.outer) * blocks.count * ceil_div(panels, tiling.panels)
    compute = compute * volume(part.outer) * (1.01 if tiling.prefetch else 1) + items * (6 + 4 * len(part.outer))

    before = 0.0
    for access, pack in zip(part.accesses, packs):
        copying = access.size / columns.size * (1 + accesses(access.stride, columns.size) / 2)
        if access.load.base in constants:
            first = cost.first_fetch(workload, access.size) * min(blocks.count, workload.threads)
            compute += first * (0.15 if tiling.prefetch and pack != "none" and tiling.order == "panels" else 0.7)
        elif pack == "panel":
            compute += copying * blocks.count * volume(axis for axis in part.outer if axis not in access.axes)
        elif pack == "ahead":
            before += cost.on_threads(workload, copying + 2 * cost.fetch(workload, access.size, access.size), panels)
        elif part.is_worth_copying(access) and depth * columns.width > 1024:
            compute *= 1.15  # the rows of a panel that is read in place meet in the cache's sets
    total = cost.overlapped(compute, _memory_cycles(part, tiling, workload), hidden=0.8)
    return before + cost.on_threads(workload, total, items)
