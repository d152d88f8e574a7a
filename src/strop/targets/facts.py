"""What a machine says of itself, whether it is this one or another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from strop.errors import InputError
from strop.system.cores import Processor
from strop.targets.features import MATRIX_FEATURES
from strop.targets.names import parse_target
from strop.targets.target import FULL_NAMES, KIB, Device, Target, target_named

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
    processors: tuple[Processor, ...] = field(default=(), compare=False, repr=False)  # of a device

    def __str__(self) -> str:
        return f"{self.name} with {self.cores} {'core' if self.cores == 1 else 'cores'}"

    @property
    def name(self) -> str:
        """Another machine's name in the records. It lists the caches, so that the records say how to compile for it."""
        caches = "".join(f", L{level} {size // KIB}K" for level, size in sorted(self.caches.items()))
        prefix = _EMULATED if self.is_emulated else ""
        return f"{prefix}{self.processor}{caches}"

    def runs(self, target: Target) -> bool:
        """Whether it runs code for the target, as long as that code uses none of its extensions."""
        is_same_kind = (target.architecture, target.system) == (self.architecture, self.system)
        return is_same_kind and target.features <= self.features

    def require_extensions(self, target: Target) -> None:
        """Refuse to run code that uses the target's extensions, unless this machine has them all."""
        missing = sorted(target.extensions - self.features)
        if missing:
            refusal = " (or the system does not let this process use them)" if set(missing) <= MATRIX_FEATURES else ""
            raise InputError(
                f"{self.processor} lacks {', '.join(missing)}{refusal}, so it cannot run kernels for "
                f"{target.full_name}. Compile the model with --target {self.target().full_name}."
            )

    def target(self, name: str | None = None) -> Target:
        """Return the target of that name, or the best that this machine runs."""
        wanted, system = parse_target(name or "")
        known = (target_named(full_name, self.system) for full_name in FULL_NAMES)
        runnable = [target for target in known if self.runs(target) and target.extensions <= self.features]
        target = runnable[0] if wanted == "native" else target_named(wanted, self.system)
        if not self.runs(target) or system not in (None, self.system):
            names = ", ".join(other.full_name for other in runnable)
            raise InputError(f"{self.processor} cannot run code for {name}. Leave out --target, or give {names}.")
        return with_caches(target, self.caches, self.processor)


def is_emulated(device: Device) -> bool:
    return device.processor.startswith(_EMULATED)


def without_extensions(device: Device) -> Device:
    """Return the device under which the same machine has its other records."""
    return Device(device.processor, device.target.partition("-")[0], device.threads)


def caches_of(device: Device) -> dict[int, int]:
    """Return the bytes of each level of cache that a device's name lists."""
    return {int(level): int(size) * KIB for level, size in re.findall(r", L(\d) ([1-9]\d*)K", device.processor)}


def with_caches(target: Target, sizes: Mapping[int, int], processor: str) -> Target:
    """Return the target for a processor with these bytes by cache level. If it has no L3, its L2 is the last level."""
    is_amd = "AMD" in processor
    target = replace(target, needs_one_stream=is_amd, has_spare_adders=is_amd)
    l2_bytes = sizes.get(2, target.l2_bytes)
    l3_bytes = sizes.get(3, l2_bytes if sizes else target.l3_bytes)
    return replace(target, l1_bytes=sizes.get(1, target.l1_bytes), l2_bytes=l2_bytes, l3_bytes=l3_bytes)
