"""A model as kernels that read and write memory."""

from dataclasses import dataclass, field
from typing import Literal

from numpy.lib.stride_tricks import as_strided

from strop.graph.task import Operand, Variant
from strop.ir.loops import Array
from strop.ir.tensor import TensorType


@dataclass(frozen=True, eq=False)
class Storage:
    """One block of memory."""

    role: Literal["input", "output", "constant", "activation"]
    type: TensorType
    number: int = 0  # of the model's input or output
    array: Array | None = field(default=None, repr=False)  # a constant's row-major contents


@dataclass(frozen=True)
class Placement:
    """Where a value lives."""

    storage: Storage
    operand: Operand
    offset: int = 0  # elements

    @property
    def array(self) -> Array:
        assert self.storage.array is not None
        flat = self.storage.array.reshape(-1)[self.offset :]
        strides = [stride * flat.itemsize for stride in self.operand.strides]
        return as_strided(flat, self.operand.shape, strides, writeable=False)


@dataclass(frozen=True)
class Kernel:
    name: str  # unique in its model
    nodes: tuple[str, ...]
    variant: Variant
    inputs: tuple[Placement, ...]
    output: Placement


@dataclass(frozen=True)
class KernelGraph:
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    kernels: tuple[Kernel, ...]  # in the order in which they run
    checks: tuple[str, ...] = ()  # the messages of bools that are numbered after the outputs

    def variants(self) -> dict[Variant, list[Kernel]]:
        uses: dict[Variant, list[Kernel]] = {}
        for kernel in self.kernels:
            uses.setdefault(kernel.variant, []).append(kernel)
        return uses

    @property
    def constant_bytes(self) -> int:
        storages = {place.storage for kernel in self.kernels for place in kernel.inputs}
        return sum(storage.type.nbytes for storage in storages if storage.role == "constant")
