"""The lists in which C passes tensors with their shapes. `run_sized.h.in` declares their entries."""

from strop.codegen.program import Manifest
from strop.export.calls import TensorDescription, input_descriptions, output_descriptions
from strop.export.interface import max_rank
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import Expr, Index, constant
from strop.ir.functions import Field, FunctionBuilder, Structure, moved
from strop.ir.loops import Pointer


class InputBuffer(Structure):
    data = Field(POINTER)
    size = Field(INDEX)  # in bytes
    rank = Field(INDEX)
    shape = Field(INDEX, 0)  # with room for the highest rank


class OutputBuffer(Structure):
    data = Field(POINTER)
    capacity = Field(INDEX)
    result = Field(POINTER)
    size = Field(INDEX)
    rank = Field(INDEX)
    shape = Field(INDEX, 0)


class BufferLists:
    """Finds an entry of such a list, and the description of its tensor."""

    def __init__(self, manifest: Manifest) -> None:
        self._inputs = input_descriptions(manifest)
        self._outputs = output_descriptions(manifest)
        self.max_rank = max_rank(manifest)
        self.input_bytes = InputBuffer.nbytes + INDEX.nbytes(self.max_rank)
        self.output_bytes = OutputBuffer.nbytes + INDEX.nbytes(self.max_rank)

    def input(self, inputs: Expr, number: Index) -> tuple[InputBuffer, TensorDescription]:
        buffer = InputBuffer(moved(inputs, number * self.input_bytes))
        return buffer, TensorDescription.at(self._inputs, constant(number))

    def output(self, outputs: Expr, number: Index) -> tuple[OutputBuffer, TensorDescription]:
        buffer = OutputBuffer(moved(outputs, number * self.output_bytes))
        return buffer, TensorDescription.at(self._outputs, constant(number))


def bytes_of(f: FunctionBuilder, shape: Pointer, tensor: TensorDescription, first_axis: Index = 0) -> Expr:
    """Return the bytes of a tensor, or of its axes from one on. `main` has accepted its shape, so none overflow."""
    nbytes = f.register(tensor.element_bytes.load())
    for axis in f.loop(f.let(tensor.rank.load()), start=first_axis):
        f.assign(nbytes, nbytes * (shape + axis).load())
    return nbytes


def copy_shape(f: FunctionBuilder, target: Pointer, source: Pointer, tensor: TensorDescription) -> None:
    for axis in f.loop(f.let(tensor.rank.load())):
        f.store(target + axis, (source + axis).load())
