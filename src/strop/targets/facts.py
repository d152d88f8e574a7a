"""What a machine says of itself, whether it is this one or another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from strop.errors import InputError
from strop.targets.names import parse_target
from strop.targets.target import KIB, TARGETS, Device, Target

_EMULATED = "emulated "


@dataclass(frozen=True)
class Facts:
    architecture: str
    processor: str
    features: frozenset[str]  # by LLVM's names
    cores: int  # physical, and usable
    caches: Mapping[int, int]  # bytes by level
    system: str = "linux"
    is_emulated: bool = False

    def __str__(self) -> str:
        return f"{self.name} with {self.cores} {'core' if self.cores == 1 else 'cores'}"

    @property
    def name(self) -> str:
        """Another machine's name in the records. It lists the caches, so that the records say how to compile for it."""
        caches = "".join(f", L{level} {size // KIB}K" for level, size in sorted(self.caches.items()))
        prefix = _EMULATED if self.is_emulated else ""
        return f"{prefix}{self.processor}{caches}"

    def runs(self, target: Target) -> bool:
        is_same_kind = (target.architecture, target.system) == (self.architecture, self.system)
        return is_same_kind and target.features <= self.features

    def target(self, name: str | None = None) -> Target:
        """Return the target of that name, or the best that this machine runs."""
        wanted, system = parse_target(name or "")
        known = (replace(target, system=self.system) for target in TARGETS.values())
        runnable = {target.name: target for target in known if self.runs(target)}
        if (wanted != "native" and wanted not in runnable) or system not in (None, self.system):
            raise InputError(
                f"{self.processor} cannot run code for {name}. Leave out --target, or give {', '.join(runnable)}."
            )
        return with_caches(runnable.get(wanted) or next(iter(runnable.values())), self.caches)


def is_emulated(device: Device) -> bool:
    return device.processor.startswith(_EMULATED)


def caches_of(device: Device) -> dict[int, int]:
    """Return the bytes of each level of cache that a device's name lists."""
    return {int(level): int(size) * KIB for level, size in re.findall(r", L(\d) ([1-9]\d*)K", device.processor)}


def with_caches(target: Target, sizes: Mapping[int, int]) -> Target:
    """Return the target with these bytes by cache level. A machine that reports no L3 has its L2 as the last level."""
    """Return the target with a device's own caches, as far as they are known."""
    l2_bytes = sizes.get(2, target.l2_bytes)
    l3_bytes = sizes.get(3, l2_bytes if sizes else target.l3_bytes)
    return replace(target, l1_bytes=sizes.get(1, target.l1_bytes), l2_bytes=l2_bytes, l3_bytes=l3_bytes)
