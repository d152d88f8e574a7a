"""A C library's functions for one target. `header.h.in` describes them for their users, and `dispatch.py` exports them.

They are built for the oldest processor of the architecture, and call no other object of the library before
`is_supported` has agreed.
"""

from collections.abc import Sequence
from functools import partial

from strop.codegen.back_ends import target_of
from strop.codegen.cpu.functions import render_functions
from strop.codegen.cpu.machine import baseline_object_code
from strop.codegen.cpu.pool import strop_pool_create, strop_pool_free, strop_pool_stop
from strop.codegen.cpu.systems import SystemBuilder, system_builder
from strop.codegen.program import Manifest
from strop.export.calls import Handle, TensorDescription, entry_symbol, input_descriptions, output_descriptions
from strop.export.fixed_runs import FixedRuns
from strop.export.interface import STATE_MESSAGES, Status, has_fixed_shapes, messages, size_messages
from strop.export.open_runs import OpenRuns
from strop.export.processor import is_supported
from strop.export.sized_runs import SizedRuns
from strop.export.state_runs import StateRuns
from strop.export.states import States
from strop.ir.dtypes import INDEX, INT32, POINTER
from strop.ir.expr import Expr, cast, equal, minimum, where, within
from strop.ir.functions import NULL, Routine, build_functions, c_int, is_null, symbol, words
from strop.ir.host import MAIN, OK
from strop.ir.loops import Pointer
from strop.runtime.state_plan import StatePlan
from strop.targets import Target
from strop.targets.host import MOST_THREADS


class EntryPoints:
    def __init__(self, manifest: Manifest, state: StatePlan, weights_symbol: str, targets: Sequence[Target]) -> None:
        """`targets` are all those of the library."""
        self._has_state = bool(state.pairs)
        self._manifest = manifest
        self._weights_symbol = weights_symbol
        self._target = target_of(manifest)
        self._targets = targets
        self._tensor_count = len(manifest.inputs) + len(manifest.outputs)
        self._handle_bytes = Handle.nbytes + POINTER.nbytes(self._tensor_count + 1)  # the weights come last
        self._inputs = input_descriptions(manifest)
        self._outputs = output_descriptions(manifest)
        self._open = OpenRuns(manifest) if manifest.is_open else None
        runs: FixedRuns | SizedRuns = FixedRuns(manifest, self._open)
        if self._open:
            self._handle_bytes += INDEX.nbytes(self._open.layout.length)
            if not has_fixed_shapes(manifest):
                runs = SizedRuns(manifest, self._open)
                self._handle_bytes += runs.loans_bytes
        running = [*runs.routines, *(self._open.routines if self._open else ())]
        if state.pairs:
            states = States(manifest, state)
            running += [*states.routines, StateRuns(manifest, states, runs, self._open).routine]

        self.try_create = Routine(entry_symbol("try_create"), (INT32, POINTER), INT32, self._try_create)
        self.destroy = Routine(entry_symbol("destroy"), (POINTER,), None, self._destroy)
        self.routines = [
            self.try_create,
            self.destroy,
            Routine(entry_symbol("create"), (INT32,), POINTER, self._create),
            *running,
            Routine(entry_symbol("input"), (INT32,), POINTER, partial(_describe, self._inputs, len(manifest.inputs))),
            Routine(
                entry_symbol("output"), (INT32,), POINTER, partial(_describe, self._outputs, len(manifest.outputs))
            ),
            Routine(entry_symbol("error_text"), (INT32,), POINTER, self._error_text),
            Routine(entry_symbol("target"), (), POINTER, self._target_name),
        ]

    def object_code(self) -> bytes:
        """Return an object that needs the program's objects, the processor's probes and the weights' symbol."""
        functions = build_functions(self.routines, partial(system_builder, self._target))
        return baseline_object_code(render_functions(functions, self._target), self._target)

    def _target_name(self, f: SystemBuilder) -> None:
        f.return_if(~f.call(is_supported(self._target)), NULL)
        f.return_(Pointer(words([self._target.full_name]), POINTER).load())

    def _try_create(self, f: SystemBuilder, asked: Expr, result: Expr) -> None:
        f.return_if(is_null(result), c_int(Status.ERROR_NULL))
        f.store(Pointer(result, POINTER), NULL)
        f.return_if(~f.call(is_supported(self._target)), c_int(Status.ERROR_PROCESSOR))
        f.return_if((asked < 0) | (asked > MOST_THREADS), c_int(Status.ERROR_THREADS))
        threads = f.register(cast(asked, INDEX))
        with f.when(equal(asked, 0)):
            f.assign(threads, minimum(f.usable_cores(), self._manifest.threads))

        handle = Handle(f.map_memory(self._handle_bytes))
        f.return_if(is_null(handle.address), c_int(Status.ERROR_MEMORY))
        # The address is read from memory, since large weights may lie further away than an instruction reaches.
        weights = Pointer(words([symbol(self._weights_symbol)]), POINTER).load()
        f.store(handle.buffers + self._tensor_count, weights)
        pool = f.call_external(strop_pool_create.name, POINTER, threads)
        f.store(handle.pool, pool)
        with f.when(~is_null(pool)), f.when(self._furnish(f, handle)):
            f.store(Pointer(result, POINTER), handle.address)
            f.return_(c_int(Status.OK))
        f.call(self.destroy, handle.address)
        f.return_(c_int(Status.ERROR_MEMORY))

    def _furnish(self, f: SystemBuilder, handle: Handle) -> Expr:
        """Make a new handle ready for runs, and return whether there was memory for that."""
        if self._open:
            return self._open.furnish(f, handle)
        status = f.call_external(MAIN, INDEX, handle.pool.load(), NULL, NULL)  # allocates now, so that no run has to
        return equal(status, OK)

    def _create(self, f: SystemBuilder, threads: Expr) -> None:
        handle = f.stack(1, POINTER)
        f.call(self.try_create, threads, handle)
        f.return_(handle.load())

    def _destroy(self, f: SystemBuilder, address: Expr) -> None:
        f.return_if(is_null(address))
        pool = f.let(Handle(address).pool.load())
        with f.when(~is_null(pool)):
            f.call_external(strop_pool_stop.name, None, pool)
            f.call_external(strop_pool_free.name, None, pool)
        f.unmap_memory(address, self._handle_bytes)

    def _error_text(self, f: SystemBuilder, status: Expr) -> None:
        if self._has_state:
            for code, text in STATE_MESSAGES.items():
                f.return_if(equal(status, code), Pointer(words([text]), POINTER).load())
        negative = size_messages(self._manifest)
        texts = [*reversed(negative), *messages(self._manifest, self._targets)]
        table = Pointer(words([*texts, "unknown status"]), POINTER)
        number = cast(status, INDEX) + len(negative)
        f.return_((table + where(within(number, len(texts)), number, len(texts))).load())


def _describe(descriptions: Expr, count: int, f: SystemBuilder, number: Expr) -> None:
    position = cast(number, INDEX)
    f.return_if(~within(position, count), NULL)
    f.return_(TensorDescription.at(descriptions, position).address)
