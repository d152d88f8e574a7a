"""`strop.save_library`."""

import os
from pathlib import Path

from strop.codegen.back_ends import target_of
from strop.errors import InputError
from strop.export.library import Library
from strop.runtime import Model, read_programs
from strop.runtime.choosing import programs_for
from strop.runtime.state_plan import Pairs
from strop.system.files import PathLike
from strop.targets import resolve_target
from strop.targets.lists import Targets, split_targets


def save_library(
    model: Model | PathLike,
    path: PathLike,
    *,
    name: str | None = None,
    cc: str | None = None,
    pairs: Pairs | None = None,
    target: Targets = None,
) -> Path:
    """Write a compiled model as a C library, with `NAME.h` beside it. Returns the header's path.

    model: from `strop.compile` or `strop.load`, or the path of a `.strop` file. It may be for another machine.
    path: `libNAME.so`, `.dylib`, `.a` or `.o`; for Windows `NAME.dll`, `.lib` or `.obj`. A DLL gets an import library.
    name: the prefix of the C names; by default from `path`.
    cc: the command that links a shared library; by default the system's C compiler, else that of the `cross` extra.
    pairs: for the library's states, the inputs to keep that have unusual names, as in `Model.new_state`.
    target: which of the model's targets to take; by default all. They must share an architecture and a system.
    """
    if isinstance(model, Model):
        programs = model._programs_to_save()
        sources = list(model._sources)
    elif isinstance(model, str | os.PathLike):
        programs = read_programs(model)
        sources = [model]
    else:
        raise InputError(f"a library is made of a compiled model, not {type(model).__name__}. Use strop.compile first.")
    programs = programs_for(programs, list(map(resolve_target, split_targets(target))), "the model")
    library = Library.plan(path, [target_of(program.manifest) for program in programs], name, cc, sources)
    library.write(programs, pairs)
    return library.header
