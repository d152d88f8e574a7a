"""A C library's `NAME_state`: its memory, and all that `state.h.in` offers but running, which is in `state_runs.py`.

It follows the same `StatePlan` as Python's `State`, and lays out caches as `codegen/cpu/room.py` describes. A state is

    `StateHead`
    a list of input buffers     as `run_sized` takes them. Those of kept inputs say what the state holds
    a list of output buffers
    a `Block` for each input and each output, and one for the next mask

An input that is kept, but not in place, changes blocks with its output after each run.
"""

from collections.abc import Iterator

from strop.codegen.cpu.blocks import Block, free_block, map_block
from strop.codegen.cpu.room import LEAST_SPARE_ROWS, ROW_MULTIPLE, SPARE_PART
from strop.codegen.cpu.systems import SystemBuilder
from strop.codegen.program import Manifest
from strop.export.buffers import BufferLists, InputBuffer, OutputBuffer, bytes_of
from strop.export.calls import Exclusive, TensorDescription, entry_symbol, holding
from strop.export.interface import StateStatus, Status
from strop.export.open_runs import below_ceiling
from strop.ir.dtypes import BOOL, INDEX, INT32, POINTER
from strop.ir.expr import FALSE, TRUE, Expr, Index, constant, equal, maximum, minimum, where
from strop.ir.functions import NULL, Field, Routine, Structure, c_int, is_null, moved, routine, words
from strop.ir.loops import ALIGNMENT, Pointer
from strop.runtime.state_plan import Axis, Pair, StatePlan
from strop.system.memory import LEAST_HUGE_BYTES, LEAST_RESERVED_BYTES, RESERVED_TIMES

NO_AXIS = -1
_MOST_EXCESS = 16  # a block of huge pages is given back if it is this many times too large


class StateHead(Exclusive):
    busy_status = StateStatus.ERROR_STATE_BUSY
    has_past = Field(INDEX)  # whether it has run since it was made or reset
    length = Field(INDEX)
    least_room = Field(INDEX)
    room = Field(INDEX)
    caches = Field(INDEX, Block.nbytes // INDEX.bytes)  # the `Block` of those that are in place


class PairRecord(Structure):
    """A `Pair`, as constant data."""

    input = Field(INDEX)
    output = Field(INDEX)
    axis = Field(INDEX)  # or NO_AXIS
    is_written_once = Field(INDEX)
    first_shape = Field(POINTER)  # of sizes. -1 - n stands for axis `n % max_rank` of input `n // max_rank`


class States:
    def __init__(self, manifest: Manifest, plan: StatePlan) -> None:
        self.plan = plan
        self.lists = BufferLists(manifest)
        self.input_numbers = {name: number for number, (name, _) in enumerate(manifest.inputs)}
        self.output_numbers = {name: number for number, (name, _) in enumerate(manifest.outputs)}
        in_place = {cache.past for cache in plan.in_place}
        self._pairs = sorted(plan.pairs, key=lambda pair: pair.input not in in_place)
        self._in_place_count = len(in_place)
        self._records = words(field for pair in self._pairs for field in self._record_of(pair))

        self._outputs_offset = StateHead.nbytes + len(manifest.inputs) * self.lists.input_bytes
        self._blocks_offset = self._outputs_offset + len(manifest.outputs) * self.lists.output_bytes
        self._block_count = len(manifest.inputs) + len(manifest.outputs) + 1
        self._nbytes = self._blocks_offset + self._block_count * Block.nbytes

        self.lay_out = Routine("lay_out_caches", (POINTER, POINTER, INDEX), BOOL, self._lay_out)
        self._copy = Routine("copy_state", (POINTER, POINTER), BOOL, self._copy_state)
        self._cut = Routine("cut_state", (POINTER, INDEX), INT32, self._cut_state)
        self._create = Routine(entry_symbol("state_create"), (INDEX, POINTER), INT32, self._create_state)
        self._destroy = Routine(entry_symbol("state_destroy"), (POINTER,), None, self._destroy_state)
        self.routines = [
            self._create,
            self._destroy,
            Routine(entry_symbol("state_length"), (POINTER,), INDEX, _length),
            Routine(entry_symbol("state_reset"), (POINTER,), INT32, _reset),
            Routine(entry_symbol("state_truncate"), (POINTER, INDEX), INT32, self._truncate),
            Routine(entry_symbol("state_fork"), (POINTER, POINTER), INT32, self._fork),
        ]

    def _record_of(self, pair: Pair) -> list[Expr | int]:
        def coded(size: int | Axis) -> int:
            if isinstance(size, Axis):
                return -1 - (self.input_numbers[size.input] * self.lists.max_rank + size.axis)
            return size

        numbers = [self.input_numbers[pair.input], self.output_numbers[pair.output]]
        axis = NO_AXIS if pair.axis is None else pair.axis
        return [*numbers, axis, int(pair.is_written_once), words(map(coded, pair.first_shape))]

    # The parts of a state

    def inputs(self, state: Expr) -> Expr:
        return moved(state, StateHead.nbytes)

    def outputs(self, state: Expr) -> Expr:
        return moved(state, self._outputs_offset)

    def input(self, state: Expr, number: Index) -> tuple[InputBuffer, TensorDescription]:
        return self.lists.input(self.inputs(state), number)

    def output(self, state: Expr, number: Index) -> tuple[OutputBuffer, TensorDescription]:
        return self.lists.output(self.outputs(state), number)

    def input_block(self, state: Expr, number: Index) -> Block:
        return Block(moved(state, self._blocks_offset + number * Block.nbytes))

    def output_block(self, state: Expr, number: Index) -> Block:
        return self.input_block(state, len(self.input_numbers) + number)

    def next_mask_block(self, state: Expr) -> Block:
        return self.input_block(state, self._block_count - 1)

    def pair(self, number: Index) -> PairRecord:
        """Those in place come first."""
        return PairRecord(moved(self._records, number * PairRecord.nbytes))

    def pairs(self, f: SystemBuilder) -> Iterator[PairRecord]:
        return map(self.pair, f.loop(len(self._pairs)))

    def pairs_in_place(self, f: SystemBuilder) -> Iterator[PairRecord]:
        return map(self.pair, f.loop(self._in_place_count))

    def swapped_pairs(self, f: SystemBuilder) -> Iterator[PairRecord]:
        return map(self.pair, f.loop(len(self._pairs), start=self._in_place_count))

    @property
    def first_growing_pair(self) -> Pair | None:
        return next((pair for pair in self._pairs if pair.axis is not None), None)

    # Caches in place

    def room_for(self, state: Expr, rows: Index) -> Expr:
        rows = constant(rows)
        least_room = StateHead(state).least_room.load()
        spare_rows = maximum(rows // SPARE_PART, LEAST_SPARE_ROWS)
        return where(maximum(rows, 1) <= least_room, least_room, _rounded_up(rows + spare_rows, ROW_MULTIPLE))

    def _lay_out(self, f: SystemBuilder, state: Expr, source: Expr, room: Expr) -> None:
        """Give a state's caches that room, and the rows that those of `source` hold, which may be the same state."""
        head = StateHead(state)
        end = f.register(constant(0))
        for pair in self.pairs_in_place(f):
            f.assign(end, end + self._cache_bytes(f, source, pair, room))
        old_block = Block(f.stack(Block.nbytes).address)
        block = Block(head.caches.address)
        _clear(f, old_block.address, Block.nbytes)
        with f.when(maximum(end, 1) > block.usable_bytes.load()):
            f.return_if(~f.call(_reserve, old_block.address, maximum(end, 1)), FALSE)
            swap_blocks(f, block, old_block)

        old_room = f.let(StateHead(source).room.load())
        for turn in f.loop(self._in_place_count):  # from the last, since each moves up
            pair = self.pair(self._in_place_count - 1 - turn)
            f.assign(end, end - self._cache_bytes(f, source, pair, room))
            start = f.let(moved(block.start.load(), end))
            held, tensor = self.input(source, pair.input.load())
            lanes, rows, row_bytes = lanes_of(f, held.shape, tensor, pair.axis.load())
            strides = (room * row_bytes, old_room * row_bytes)
            f.call(move_lanes, start, held.data.load(), *strides, lanes, rows * row_bytes)
            f.store(self.input(state, pair.input.load())[0].data, start)
        f.store(head.room, room)
        free_block(f, old_block)
        f.return_(TRUE)

    def _cache_bytes(self, f: SystemBuilder, state: Expr, pair: PairRecord, room: Expr) -> Expr:
        held, tensor = self.input(state, pair.input.load())
        lanes, _, row_bytes = lanes_of(f, held.shape, tensor, pair.axis.load())
        return _rounded_up(lanes * room * row_bytes, ALIGNMENT)

    # What the library exports

    def _create_state(self, f: SystemBuilder, room: Expr, result: Expr) -> None:
        f.return_if(is_null(result), c_int(Status.ERROR_NULL))
        state = f.map_memory(self._nbytes)
        f.store(Pointer(result, POINTER), state)
        f.return_if(is_null(state), c_int(Status.ERROR_MEMORY))
        f.store(StateHead(state).least_room, below_ceiling(room))
        f.return_(c_int(Status.OK))

    def _destroy_state(self, f: SystemBuilder, state: Expr) -> None:
        f.return_if(is_null(state))
        free_block(f, Block(StateHead(state).caches.address))
        for number in f.loop(self._block_count):
            free_block(f, self.input_block(state, number))
        f.unmap_memory(state, self._nbytes)

    def _fork(self, f: SystemBuilder, state: Expr, result: Expr) -> None:
        f.return_if(is_null(result), c_int(Status.ERROR_NULL))
        copy = Pointer(result, POINTER)
        f.store(copy, NULL)
        with holding(f, StateHead(state)) as head:
            status = f.register(f.call(self._create, head.least_room.load(), result))
            with f.when(equal(status, Status.OK)), f.when(~f.call(self._copy, copy.load(), state)):
                f.call(self._destroy, copy.load())
                f.store(copy, NULL)
                f.assign(status, c_int(Status.ERROR_MEMORY))
        f.return_(status)

    def _copy_state(self, f: SystemBuilder, copy: Expr, state: Expr) -> None:
        head = StateHead(state)
        f.return_if(equal(head.has_past.load(), 0), TRUE)
        f.store(StateHead(copy).has_past, constant(1))
        f.store(StateHead(copy).length, head.length.load())
        f.call_external("memcpy", None, self.inputs(copy), self.inputs(state), self._outputs_offset - StateHead.nbytes)

        def copy_block(number: Index, nbytes: Expr) -> Expr:
            start = f.call(fit_block, self.input_block(copy, number).address, nbytes)
            f.return_if(is_null(start), FALSE)
            f.call_external("memcpy", None, start, self.input_block(state, number).start.load(), nbytes)
            return start

        for pair in self.swapped_pairs(f):
            held, tensor = self.input(copy, pair.input.load())
            f.store(held.data, copy_block(pair.input.load(), bytes_of(f, held.shape, tensor)))
        if self.plan.supplied.mask:
            number = self.input_numbers[self.plan.supplied.mask]
            lanes, element_bytes = self._mask_lanes(state)
            copy_block(number, f.let(lanes * head.length.load() * element_bytes))
        f.return_(f.call(self.lay_out, copy, state, head.room.load()) if self._in_place_count else TRUE)

    def _mask_lanes(self, state: Expr) -> tuple[Expr, Expr]:
        """Return the batch of the mask that a state holds, and the bytes of an element. Its width is the length."""
        assert self.plan.supplied.mask
        mask, tensor = self.input(state, self.input_numbers[self.plan.supplied.mask])
        return mask.shape.load(), tensor.element_bytes.load()

    def _truncate(self, f: SystemBuilder, state: Expr, length: Expr) -> None:
        with holding(f, StateHead(state)):
            status = f.call(self._cut, state, length)
        f.return_(status)

    def _cut_state(self, f: SystemBuilder, state: Expr, length: Expr) -> None:
        head = StateHead(state)
        old_length = f.let(head.length.load())
        f.return_if((length < 0) | (length > old_length), c_int(StateStatus.ERROR_STATE_LENGTH))
        f.return_if(equal(head.has_past.load(), 0), c_int(Status.OK))
        if self.plan.tokens:
            f.return_if(equal(length, old_length), c_int(Status.OK))
        for pair in self.pairs(f):
            with f.when(equal(pair.is_written_once.load(), 0)):
                f.return_if(equal(pair.axis.load(), NO_AXIS), c_int(StateStatus.ERROR_STATE_CUT))
                rows = (self.input(state, pair.input.load())[0].shape + pair.axis.load()).load()
                f.return_if(~equal(rows, old_length), c_int(StateStatus.ERROR_STATE_CUT))

        def close_gaps(start: Expr, lanes: Expr, row_bytes: Expr) -> None:
            f.call(move_lanes, start, start, length * row_bytes, old_length * row_bytes, lanes, length * row_bytes)

        for pair in self.swapped_pairs(f):
            with f.when(equal(pair.is_written_once.load(), 0)):
                held, tensor = self.input(state, pair.input.load())
                lanes, _, row_bytes = lanes_of(f, held.shape, tensor, pair.axis.load())
                close_gaps(held.data.load(), lanes, row_bytes)
        if self.plan.supplied.mask:
            block = self.input_block(state, self.input_numbers[self.plan.supplied.mask])
            close_gaps(block.start.load(), *self._mask_lanes(state))
        for pair in self.pairs(f):
            with f.when(equal(pair.is_written_once.load(), 0)):
                f.store(self.input(state, pair.input.load())[0].shape + pair.axis.load(), length)
        f.store(head.length, length)
        f.store(head.has_past, minimum(length, 1))
        f.return_(c_int(Status.OK))


def _length(f: SystemBuilder, state: Expr) -> None:
    f.return_if(is_null(state), constant(0))
    f.return_(StateHead(state).length.load())


def _reset(f: SystemBuilder, state: Expr) -> None:
    with holding(f, StateHead(state)) as head:
        f.store(head.has_past, constant(0))
        f.store(head.length, constant(0))
    f.return_(c_int(Status.OK))


def lanes_of(f: SystemBuilder, shape: Pointer, tensor: TensorDescription, axis: Expr) -> tuple[Expr, Expr, Expr]:
    """Return the product of the sizes before an axis, its own size, and the bytes of one row along it."""
    axis = f.let(axis)
    lanes = f.register(constant(1))
    for before in f.loop(axis):
        f.assign(lanes, lanes * (shape + before).load())
    return lanes, f.let((shape + axis).load()), bytes_of(f, shape, tensor, first_axis=axis + 1)


@routine(POINTER, POINTER, INDEX, INDEX, INDEX, INDEX)
def move_lanes(
    f: SystemBuilder, target: Expr, source: Expr, target_stride: Expr, source_stride: Expr, lanes: Expr, nbytes: Expr
) -> None:
    """Move the first `nbytes` of each lane. The two may overlap, if all lanes move the same way."""
    f.return_if(equal(nbytes, 0))
    for turn in f.loop(lanes):
        lane = f.let(where(target_stride > source_stride, lanes - 1 - turn, turn))
        f.call_external(
            "memmove", None, moved(target, lane * target_stride), moved(source, lane * source_stride), nbytes
        )


@routine(POINTER, INDEX, returns=POINTER)
def fit_block(f: SystemBuilder, address: Expr, nbytes: Expr) -> None:
    """Return the start of a block, once it has at least so many bytes, or null. What it held may be lost."""
    block = Block(address)
    wanted = f.let(maximum(nbytes, 1))
    usable = f.let(block.usable_bytes.load())
    is_wasteful = usable // _MOST_EXCESS > maximum(wanted, LEAST_HUGE_BYTES)
    f.return_if((wanted <= usable) & ~is_wasteful, block.start.load())
    free_block(f, block)
    f.return_(f.call(map_block, address, wanted, 2 * wanted))


@routine(POINTER, INDEX, returns=BOOL)
def _reserve(f: SystemBuilder, block: Expr, nbytes: Expr) -> None:
    """Map an empty block as `system.memory.reserve` does, and return whether there was memory."""
    reserved = nbytes * RESERVED_TIMES
    reserved = where(
        nbytes < LEAST_HUGE_BYTES, minimum(reserved, LEAST_HUGE_BYTES - 1), maximum(reserved, LEAST_RESERVED_BYTES)
    )
    f.return_if(~is_null(f.call(map_block, block, nbytes, reserved)), TRUE)
    f.return_(~is_null(f.call(map_block, block, nbytes, nbytes)))


def swap_blocks(f: SystemBuilder, first: Block, second: Block) -> None:
    for word in f.loop(Block.nbytes // INDEX.bytes):
        left, right = (Pointer(block.address, INDEX) + word for block in (first, second))
        kept = f.let(left.load())
        f.store(left, right.load())
        f.store(right, kept)


def _clear(f: SystemBuilder, start: Expr, nbytes: Index) -> None:
    f.call_external("memset", None, start, c_int(0), nbytes)


def _rounded_up(amount: Expr, multiple: int) -> Expr:
    return (amount + (multiple - 1)) // multiple * multiple
