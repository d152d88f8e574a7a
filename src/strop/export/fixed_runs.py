"""The functions with which a C library runs a program whose inputs and outputs have fixed shapes."""

from contextlib import AbstractContextManager

from strop.codegen.cpu.systems import SystemBuilder
from strop.codegen.program import Manifest
from strop.export.buffers import BufferLists, copy_shape
from strop.export.calls import (
    Handle,
    TensorDescription,
    bind_buffer,
    c_status,
    entry_symbol,
    holding,
    input_descriptions,
    output_descriptions,
    return_if_failed,
)
from strop.export.interface import Status
from strop.export.open_runs import OpenRuns
from strop.ir.dtypes import INDEX, INT32, POINTER
from strop.ir.expr import Expr, equal
from strop.ir.functions import NULL, Routine, c_int, is_null, routine
from strop.ir.host import MAIN
from strop.ir.loops import Pointer


class FixedRuns:
    def __init__(self, manifest: Manifest, open_runs: OpenRuns | None) -> None:
        """There are `open_runs` if data decides something inside the program."""
        self._manifest = manifest
        self._open = open_runs
        self._lists = BufferLists(manifest)
        self._input_count = len(manifest.inputs)
        self._output_count = len(manifest.outputs)
        buffers = (POINTER, POINTER, POINTER)  # the handle, the inputs and the outputs
        self.routines = [Routine(entry_symbol("run"), buffers, INT32, self._run)]
        # For a state, which has lists of buffers with shapes.
        self.measure = Routine("measure_outputs", buffers, INT32, self._measure_outputs)
        self.run = Routine("run_held", buffers, INT32, self._run_held)

    def holding_to_run(self, f: SystemBuilder, address: Expr) -> AbstractContextManager[Handle]:
        return self._open.holding_to_run(f, address) if self._open else holding(f, Handle(address))

    def _run(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        with self.holding_to_run(f, address) as handle:
            described = input_descriptions(self._manifest)
            status = f.register(f.call(_bind_buffers, handle.buffers, inputs, described, self._input_count))
            with f.when(equal(status, Status.OK)):
                slots = handle.buffers + self._input_count
                described = output_descriptions(self._manifest)
                f.assign(status, f.call(_bind_buffers, slots, outputs, described, self._output_count))
            with f.when(equal(status, Status.OK)):
                f.assign(status, self._run_bound(f, handle))
        f.return_(status)

    def _run_bound(self, f: SystemBuilder, handle: Handle) -> Expr:
        if self._open:
            return self._open.run(f, handle)
        return c_status(f.call_external(MAIN, INDEX, handle.pool.load(), handle.buffers, NULL))

    def _measure_outputs(self, f: SystemBuilder, _address: Expr, _inputs: Expr, outputs: Expr) -> None:
        for number in f.loop(self._output_count):
            output, tensor = self._lists.output(outputs, number)
            f.store(output.size, tensor.size.load())
            copy_shape(f, output.shape, Pointer(tensor.shape.load(), INDEX), tensor)
        f.return_(c_int(Status.OK))

    def _run_held(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        handle = Handle(address)
        for number in f.loop(self._input_count):
            given, tensor = self._lists.input(inputs, number)
            _bind(f, handle.buffers + number, given.data.load(), tensor)
        for number in f.loop(self._output_count):
            output, tensor = self._lists.output(outputs, number)
            _bind(f, handle.buffers + self._input_count + number, output.data.load(), tensor)
            f.store(output.result, output.data.load())
        f.return_(self._run_bound(f, handle))


@routine(POINTER, POINTER, POINTER, INDEX, returns=INT32)
def _bind_buffers(f: SystemBuilder, slots: Expr, given: Expr, descriptions: Expr, count: Expr) -> None:
    """Check the caller's list of buffers, and copy it to `slots`."""
    for number in f.loop(count):
        f.return_if(is_null(given), c_int(Status.ERROR_NULL))
        buffer = (Pointer(given, POINTER) + number).load()
        _bind(f, Pointer(slots, POINTER) + number, buffer, TensorDescription.at(descriptions, number))
    f.return_(c_int(Status.OK))


def _bind(f: SystemBuilder, slot: Pointer, buffer: Expr, tensor: TensorDescription) -> None:
    return_if_failed(f, f.call(bind_buffer, slot, buffer, tensor.size.load(), tensor.element_bytes.load()))
