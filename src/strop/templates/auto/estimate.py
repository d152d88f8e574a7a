"""The cycles that a reduction takes in register tiles. The terms match the templates', so that the two compare."""

from collections.abc import Container, Iterator, Sequence
from functools import lru_cache

from strop.ir.expr import Expr
from strop.ir.loops import ceil_div
from strop.templates import cost, fitted
from strop.templates.auto.lanes import arithmetic, load_count, store_cycles
from strop.templates.auto.nest import Nest, volume
from strop.templates.auto.packing import Columns
from strop.templates.auto.streams import packing_of
from strop.templates.auto.tiles import is_product_sum
from strop.templates.auto.tiling import Access, AxisRoles, Tiling
from strop.templates.register_tile import ENOUGH_ROWS, Blocks
from strop.templates.template import Workload

_WINDOW_LINES = 3  # that a sliding window is taken to span, along the outer axes
_UNSHARED_ROWS = 1.05  # breaks a tie: rows that share no operand save no loads, and read places that lie far apart


def tile_cycles(roles: AxisRoles, tiling: Tiling, workload: Workload, constants: Container[Expr]) -> float:
    """The nest's sizes must be numbers."""
    columns = roles.columns(tiling, workload.target.lanes)
    blocks = roles.blocks(tiling)
    panels = roles.panels(tiling, workload.target.lanes)
    items = volume(roles.outer) * blocks.count * ceil_div(panels, tiling.panels)
    packs = [packing_of(roles, access, tiling, access.load.base in constants) for access in roles.accesses]
    are_packed = [pack != "none" for pack in packs]

    compute = volume(roles.outer) * _matrix_cycles(roles, tiling, columns, blocks, are_packed, workload)
    if tiling.prefetch:
        compute *= 1 + fitted.PREFETCH_OVERHEAD
    compute += items * fitted.AUTO_WORK_ITEM

    packing_stages = 0.0
    for access, pack in zip(roles.accesses, packs):
        if access.load.base in constants:
            is_prefetched = tiling.prefetch and pack != "none" and tiling.order == "panels"
            hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN if is_prefetched else fitted.WEIGHTS_HIDDEN
            compute += cost.first_fetch(workload, access.size) * min(blocks.count, workload.threads) * (1 - hidden)
        elif pack == "panel":
            copies = blocks.count * volume(axis for axis in roles.outer if axis not in access.axes)
            compute += copies * _copy_cycles(access, columns)
        elif pack == "ahead":
            fetching = fitted.COPY_FETCHES * cost.fetch(workload, access.size, access.size)
            packing_stages += cost.on_threads(workload, _copy_cycles(access, columns) + fetching, panels)
    cycles = cost.overlapped(compute, _memory_cycles(roles, tiling, blocks, panels, workload), fitted.REREAD_HIDDEN)
    if blocks.tile > 1 and not roles.is_along_reduction and not any(map(roles.is_shared, roles.accesses)):
        cycles *= _UNSHARED_ROWS
    return packing_stages + cost.on_threads(workload, cycles, items)


def _copy_cycles(access: Access, columns: Columns) -> float:
    return access.size / columns.size * (1 + load_count(access.stride, columns.size) / 2)


def _tile_sizes(total: int, size: int, is_open: bool) -> Iterator[tuple[int, int]]:
    """Yield each size of tile and how many have it: 10 in tiles of 4 gives (4, 2) and (2, 1).

    What is left of an open extent is done in tiles of 1.
    """
    whole, rest = divmod(total, size)
    yield size, whole
    if rest:
        yield (1, rest) if is_open else (rest, 1)


def _matrix_cycles(
    roles: AxisRoles, tiling: Tiling, columns: Columns, blocks: Blocks, are_packed: Sequence[bool], workload: Workload
) -> float:
    """Return the time of all the tiles at one position of the outer axes, from the first-level cache."""
    depth = volume(roles.nest.reduced)
    looping = fitted.AUTO_LOOP_TURN / tiling.unroll
    addressing = 1 + max(len(roles.rows) - 1, 0) * fitted.AUTO_ROW_AXIS
    finishing = _finish_cycles(roles, columns.size)
    cycles = 0.0
    vectors = ceil_div(columns.length, columns.lanes)
    for height, tiles_down in _tile_sizes(roles.height, blocks.tile, not roles.open_axes.isdisjoint(roles.rows)):
        for width, tiles_across in _tile_sizes(vectors, columns.vectors, roles.vector in roles.open_axes):
            step = _step_cycles(roles, are_packed, height, width, columns.size, workload) + looping
            if roles.is_along_reduction:  # the "tiles across" are then steps of one tile
                cycles += tiles_down * tiles_across * step * depth / columns.length
            else:
                one_tile = depth * step + fitted.TILE_START + height * (addressing + width * finishing)
                cycles += tiles_down * tiles_across * one_tile
        if roles.is_along_reduction:
            cycles += tiles_down * (fitted.TILE_START + height * (addressing + columns.vectors + finishing))
    return cycles


@lru_cache(maxsize=1024)
def _finish_cycles(roles: AxisRoles, lanes: int) -> float:
    """Return the time to finish and store one register."""
    if roles.is_along_reduction:
        return store_cycles(roles.nest, None, 1) + fitted.AUTO_LANE_TOTAL
    return store_cycles(roles.nest, roles.vector, lanes)


@lru_cache(maxsize=1024)
def _step_operations(nest: Nest) -> float:
    """Return the instructions of one step for one register. A sum of products adds as it multiplies."""
    operations = arithmetic(nest.element)
    return operations if is_product_sum(nest) else operations + 1


def _step_cycles(
    roles: AxisRoles, are_packed: Sequence[bool], height: int, width: int, lanes: int, workload: Workload
) -> float:
    """Return the time of one step of the reduction, for a tile of `height` rows by `width` vectors."""
    loads = 0.0
    for access, is_packed in zip(roles.accesses, are_packed):
        rows = 1 if roles.is_shared(access) else height
        vectors = 1 if access.stride == 0 else width
        one_value = 1 if is_packed else load_count(access.stride, lanes)
        if one_value == 1 and access.stride and access.overlaps:
            one_value += fitted.AUTO_UNALIGNED_OVERHEAD
        loads += rows * vectors * one_value

    computing = height * width * _step_operations(roles.nest) / workload.dot.per_cycle
    step = max(computing, loads * fitted.LOAD, workload.dot.latency * (1 + fitted.LATENCY_OVERHEAD))
    if width == 1:
        step *= 1 + max(height - ENOUGH_ROWS, 0) * fitted.TALL_TILE_OVERHEAD
    return step + loads * fitted.LOAD_STALL


def _memory_cycles(roles: AxisRoles, tiling: Tiling, blocks: Blocks, panels: int, workload: Workload) -> float:
    """Return the time to read every operand once, and again what has left the cache when it is next used."""
    shared = sum(_size_in_matrix(roles, access) for access in roles.accesses if roles.is_shared(access))
    by_row = sum(_size_in_matrix(roles, access) for access in roles.accesses if not roles.is_shared(access))
    block = by_row * blocks.most_rows / roles.height
    panel = shared / panels

    if tiling.order == "rows":
        group = min(tiling.panels, panels)
        again = fitted.AUTO_GROUP_REREAD * cost.fetch(workload, shared * (blocks.tiles - 1), shared * group / panels)
        block_reads = ceil_div(panels, group)
    else:
        tile = block / blocks.tiles * blocks.count
        again = fitted.PANEL_REREAD * cost.fetch(workload, shared * blocks.tiles, panel + tile)
        block_reads = panels
    # A row's operand is read again for each panel, unless each panel has columns of its own in it.
    repeated = [access for access in roles.accesses if not roles.is_shared(access) and roles.vector not in access.axes]
    reread = sum(_size_in_matrix(roles, access) for access in repeated) * blocks.most_rows / roles.height
    again += cost.fetch(workload, reread * blocks.count * (block_reads - 1), block + panel)
    again += cost.fetch(workload, shared * (blocks.count - 1), shared + block)
    everything = sum(access.size for access in roles.accesses) + volume(roles.nest.axes)
    return volume(roles.outer) * again + cost.fetch(workload, everything, everything)


def _size_in_matrix(roles: AxisRoles, access: Access) -> float:
    """Return the elements of an operand that one position of the outer axes reads."""
    size = access.size / volume(axis for axis in roles.outer if axis in access.axes)
    if access.overlaps and roles.outer:
        return min(_WINDOW_LINES * size, access.size)
    return size
