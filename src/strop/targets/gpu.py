"""What a GPU reports of itself."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from strop.ir.dtypes import FLOAT32, FLOAT64, DType

Language: TypeAlias = Literal["opencl", "wgsl"]

LANGUAGES: dict[str, Language] = {"opencl": "opencl", "vulkan": "wgsl", "metal": "wgsl"}  # by target
BINDING_ALIGNMENT = 256  # bytes; the most that a WebGPU device may ask of the start of a binding


@dataclass(frozen=True)
class Gpu:
    """The defaults are what every device with that API offers."""

    language: Language
    name: str = ""
    number: int = 0  # among the API's devices on this machine
    is_cpu: bool = False  # a processor behind a GPU's interface
    units: int = 16  # that run work-groups side by side
    vector_lanes: int = 1  # float32 values that one instruction of one thread works on
    most_threads: int = 256  # in a work-group
    local_bytes: int = 16 << 10
    most_arguments: int = 8
    argument_bytes: int = 128 << 20  # of one tensor
    buffer_bytes: int = 256 << 20
    most_turns: int | None = None  # of all the loops of one thread, after which the driver silently leaves them
    has_float64: bool = False

    @property
    def description(self) -> str:
        return f"{self.name} (software, on the processor)" if self.is_cpu else self.name

    @property
    def widest_float(self) -> DType:
        return FLOAT64 if self.has_float64 else FLOAT32
