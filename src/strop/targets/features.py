"""Architectures, and the features that a processor may have beyond the oldest of its architecture.

A feature is one row here, under LLVM's name for it. The row says what it adds to the vector registers, and how a
processor shows that it has it. C libraries and the device agent both test for features by these rows. If the feature
brings a dot instruction, that is a row of `dots.DOTS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

EAX, EBX, ECX, EDX = range(4)
EXTENDED_LEAVES = 0x80000000  # the first of `cpuid`'s second range

# Bits of x86's XCR0 register, which tell what the operating system saves when it switches threads.
AVX_STATE = 0x06
AVX512_STATE = 0xE0
_TILE_STATE = 0x60000


class CpuidWord(NamedTuple):
    """One of the four registers in which x86's `cpuid` instruction answers a question."""

    leaf: int
    subleaf: int
    register: int


@dataclass(frozen=True, kw_only=True)
class Feature:
    vector_bits: int = 0  # if it widens the vector registers
    registers: int = 0  # if it adds some
    has_rounding: bool = False  # whether it brings instructions for floor, ceil and round
    widens_float16: bool = False  # whether it brings one that converts float16 to float32, and one for the reverse
    is_for_floats: bool = False  # whether it only computes with floats of 16 bits, so that no integer kernel uses it


@dataclass(frozen=True)
class X86Feature(Feature):
    word: CpuidWord
    bit: int
    state: int = 0  # the bits of XCR0 that must be set too


@dataclass(frozen=True)
class ArmFeature(Feature):
    """On AArch64, programs ask the operating system."""

    hwcap: int  # on Linux, the argument of `getauxval`...
    bit: int  # ...and the bit of its result
    sysctl: str  # on macOS, a setting that is 1


_BASIC = CpuidWord(1, 0, ECX)
_EXTENDED = CpuidWord(EXTENDED_LEAVES + 1, 0, ECX)
_LEAF_7 = CpuidWord(7, 0, EBX)
_AVX512 = AVX_STATE | AVX512_STATE
_AT_HWCAP = 16
_AT_HWCAP2 = 26

OSXSAVE = X86Feature(_BASIC, 27)  # without it, reading XCR0 crashes
X86_FEATURES = {
    "cx16": X86Feature(_BASIC, 13),
    "popcnt": X86Feature(_BASIC, 23),
    "sse3": X86Feature(_BASIC, 0),
    "ssse3": X86Feature(_BASIC, 9),
    "sse4.1": X86Feature(_BASIC, 19, has_rounding=True),
    "sse4.2": X86Feature(_BASIC, 20),
    "avx": X86Feature(_BASIC, 28, AVX_STATE),
    "avx2": X86Feature(_LEAF_7, 5, AVX_STATE, vector_bits=256),  # AVX alone has no wide integer arithmetic
    "bmi": X86Feature(_LEAF_7, 3),
    "bmi2": X86Feature(_LEAF_7, 8),
    "f16c": X86Feature(_BASIC, 29, AVX_STATE, widens_float16=True),
    "fma": X86Feature(_BASIC, 12, AVX_STATE),
    "lzcnt": X86Feature(_EXTENDED, 5),
    "movbe": X86Feature(_BASIC, 22),
    "avx512f": X86Feature(_LEAF_7, 16, _AVX512, vector_bits=512, registers=32),
    "avx512bw": X86Feature(_LEAF_7, 30, _AVX512),
    "avx512cd": X86Feature(_LEAF_7, 28, _AVX512),
    "avx512dq": X86Feature(_LEAF_7, 17, _AVX512),
    "avx512vl": X86Feature(_LEAF_7, 31, _AVX512),
    "avx512vbmi": X86Feature(CpuidWord(7, 0, ECX), 1, _AVX512),
    "avx512vnni": X86Feature(CpuidWord(7, 0, ECX), 11, _AVX512),
    "avx512bf16": X86Feature(CpuidWord(7, 1, EAX), 5, _AVX512, is_for_floats=True),
    "avxvnni": X86Feature(CpuidWord(7, 1, EAX), 4, AVX_STATE),
    # A process must also ask before it uses these two: see `system.host.request_matrix_unit`.
    "amx-tile": X86Feature(CpuidWord(7, 0, EDX), 24, _TILE_STATE),
    "amx-int8": X86Feature(CpuidWord(7, 0, EDX), 25, _TILE_STATE),
}
ARM_FEATURES = {
    "dotprod": ArmFeature(_AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ArmFeature(_AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    "fullfp16": ArmFeature(_AT_HWCAP, 10, "hw.optional.arm.FEAT_FP16", is_for_floats=True),
    "bf16": ArmFeature(_AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16", is_for_floats=True),
}

MATRIX_FEATURES = frozenset(name for name, feature in X86_FEATURES.items() if feature.state == _TILE_STATE)
X86_64_V2 = frozenset({"cx16", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"})
X86_64_V3 = X86_64_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
X86_64_V4 = X86_64_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@dataclass(frozen=True)
class Architecture:
    baseline: Feature  # what every processor of it has
    features: Mapping[str, Feature]  # what some have
    cpus: Mapping[str, frozenset[str]]  # the processors that LLVM is asked to compile for, the oldest first
    has_memory_operands: bool  # whether arithmetic can read from memory, with no register to load into


ARCHITECTURES = {
    "x86_64": Architecture(
        Feature(vector_bits=128, registers=16),
        X86_FEATURES,
        {"x86-64": frozenset(), "x86-64-v2": X86_64_V2, "x86-64-v3": X86_64_V3, "x86-64-v4": X86_64_V4},
        has_memory_operands=True,
    ),
    "aarch64": Architecture(
        Feature(vector_bits=128, registers=32, has_rounding=True, widens_float16=True),
        ARM_FEATURES,
        {"generic": frozenset()},
        has_memory_operands=False,
    ),
    # A driver hides the real instructions. These are the widest vectors and the most registers worth trying.
    "gpu": Architecture(
        Feature(vector_bits=128, registers=64, has_rounding=True), {}, {"": frozenset()}, has_memory_operands=True
    ),
}
