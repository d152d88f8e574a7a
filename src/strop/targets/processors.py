"""Processors' names, mostly as LLVM spells them, and the best target that each runs."""

import re

_NAMES = {
    "avx512-amx": "sapphirerapids emeraldrapids graniterapids graniterapids-d diamondrapids",
    "avx512-bf16": "znver4 znver5",
    "avx512-vbmi": "icelake-client icelake-server tigerlake rocketlake",
    "avx512-vnni": "cascadelake cooperlake",
    "avx512": "x86-64-v4 skylake-avx512 skx cannonlake",
    "avx2-vnni": "alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake sierraforest gracemont",
    "avx2": "x86-64-v3 core-avx2 haswell broadwell skylake knl knm bdver4 znver1 znver2 znver3",
    "sse4": "x86-64-v2 nehalem corei7 corei7-avx westmere sandybridge ivybridge core-avx-i silvermont goldmont "
    "goldmont-plus tremont btver2 bdver1 bdver2 bdver3",
    "sse2": "x86-64 x86-64-v1 nocona core2 penryn atom bonnell k8 opteron athlon64 amdfam10 barcelona btver1",
    "neon-bf16": "cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725 cortex-x2 cortex-x3 "
    "cortex-x4 cortex-x925 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 graviton3 graviton4 grace "
    "ampere1 ampere1a ampere1b oryon-1 apple-m2 apple-m3 apple-m4 apple-m5",
    "neon-fp16": "cortex-a55 cortex-a65 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a78ae cortex-a78c "
    "cortex-x1 neoverse-e1 neoverse-n1 graviton2 tsv110 apple-m1",
    "neon": "cortex-a34 cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73 graviton carmel thunderx thunderx2t99 "
    "a64fx",
}
PROCESSORS = {processor: target for target, names in _NAMES.items() for processor in names.split()}

_FAMILIES = {
    "avx512-amx": "graniterapids.*",
    "avx512-bf16": "znver[4-9]",
    "avx512-vbmi": "icelake-.*",
    "avx2-vnni": "arrowlake.*",
    "sse4": "goldmont.*",
    "neon": r"cortex-a[5-7]\d+\w*|cortex-x.*|neoverse-.*|apple-.*|ampere.*|thunderx.*",
}


def target_of_family(processor: str) -> str | None:
    """Return the target of a listed processor or of a relative of one.

    This would accept a misspelt name, so it is only for names that a program wrote.
    """
    relatives = (target for target, pattern in _FAMILIES.items() if re.fullmatch(pattern, processor))
    return PROCESSORS.get(processor) or next(relatives, None)


def usual_system(processor: str) -> str | None:
    return "darwin" if processor.startswith("apple-") else None
