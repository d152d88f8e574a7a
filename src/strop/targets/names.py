"""The ways to name a target: `avx2`, `avx512-vnni`, `znver3`, `neon-macos`, `aarch64-linux-gnu`, `llvm -mcpu=...`."""

import re

from strop.errors import InputError
from strop.suggestions import did_you_mean
from strop.targets.processors import PROCESSORS, usual_system
from strop.targets.target import FULL_NAMES, no_such_platform
from strop.targets.tvm import from_tvm

_NAMES = {name: name for name in ("native", *FULL_NAMES)} | {"aarch64": "neon", "arm64": "neon", "amd64": "sse2"}
_NAMES |= PROCESSORS
# What follows the processor in a triple. The vendor and the C library make no difference to the code.
_SYSTEMS = {
    "linux": r"(-(unknown|pc|none|redhat|suse|alpine))?-linux(-gnu|-musl)?",
    "darwin": r"(-apple)?-(macosx?|darwin)[\d.]*",
    "windows": r"(-(unknown|pc|w64))?-(windows(-(msvc[\d.]*|gnu|gnullvm))?|mingw32|win32|win64)",
}
_OTHER_SYSTEMS = r"-(windows|w64|mingw|android|ios|\w+bsd|none|wasi)"
_OTHER_ARCHITECTURES = r"(arm(v[4-7]\w*|hf|el)?|i[3-6]86|riscv\d+|wasm\d+|(ppc|powerpc|s390)\w*)(-|$)"


def parse_target(text: str) -> tuple[str, str | None]:
    """Return `native` or one of `FULL_NAMES`, and the operating system if the text implies one."""
    wanted = text.strip().lower() or "native"
    if wanted.split()[0] == "llvm":
        return from_tvm(wanted)
    name, ending, system = _without_system(wanted.replace("_", "-"))
    if name in _NAMES:
        if system == "windows" and _NAMES[name].startswith("neon"):
            raise no_such_platform(text.strip())
        return _NAMES[name], system or usual_system(name)
    if re.search(_OTHER_SYSTEMS, name) or re.match(_OTHER_ARCHITECTURES, name):
        raise no_such_platform(text.strip())
    near = [known + ending for known in _NAMES]
    stem, _, _ = name.rpartition("-")
    if stem in _NAMES and not ending:
        near += [f"{stem}-linux", f"{stem}-macos", f"{stem}-windows"]
    raise InputError(
        f"there is no target {text!r}.{did_you_mean(name + ending, near)} Choose opencl, vulkan or metal for a GPU; or "
        f"native, {', '.join(FULL_NAMES)} or a processor such as znver3 or cortex-a72, with -linux, -macos or "
        "-windows after it for another system, or a TVM string such as 'llvm -mcpu=core-avx2'."
    )


def _without_system(text: str) -> tuple[str, str, str | None]:
    """Split `avx2-macos` into `avx2` and `-macos`, and return those with the system, `darwin`."""
    for system, pattern in _SYSTEMS.items():
        if ending := re.search(f"{pattern}$", text):
            return text[: ending.start()], ending[0], system
    return text, "", None
