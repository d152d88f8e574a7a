"""The functions with which a C library runs a program whose inputs or outputs have open shapes.

`run_sized.h.in` and `late_outputs.h.in` describe them.
"""

from contextlib import AbstractContextManager

from strop.codegen.cpu import dims
from strop.codegen.cpu.systems import SystemBuilder
from strop.codegen.program import Manifest
from strop.export.buffers import BufferLists, OutputBuffer, bytes_of
from strop.export.calls import OPEN, Handle, TensorDescription, bind_buffer, entry_symbol, return_if_failed
from strop.export.interface import SizeStatus, Status
from strop.export.open_runs import OpenRuns, below_ceiling
from strop.ir.dtypes import INDEX, INT32, POINTER
from strop.ir.expr import Expr, cast, constant, equal, where
from strop.ir.functions import NULL, Field, Routine, Structure, c_int, is_null, moved, words
from strop.ir.loops import Pointer


class _Loan(Structure):
    """Memory of the pool in which the last run has left an output. It is empty if that lies in the caller's buffer."""

    start = Field(INDEX)
    size = Field(INDEX)


class SizedRuns:
    def __init__(self, manifest: Manifest, runs: OpenRuns) -> None:
        self._manifest = manifest
        self._runs = runs
        self._input_count = len(manifest.inputs)
        self._output_count = len(manifest.outputs)
        self._lists = BufferLists(manifest)
        self.loans_bytes = self._output_count * _Loan.nbytes

        buffers = (POINTER, POINTER, POINTER)  # the handle, the inputs and the outputs
        self._check = Routine("check_sizes", (POINTER, POINTER), INT32, self._check_sizes)
        self.measure = Routine("measure_outputs", buffers, INT32, self._measure_outputs)
        self._describe = Routine("describe_outputs", (POINTER, POINTER), None, self._describe_outputs)
        self._bind = Routine("bind_sized_buffers", buffers, INT32, self._bind_buffers)
        self.run = Routine("run_held", buffers, INT32, self._run_held)
        self.routines = [
            Routine(entry_symbol("run_sized"), buffers, INT32, self._run_sized),
            Routine(entry_symbol("output_shapes"), buffers, INT32, self._output_shapes),
            Routine(entry_symbol("reserve"), (POINTER, POINTER), INT32, self._reserve),
        ]

    def holding_to_run(self, f: SystemBuilder, address: Expr) -> AbstractContextManager[Handle]:
        return self._runs.holding_to_run(f, address)

    # What the library exports

    def _run_sized(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        with self._runs.holding_to_run(f, address):
            status = f.call(self.run, address, inputs, outputs)
        f.return_(status)

    def _output_shapes(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        with self._runs.holding_to_run(f, address):
            status = f.call(self.measure, address, inputs, outputs)
        f.return_(status)

    def _reserve(self, f: SystemBuilder, address: Expr, inputs: Expr) -> None:
        with self._runs.holding_to_run(f, address) as handle:
            sizes = self._runs.dims_of(handle)
            status = f.register(f.call(self._check, address, inputs))
            with f.when(equal(status, Status.OK)):
                f.store(sizes + dims.KEPT_BYTES, (sizes + dims.WORKING_BYTES).load())
                f.assign(status, self._runs.call_main(f, handle, NULL))
                with f.when(~equal(status, Status.OK)):
                    f.store(sizes + dims.KEPT_BYTES, constant(0))  # or every later run would fail too
        f.return_(status)

    # Their steps

    def _is_late(self, output: Expr) -> Expr:
        late = self._manifest.late_outputs
        table = words(int(number in late) for number in range(self._output_count))
        return (Pointer(table, INDEX) + output).load() > 0

    def _loan(self, handle: Handle, output: Expr) -> _Loan:
        after_dims = self._runs.dims_of(handle) + self._runs.layout.length
        return _Loan(moved(after_dims.address, output * _Loan.nbytes))

    def _run_held(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        handle = Handle(address)
        return_if_failed(f, f.call(self.measure, address, inputs, outputs))
        return_if_failed(f, f.call(self._bind, address, inputs, outputs))
        for number in f.loop(self._output_count):
            f.store(self._loan(handle, number).size, constant(0))
        return_if_failed(f, self._runs.run(f, handle))

        f.call(self._describe, address, outputs)
        status = f.register(c_int(Status.OK))
        for number in f.loop(self._output_count):
            output, _ = self._lists.output(outputs, number)
            result = f.let((handle.buffers + self._input_count + number).load())
            f.store(output.result, result)
            with f.when(output.size.load() > _room_of(output)):
                loan = self._loan(handle, number)
                f.store(loan.start, cast(result, INDEX))
                f.store(loan.size, output.size.load())
                with f.when(~is_null(output.data.load())):
                    f.assign(status, c_int(SizeStatus.ERROR_CAPACITY))
        f.return_(status)

    def _check_sizes(self, f: SystemBuilder, address: Expr, inputs: Expr) -> None:
        """Copy the inputs' shapes to the dims, and have `main` check them and add the outputs' shapes."""
        if self._input_count:
            f.return_if(is_null(inputs), c_int(Status.ERROR_NULL))
        handle = Handle(address)
        sizes = self._runs.dims_of(handle)
        word = f.register(constant(dims.FIRST_SIZE))
        for number in f.loop(self._input_count):
            buffer, tensor = self._lists.input(inputs, number)
            wrong_shape = cast(SizeStatus.ERROR_SHAPE.value - number, INT32)
            rank = f.let(tensor.rank.load())
            f.return_if(~equal(buffer.rank.load(), rank), wrong_shape)
            for axis in f.loop(rank):
                given = f.let((buffer.shape + axis).load())
                declared = f.let((Pointer(tensor.shape.load(), INDEX) + axis).load())
                f.return_if((given < 0) | ~(equal(declared, OPEN) | equal(declared, given)), wrong_shape)
                f.store(sizes + word, given)
                f.assign(word, word + 1)

        f.store(sizes + dims.ONLY_SIZES, constant(1))
        status = self._runs.call_main(f, handle, NULL)
        f.store(sizes + dims.ONLY_SIZES, constant(0))
        f.return_(status)

    def _measure_outputs(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        f.return_if(is_null(outputs), c_int(Status.ERROR_NULL))
        for number in f.loop(self._output_count):
            f.store(self._lists.output(outputs, number)[0].result, NULL)
        return_if_failed(f, f.call(self._check, address, inputs))
        f.call(self._describe, address, outputs)
        f.return_(c_int(Status.OK))

    def _describe_outputs(self, f: SystemBuilder, address: Expr, outputs: Expr) -> None:
        """Copy the outputs' shapes from the dims. One that is not known yet gets its described shape, and no bytes."""
        sizes = self._runs.dims_of(Handle(address))
        word = f.register(constant(dims.FIRST_SIZE + sum(len(tensor.shape) for _, tensor in self._manifest.inputs)))
        for number in f.loop(self._output_count):
            buffer, tensor = self._lists.output(outputs, number)
            rank = f.let(tensor.rank.load())
            f.store(buffer.rank, rank)
            nbytes = f.register(tensor.element_bytes.load())
            for axis in f.loop(rank):
                size = f.let((sizes + word).load())
                described = (Pointer(tensor.shape.load(), INDEX) + axis).load()
                is_known = ~equal(size, dims.NOT_YET_KNOWN)
                f.store(buffer.shape + axis, where(is_known, size, described))
                f.assign(nbytes, where(is_known, nbytes * size, 0))
                f.assign(word, word + 1)
            f.store(buffer.size, nbytes)

    def _bind_buffers(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        handle = Handle(address)

        def bind(slot: Expr, data: Expr, nbytes: Expr, tensor: TensorDescription) -> None:
            with f.when(nbytes > 0):
                for output in self._manifest.late_outputs:
                    loan = self._loan(handle, constant(output))
                    offset = f.let(cast(data, INDEX) - loan.start.load())
                    f.return_if((offset >= 0) & (offset < loan.size.load()), c_int(SizeStatus.ERROR_LENT))
            return_if_failed(f, f.call(bind_buffer, handle.buffers + slot, data, nbytes, tensor.element_bytes.load()))

        for number in f.loop(self._input_count):
            given, tensor = self._lists.input(inputs, number)
            f.return_if(~equal(given.size.load(), bytes_of(f, given.shape, tensor)), c_int(SizeStatus.ERROR_BYTES))
            bind(number, given.data.load(), given.size.load(), tensor)
        for number in f.loop(self._output_count):
            output, tensor = self._lists.output(outputs, number)
            f.return_if(below_ceiling(output.capacity.load()) < output.size.load(), c_int(SizeStatus.ERROR_CAPACITY))
            nbytes = f.let(where(self._is_late(number), _room_of(output), output.size.load()))
            bind(self._input_count + number, output.data.load(), nbytes, tensor)
            if self._manifest.late_outputs:
                f.store(self._runs.dims_of(handle) + self._runs.layout.capacities + number, nbytes)
        f.return_(c_int(Status.OK))


def _room_of(output: OutputBuffer) -> Expr:
    return where(is_null(output.data.load()), 0, below_ceiling(output.capacity.load()))
