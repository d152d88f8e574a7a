"""Finding a C compiler for a target, and linking with it."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import gettempdir

from strop.errors import InputError, StropError
from strop.extras import how_to_install
from strop.system import shell
from strop.system.files import draft_in
from strop.system.processes import run_program
from strop.targets import Target

_LINES_SHOWN = 12
_OLDEST_GLIBC = "2.17"  # the first for AArch64, and the first with clock_gettime


@dataclass(frozen=True)
class Toolchain:
    """A C compiler's command. Its inputs are C sources and objects, each under a plain file name such as `main.c`."""

    command: tuple[str, ...]
    target: Target
    is_chosen: bool = False  # by the user, so that its failure is theirs to mend

    def static_executable(self, files: Mapping[str, bytes], flags: Sequence[str] = ()) -> bytes:
        """Link a program for Linux. The toolchain must come from `find_toolchain(static=True)`."""
        with scratch_folder() as folder:
            for name, contents in files.items():
                (folder / name).write_bytes(contents)
            inputs = [name for name in files if not name.endswith(".h")]
            return self.link(folder, inputs, ["-static", "-s", "-O2", *flags]).read_bytes()

    def shared_library(self, folder: Path, inputs: Sequence[str], name: str) -> Path:
        """`name` is the file name by which programs will look for it."""
        if self.target.system == "darwin":
            return self.link(folder, inputs, ["-dynamiclib", "-install_name", f"@rpath/{name}"])
        # -Xlinker, unlike -Wl, leaves commas whole.
        return self.link(folder, inputs, ["-shared", "-fPIC", "-Xlinker", "-soname", "-Xlinker", name])

    def link(self, folder: Path, inputs: Sequence[str], flags: Sequence[str], output: str = "linked") -> Path:
        """Inputs and output lie in `folder`, whose name therefore never reaches the result."""
        threads = [] if self.target.system == "windows" else ["-pthread"]
        command = [*self.command, "-o", output, *inputs, *flags, *threads]
        blame = InputError if self.is_chosen else StropError
        remedy = f"Name a C compiler for {self.target.triple} with --cc."
        if self.target.system == "windows":
            remedy = "Name a MinGW compiler with --cc. For Microsoft's compiler, write a .lib, which needs no linker."
        try:
            done = run_program(command, folder)
        except OSError as error:
            raise blame(f"cannot run {self.command[0]}: {error.strerror}. {remedy}") from None
        if done.status != 0 or not (folder / output).is_file():
            said = (done.stdout + done.stderr).decode(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
            raise blame("\n".join([f"`{shell.join(self.command)}` could not link:", *said, remedy]))
        return folder / output


def find_toolchain(target: Target, cc: str | None = None, static: bool = False) -> Toolchain:
    """Return `cc` if it is given, or else a compiler on the PATH that builds for the target, or else Zig."""
    if cc is not None:
        return Toolchain(_parsed(cc), target, is_chosen=True)
    cross_prefix = f"{target.architecture}-{'w64-mingw32' if target.system == 'windows' else 'linux-gnu'}"
    for name in ("cc", "gcc", "clang", f"{cross_prefix}-gcc"):
        if (path := shutil.which(name)) and _builds_for(path, target, static):
            return Toolchain((os.path.abspath(path),), target)
    if find_spec("ziglang"):
        linux = "linux-musl" if static else f"linux-gnu.{_OLDEST_GLIBC}"
        system = {"linux": linux, "darwin": "macos.11.0", "windows": "windows-gnu"}[target.system]
        triple = f"{target.architecture}-{system}"
        return Toolchain((sys.executable, "-m", "ziglang", "cc", "-target", triple, "-s"), target)
    raise StropError(f"found no C compiler for {target.triple}. {how_to_install('cross')}")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        with draft_in(Path(gettempdir())) as folder:
            folder.mkdir(0o700)
            yield folder
    except OSError as error:
        raise StropError(f"cannot write temporary files: {error.strerror}. Free some space, or set TMPDIR.") from None


def _parsed(cc: str) -> tuple[str, ...]:
    try:
        program, *flags = [cc] if shutil.which(cc) else shell.split(cc)
    except ValueError:
        raise InputError(f"{cc!r} is not a command. Write it like clang or 'clang --target=aarch64-linux'.") from None
    if not (path := shutil.which(program)):
        raise InputError(f"there is no program {program!r}. Give the name or path of a C compiler.")
    return (os.path.abspath(path), *flags)


def _builds_for(compiler: str, target: Target, static: bool) -> bool:
    architecture, _, system = _answer(compiler, "-dumpmachine").replace("arm64", "aarch64").partition("-")
    if target.system == "windows":  # a Clang for Microsoft's linker would take other flags
        return architecture == target.architecture and ("mingw" in system or "windows-gnu" in system)
    if architecture != target.architecture or target.system not in system:
        return False
    # A compiler may be installed without the C library's own files.
    needed = "libc.a" if static else "crti.o"
    return target.system == "darwin" or os.path.isabs(_answer(compiler, f"-print-file-name={needed}"))


def _answer(compiler: str, question: str) -> str:
    with suppress(OSError):
        return os.fsdecode(run_program([compiler, question]).stdout).strip()
    return ""
