"""Writing a compiled model as a C library with its header."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from strop.codegen.back_ends import back_end_of, target_of
from strop.codegen.cpu.objects import Pieces, SectionKind, defining, elf, macho, merged
from strop.codegen.program import Program
from strop.errors import InputError
from strop.export.archive import archive
from strop.export.calls import entry_symbol
from strop.export.entry import WEIGHTS_SYMBOL, entry_object
from strop.export.interface import HEADER_MARK, function_names, header, library_name, state_plan_of
from strop.export.processor import probes
from strop.export.toolchain import Toolchain, find_toolchain, scratch_folder
from strop.ir.loops import ALIGNMENT
from strop.runtime.file import LIBRARY_SUFFIXES
from strop.runtime.state_plan import Pairs, StatePlan
from strop.system.files import PathLike, first_bytes, refuse_to_replace, replacing
from strop.targets import Target

_MOST_MACHO_WEIGHTS = 2000 << 20  # they lie between code and its data, which must be within 2 GiB of it


@dataclass(frozen=True)
class Library:
    """Where and how a library will be written. It is settled first, so that a mistake costs no compilation."""

    path: Path
    header: Path
    name: str
    linker: Toolchain | None  # only a shared library needs one

    @staticmethod
    def plan(
        path: PathLike, target: Target, name: str | None, cc: str | None, inputs: Iterable[PathLike | None] = ()
    ) -> "Library":
        if not back_end_of(target).makes_object_code:
            raise InputError(f"a C library holds CPU code only. For {target.name}, write a .strop file.")
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in LIBRARY_SUFFIXES:
            raise InputError(
                f"cannot tell what kind of library {path} should be. End its name in .so, .dylib, .a or .o."
            )
        if suffix == ".dylib" and target.system != "darwin":
            raise InputError(
                f"a .dylib is for macOS, and the target is {target.triple}. Write a .so, or give --target."
            )
        name = library_name(path, name)
        header_path = path.with_name(f"{name}.h")
        sources = list(inputs) if os.path.exists(path) or os.path.exists(header_path) else []
        for output in (path, header_path):
            refuse_to_replace(output, sources)
        if first_bytes(header_path, len(HEADER_MARK)) not in (b"", HEADER_MARK):
            raise InputError(f"{header_path} was not written by Strop, and would be lost. Move it, or give --name.")
        linker = find_toolchain(target, cc) if suffix in (".so", ".dylib") else None
        return Library(path, header_path, name, linker)

    def write(self, program: Program, pairs: Pairs | None = None) -> None:
        """`pairs` are as in `Model.new_state`."""
        state = state_plan_of(program.manifest, pairs)
        contents = self._object(program, state)
        if self.path.suffix.lower() == ".a":
            symbols = sorted(f"{self.name}_{function}" for function in function_names(program.manifest, state))
            contents = archive(contents, symbols, program.manifest.system)
        if self.linker is None:
            self._publish(program, state, contents)
            return
        with scratch_folder() as folder:
            with (folder / "model.o").open("wb") as file:
                file.writelines(contents.parts)
            self._publish(program, state, self.linker.shared_library(folder, ["model.o"], self.path.name))

    def _publish(self, program: Program, state: StatePlan, contents: Pieces | Path) -> None:
        """Both files are complete before either takes its place."""
        with replacing(self.header) as header_file:
            header_file.write(header(program.manifest, state, target_of(program.manifest), self.name))
            header_file.flush()
            with replacing(self.path) as file:
                if isinstance(contents, Path):
                    with contents.open("rb") as linked:
                        shutil.copyfileobj(linked, file)
                else:
                    file.writelines(contents.parts)

    def _object(self, program: Program, state: StatePlan) -> Pieces:
        assert not program.borrowed
        target = target_of(program.manifest)
        is_macho = target.system == "darwin"
        if is_macho and program.weights.size > _MOST_MACHO_WEIGHTS:
            raise InputError("a library for macOS holds up to 2 GB of weights. Split the model with --outputs.")
        read = macho.read if is_macho else elf.read
        codes = (entry_object(program.manifest, state, target), *program.objects)
        # Linkers may drop an empty section, and with it the symbol.
        weights = defining(WEIGHTS_SYMBOL, SectionKind.WEIGHTS, ALIGNMENT, program.weights.data or bytes(1))
        exports = {entry_symbol(name): f"{self.name}_{name}" for name in function_names(program.manifest, state)}
        whole = merged([*map(read, codes), *probes(target), weights], exports)
        return macho.write(whole, target.architecture) if is_macho else elf.write(whole, target.architecture)
