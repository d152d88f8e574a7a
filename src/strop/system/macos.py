"""The processor, cores and caches of a Mac, from what `sysctl` says.

macOS sorts cores into performance levels, the fastest first. An M1 has the levels Performance and Efficiency; an
M5 Pro has Super and Performance. Efficiency cores would hold the others back, so Strop counts all levels but theirs.
"""

from collections.abc import Callable

Sysctl = Callable[[str], str]  # returns a setting's value, or "" if there is no such setting

_CACHE_SETTINGS = {1: "l1dcachesize", 2: "l2cachesize", 3: "l3cachesize"}


def processor_brand(sysctl: Sysctl) -> str:
    return sysctl("machdep.cpu.brand_string")


def fast_cores(sysctl: Sysctl) -> int:
    return sum(int(sysctl(f"{level}.physicalcpu") or 1) for level in _fast_levels(sysctl))


def fast_cache_sizes(sysctl: Sysctl) -> dict[int, int]:
    """Return bytes by cache level. Any fast core may run a kernel, so the smallest of their caches counts."""
    levels = _fast_levels(sysctl)
    sizes = {}
    for cache, setting in _CACHE_SETTINGS.items():
        smallest = min(int(sysctl(f"{level}.{setting}") or 0) for level in levels)
        if smallest:
            sizes[cache] = smallest
    return sizes


def _fast_levels(sysctl: Sysctl) -> list[str]:
    """Return the prefixes of the fast levels' settings."""
    count = int(sysctl("hw.nperflevels") or 0)
    if not count:  # before macOS 12
        return ["hw"]
    first, *others = (f"hw.perflevel{number}" for number in range(count))
    # A macOS that gives levels no names runs only on chips whose second level is the slow one.
    return [first, *(level for level in others if sysctl(f"{level}.name") not in ("", "Efficiency"))]
