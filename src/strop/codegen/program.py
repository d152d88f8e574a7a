"""A compiled model as data: object code, packed weights, and a manifest that describes them."""

from dataclasses import dataclass
from typing import TypeAlias

from msgspec import Struct

from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.ir.loops import Array
from strop.ir.sizes import Dim, is_open, symbol
from strop.ir.tensor import TensorType
from strop.targets.gpu import Gpu

# The regions of memory in which a kernel's arguments lie. The model's inputs are followed by its outputs, and those by
# one byte for each check.
WEIGHTS = 0
ARENA = 1
FIRST_INPUT = 2


class KernelCall(Struct, frozen=True, omit_defaults=True):
    """One kernel. On a processor, `stages` and all after it are emptied once the host function is written from them."""

    name: str
    nodes: tuple[str, ...]
    task: str
    schedule: str
    stages: tuple[tuple[str, Dim], ...] = ()  # each function's symbol, and its number of work items
    arguments: tuple[tuple[int, Dim], ...] = ()  # region and byte offset
    # Only for a kernel with open sizes:
    symbols: tuple[Dim, ...] = ()  # the value of each of its own symbols
    elements: tuple[Dim, ...] = ()  # of each input, and of the output


DeclaredShape: TypeAlias = tuple[int | str | None, ...]  # an open axis has its name, or None


class Signature(Struct, frozen=True, omit_defaults=True):
    """Where the names that a model declares differ from those that its program has."""

    stored_inputs: tuple[str, ...] = ()  # weights that are listed as inputs, and cannot be fed
    spare_inputs: tuple[str, ...] = ()  # cut off by choosing outputs; they may be fed, and are ignored
    outputs: tuple[str, ...] = ()  # as listed, if one is listed twice
    output_shapes: tuple[tuple[str, DeclaredShape], ...] = ()  # as declared, if the model has open sizes


class Manifest(Struct, frozen=True):
    """Open sizes are formulas in the symbols of `sizes.axes`, and in further symbols that are numbered after those.

    Each further symbol is the greatest of 0 and the dims in its entry of `maxima`, which use only earlier symbols. So
    an offset in the arena can be "after all of these blocks". Like the calls' arguments, the maxima and an open
    `arena_bytes` or `private_bytes` are dropped once the host function is written.
    """

    target: str
    system: str
    threads: int
    inputs: tuple[tuple[str, TensorType], ...]
    outputs: tuple[tuple[str, TensorType], ...]
    calls: tuple[KernelCall, ...]
    arena_bytes: Dim
    private_bytes: Dim  # of scratch, for each thread
    checks: tuple[str, ...] = ()  # what is wrong with the inputs, if a run sets that check's byte
    signature: Signature = Signature()
    gpu: Gpu | None = None
    sizes: OpenSizes = OpenSizes()
    expected: tuple[SymbolValues, ...] = ()  # the sizes of some requests that it was compiled for
    maxima: tuple[tuple[Dim, ...], ...] = ()

    @property
    def is_open(self) -> bool:
        return bool(self.sizes.axes)

    def input_shapes(self) -> dict[str, DeclaredShape]:
        shapes: dict[str, list[int | str | None]] = {name: list(tensor.shape) for name, tensor in self.inputs}
        for axis in self.sizes.axes:
            shapes[axis.input][axis.axis] = axis.name or None
        return {name: tuple(shape) for name, shape in shapes.items()}

    def output_shapes(self) -> dict[str, DeclaredShape]:
        """Return the shapes that the model declares. Where it declares none, an axis may take an input's name."""
        names = {symbol(number): axis.name or None for number, axis in enumerate(self.sizes.axes)}
        declared = dict(self.signature.output_shapes)
        shapes = {}
        for name, tensor in self.outputs:
            if name in declared and len(declared[name]) == len(tensor.shape):
                shapes[name] = declared[name]
            else:
                shapes[name] = tuple(names.get(dim) if is_open(dim) else dim for dim in tensor.shape)
        return shapes


@dataclass(frozen=True)
class Program:
    manifest: Manifest
    objects: tuple[bytes, ...]  # the thread pool, the host function, and each distinct kernel; for a GPU, kernels' text
    weights: Array  # bytes, aligned
    borrowed: tuple[Array, ...] = ()  # weights that lie outside that block, so that the program cannot be saved

    @property
    def weight_blocks(self) -> tuple[Array, ...]:
        """The arrays that hold the weights. They end a host function's `buffers`, after the inputs and the outputs."""
        return self.borrowed or (self.weights,)
