"""TVM's target strings, such as `llvm -mcpu=skylake-avx512`."""

import re

from strop.errors import InputError

# Processor names as LLVM spells them, by the best of our targets that they run.
_CPUS = {
    "avx512": "x86-64-v4 skylake-avx512 skx cascadelake cooperlake cannonlake icelake-.* tigerlake rocketlake "
    "sapphirerapids emeraldrapids graniterapids.* diamondrapids znver[4-9]",
    "avx2": "x86-64-v3 core-avx2 haswell broadwell skylake alderlake raptorlake meteorlake arrowlake.* lunarlake "
    "pantherlake sierraforest gracemont knl knm bdver4 znver[1-3]",
    "sse4": "x86-64-v2 x86-64 nehalem corei7 corei7-avx westmere sandybridge ivybridge core-avx-i silvermont "
    "goldmont.* tremont btver2 bdver[1-3]",
    "neon": r"cortex-a(3[45]|[5-7]\d+\w*) cortex-x.* neoverse-.* apple-.* carmel ampere.* thunderx.* a64fx",
}
_FEATURES = {"avx512bw": "avx512", "avx512f": "avx512", "avx2": "avx2", "avx": "sse4", "sse4.2": "sse4", "neon": "neon"}


def from_tvm(text: str) -> tuple[str, str | None]:
    """Our target's name, and the operating system if the string names one. Other options are ignored."""
    options = dict(re.findall(r"\s--?([\w-]+)(?:=|\s+(?!-))(\S+)", text.replace("'", "").replace('"', "")))
    triple, cpu = options.get("mtriple") or options.get("target", ""), options.get("mcpu", "")
    system = "darwin" if re.search("apple|darwin|macos", triple) else "linux" if triple else None
    if re.search("windows|android|ios", triple) or not re.match("$|x86_64|aarch64|arm64", triple):
        raise InputError(f"Strop has no target for {triple}. It has x86-64 and AArch64, on Linux and macOS.")
    if triple.startswith(("aarch64", "arm64")):
        return "neon", system
    features = options.get("mattr", "").split(",")
    named = [target for feature, target in _FEATURES.items() if f"+{feature}" in features]
    named += [target for target, names in _CPUS.items() if re.fullmatch("|".join(names.split()), cpu)]
    is_unknown = not named and cpu not in ("", "native", "generic")
    if is_unknown or any(feature.startswith("-") for feature in features):
        fault = f"the processor {cpu!r} is not known" if is_unknown else "features cannot be turned off one by one"
        raise InputError(f"{fault}. Name a target instead: {', '.join(_CPUS)}.")
    if named and cpu != "native":
        return min(named, key=list(_CPUS).index), system
    return "neon" if options.get("device") == "arm_cpu" else "sse4" if triple and cpu != "native" else "native", system
