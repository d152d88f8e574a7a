"""What code is generated for, and what it is measured on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from msgspec import Struct

from strop.errors import InputError
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, UINT8, DType
from strop.targets.dots import DOTS, Dot
from strop.targets.features import ARCHITECTURES, X86_64_V2, X86_64_V3, X86_64_V4, Feature
from strop.targets.gpu import LANGUAGES, Gpu

KIB = 1 << 10
MIB = 1 << 20


class Device(Struct, frozen=True):
    """What a trial ran on. Times can be compared only within one device.

    target: The instruction set. It has extensions, as in `avx512-vnni`, only for products of integers or of narrow
        floats, because they make no other task faster.
    """

    processor: str
    target: str
    threads: int

    def __str__(self) -> str:
        if self.target in LANGUAGES:
            return f"{self.processor}, {self.target}"
        return f"{self.processor}, {self.target}, {self.threads} {'thread' if self.threads == 1 else 'threads'}"


@dataclass(frozen=True)
class Target:
    """An architecture, the features that code may use, and an operating system. Make one with `Target.of`.

    The caches are those of the device if it is known, or else typical ones. They only guide the choice of a schedule.
    """

    name: str  # as stored in records and files
    architecture: str  # a key of `ARCHITECTURES`
    features: frozenset[str]  # by LLVM's names
    lanes: int  # float32 values in a vector register
    registers: int  # vector registers
    system: str = "linux"
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    l3_bytes: int = 16 * MIB
    has_far_cache: bool = False  # as in servers, whose last cache is slow to answer, so it must be asked early
    needs_one_stream: bool = False  # to read memory at full rate, as AMD's processors do; this too only guides choices
    has_spare_adders: bool = False  # that add vectors beside those that multiply, as in AMD's; likewise
    # Further features, which only some kernels use. The code of all other kernels is the same with and without them.
    extensions: frozenset[str] = frozenset()
    gpu: Gpu | None = None  # its limits, for the GPU back end and its templates

    @staticmethod
    def of(name: str, architecture: str, features: Iterable[str] = ()) -> "Target":
        """Return the target with these features. Its vector registers follow from them."""
        features = frozenset(features)
        rows = _rows(architecture, features)
        lanes = max(row.vector_bits for row in rows) // FLOAT32.bits
        return Target(name, architecture, features, lanes, max(row.registers for row in rows))

    def with_features(self, name: str, *features: str) -> "Target":
        """Return a target with a new name, more features, and this one's system and caches."""
        wider = Target.of(name, self.architecture, self.features.union(features))
        return replace(self, name=name, features=wider.features, lanes=wider.lanes, registers=wider.registers)

    @property
    def full_name(self) -> str:
        """The name that also tells its extensions, as `avx512-vnni` does: that of the least row that has them."""
        if not self.extensions:
            return self.name
        rows = reversed(EXTENSIONS.get(self.name, {}).items())
        suffix = next((suffix for suffix, row in rows if self.extensions <= row), "-".join(sorted(self.extensions)))
        return f"{self.name}-{suffix}"

    @property
    def integer_name(self) -> str:
        """The full name without the extensions for floats. Targets that share it have the same code for integers."""
        table = ARCHITECTURES[self.architecture].features
        kept = frozenset(name for name in self.extensions if not table[name].is_for_floats)
        return replace(self, extensions=kept).full_name

    def covers(self, other: "Target") -> bool:
        """Whether code for the other target counts as code for this one, whatever their systems."""
        return other.name == self.name and other.extensions <= self.extensions

    # What LLVM is told

    @property
    def triple(self) -> str:
        if self.system == "darwin":
            return f"{self.architecture.replace('aarch64', 'arm64')}-apple-macosx11.0"
        if self.system == "windows":  # the same convention as Microsoft's, with no symbols of its compiler's library
            return f"{self.architecture}-w64-windows-gnu"
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def cpu(self) -> str:
        """The most capable of the architecture's generic processors whose features it has."""
        cpus = ARCHITECTURES[self.architecture].cpus
        return next(name for name in reversed(list(cpus)) if cpus[name] <= self.features)

    def llvm_features(self, used: Iterable[str] = ()) -> str:
        """Return the features that `cpu` does not imply, with those that a kernel has `used`: "+dotprod,+i8mm"."""
        implied = ARCHITECTURES[self.architecture].cpus[self.cpu]
        return ",".join(f"+{feature}" for feature in sorted(self.features.union(used) - implied))

    # Its instructions

    @property
    def required(self) -> tuple[str, ...]:
        """`features`, under the name that users' templates first knew."""
        return tuple(sorted(self.features))

    @property
    def has_rounding(self) -> bool:
        """Whether it has instructions for floor, ceil and round."""
        return any(row.has_rounding for row in _rows(self.architecture, self.features))

    @property
    def has_memory_operands(self) -> bool:
        """Whether arithmetic can read from memory, with no register to load into."""
        return ARCHITECTURES[self.architecture].has_memory_operands

    @property
    def has_fma(self) -> bool:
        """Whether a float32 multiply-add is one instruction."""
        return self.dot(FLOAT32).name == "fma"

    @property
    def has_lane_fma(self) -> bool:
        """Whether a float32 multiply-add can take one factor from any lane of a register."""
        return self.dot(FLOAT32).by_lane

    def widens(self, dtype: DType) -> bool:
        """Whether it can convert a float of 16 bits to float32 about as fast as it loads one."""
        return dtype == BFLOAT16 or any(row.widens_float16 for row in _rows(self.architecture, self.features))

    @property
    def register_bits(self) -> int:
        """The width of the vectors that its instructions take."""
        return max(row.vector_bits for row in _rows(self.architecture, self.features))

    def lanes_of(self, dtype: DType) -> int:
        """Return how many elements of a type a vector register holds."""
        return self.lanes * FLOAT32.bits // dtype.bits

    def dot(self, left: DType, right: DType | None = None, accumulator: DType | None = None) -> Dot:
        """Return the best instruction for products of these types, or of two operands of type `left`."""
        right = right or left
        for dot in self._dots(left, right):
            if not dot.rows and accumulator in (None, dot.accumulator):
                return dot
        raise TypeError(f"{self.name} has no dot instruction for {left} and {right}")

    @property
    def code_dot(self) -> Dot:
        """The best instruction for the codes of packed weights, as its `left` operand, and signed bytes.

        It needs neither converted, since codes of 4 bits are the same in both types of byte. Its sums may be narrow.
        """
        for dot in (*self._dots(UINT8, INT8), *self._dots(INT8, INT8)):
            is_plain = dot.inputs_as is None and not dot.rows and dot.rows_at_once == 1
            if is_plain and dot.architecture:
                return dot
        return self.dot(UINT8, INT8)

    def matrix_dot(self, left: DType, right: DType) -> Dot | None:
        """Return its matrix unit's instruction for products of these types, if it has one."""
        return next((dot for dot in self._dots(left, right) if dot.rows), None)

    @property
    def integer_dots(self) -> list[Dot]:
        """The instructions that its kernels use for integers, the fastest first."""
        rows = [self.matrix_dot(UINT8, INT8), self.code_dot, self.dot(UINT8, INT8), self.dot(INT16, INT16)]
        return list({dot.name: dot for dot in rows if dot}.values())

    @property
    def narrow_float_dots(self) -> list[Dot]:
        """Its own instructions for floats of 16 bits. Most targets have none."""
        rows = (self.dot(dtype) for dtype in (BFLOAT16, FLOAT16))
        return [dot for dot in rows if dot.architecture]

    def _dots(self, left: DType, right: DType) -> Iterator[Dot]:
        for dot in DOTS:
            takes_types = dot.left == left and dot.right == right
            has_features = dot.needs <= self.features | self.extensions
            if takes_types and dot.architecture in (None, self.architecture) and has_features:
                yield dot

    # Its devices

    @property
    def cold_bytes(self) -> int:
        """Reading this much leaves nothing of what was read before in the cache."""
        return min(max(3 * self.l3_bytes, 16 * MIB), 256 * MIB)

    @property
    def most_group_threads(self) -> int:
        """The threads that a work-group may have; 0 if there are no work-groups."""
        return 0

    @property
    def own_device(self) -> Device | None:
        """The one device that it was read from, or None for an instruction set that many devices share."""
        return None

    def threads_used(self, threads: int) -> int:
        """Return how many of the host's threads a run uses, if it may use that many."""
        return threads


@dataclass(frozen=True)
class GpuTarget(Target):
    """One GPU, through the interface that `name` gives: `opencl`, `vulkan` or `metal`."""

    gpu: Gpu = field(kw_only=True)

    @staticmethod
    def on(api: str, gpu: Gpu, system: str) -> "GpuTarget":
        usual = Target.of(api, "gpu")
        lanes = max(usual.lanes, gpu.vector_lanes)
        return GpuTarget(api, "gpu", usual.features, lanes, usual.registers, system, l3_bytes=4 * MIB, gpu=gpu)

    @property
    def most_group_threads(self) -> int:
        return self.gpu.most_threads

    @property
    def own_device(self) -> Device:
        return Device(self.gpu.name, self.name, 1)

    def threads_used(self, threads: int) -> int:
        return 1


def _rows(architecture: str, features: Iterable[str]) -> list[Feature]:
    table = ARCHITECTURES[architecture]
    return [table.baseline, *(table.features[name] for name in features)]


# Within an architecture, the most capable comes first: `native` is the first that a machine runs.
TARGETS = {
    target.name: target
    for target in (
        replace(Target.of("avx512", "x86_64", X86_64_V4), l2_bytes=MIB, has_far_cache=True),
        Target.of("avx2", "x86_64", X86_64_V3),
        Target.of("sse4", "x86_64", X86_64_V2),
        Target.of("sse2", "x86_64"),
        replace(Target.of("neon", "aarch64"), l1_bytes=64 * KIB),
    )
}

# What may follow a target's name, as in `avx512-vnni`, and the extensions that it brings. The most capable comes first.
EXTENSIONS = {
    "avx512": {
        "amx": frozenset({"avx512vnni", "avx512vbmi", "avx512bf16", "amx-tile", "amx-int8"}),
        "bf16": frozenset({"avx512vnni", "avx512vbmi", "avx512bf16"}),
        "vbmi": frozenset({"avx512vnni", "avx512vbmi"}),
        "vnni": frozenset({"avx512vnni"}),
    },
    "avx2": {"vnni": frozenset({"avxvnni"})},
    "neon": {
        "bf16": frozenset({"dotprod", "fullfp16", "i8mm", "bf16"}),
        "i8mm": frozenset({"dotprod", "i8mm"}),
        "fp16": frozenset({"dotprod", "fullfp16"}),
        "dotprod": frozenset({"dotprod"}),
    },
}

# The full name of every target, in the order of `TARGETS`.
FULL_NAMES = tuple(
    full_name for name in TARGETS for full_name in (*(f"{name}-{x}" for x in EXTENSIONS.get(name, {})), name)
)


def no_such_platform(name: str) -> InputError:
    return InputError(
        f"Strop has no target for {name}. It has x86-64 and AArch64 on Linux and macOS, and x86-64 on Windows."
    )


def target_named(full_name: str, system: str = "linux") -> Target:
    """Return the target for one of `FULL_NAMES`."""
    name, _, suffix = full_name.partition("-")
    extensions = EXTENSIONS[name][suffix] if suffix else frozenset()
    return replace(TARGETS[name], system=system, extensions=extensions)
