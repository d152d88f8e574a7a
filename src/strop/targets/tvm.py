"""TVM's target strings, such as `llvm -mcpu=skylake-avx512`. Options that make no difference here are ignored."""

import re

from strop.errors import InputError
from strop.suggestions import did_you_mean
from strop.targets.processors import PROCESSORS, target_of_family
from strop.targets.target import FULL_NAMES, no_such_platform

# The target that each feature of `-mattr` asks for.
_FEATURES = {
    "amx-int8": "avx512-amx",
    "avx512vnni": "avx512-vnni",
    "avx512bw": "avx512",
    "avx512f": "avx512",
    "avxvnni": "avx2-vnni",
    "avx2": "avx2",
    "avx": "sse4",
    "sse4.2": "sse4",
    "i8mm": "neon-i8mm",
    "dotprod": "neon-dotprod",
    "neon": "neon",
}


def from_tvm(text: str) -> tuple[str, str | None]:
    """Return Strop's name for the target, and the operating system if the string names one."""
    options = dict(re.findall(r"\s--?([\w-]+)(?:=|\s+(?!-))(\S+)", text.replace("'", "").replace('"', "")))
    triple = options.get("mtriple") or options.get("target", "")
    cpu = options.get("mcpu", "")
    system = _system(triple)
    architectures = "x86_64" if system == "windows" else "$|x86_64|aarch64|arm64"
    if re.search("android|ios", triple) or not re.match(architectures, triple):
        raise no_such_platform(triple)
    features = options.get("mattr", "").split(",")
    named = [target for feature, target in _FEATURES.items() if f"+{feature}" in features]
    if of_cpu := target_of_family(cpu):
        named.append(of_cpu)
    if triple.startswith(("aarch64", "arm64")):
        return _most_capable(["neon", *(name for name in named if name.startswith("neon"))]), system
    remedy = f"Name a target instead: {', '.join(FULL_NAMES)}."
    if not named and cpu not in ("", "native", "generic"):
        raise InputError(f"the processor {cpu!r} is not known.{did_you_mean(cpu, PROCESSORS)} {remedy}")
    if any(feature.startswith("-") for feature in features):
        raise InputError(f"features cannot be turned off one by one. {remedy}")
    if named and cpu != "native":
        return _most_capable(named), system
    if options.get("device") == "arm_cpu":
        return "neon", system
    if triple and cpu != "native":
        return "sse2", system  # all that the triple promises
    return "native", system


def _system(triple: str) -> str | None:
    if re.search("windows|mingw|win32", triple):
        return "windows"
    if re.search("apple|darwin|macos", triple):
        return "darwin"
    return "linux" if triple else None


def _most_capable(names: list[str]) -> str:
    return min(names, key=FULL_NAMES.index)
