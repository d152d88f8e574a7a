"""A compiled model as data: object code, packed weights, and a manifest that describes them."""

from dataclasses import dataclass

from msgspec import Struct

from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.targets.gpu import Gpu

# The regions of memory in which a kernel's arguments lie. The model's inputs are followed by its outputs, and those by
# one byte for each check.
WEIGHTS = 0
ARENA = 1
FIRST_INPUT = 2


class KernelCall(Struct, frozen=True, omit_defaults=True):
    """One kernel. On a processor, `stages` and `arguments` are emptied once the host function is written from them."""

    name: str
    nodes: tuple[str, ...]
    task: str
    schedule: str
    stages: tuple[tuple[str, int], ...] = ()  # each function's symbol, and its number of work items
    arguments: tuple[tuple[int, int], ...] = ()  # region and byte offset


class Signature(Struct, frozen=True, omit_defaults=True):
    """Where the names that a model declares differ from those that its program has."""

    stored_inputs: tuple[str, ...] = ()  # weights that are listed as inputs, and cannot be fed
    spare_inputs: tuple[str, ...] = ()  # cut off by choosing outputs; they may be fed, and are ignored
    outputs: tuple[str, ...] = ()  # as listed, if one is listed twice


class Manifest(Struct, frozen=True):
    target: str
    system: str
    threads: int
    inputs: tuple[tuple[str, TensorType], ...]
    outputs: tuple[tuple[str, TensorType], ...]
    calls: tuple[KernelCall, ...]
    arena_bytes: int
    private_bytes: int  # of scratch, for each thread
    checks: tuple[str, ...] = ()  # what is wrong with the inputs, if a run sets that check's byte
    signature: Signature = Signature()
    gpu: Gpu | None = None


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
