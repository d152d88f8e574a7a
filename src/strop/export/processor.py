"""The test of whether a processor runs a target's code, as LLVM IR."""

from collections import defaultdict

from strop.export.objects import ObjectFile, SectionKind, defining
from strop.targets import Target

_EAX, _EBX, _ECX = 0, 1, 2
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
_AVX_STATE, _AVX512_STATE = 0x06, 0xE0  # the registers that the operating system must save

# llvmlite assembles for its own machine only, so these two come as machine code.
_CPUID = (  # uint32_t (uint32_t leaf, uint64_t register)
    "53"  # push rbx
    "89f8 31c9 0fa2"  # mov eax, edi; xor ecx, ecx; cpuid
    "83fe01 0f44c3 0f47c1"  # cmp esi, 1; cmove eax, ebx; cmova eax, ecx
    "5b c3"  # pop rbx; ret
)
_SAVED_STATE = "31c9 0f01d0 c3"  # xor ecx, ecx; xgetbv; ret
_DECLARATIONS = ("declare hidden i32 @strop_cpuid(i32, i64)", "declare hidden i32 @strop_saved_state()")


def probes(target: Target) -> list[ObjectFile]:
    """The functions that `support_test` calls."""
    codes = {"strop_cpuid": _CPUID, "strop_saved_state": _SAVED_STATE} if target.architecture == "x86_64" else {}
    return [defining(name, SectionKind.CODE, 16, bytes.fromhex(code)) for name, code in codes.items()]


def support_test(target: Target) -> str:
    """Defines `i1 @is_supported()`. Each question is asked only once the earlier answers have shown that it may be."""
    lines = [*_DECLARATIONS] if target.architecture == "x86_64" else []
    lines.append("define internal i1 @is_supported() nounwind {")
    for at, (call, is_mask, wanted) in enumerate(_questions(target)):
        lines += [
            f"  %answer{at} = call i32 {call}",
            f"  %part{at} = and i32 %answer{at}, {wanted if is_mask else -1}",
            f"  %enough{at} = icmp uge i32 %part{at}, {wanted}",
            f"  br i1 %enough{at}, label %passed{at}, label %lacking",
            f"passed{at}:",
        ]
    return "\n".join([*lines, "  ret i1 true", "lacking:", "  ret i1 false", "}"])


def _questions(target: Target) -> list[tuple[str, bool, int]]:
    """Each is a call, and the bits that its answer must have or else the least that it must be."""
    has_avx = "avx" in target.required
    masks: dict[tuple[int, int], int] = defaultdict(int)
    for feature in (*target.required, *["osxsave"] * has_avx):
        place, bit = _BITS[feature]
        masks[place] |= 1 << bit
    questions = []
    for (leaf, register), mask in sorted(masks.items()):
        questions.append((f"@strop_cpuid(i32 {leaf & _EXTENDED}, i64 {_EAX})", False, leaf))
        questions.append((f"@strop_cpuid(i32 {leaf}, i64 {register})", True, mask))
    if has_avx:
        # macOS turns AVX-512's state on at a thread's first use of it.
        is_wide = "avx512f" in target.required and target.system != "darwin"
        questions.append(("@strop_saved_state()", True, _AVX_STATE | _AVX512_STATE * is_wide))
    return questions
