"""`NAME_state_run`. It completes the caller's list of inputs from a state, and makes an ordinary run of that.

Only shapes are written until the model has accepted them, and what the state holds changes only after the run.
"""

from contextlib import AbstractContextManager
from typing import Protocol

from strop.codegen.cpu.systems import SystemBuilder
from strop.codegen.program import Manifest
from strop.export.buffers import InputBuffer, bytes_of, copy_shape
from strop.export.calls import Handle, entry_symbol, holding, return_if_failed
from strop.export.interface import SizeStatus, StateStatus, Status, has_fixed_shapes
from strop.export.open_runs import OpenRuns
from strop.export.states import NO_AXIS, PairRecord, StateHead, States, fit_block, lanes_of, move_lanes, swap_blocks
from strop.ir.dtypes import BOOL, INDEX, INT32, POINTER, UINT8
from strop.ir.expr import Expr, Index, cast, constant, equal, maximum, where, within
from strop.ir.functions import NULL, Routine, c_int, is_null, moved, words
from strop.ir.loops import Pointer

_GIVEN, _SUPPLIED, _KEPT = range(3)  # who provides an input
_KEPT_OUTPUT = NO_AXIS - 1  # in the place of an output's axis of positions
_ANY_CAPACITY = -1  # as `size_t`


class ListRuns(Protocol):
    """A library's ordinary runs. Each routine takes a handle that is held, and lists of input and output buffers."""

    measure: Routine  # checks the inputs' shapes, and writes the outputs'
    run: Routine

    def holding_to_run(self, f: SystemBuilder, address: Expr) -> AbstractContextManager[Handle]: ...


class StateRuns:
    def __init__(self, manifest: Manifest, states: States, runs: ListRuns, open_runs: OpenRuns | None) -> None:
        plan = states.plan
        self._manifest = manifest
        self._states = states
        self._plan = plan
        self._runs = runs
        self._open = open_runs if plan.in_place else None  # which only caches in place need
        kept = {pair.input: _KEPT for pair in plan.pairs}
        providers = kept | {name: _SUPPLIED for name in plan.supplied if name}
        self._providers = Pointer(words(providers.get(name, _GIVEN) for name, _ in manifest.inputs), INDEX)
        axes = {**plan.position_axes, **{pair.output: _KEPT_OUTPUT for pair in plan.pairs}}
        self._position_axes = Pointer(words(axes.get(name, NO_AXIS) for name, _ in manifest.outputs), INDEX)

        parameters = (POINTER, POINTER, POINTER, POINTER, INT32)
        self._with_handle = Routine("run_state_with_handle", parameters, INT32, self._run_with_handle)
        self._held = Routine("run_held_state", parameters, INT32, self._run_held)
        self._gather = Routine("gather_inputs", (POINTER, POINTER), INT32, self._gather_inputs)
        self._attempt = Routine("attempt_run", (POINTER, POINTER, POINTER, INDEX), INT32, self._attempt_run)
        self.routine = Routine(entry_symbol("state_run"), parameters, INT32, self._state_run)

    def _state_run(self, f: SystemBuilder, handle: Expr, state: Expr, *others: Expr) -> None:
        with holding(f, StateHead(state)):
            status = f.call(self._with_handle, handle, state, *others)
        f.return_(status)

    def _run_with_handle(self, f: SystemBuilder, address: Expr, state: Expr, *others: Expr) -> None:
        with self._runs.holding_to_run(f, address):
            status = f.call(self._held, address, state, *others)
        f.return_(status)

    def _run_held(
        self, f: SystemBuilder, handle: Expr, state: Expr, given: Expr, results: Expr, last_only: Expr
    ) -> None:
        f.return_if(is_null(given) | is_null(results), c_int(Status.ERROR_NULL))
        return_if_failed(f, f.call(self._gather, state, given))
        return_if_failed(f, self._run_with_enough_room(f, handle, state, given, last_only))
        if self._plan.logits:
            logits, _ = self._states.output(state, self._states.output_numbers[self._plan.logits])
            rows = (logits.shape + self._plan.position_axes[self._plan.logits]).load()
            _, added = self._batch_and_added(f, state)
            f.return_if(equal(rows, 0) & (added > 0), c_int(StateStatus.ERROR_STATE_FULL))
        self._fetch_late_pairs(f, state)
        added = self._commit(f, state)
        self._lend_results(f, state, results, where(equal(last_only, 0), 0, added))
        f.return_(c_int(Status.OK))

    def _input(self, state: Expr, name: str) -> InputBuffer:
        return self._states.input(state, self._states.input_numbers[name])[0]

    def _is_left_out(self, given: Expr, name: str) -> Expr:
        return is_null(self._states.lists.input(given, self._states.input_numbers[name])[0].data.load())

    # Shapes

    def _gather_inputs(self, f: SystemBuilder, state: Expr, given: Expr) -> None:
        """Copy the caller's entries to the state's list, and write the shapes of the others."""
        states = self._states
        for number in f.loop(len(self._manifest.inputs)):
            entry, tensor = states.lists.input(given, number)
            own, _ = states.input(state, number)
            provider = f.let((self._providers + number).load())
            f.store(own.rank, tensor.rank.load())
            with f.when(equal(provider, _GIVEN) | (equal(provider, _SUPPLIED) & ~is_null(entry.data.load()))):
                self._refuse_result(f, state, entry.data.load())
                f.store(own.data, entry.data.load())
                if has_fixed_shapes(self._manifest):
                    f.store(own.size, tensor.size.load())
                    copy_shape(f, own.shape, Pointer(tensor.shape.load(), INDEX), tensor)
                else:
                    self._copy_sizes(f, state, given, number)
        self._shape_kept_inputs(f, state)
        self._shape_supplied_inputs(f, state, given)
        f.return_(c_int(Status.OK))

    def _copy_sizes(self, f: SystemBuilder, state: Expr, given: Expr, number: Expr) -> None:
        states = self._states
        entry, tensor = states.lists.input(given, number)
        own, _ = states.input(state, number)
        wrong_shape = cast(SizeStatus.ERROR_SHAPE.value - number, INT32)
        f.return_if(~equal(entry.rank.load(), tensor.rank.load()), wrong_shape)
        for axis in f.loop(f.let(tensor.rank.load())):
            f.return_if((entry.shape + axis).load() < 0, wrong_shape)
        # The state's entry for the mask tells the batch of the one that it holds, so that waits for the checks.
        mask = self._plan.supplied.mask
        with f.when(~equal(number, states.input_numbers[mask] if mask else -1)):
            f.store(own.size, entry.size.load())
            copy_shape(f, own.shape, entry.shape, tensor)

    def _refuse_result(self, f: SystemBuilder, state: Expr, data: Expr) -> None:
        for number in f.loop(len(self._manifest.outputs)):
            block = self._states.output_block(state, number)
            offset = f.let(cast(data, INDEX) - cast(block.start.load(), INDEX))
            f.return_if((offset >= 0) & (offset < block.usable_bytes.load()), c_int(StateStatus.ERROR_STATE_RESULT))

    def _shape_kept_inputs(self, f: SystemBuilder, state: Expr) -> None:
        """Start them with the batch of the caller's inputs, or check that it is still that."""
        states = self._states
        has_past = f.let(StateHead(state).has_past.load() > 0)
        for pair in states.pairs(f):
            held, tensor = states.input(state, pair.input.load())
            for axis in f.loop(f.let(tensor.rank.load())):
                size = f.register((Pointer(pair.first_shape.load(), INDEX) + axis).load())
                with f.when(size < 0):
                    place = f.let(-1 - size)
                    source, _ = states.input(state, place // states.lists.max_rank)
                    f.assign(size, (source.shape + place % states.lists.max_rank).load())
                    is_other = has_past & ~equal(size, (held.shape + axis).load())
                    f.return_if(is_other, c_int(StateStatus.ERROR_STATE_BATCH))
                with f.when(~has_past):
                    f.store(held.shape + axis, size)

    def _shape_supplied_inputs(self, f: SystemBuilder, state: Expr, given: Expr) -> None:
        supplied = self._plan.supplied
        if supplied.has_past:
            f.store(self._input(state, supplied.has_past).shape, constant(1))
        if self._plan.tokens is None:
            return
        batch, added = self._batch_and_added(f, state)
        head = StateHead(state)
        shapes = {supplied.position_ids: (batch, added), supplied.cache_position: (added,)}
        for name, shape in shapes.items():
            if name:
                with f.when(self._is_left_out(given, name)):
                    for axis, size in enumerate(shape):
                        f.store(self._input(state, name).shape + axis, size)
        if supplied.mask:
            total = f.let(head.length.load() + added)
            mask = self._input(state, supplied.mask)
            is_other = (head.has_past.load() > 0) & ~equal(mask.shape.load(), batch)
            f.return_if(is_other, c_int(StateStatus.ERROR_STATE_BATCH))
            f.store(mask.shape, batch)
            f.store(mask.shape + 1, total)
            with f.when(~self._is_left_out(given, supplied.mask)):
                entry, _ = self._states.lists.input(given, self._states.input_numbers[supplied.mask])
                fits = equal(entry.shape.load(), batch) & equal((entry.shape + 1).load(), total)
                f.return_if(~fits, c_int(StateStatus.ERROR_STATE_MASK))

    def _batch_and_added(self, f: SystemBuilder, state: Expr) -> tuple[Expr, Expr]:
        assert self._plan.tokens
        shape = self._input(state, self._plan.tokens).shape
        return f.let(shape.load()), f.let((shape + 1).load())

    # The run

    def _run_with_enough_room(self, f: SystemBuilder, handle: Expr, state: Expr, given: Expr, last_only: Expr) -> Expr:
        if self._open is None:
            return f.call(self._attempt, handle, state, given, 0)
        head = StateHead(state)
        layout = self._open.layout
        settings = self._open.dims_of(Handle(handle))
        room = f.register(where(head.has_past.load() > 0, head.room.load(), self._states.room_for(state, 0)))
        status = f.register(c_int(Status.OK))
        f.store(settings + layout.last_rows, where(equal(last_only, 0), constant(0), constant(int(self._plan.may_cut))))
        with f.forever():
            f.store(settings + layout.room, room)
            f.store(settings + layout.needed_room, constant(0))
            f.assign(status, f.call(self._attempt, handle, state, given, room))
            needed = f.let((settings + layout.needed_room).load())
            f.break_if(equal(status, Status.OK) | (needed <= room))
            f.assign(room, self._states.room_for(state, needed))
        for word in (layout.room, layout.last_rows):  # the handle's next run may be a plain one
            f.store(settings + word, constant(0))
        return status

    def _attempt_run(self, f: SystemBuilder, handle: Expr, state: Expr, given: Expr, room: Expr) -> None:
        states = self._states
        head = StateHead(state)
        lists = (states.inputs(state), states.outputs(state))
        return_if_failed(f, f.call(self._runs.measure, handle, *lists))

        is_new = f.let(equal(head.has_past.load(), 0))
        if self._open:
            with f.when(is_new | ~equal(room, head.room.load())):
                f.return_if(~f.call(states.lay_out, state, state, room), c_int(Status.ERROR_MEMORY))
        for pair in states.pairs(f):
            held, tensor = states.input(state, pair.input.load())
            f.store(held.size, bytes_of(f, held.shape, tensor))
        with f.when(is_new):
            for pair in states.swapped_pairs(f):
                held, _ = states.input(state, pair.input.load())
                f.store(held.data, _fitted(f, states.input_block(state, pair.input.load()).address, held.size.load()))
                f.call_external("memset", None, held.data.load(), c_int(0), held.size.load())
        self._supply(f, state, given)
        self._place_outputs(f, state)
        f.return_(f.call(self._runs.run, handle, *lists))

    def _place_outputs(self, f: SystemBuilder, state: Expr) -> None:
        """A late output has no bytes yet, and gets no buffer. The handle lends it one."""
        states = self._states
        for number in f.loop(len(self._manifest.outputs)):
            f.store(states.output(state, number)[0].data, NULL)
            f.store(states.output(state, number)[0].capacity, constant(0))
        for pair in states.pairs_in_place(f):
            present, _ = states.output(state, pair.output.load())
            f.store(present.data, states.input(state, pair.input.load())[0].data.load())
            f.store(present.capacity, constant(_ANY_CAPACITY))
        for number in f.loop(len(self._manifest.outputs)):
            output, _ = states.output(state, number)
            with f.when(is_null(output.data.load()) & (output.size.load() > 0)):
                f.store(output.data, _fitted(f, states.output_block(state, number).address, output.size.load()))
                f.store(output.capacity, output.size.load())

    # The inputs that a state supplies

    def _elements(self, name: str, start: Expr) -> Pointer:
        dtype = dict(self._manifest.inputs)[name].dtype
        return Pointer(start, UINT8 if dtype == BOOL else dtype)

    def _new_input(self, f: SystemBuilder, state: Expr, name: str, block: Expr | None = None) -> Pointer:
        """Give an input memory for its shape, by default in its own block."""
        number = self._states.input_numbers[name]
        entry, tensor = self._states.input(state, number)
        f.store(entry.size, bytes_of(f, entry.shape, tensor))
        block = self._states.input_block(state, number).address if block is None else block
        start = _fitted(f, block, entry.size.load())
        f.store(entry.data, start)
        return self._elements(name, start)

    def _supply(self, f: SystemBuilder, state: Expr, given: Expr) -> None:
        supplied = self._plan.supplied
        head = StateHead(state)
        if supplied.has_past:
            _store(f, self._new_input(f, state, supplied.has_past), head.has_past.load())
        if self._plan.tokens is None:
            return
        batch, added = self._batch_and_added(f, state)
        seen = f.let(head.length.load())
        mask = self._supply_mask(f, state, given, supplied.mask) if supplied.mask else None
        if supplied.cache_position:
            with f.when(self._is_left_out(given, supplied.cache_position)):
                positions = self._new_input(f, state, supplied.cache_position)
                for column in f.loop(added):
                    _store(f, positions + column, seen + column)
        if supplied.position_ids:
            with f.when(self._is_left_out(given, supplied.position_ids)):
                positions = self._new_input(f, state, supplied.position_ids)
                for sample in f.loop(batch):
                    ones = f.register(constant(0))  # padding takes no position
                    for column in f.loop(seen + added):
                        element = (mask + sample * (seen + added) + column).load() if mask else constant(1)
                        f.assign(ones, ones + where(equal(cast(element, INDEX), 0), 0, 1))
                        with f.when(column >= seen):
                            _store(f, positions + (sample * added + column - seen), maximum(ones - 1, 0))

    def _supply_mask(self, f: SystemBuilder, state: Expr, given: Expr, name: str) -> Pointer:
        """Write the whole mask beside the one that the state holds."""
        states = self._states
        number = states.input_numbers[name]
        batch, added = self._batch_and_added(f, state)
        seen = f.let(StateHead(state).length.load())
        mask = self._new_input(f, state, name, states.next_mask_block(state).address)
        nbytes = f.let(self._input(state, name).size.load())
        entry, _ = states.lists.input(given, number)
        with f.when(~is_null(entry.data.load())):
            f.return_if(~equal(entry.size.load(), nbytes), c_int(SizeStatus.ERROR_BYTES))
            f.call_external("memcpy", None, mask, entry.data.load(), nbytes)
            if self._plan.pads_only_first:
                for sample, column in f.grid([batch, added]):
                    is_hidden = equal(cast((mask + sample * (seen + added) + seen + column).load(), INDEX), 0)
                    f.return_if(is_hidden & (seen > 0), c_int(StateStatus.ERROR_STATE_PADDING))
        with f.when(is_null(entry.data.load())):
            old = states.input_block(state, number).start.load()
            old_bytes = seen * mask.dtype.bytes
            f.call(move_lanes, mask, old, (seen + added) * mask.dtype.bytes, old_bytes, batch, old_bytes)
            for sample, column in f.grid([batch, added]):
                _store(f, mask + sample * (seen + added) + seen + column, 1)
        return mask

    # After the run

    def _takes_output(self, state: Expr, pair: PairRecord) -> Expr:
        """See `runtime.state._next_value`."""
        held, _ = self._states.input(state, pair.input.load())
        is_written = (StateHead(state).has_past.load() > 0) & (held.size.load() > 0)
        return ~(is_written & (pair.is_written_once.load() > 0))

    def _fetch_late_pairs(self, f: SystemBuilder, state: Expr) -> None:
        """Copy the outputs to keep that lie in the handle's memory."""
        states = self._states
        for pair in states.swapped_pairs(f):
            output, _ = states.output(state, pair.output.load())
            with f.when(self._takes_output(state, pair) & is_null(output.data.load())):
                start = _fitted(f, states.output_block(state, pair.output.load()).address, output.size.load())
                f.call_external("memcpy", None, start, output.result.load(), output.size.load())

    def _commit(self, f: SystemBuilder, state: Expr) -> Expr:
        """Return the number of positions that the run has added."""
        states = self._states
        head = StateHead(state)
        for pair in states.pairs(f):
            held, tensor = states.input(state, pair.input.load())
            with f.when(self._takes_output(state, pair)):
                copy_shape(f, held.shape, states.output(state, pair.output.load())[0].shape, tensor)
        for pair in states.swapped_pairs(f):
            block = states.input_block(state, pair.input.load())
            with f.when(self._takes_output(state, pair)):
                swap_blocks(f, block, states.output_block(state, pair.output.load()))
                f.store(states.input(state, pair.input.load())[0].data, block.start.load())
        if self._plan.supplied.mask:
            number = states.input_numbers[self._plan.supplied.mask]
            swap_blocks(f, states.input_block(state, number), states.next_mask_block(state))

        growing = states.first_growing_pair
        added = constant(0)
        if self._plan.tokens:
            _, added = self._batch_and_added(f, state)
        elif growing and growing.axis is not None:
            added = f.let((self._input(state, growing.input).shape + growing.axis).load() - head.length.load())
        f.store(head.length, head.length.load() + added)
        f.store(head.has_past, constant(1))
        return added

    def _lend_results(self, f: SystemBuilder, state: Expr, results: Expr, cut_rows: Expr) -> None:
        """An output that the program has left with `cut_rows` positions is cut to its last one here."""
        states = self._states
        for number in f.loop(len(self._manifest.outputs)):
            output, tensor = states.output(state, number)
            result, _ = states.lists.input(results, number)  # `NAME_result` is laid out as an input's buffer
            axis = f.let((self._position_axes + number).load())
            start = f.let(output.result.load())
            f.store(result.rank, tensor.rank.load())
            copy_shape(f, result.shape, output.shape, tensor)
            with f.when(within(axis, states.lists.max_rank) & (cut_rows > 1)):
                lanes, rows, row_bytes = lanes_of(f, result.shape, tensor, axis)
                with f.when(equal(rows, cut_rows)):
                    last = moved(start, (rows - 1) * row_bytes)
                    f.call(move_lanes, start, last, row_bytes, rows * row_bytes, lanes, row_bytes)
                    f.store(result.shape + axis, constant(1))
            is_kept = equal(axis, _KEPT_OUTPUT)
            f.store(result.data, where(is_kept, NULL, start))
            f.store(result.size, where(is_kept, 0, bytes_of(f, result.shape, tensor)))


def _fitted(f: SystemBuilder, block: Expr, nbytes: Expr) -> Expr:
    """Return the start of a block with so many bytes. If there is no memory, the calling function returns."""
    start = f.call(fit_block, block, nbytes)
    f.return_if(is_null(start), c_int(Status.ERROR_MEMORY))
    return start


def _store(f: SystemBuilder, element: Pointer, value: Index) -> None:
    f.store(element, cast(constant(value), element.dtype))
