"""Lists of targets, such as `avx2,avx512`, and the order in which a machine prefers them."""

import re
from collections.abc import Sequence
from typing import TypeAlias

from strop.errors import InputError
from strop.system import host
from strop.targets.names import parse_target
from strop.targets.target import FULL_NAMES, Target

Targets: TypeAlias = str | Sequence[str] | None

# The value of a TVM string's option may have commas of its own, as in `-mattr=+avx2, +fma` and `-keys=arm_cpu,cpu`.
_BEFORE_A_FEATURE = r"""\s*,\s*(?=['"]?[+-])"""
_BETWEEN_WORDS = r"""(?<!['"]),(?!\s|llvm\b)"""
_TVM_OPTION = rf"\s--?(?!mcpu|mtriple)\w[\w-]*[=\s]+(?:[^\s,;]+(?:{_BEFORE_A_FEATURE}|{_BETWEEN_WORDS}))+"
_PARENTHESES = r"\([^()]*\)"  # as in a GPU's name: `vulkan:llvmpipe (LLVM 15.0.6, 256 bits)`
_TARGET = re.compile(rf"(?:{_TVM_OPTION}|{_PARENTHESES}|[^,;])+", re.IGNORECASE)


def split_targets(targets: Targets) -> list[str]:
    """Return each name in a caller's `target=`, which is a text with commas, or a list of such texts."""
    if targets is None:
        return []
    texts = targets if isinstance(targets, list | tuple) else [targets]
    names: list[str] = []
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"{targets!r} is not a target. Write it like 'avx2', 'avx2,avx512' or ['avx2', 'avx512'].")
        for part in filter(None, map(str.strip, _TARGET.findall(text))):
            names += _plain_names(part) or [part]
    return names


def _plain_names(text: str) -> list[str]:
    """Return the names in a text such as `avx2 avx512` or `['avx2'`, or nothing if it has any other word."""
    words = re.findall(r"[\w.:-]+", text)
    if words == [text] or "llvm" in text.lower():
        return []
    try:
        for word in words:
            parse_target(word)
    except InputError:
        return []
    return words


def sole_target(target: str | None) -> str:
    """Return the name that a caller gave where only one is allowed, or "" for none."""
    names = split_targets(target)
    if len(names) > 1:
        raise InputError(
            f"only compile takes several targets, and this needs one. Do it once for each of {', '.join(names)}."
        )
    if not isinstance(target, str | None):
        raise InputError(f"{target!r} is a list, and this needs one target. Give its name as a string.")
    return names[0] if names else ""


def preference(target: Target) -> int:
    """Return a key that sorts the targets of one machine from best to worst. A GPU comes before any processor."""
    if target.own_device:
        return -1
    return FULL_NAMES.index(target.full_name if target.full_name in FULL_NAMES else target.name)


def name_here(target: Target) -> str:
    """Return the name by which a user of this machine asks for the target: `avx2`, or `avx2-macos` on Linux."""
    if target.system == host.SYSTEM:
        return target.full_name
    return f"{target.full_name}-{target.system.replace('darwin', 'macos')}"
