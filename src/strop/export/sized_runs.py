"""The functions with which a C library runs a program with open sizes. `run_sized.h.in` describes them."""

from strop.codegen.cpu import dims
from strop.codegen.cpu.systems import SystemBuilder
from strop.codegen.program import Manifest
from strop.export.calls import (
    OPEN,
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
from strop.export.interface import SizeStatus, Status, max_rank
from strop.ir.dtypes import INDEX, INT32, POINTER
from strop.ir.expr import Expr, cast, constant, equal, where, within
from strop.ir.functions import NULL, Field, Routine, Structure, c_int, is_null, moved
from strop.ir.host import MAIN, OK
from strop.ir.loops import Pointer


class _InputBuffer(Structure):
    data = Field(POINTER)
    size = Field(INDEX)  # in bytes
    rank = Field(INDEX)
    shape = Field(INDEX, 0)  # with room for the highest rank


class _OutputBuffer(Structure):
    data = Field(POINTER)
    capacity = Field(INDEX)
    size = Field(INDEX)
    rank = Field(INDEX)
    shape = Field(INDEX, 0)


def dims_of(handle: Handle, manifest: Manifest) -> Pointer:
    after_weights = handle.buffers + (len(manifest.inputs) + len(manifest.outputs) + 1)
    return Pointer(after_weights.address, INDEX)


class SizedRuns:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._input_count = len(manifest.inputs)
        self._output_count = len(manifest.outputs)
        self._shape_bytes = INDEX.nbytes(max_rank(manifest))

        buffers = (POINTER, POINTER, POINTER)  # the handle, the inputs and the outputs
        self._check = Routine("check_sizes", (POINTER, POINTER), INT32, self._check_sizes)
        self._measure = Routine("measure_outputs", buffers, INT32, self._measure_outputs)
        self._bind = Routine("bind_sized_buffers", buffers, INT32, self._bind_buffers)
        self.routines = [
            Routine(entry_symbol("run_sized"), buffers, INT32, self._run_sized),
            Routine(entry_symbol("output_shapes"), buffers, INT32, self._output_shapes),
            Routine(entry_symbol("reserve"), (POINTER, POINTER), INT32, self._reserve),
            Routine(entry_symbol("set_memory_limit"), (POINTER, INDEX), INT32, self._set_memory_limit),
        ]

    # What the library exports

    def _run_sized(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        with holding(f, address) as handle:
            status = f.register(f.call(self._measure, address, inputs, outputs))
            with f.when(equal(status, Status.OK)):
                f.assign(status, f.call(self._bind, address, inputs, outputs))
            with f.when(equal(status, Status.OK)):
                f.assign(status, c_status(self._call_main(f, handle, handle.buffers.address)))
        f.return_(status)

    def _output_shapes(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        with holding(f, address):
            status = f.call(self._measure, address, inputs, outputs)
        f.return_(status)

    def _reserve(self, f: SystemBuilder, address: Expr, inputs: Expr) -> None:
        with holding(f, address) as handle:
            words = dims_of(handle, self._manifest)
            status = f.register(f.call(self._check, address, inputs))
            with f.when(equal(status, Status.OK)):
                f.store(words + dims.KEPT_BYTES, (words + dims.WORKING_BYTES).load())
                f.assign(status, c_status(self._call_main(f, handle, NULL)))
                with f.when(~equal(status, Status.OK)):
                    f.store(words + dims.KEPT_BYTES, constant(0))  # or every later run would fail too
        f.return_(status)

    def _set_memory_limit(self, f: SystemBuilder, address: Expr, nbytes: Expr) -> None:
        with holding(f, address) as handle:
            allowed = where(within(nbytes, dims.BYTES_CEILING), nbytes, dims.BYTES_CEILING)  # SIZE_MAX arrives as -1
            f.store(dims_of(handle, self._manifest) + dims.ALLOWED_BYTES, allowed)
        f.return_(c_int(Status.OK))

    # Their steps

    def _call_main(self, f: SystemBuilder, handle: Handle, buffers: Expr) -> Expr:
        return f.call_external(MAIN, INDEX, handle.pool.load(), buffers, dims_of(handle, self._manifest))

    def _input(self, inputs: Expr, number: Expr) -> tuple[_InputBuffer, TensorDescription]:
        buffer = _InputBuffer(moved(inputs, number * (_InputBuffer.nbytes + self._shape_bytes)))
        return buffer, TensorDescription.at(input_descriptions(self._manifest), number)

    def _output(self, outputs: Expr, number: Expr) -> tuple[_OutputBuffer, TensorDescription]:
        buffer = _OutputBuffer(moved(outputs, number * (_OutputBuffer.nbytes + self._shape_bytes)))
        return buffer, TensorDescription.at(output_descriptions(self._manifest), number)

    def _check_sizes(self, f: SystemBuilder, address: Expr, inputs: Expr) -> None:
        """Copy the inputs' shapes to the dims, and have `main` check them and add the outputs' shapes."""
        f.return_if(is_null(inputs), c_int(Status.ERROR_NULL))
        handle = Handle(address)
        words = dims_of(handle, self._manifest)
        word = f.register(constant(dims.FIRST_SIZE))
        for number in f.loop(self._input_count):
            buffer, tensor = self._input(inputs, number)
            wrong_shape = cast(SizeStatus.ERROR_SHAPE.value - number, INT32)
            rank = f.let(tensor.rank.load())
            f.return_if(~equal(buffer.rank.load(), rank), wrong_shape)
            for axis in f.loop(rank):
                given = f.let((buffer.shape + axis).load())
                declared = f.let((Pointer(tensor.shape.load(), INDEX) + axis).load())
                f.return_if((given < 0) | ~(equal(declared, OPEN) | equal(declared, given)), wrong_shape)
                f.store(words + word, given)
                f.assign(word, word + 1)

        f.store(words + dims.ONLY_SIZES, constant(1))
        status = self._call_main(f, handle, NULL)
        f.store(words + dims.ONLY_SIZES, constant(0))
        f.return_if(equal(status, OK), c_int(Status.OK))
        f.return_if(status > dims.FIRST_UNMET, c_int(SizeStatus.ERROR_TOO_LARGE))
        first_unmet = SizeStatus.ERROR_SHAPE - self._input_count
        f.return_(cast(status - dims.FIRST_UNMET + first_unmet, INT32))

    def _measure_outputs(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        f.return_if(is_null(outputs), c_int(Status.ERROR_NULL))
        return_if_failed(f, f.call(self._check, address, inputs))
        words = dims_of(Handle(address), self._manifest)
        word = f.register(constant(dims.FIRST_SIZE + sum(len(tensor.shape) for _, tensor in self._manifest.inputs)))
        for number in f.loop(self._output_count):
            buffer, tensor = self._output(outputs, number)
            f.store(buffer.rank, tensor.rank.load())
            for axis in f.loop(f.let(tensor.rank.load())):
                f.store(buffer.shape + axis, (words + word).load())
                f.assign(word, word + 1)
            f.store(buffer.size, _bytes_of(f, buffer.shape, tensor))
        f.return_(c_int(Status.OK))

    def _bind_buffers(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        slots = Handle(address).buffers

        def bind(slot: Pointer, buffer: _InputBuffer | _OutputBuffer, tensor: TensorDescription) -> None:
            sizes = (buffer.size.load(), tensor.element_bytes.load())
            return_if_failed(f, f.call(bind_buffer, slot, buffer.data.load(), *sizes))

        for number in f.loop(self._input_count):
            given, tensor = self._input(inputs, number)
            f.return_if(~equal(given.size.load(), _bytes_of(f, given.shape, tensor)), c_int(SizeStatus.ERROR_BYTES))
            bind(slots + number, given, tensor)
        for number in f.loop(self._output_count):
            output, tensor = self._output(outputs, number)
            capacity = f.let(output.capacity.load())
            f.return_if((capacity >= 0) & (capacity < output.size.load()), c_int(SizeStatus.ERROR_CAPACITY))
            bind(slots + self._input_count + number, output, tensor)
        f.return_(c_int(Status.OK))


def _bytes_of(f: SystemBuilder, shape: Pointer, tensor: TensorDescription) -> Expr:
    """Return the bytes of a tensor whose shape `main` has accepted, so that they cannot overflow."""
    nbytes = f.register(tensor.element_bytes.load())
    for axis in f.loop(f.let(tensor.rank.load())):
        f.assign(nbytes, nbytes * (shape + axis).load())
    return nbytes
