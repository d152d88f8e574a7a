"""What code is generated for, and what it is measured on."""

from dataclasses import dataclass

from msgspec import Struct

from strop.ir.dtypes import FLOAT32, DType
from strop.targets.dots import DOTS, Dot
from strop.targets.gpu import LANGUAGES, Gpu

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Target:
    """An instruction set. The rest describes a typical core of its kind and feeds estimates only."""

    name: str
    architecture: str
    cpu: str  # LLVM's name for the oldest processor that runs the code
    required: tuple[str, ...]  # LLVM's names of the features that the code may use
    lanes: int  # float32 values in a vector register
    registers: int
    has_fma: bool = True
    system: str = "linux"
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    l3_bytes: int = 16 * MIB
    has_rounding: bool = True  # instructions for floor, ceil and round
    has_memory_operands: bool = True  # arithmetic can read from memory, with no register to load into
    has_lane_fma: bool = False  # a multiply-add can take one factor from any lane of a register
    has_far_cache: bool = False  # as in servers, whose last cache is slow to answer, so it must be asked early
    gpu: Gpu | None = None  # then `lanes` is the widest vector worth trying, and the other facts do not apply

    @property
    def cold_bytes(self) -> int:
        """Reading this much leaves nothing of what was read before in the cache."""
        return min(max(3 * self.l3_bytes, 16 * MIB), 256 * MIB)

    @property
    def most_group_threads(self) -> int:
        """The threads that a work-group may have; 0 if there are no work-groups."""
        return self.gpu.most_threads if self.gpu else 0

    def threads_used(self, threads: int) -> int:
        """Return how many of the host's threads a run uses, if it may use that many."""
        return 1 if self.gpu else threads

    @property
    def triple(self) -> str:
        if self.system == "darwin":
            return f"{self.architecture.replace('aarch64', 'arm64')}-apple-macosx11.0"
        return f"{self.architecture}-unknown-linux-gnu"

    def lanes_of(self, dtype: DType) -> int:
        """Return how many elements of a type a vector register holds."""
        return self.lanes * FLOAT32.bits // dtype.bits

    def dot(self, left: DType, right: DType | None = None) -> Dot:
        """Return the best instruction for products of these types, or of two operands of type `left`."""
        right = right or left
        for dot in DOTS:
            takes_types = dot.left == left and dot.right == right
            if takes_types and dot.architecture in (None, self.architecture) and dot.needs.issubset(self.required):
                return dot
        raise TypeError(f"{self.name} has no dot instruction for {left} and {right}")


_V2 = ("cx16", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

# Within an architecture, the most capable comes first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", "x86_64", "x86-64-v4", _V4, lanes=16, registers=32, l2_bytes=MIB, has_far_cache=True),
        Target("avx2", "x86_64", "x86-64-v3", _V3, lanes=8, registers=16),
        Target("sse4", "x86_64", "x86-64-v2", _V2, lanes=4, registers=16, has_fma=False),
        Target("sse2", "x86_64", "x86-64", (), lanes=4, registers=16, has_fma=False, has_rounding=False),
        Target(
            "neon",
            "aarch64",
            "generic",
            (),
            lanes=4,
            registers=32,
            l1_bytes=64 * KIB,
            has_memory_operands=False,
            has_lane_fma=True,
        ),
    )
}


class Device(Struct, frozen=True):
    """Timings compare only within one device."""

    processor: str
    target: str
    threads: int

    def __str__(self) -> str:
        if self.target in LANGUAGES:
            return f"{self.processor}, {self.target}"
        return f"{self.processor}, {self.target}, {self.threads} thread{'s' * (self.threads != 1)}"
