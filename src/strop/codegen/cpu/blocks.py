"""The numbered blocks of memory that a host function allocates, and that its pool keeps from run to run."""

from strop.codegen.cpu.systems import SystemBuilder
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import Expr, Index, cast, constant, equal, maximum, minimum, where
from strop.ir.functions import NULL, Field, Structure, is_null, moved, routine
from strop.ir.loops import Pointer

ARENA_BLOCK = 0

_HUGE_PAGE = 2 << 20
_LEAST_HUGE_BYTES = _HUGE_PAGE // 2  # of a block that gets huge pages
_MOST_BYTES = 1 << 60  # more than any system maps, and little enough that rounding it up cannot overflow
_MOST_BLOCKS = 1 << 32
# A block that is replaced gets addresses for this many times its bytes, and the arena at least for `_ARENA_ROOM`. They
# take memory only when used.
_GROWTH = 4
_ARENA_ROOM = 256 << 20
_CHARGED_GROWTH = 2  # the most, on a system where that room is not free
# A block is given back after this many runs in a row that each need less than half of its peak, or none of it. Growing
# again costs page faults, so it takes many. If all of them need less than an eighth, it takes fewer.
_SMALL_RUNS = 128
_TINY_RUNS = 32


class Block(Structure):
    mapping = Field(POINTER)
    mapped_bytes = Field(INDEX)
    start = Field(POINTER)
    usable_bytes = Field(INDEX)
    peak_bytes = Field(INDEX)  # the most that was asked of the last mapping; 0 if it has never had one
    run_bytes = Field(INDEX)  # the most that the latest run asked of it
    small_runs = Field(INDEX)  # in a row, up to now
    tiny_runs = Field(INDEX)


class Blocks(Structure):
    """All of one pool. It starts as zeros."""

    table = Field(POINTER)
    count = Field(INDEX)
    is_in_run = Field(INDEX)  # set by a run's first allocation. The pool clears it when the run ends

    def block(self, number: Index) -> Block:
        return Block(moved(self.table.load(), number * Block.nbytes))


@routine(POINTER, INDEX, INDEX, returns=POINTER)
def allocate_block(f: SystemBuilder, address: Expr, number: Expr, nbytes: Expr) -> None:
    """Return the start of a block of at least `nbytes`, or null."""
    blocks = Blocks(address)
    f.return_if((nbytes < 0) | (nbytes > _MOST_BYTES) | (number < 0) | (number > _MOST_BLOCKS), NULL)
    with f.when(equal(blocks.is_in_run.load(), 0)):
        f.store(blocks.is_in_run, constant(1))
        _give_back_rare_peaks(f, blocks)
    with f.when(number >= blocks.count.load()):
        _grow_table(f, blocks, 2 * number + 1)
    block = Block(f.let(blocks.block(number).address))
    wanted = maximum(nbytes, 1)
    f.store(block.run_bytes, maximum(block.run_bytes.load(), wanted))
    with f.when(wanted <= block.usable_bytes.load()):
        f.store(block.peak_bytes, maximum(block.peak_bytes.load(), wanted))
        f.return_(block.start.load())

    is_first = f.let(equal(block.peak_bytes.load(), 0))
    free_block(f, block)  # before the next is mapped, so that the two never take memory at once
    f.store(block.peak_bytes, wanted)
    f.store(block.small_runs, constant(0))
    f.store(block.tiny_runs, constant(0))
    with f.when(~is_first):
        # Room to grow keeps the pages that are in use, which a new mapping would have to fault in again.
        least_room = where(equal(number, ARENA_BLOCK), _ARENA_ROOM, _LEAST_HUGE_BYTES)
        start = f.call(map_block, block.address, wanted, maximum(wanted * _GROWTH, least_room))
        f.return_if(~is_null(start), start)
    f.return_(f.call(map_block, block.address, wanted, wanted))


def free_blocks(f: SystemBuilder, blocks: Blocks) -> None:
    for number in f.loop(f.let(blocks.count.load())):
        free_block(f, blocks.block(number))
    _free_table(f, blocks.table.load(), blocks.count.load())


def _give_back_rare_peaks(f: SystemBuilder, blocks: Blocks) -> None:
    """Judge each block by the run before this one. That run's late outputs are no longer needed."""
    for number in f.loop(f.let(blocks.count.load())):
        block = Block(f.let(blocks.block(number).address))
        peak_bytes = f.let(block.peak_bytes.load())
        with f.when(peak_bytes > _HUGE_PAGE):
            least_mapped = f.let(maximum(block.run_bytes.load(), _HUGE_PAGE))
            f.store(block.small_runs, where(least_mapped < peak_bytes // 2, block.small_runs.load() + 1, 0))
            f.store(block.tiny_runs, where(least_mapped < peak_bytes // 8, block.tiny_runs.load() + 1, 0))
            with f.when((block.small_runs.load() >= _SMALL_RUNS) | (block.tiny_runs.load() >= _TINY_RUNS)):
                free_block(f, block)
        f.store(block.run_bytes, constant(0))


@routine(POINTER, INDEX, INDEX, returns=POINTER)
def map_block(f: SystemBuilder, address: Expr, wanted: Expr, room: Expr) -> None:
    """Give an empty block up to `room` bytes, of which `wanted` will be used now. Return their start, or null."""
    block = Block(address)
    if f.charges_unused_pages:
        room = minimum(room, wanted * _CHARGED_GROWTH)
    # A block with huge pages is rounded up to whole ones, and gets one more so that it can start on one.
    is_huge = wanted >= _LEAST_HUGE_BYTES
    usable_bytes = where(is_huge, (room + _HUGE_PAGE - 1) // _HUGE_PAGE * _HUGE_PAGE, room)
    mapped_bytes = where(is_huge, usable_bytes + _HUGE_PAGE, usable_bytes)
    mapping = f.map_memory(mapped_bytes)
    f.return_if(is_null(mapping), NULL)
    with f.when(is_huge):
        f.ask_for_huge_pages(mapping, mapped_bytes)
    start = moved(mapping, where(is_huge, -cast(mapping, INDEX) % _HUGE_PAGE, 0))
    f.store(block.mapped_bytes, mapped_bytes)
    f.store(block.mapping, mapping)
    f.store(block.start, start)
    f.store(block.usable_bytes, usable_bytes)
    f.return_(start)


def _grow_table(f: SystemBuilder, blocks: Blocks, count: Expr) -> None:
    """Make room for `count` blocks. If there is no memory for that, the calling function returns null."""
    old_table = f.let(blocks.table.load())
    old_count = f.let(blocks.count.load())
    table = f.map_memory(count * Block.nbytes)
    f.return_if(is_null(table), NULL)
    for word in f.loop(old_count * (Block.nbytes // INDEX.bytes)):
        f.store(Pointer(table, INDEX) + word, (Pointer(old_table, INDEX) + word).load())
    f.store(blocks.table, table)
    f.store(blocks.count, count)
    _free_table(f, old_table, old_count)


def _free_table(f: SystemBuilder, table: Expr, count: Expr) -> None:
    with f.when(count > 0):
        f.unmap_memory(table, count * Block.nbytes)


def free_block(f: SystemBuilder, block: Block) -> None:
    mapping = f.let(block.mapping.load())
    with f.when(~is_null(mapping)):
        f.store(block.mapping, NULL)
        f.store(block.usable_bytes, constant(0))
        f.unmap_memory(mapping, block.mapped_bytes.load())
