"""What generated code asks of the target's operating system: threads, a clock, memory and the number of cores.

The thread pool and a C library's entry points are written once, against `SystemBuilder`. Another system needs only a
subclass of it, and a row in `_BUILDERS`.
"""

from strop.codegen.cpu.systems.darwin import DarwinBuilder
from strop.codegen.cpu.systems.interface import SystemBuilder
from strop.codegen.cpu.systems.linux import LinuxBuilder
from strop.codegen.cpu.systems.windows import WindowsBuilder
from strop.targets import Target

__all__ = ["SystemBuilder", "system_builder"]

_BUILDERS: dict[str, type[SystemBuilder]] = {"linux": LinuxBuilder, "darwin": DarwinBuilder, "windows": WindowsBuilder}


def system_builder(target: Target) -> SystemBuilder:
    return _BUILDERS[target.system](target.architecture)
