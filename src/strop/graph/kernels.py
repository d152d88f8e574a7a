"""A model as kernels that read and write memory."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Literal, NamedTuple

from numpy.lib.stride_tricks import as_strided

from strop.graph.caches import Cache
from strop.graph.courses import Course
from strop.graph.flow import STRAIGHT, Flow
from strop.graph.graph import Constant
from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.graph.task import Operand, Variant, header_elements
from strop.ir.loops import Array
from strop.ir.sizes import Dim, value_of
from strop.ir.tensor import TensorType
from strop.system.memory import release_pages


class Overlay(NamedTuple):
    """Says that in some runs, an activation lies in the buffer of an output and needs no memory of its own."""

    output: int
    is_there: Dim  # 1 in those runs, and 0 in the others


@dataclass(frozen=True, eq=False)
class Storage:
    """One block of memory. A variable (see `graph.flow`) is none of its own: it has the address of another."""

    role: Literal["input", "output", "constant", "activation", "variable"]
    type: TensorType
    number: int = 0  # of the model's input or output, or of the variable
    constant: Constant | None = field(default=None, repr=False)
    has_header: bool = False  # see `Operand.header`
    overlay: Overlay | None = None

    @property
    def first_element(self) -> Dim:
        return header_elements(self.type) if self.has_header else 0

    @property
    def nbytes(self) -> Dim:
        nbytes = self.type.dtype.nbytes(self.first_element + self.type.size)
        return nbytes * (1 - self.overlay.is_there) if self.overlay else nbytes

    @contextmanager
    def contents(self) -> Iterator[Array]:
        """Yield a constant's elements, flat and row-major. They may take memory only inside the `with` block."""
        assert self.constant is not None
        array = self.constant.array
        yield array.ravel()
        release_pages(array)


@dataclass(frozen=True)
class Placement:
    """Where a value lives."""

    storage: Storage
    operand: Operand
    offset: Dim = 0  # elements

    def view(self, contents: Array) -> Array:
        """Return the value, among its storage's contents."""
        flat = contents[self.offset :]
        strides = [stride * flat.itemsize for stride in self.operand.strides]
        return as_strided(flat, self.operand.shape, strides, writeable=False)


@dataclass(frozen=True)
class Kernel:
    """Fused nodes that run as one piece, and the memory that they read and write.

    Open sizes are in the model's symbols in the placements, and in the kernel's own in the variant.
    """

    name: str  # unique in its model
    nodes: tuple[str, ...]
    variant: Variant
    inputs: tuple[Placement, ...]
    output: Placement
    symbols: tuple[Dim, ...] = ()  # what each of the variant's symbols stands for
    segment: int = 0

    def symbol_values(self, request: SymbolValues) -> SymbolValues:
        """Return the values of the variant's symbols, given those of the model's."""
        return tuple(value_of(meaning, request) for meaning in self.symbols)


@dataclass(frozen=True)
class Joint:
    """One kernel that can take the place of `count` neighbours."""

    first: int
    count: int
    kernel: Kernel

    @property
    def members(self) -> slice:
        return slice(self.first, self.first + self.count)


@dataclass(frozen=True)
class KernelGraph:
    """A whole model after fusion and layout: what the compiler builds and links."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    kernels: tuple[Kernel, ...]  # in the order in which they run
    checks: tuple[str, ...] = ()  # the messages of bools that are numbered after the outputs
    joints: tuple[Joint, ...] = ()  # a plan may choose any of them
    sizes: OpenSizes = OpenSizes()
    expected: tuple[Course, ...] = ()  # of some requests, all equally likely, to choose schedules for
    flow: Flow = STRAIGHT
    held: tuple[Placement, ...] = ()  # the tensors that the flow's steps name
    variables: int = 0  # how many the flow has
    caches: tuple[Cache, ...] = ()

    def joined(self, chosen: Container[Variant]) -> "KernelGraph":
        kernels = list(self.kernels)
        for joint in reversed(self.joints):
            if joint.kernel.variant in chosen:
                kernels[joint.members] = [joint.kernel]
        return replace(self, kernels=tuple(kernels), joints=())

    def apart(self, chosen: Container[Variant], seconds: Sequence[float]) -> list[float]:
        """The times of the kernels of `joined(chosen)`, with each joint's shared among its members by their work."""
        times = list(seconds)
        for joint in self.joints:
            if joint.kernel.variant in chosen:
                work = [self._flops[kernel.name] for kernel in self.kernels[joint.members]]
                times[joint.first : joint.first + 1] = [times[joint.first] * part / sum(work) for part in work]
        return times

    @cached_property
    def _flops(self) -> dict[str, int]:
        """The work of each joint kernel's members, by name. If sizes are open, it is that in the largest request."""
        request = max((course.values for course in self.expected), key=sum, default=())
        members = (kernel for joint in self.joints for kernel in self.kernels[joint.members])
        return {k.name: max(k.variant.at(k.symbol_values(request)).task.flops, 1) for k in members}

    @property
    def courses(self) -> tuple[Course, ...]:
        """The expected requests. A model with fixed sizes has one, with no sizes."""
        return self.expected or (Course(()),)

    def calls(self, kernel: Kernel) -> float:
        """Return how often a kernel runs in the mean request."""
        return fmean(course.weight * course.visits[kernel.segment] for course in self.expected) if self.expected else 1

    def joint_variants(self) -> dict[Variant, list[Joint]]:
        uses: dict[Variant, list[Joint]] = {}
        for joint in self.joints:
            uses.setdefault(joint.kernel.variant, []).append(joint)
        return uses

    def variants(self) -> dict[Variant, list[Kernel]]:
        uses: dict[Variant, list[Kernel]] = {}
        for kernel in self.kernels:
            uses.setdefault(kernel.variant, []).append(kernel)
        return uses

    @property
    def constant_bytes(self) -> int:
        storages = {place.storage for kernel in self.kernels for place in kernel.inputs}
        return sum(storage.type.nbytes for storage in storages if storage.role == "constant")
