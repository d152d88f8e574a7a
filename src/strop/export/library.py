"""Writing a compiled model as a C library with its header."""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strop.codegen.back_ends import back_end_of, target_of
from strop.codegen.cpu.objects import ObjectFile, Pieces, SectionKind, coff, defining, elf, macho, merged
from strop.codegen.program import Manifest, Program
from strop.errors import InputError
from strop.export.archive import archive
from strop.export.calls import entry_symbol
from strop.export.dispatch import choice_variable, dispatch_object, symbol_of_target
from strop.export.dll import import_library_for, link_dll
from strop.export.entry import EntryPoints
from strop.export.interface import HEADER_MARK, function_names, header, library_name, state_plan_of
from strop.export.processor import probes
from strop.export.toolchain import Toolchain, find_toolchain, scratch_folder
from strop.ir.loops import ALIGNMENT, Array
from strop.runtime.file import LIBRARY_SUFFIXES
from strop.runtime.state_plan import Pairs, StatePlan
from strop.system.files import PathLike, first_bytes, refuse_to_replace, replacing
from strop.targets import Target
from strop.targets.lists import name_here

_FORMATS = {"linux": elf, "darwin": macho, "windows": coff}
_SYSTEM_NAMES = {"linux": "Linux", "darwin": "macOS", "windows": "Windows"}
_SHARED_SUFFIXES = {"linux": ".so", "darwin": ".dylib", "windows": ".dll"}
_ARCHIVE_SUFFIXES = (".a", ".lib")
_MOST_WEIGHTS = {
    "darwin": 2000 << 20,  # they lie between code and its data, which must be within 2 GiB of it
    "windows": 1_900_000_000,  # it loads no program or DLL of 2 GB, and there must be room for the code
}


@dataclass(frozen=True)
class Library:
    """Where and how a library will be written. It is settled first, so that a mistake costs no compilation."""

    path: Path
    header: Path
    name: str
    linker: Toolchain | None  # only a shared library needs one
    imports: Path | None  # a DLL's import library

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.path, self.imports, self.header) if path]

    @staticmethod
    def plan(
        path: PathLike,
        targets: Sequence[Target],
        name: str | None,
        cc: str | None,
        inputs: Iterable[PathLike | None] = (),
    ) -> "Library":
        _require_one_platform(targets)
        target = targets[0]
        path = Path(path)
        suffix = path.suffix.lower()
        _require_suffix_for(targets, path)
        name = library_name(path, name)
        header_path = path.with_name(f"{name}.h")
        imports = import_library_for(path) if suffix == ".dll" else None
        existing = [output for output in (path, header_path, imports) if output and os.path.exists(output)]
        sources = list(inputs) if existing else []
        for output in existing:
            refuse_to_replace(output, sources)
        if first_bytes(header_path, len(HEADER_MARK)) not in (b"", HEADER_MARK):
            raise InputError(f"{header_path} was not written by Strop, and would be lost. Move it, or give --name.")
        linker = find_toolchain(target, cc) if suffix in _SHARED_SUFFIXES.values() else None
        return Library(path, header_path, name, linker, imports)

    def write(self, programs: Sequence[Program], pairs: Pairs | None = None) -> None:
        """There is a program for each target, the best first. `pairs` are as in `Model.new_state`."""
        manifests = [program.manifest for program in programs]
        states = [state_plan_of(manifest, pairs) for manifest in manifests]
        header_text = Pieces(self._shared_header(manifests, states))
        exports = {entry_symbol(name): f"{self.name}_{name}" for name in function_names(manifests[0], states[0])}
        whole = _object(programs, states, exports)
        if self.linker and self.imports:
            with scratch_folder() as folder:
                dll, imports = link_dll(self.linker, folder, whole, self.path.name)
                _publish({self.header: header_text, self.imports: imports, self.path: dll})
            return
        target = target_of(manifests[0])
        contents = _FORMATS[target.system].write(whole, target.architecture)
        if self.path.suffix.lower() in _ARCHIVE_SUFFIXES:
            contents = archive(contents, sorted(exports.values()), manifests[0].system)
        if self.linker is None:
            _publish({self.header: header_text, self.path: contents})
            return
        with scratch_folder() as folder:
            with (folder / "model.o").open("wb") as file:
                file.writelines(contents.parts)
            linked = self.linker.shared_library(folder, ["model.o"], self.path.name)
            _publish({self.header: header_text, self.path: linked})

    def _shared_header(self, manifests: Sequence[Manifest], states: Sequence[StatePlan]) -> bytes:
        """Return the header, which must be true of every target."""
        headers = {header(manifest, state, manifests, self.name) for manifest, state in zip(manifests, states)}
        if len(headers) > 1:
            raise InputError("the model has other C functions or shapes for each target. Write a library for each.")
        return headers.pop()


def _publish(files: Mapping[Path, Pieces | Path]) -> None:
    """All the files are complete before any takes its place. The last does so first."""
    with ExitStack() as drafts:
        for path, contents in files.items():
            file = drafts.enter_context(replacing(path))
            if isinstance(contents, Path):
                with contents.open("rb") as linked:
                    shutil.copyfileobj(linked, file)
            else:
                file.writelines(contents.parts)
            file.flush()


def _require_suffix_for(targets: Sequence[Target], path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in LIBRARY_SUFFIXES:
        raise InputError(
            f"cannot tell what kind of library {path} should be. End its name in one of {', '.join(LIBRARY_SUFFIXES)}."
        )
    system = targets[0].system
    owners = {".dylib": "darwin", ".dll": "windows", ".lib": "windows", ".obj": "windows"}
    if system == "windows":  # macOS loads a .so too
        owners[".so"] = "linux"
    owner = owners.get(suffix, system)
    if owner == system:
        return
    own_suffix = {".lib": ".a", ".obj": ".o"}.get(suffix, _SHARED_SUFFIXES[system])
    can_move = owner != "windows" or targets[0].architecture == "x86_64"
    names = [target.full_name for target in targets] if can_move else ["avx2"]
    remedy = ",".join(f"{name}-{_SYSTEM_NAMES[owner].lower()}" for name in names)
    raise InputError(
        f"a {suffix} is for {_SYSTEM_NAMES[owner]}, and the target is for {_SYSTEM_NAMES[system]}. "
        f"Write a {own_suffix}, or compile the model with --target {remedy}."
    )


def _require_one_platform(targets: Sequence[Target]) -> None:
    for target in targets:
        if not back_end_of(target).makes_object_code:
            raise InputError(f"a C library holds CPU code only. For {target.name}, write a .strop file.")
        if target.triple != targets[0].triple:
            raise InputError(
                f"a C library is for one architecture and one system, so it cannot hold both "
                f"{name_here(targets[0])} and {name_here(target)}. "
                "Write a library for each with --target, or a .strop file."
            )


def _object(programs: Sequence[Program], states: Sequence[StatePlan], exports: Mapping[str, str]) -> ObjectFile:
    """Return one object with all the code and the weights. `exports` has the public name of each entry point."""
    assert not any(program.borrowed for program in programs)
    targets = [target_of(program.manifest) for program in programs]
    target = targets[0]
    weights_symbols, weights = _distinct_weights(programs)
    _require_room(target.system, weights.values())
    read = _FORMATS[target.system].read

    parts = [*probes(target), choice_variable()]
    if target.system == "windows":
        parts.append(coff.stack_probe())
    for number, (program, state) in enumerate(zip(programs, states)):
        entry_points = EntryPoints(program.manifest, state, weights_symbols[number], targets)
        codes = (entry_points.object_code(), *program.objects)
        # Each target has a `main` and a pool under the same names, which this makes local.
        parts.append(merged(map(read, codes), {name: symbol_of_target(number, name) for name in exports}))
    parts.append(read(dispatch_object(entry_points.routines, len(programs), target)))
    for symbol, block in weights.items():
        # Linkers may drop an empty section, and with it the symbol.
        parts.append(defining(symbol, SectionKind.WEIGHTS, ALIGNMENT, block.data or bytes(1)))
    return merged(parts, exports)


def _require_room(system: str, weights: Collection[Array]) -> None:
    nbytes = sum(block.size for block in weights)
    most = _MOST_WEIGHTS.get(system, nbytes)
    if nbytes > most:
        remedy = "Write a library for each target" if len(weights) > 1 else "Split the model with --outputs"
        raise InputError(
            f"a library for {_SYSTEM_NAMES[system]} holds up to {most // 10**8 / 10:g} GB of weights, "
            f"and this one would have {nbytes / 1e9:.2f} GB. {remedy}, or use a .strop file from Python."
        )


def _distinct_weights(programs: Sequence[Program]) -> tuple[list[str], dict[str, Array]]:
    """Return the symbol of each program's weights, and the weights of each symbol.

    Code knows its weights by their offsets in one block, so two programs can share only all of them or none.
    """
    symbols = []
    blocks: dict[str, Array] = {}
    for number, program in enumerate(programs):
        equal = (symbol for symbol, block in blocks.items() if np.array_equal(block, program.weights))
        symbols.append(next(equal, f"strop_weights{number}"))
        blocks.setdefault(symbols[-1], program.weights)
    return symbols, blocks
