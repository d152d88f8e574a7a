"""The test of whether a processor runs a target's code."""

from collections import defaultdict

from strop.export.objects import ObjectFile, SectionKind, defining
from strop.ir.dtypes import BOOL, UINT32
from strop.ir.expr import FALSE, TRUE, Expr, apply, constant, equal
from strop.ir.functions import FunctionBuilder, Routine
from strop.targets import Target

_EAX = 0
_EBX = 1
_ECX = 2
_EXTENDED = 0x80000000
# By cpuid's leaf and register, the bit of each feature.
_FEATURES = {
    (1, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"osxsave": 27, "avx": 28, "f16c": 29},
    (7, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (_EXTENDED + 1, _ECX): {"sahf": 0, "lzcnt": 5},
}
_BITS = {name: (place, bit) for place, bits in _FEATURES.items() for name, bit in bits.items()}
# The registers that the operating system must save.
_AVX_STATE = 0x06
_AVX512_STATE = 0xE0

# llvmlite assembles for its own machine only, so these two come as machine code.
_CPUID = (  # uint32_t (uint32_t leaf, uint64_t register)
    "53"  # push rbx
    "89f8 31c9 0fa2"  # mov eax, edi; xor ecx, ecx; cpuid
    "83fe01 0f44c3 0f47c1"  # cmp esi, 1; cmove eax, ebx; cmova eax, ecx
    "5b c3"  # pop rbx; ret
)
_SAVED_STATE = "31c9 0f01d0 c3"  # xor ecx, ecx; xgetbv; ret


def probes(target: Target) -> list[ObjectFile]:
    """Return the functions that `is_supported` calls."""
    codes = {"strop_cpuid": _CPUID, "strop_saved_state": _SAVED_STATE} if target.architecture == "x86_64" else {}
    return [defining(name, SectionKind.CODE, 16, bytes.fromhex(code)) for name, code in codes.items()]


def is_supported(target: Target) -> Routine:
    """Return a function that tells whether the processor and the operating system can run the target's code."""

    def write(f: FunctionBuilder) -> None:
        def cpuid(leaf: int, register: int) -> Expr:
            return f.call_external("strop_cpuid", UINT32, constant(leaf, UINT32), register)

        def require_bits(answer: Expr, mask: int) -> None:
            f.return_if(~equal(apply("and", answer, mask), mask), FALSE)

        # Each question is asked only once the earlier answers have shown that it may be.
        for (leaf, register), mask in sorted(_feature_masks(target).items()):
            highest_leaf = cpuid(leaf & _EXTENDED, _EAX)
            f.return_if(highest_leaf < leaf, FALSE)
            require_bits(cpuid(leaf, register), mask)
        if "avx" in target.required:
            # macOS turns AVX-512's state on at a thread's first use of it.
            is_wide = "avx512f" in target.required and target.system != "darwin"
            state = _AVX_STATE | _AVX512_STATE if is_wide else _AVX_STATE
            require_bits(f.call_external("strop_saved_state", UINT32), state)
        f.return_(TRUE)

    return Routine("is_supported", (), BOOL, write)


def _feature_masks(target: Target) -> dict[tuple[int, int], int]:
    """Return the bits that cpuid must show, by leaf and register."""
    features = list(target.required)
    if "avx" in features:
        features.append("osxsave")
    masks: dict[tuple[int, int], int] = defaultdict(int)
    for feature in features:
        place, bit = _BITS[feature]
        masks[place] |= 1 << bit
    return masks
