"""The test of whether a processor runs a target's code."""

from collections import defaultdict

from strop.codegen.cpu.objects import ObjectFile, SectionKind, defining
from strop.codegen.cpu.systems.interface import SystemBuilder
from strop.ir.dtypes import BOOL, UINT32
from strop.ir.expr import FALSE, TRUE, Expr, apply, constant, equal
from strop.ir.functions import FunctionBuilder, Routine
from strop.targets import Target
from strop.targets.features import (
    ARCHITECTURES,
    AVX512_STATE,
    EAX,
    EXTENDED_LEAVES,
    MATRIX_FEATURES,
    OSXSAVE,
    ArmFeature,
    CpuidWord,
    X86Feature,
)

# llvmlite assembles for its own machine only, so these come as machine code.
_CPUID = (  # uint32_t (uint32_t leaf, uint32_t subleaf, uint32_t register)
    "53"  # push rbx
    "89f8 89f1 89d6 0fa2"  # mov eax, edi; mov ecx, esi; mov esi, edx; cpuid
    "83fe01 0f44c3"  # cmp esi, 1; cmove eax, ebx
    "83fe02 0f44c1 0f47c2"  # cmp esi, 2; cmove eax, ecx; cmova eax, edx
    "5b c3"  # pop rbx; ret
)
_CPUID_ON_WINDOWS = (  # whose arguments come in other registers
    "4989d9"  # mov r9, rbx
    "89c8 89d1 0fa2"  # mov eax, ecx; mov ecx, edx; cpuid
    "4183f801 0f44c3"  # cmp r8d, 1; cmove eax, ebx
    "4183f802 0f44c1 0f47c2"  # cmp r8d, 2; cmove eax, ecx; cmova eax, edx
    "4c89cb c3"  # mov rbx, r9; ret
)
_SAVED_STATE = "31c9 0f01d0 c3"  # xor ecx, ecx; xgetbv; ret


def probes(target: Target) -> list[ObjectFile]:
    """Return the functions that `is_supported` calls."""
    cpuid = _CPUID_ON_WINDOWS if target.system == "windows" else _CPUID
    codes = {"strop_cpuid": cpuid, "strop_saved_state": _SAVED_STATE} if target.architecture == "x86_64" else {}
    return [defining(name, SectionKind.CODE, 16, bytes.fromhex(code)) for name, code in codes.items()]


def is_supported(target: Target) -> Routine:
    """Return a function that tells whether the processor and the operating system can run the target's code."""

    def write(f: SystemBuilder) -> None:
        table = ARCHITECTURES[target.architecture].features
        names = sorted(target.features | target.extensions)
        features = [table[name] for name in names]
        _require_x86(f, [feature for feature in features if isinstance(feature, X86Feature)], target.system)
        for feature in features:
            if isinstance(feature, ArmFeature):
                f.return_if(~f.has_arm_feature(feature), FALSE)
        f.return_(f.request_matrix_unit() if MATRIX_FEATURES.intersection(names) else TRUE)

    return Routine("is_supported", (), BOOL, write)


def _require_x86(f: FunctionBuilder, features: list[X86Feature], system: str) -> None:
    """Write code that returns false unless the processor has these features."""

    def cpuid(word: CpuidWord) -> Expr:
        return f.call_external("strop_cpuid", UINT32, *(constant(number, UINT32) for number in word))

    def require_bits(answer: Expr, mask: int) -> None:
        f.return_if(~equal(apply("and", answer, mask), mask), FALSE)

    state = 0
    masks: dict[CpuidWord, int] = defaultdict(int)
    for feature in features:
        state |= feature.state
        masks[feature.word] |= 1 << feature.bit
    if state:
        masks[OSXSAVE.word] |= 1 << OSXSAVE.bit
    if system == "darwin":
        state &= ~AVX512_STATE  # macOS turns it on at a thread's first use of AVX-512

    # Each question is asked only once the earlier answers have shown that it may be.
    for word, mask in sorted(masks.items()):
        highest_leaf = cpuid(CpuidWord(word.leaf & EXTENDED_LEAVES, 0, EAX))
        f.return_if(highest_leaf < word.leaf, FALSE)
        require_bits(cpuid(word), mask)
    if state:
        require_bits(f.call_external("strop_saved_state", UINT32), state)
