"""From what an agent reports to what its device is."""

import re
import struct
from collections.abc import Mapping, Sequence
from shlex import join

from strop.measure.machines.agent.address import DeviceAddress
from strop.measure.machines.agent.client import Agent
from strop.system.cgroups import GROUPS_FILE, MOUNTS_FILE, quota_files, within_quota
from strop.system.cores import useful_cores
from strop.system.linux import (
    ARCHITECTURE_FILE,
    BOARD_FILE,
    CPUINFO_FILE,
    cache_files,
    cache_sizes,
    core_files,
    processors,
)
from strop.targets.facts import Facts
from strop.targets.features import ARM_FEATURES, X86_FEATURES

Registers = Mapping[str, Sequence[int]]


def ask_facts(agent: Agent, address: DeviceAddress) -> Facts:
    lines, files = agent.describe([ARCHITECTURE_FILE, CPUINFO_FILE, BOARD_FILE, GROUPS_FILE, MOUNTS_FILE])
    registers = {name: list(map(int, numbers)) for name, *numbers in map(str.split, lines.splitlines())}
    cpus = registers["cpus"]
    files |= agent.describe([*cache_files(), *core_files(cpus), *quota_files(files.__getitem__)])[1]
    architecture = "x86_64" if "xcr0" in registers else "aarch64"
    name = _x86_name(registers) if architecture == "x86_64" else _arm_name(registers, files)
    is_emulated = (
        address.names_an_emulator
        or files[ARCHITECTURE_FILE] not in ("", architecture)
        or re.search("QEMU TCG|VirtualApple", name) is not None
        or registers.get("midr", [1 << 24])[0] >> 24 == 0  # the implementer that Arm reserves for software
    )
    own_processors = processors(cpus, files.__getitem__)
    return Facts(
        architecture=architecture,
        processor=name if address.is_ssh else f"{name} through {join(address.command)}",
        features=_x86_features(registers) if architecture == "x86_64" else _arm_features(registers),
        cores=within_quota(useful_cores(own_processors), files.__getitem__),
        caches=cache_sizes(files.__getitem__),
        is_emulated=is_emulated,
        processors=tuple(own_processors),
    )


def _x86_features(registers: Registers) -> frozenset[str]:
    (saved_state,) = registers["xcr0"]
    present = set()
    for name, feature in X86_FEATURES.items():
        leaf, subleaf, register = feature.word
        word = registers[f"cpuid{leaf:x}.{subleaf}"][register]
        if word & (1 << feature.bit) and saved_state & feature.state == feature.state:
            present.add(name)
    return frozenset(present)


def _arm_features(registers: Registers) -> frozenset[str]:
    return frozenset(name for name, x in ARM_FEATURES.items() if registers[f"auxv{x.hwcap}"][0] & (1 << x.bit))


def _x86_name(registers: Registers) -> str:
    brand = b"".join(struct.pack("<4I", *registers[f"cpuid8000000{leaf}.0"]) for leaf in (2, 3, 4))
    signature = registers["cpuid1.0"][0]
    # Each has a basic field of four bits, and an extended one.
    family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF)
    model = (signature >> 4 & 0xF) + 16 * (signature >> 16 & 0xF)
    words = brand.partition(b"\0")[0].decode(errors="replace").split() or ["x86-64"]
    return f"{' '.join(words)} (family {family}, model {model})"


def _arm_name(registers: Registers, files: Mapping[str, str]) -> str:
    """The board, and the maker and part of each kind of core. The agent's own core may be any of those."""
    makers, parts = (re.findall(rf"CPU {field}\s*: 0x(\w+)", files[CPUINFO_FILE]) for field in ("implementer", "part"))
    cores = {f"{maker}:{part}" for maker, part in zip(makers, parts)}
    cores = cores or {f"{midr >> 24 & 255:02x}:{midr >> 4 & 0xFFF:03x}" for midr in registers.get("midr", ())}
    board = re.sub(r" Rev [\d.]+$", "", files[BOARD_FILE]) or "AArch64"
    return f"{board} (cores {', '.join(sorted(cores)) or 'unknown'})"
