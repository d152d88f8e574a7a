"""A compiled model as data: object code, packed weights, and a manifest that describes them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from strop.graph.caches import Cache
from strop.graph.flow import STRAIGHT, Flow
from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.graph.structured import Structured
from strop.ir.host import CallCycles
from strop.ir.loops import Array
from strop.ir.sizes import Dim, is_open, symbol
from strop.ir.tensor import Shape, TensorType
from strop.targets.gpu import Gpu

# The regions of memory in which a kernel's arguments lie. The model's inputs are followed by its outputs, and those by
# one byte for each check. The regions below 0 are variables: addresses that the host function sets in mid-run.
WEIGHTS = 0
ARENA = 1
FIRST_INPUT = 2


def variable_region(variable: int) -> int:
    return -1 - variable


def variable_of(region: int) -> int:
    return -1 - region


class KernelCall(Struct, frozen=True, omit_defaults=True):
    """One kernel. On a processor, the fields from `stages` to `elements` are emptied once they have become code."""

    name: str
    nodes: tuple[str, ...]
    task: str
    schedule: str
    stages: tuple[tuple[str, Dim], ...] = ()  # each function's symbol, and its number of work items
    rounds: tuple[tuple[str, Dim], ...] = ()  # of each stage that runs more than once, by its symbol
    threads: tuple[tuple[str, int], ...] = ()  # likewise, where its schedule says how many may take part
    cycles: CallCycles = CallCycles()
    private_bytes: Dim = 0  # of scratch, for each thread
    joins_previous: bool = False  # whether it runs in the launch of the call before it, as a sibling
    arguments: tuple[tuple[int, Dim], ...] = ()  # region and byte offset
    # Only for a kernel with open sizes:
    symbols: tuple[Dim, ...] = ()  # the value of each of its own symbols
    elements: tuple[Dim, ...] = ()  # of each input, and of the output
    segment: int = 0


class ChosenAddress(NamedTuple):
    """A variable that gets the address of an output in some runs, and that of an activation in the others."""

    variable: int
    is_output: Dim  # 1 or 0
    output: int
    region: int  # of the activation
    offset: Dim


class SegmentMemory(NamedTuple):
    """What one segment allocates.

    Its sizes are formulas in the model's symbols, and in further symbols that `maxima` numbers and defines. Each of
    those is the greatest of 0 and some dims, which use only earlier symbols. So an offset can be "after these blocks".
    """

    arena_bytes: Dim
    private_bytes: Dim  # of scratch, for each thread
    kept_bytes: Dim = 0  # of the activations that later segments use
    kept_variable: int = 0  # which gets their address
    late_outputs: tuple[tuple[int, Dim], ...] = ()  # the number and the bytes of each that it writes
    presents: tuple[tuple[int, Shape], ...] = ()  # the number and the shape of each output of a cache that it writes
    maxima: tuple[tuple[int, tuple[Dim, ...]], ...] = ()
    chosen: tuple[ChosenAddress, ...] = ()


class HostPlan(NamedTuple):
    """What a host function does besides launching kernels. It is not stored, since that function's code is."""

    memory: tuple[SegmentMemory, ...]  # by segment
    flow: Flow = STRAIGHT
    held: tuple[tuple[int, Dim], ...] = ()  # the region and the byte offset of each tensor that the flow names
    outputs: tuple[TensorType, ...] = ()  # with the settings, which the manifest's types leave out


DeclaredShape: TypeAlias = tuple[int | str | None, ...]  # an open axis has its name, or None


class Accuracy(Struct, frozen=True):
    """The error that a model was allowed, and the precisions that it got.

    tolerance: The tolerance that it was compiled with, as text.
    basis: Who chose the precisions. It is `"tuned"` for the tuner and `"default"` for estimates. It is `"forced"` if
        you chose them and gave no tolerance.
    error: The error that runs showed against float32, by the tolerance's metric. It is `None` if no run was made.
    samples: The number of real requests among those runs. With 0, they were all on noise.
    precisions: The precision of each product that is not in float32, by the name of its node.
    tuned_for: The tolerance that its plan was tuned for, which may be tighter. It is `None` if no tuned plan was used.
    """

    tolerance: str | None
    basis: Literal["tuned", "default", "forced"]
    error: float | None
    samples: int
    precisions: dict[str, str]
    tuned_for: str | None = None


class Signature(Struct, frozen=True, omit_defaults=True):
    """What a program's kernels do not tell of its model, such as where the names that it declares differ."""

    stored_inputs: tuple[str, ...] = ()  # weights that are listed as inputs, and cannot be fed
    spare_inputs: tuple[str, ...] = ()  # cut off by choosing outputs; they may be fed, and are ignored
    outputs: tuple[str, ...] = ()  # as listed, if one is listed twice or if any input or output is structured
    output_shapes: tuple[tuple[str, DeclaredShape], ...] = ()  # as declared, if the model has open sizes
    structured_inputs: tuple[Structured, ...] = ()
    structured_outputs: tuple[Structured, ...] = ()
    is_quantized: bool = False  # then it magnifies rounding, and no two engines agree within the usual budget
    accuracy: Accuracy | None = None  # if it was compiled with a tolerance, or with forced precisions


class Manifest(Struct, frozen=True):
    """Open sizes are formulas in the symbols of `sizes`."""

    target: str
    system: str
    threads: int
    inputs: tuple[tuple[str, TensorType], ...]
    outputs: tuple[tuple[str, TensorType], ...]
    calls: tuple[KernelCall, ...]
    arena_bytes: int  # 0 if sizes are open
    private_bytes: int  # of scratch for each thread; likewise
    checks: tuple[str, ...] = ()  # what is wrong with the inputs, if a run sets that check's byte
    signature: Signature = Signature()
    gpu: Gpu | None = None
    sizes: OpenSizes = OpenSizes()
    expected: tuple[SymbolValues, ...] = ()  # the sizes of some requests that it was compiled for
    segments: int = 1
    is_random: bool = False  # whether it draws random numbers
    extensions: tuple[str, ...] = ()  # the features beyond those of `target` that its kernels use
    caches: tuple[Cache, ...] = ()  # which a run can keep in place
    cut_outputs: tuple[str, ...] = ()  # that get fewer rows if a run sets `last_rows`

    @property
    def is_open(self) -> bool:
        return self.sizes.count > 0

    @property
    def late_outputs(self) -> tuple[int, ...]:
        """The numbers of the outputs whose shapes only the run itself tells."""
        return self.sizes.decided_among(tensor for _, tensor in self.outputs)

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
    host_plan: HostPlan | None = None  # until the back end has completed the program
    weight_sizes: tuple[int, ...] = ()  # the bytes of each weight in the block, in order; none if they are not known

    @property
    def weight_blocks(self) -> tuple[Array, ...]:
        """The arrays that hold the weights. They end a host function's `buffers`, after the inputs and the outputs."""
        return self.borrowed or (self.weights,)
