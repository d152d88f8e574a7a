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
    """Write a compiled model as a C library with a header beside it, and return the header's path.

    See docs/reference/c-library.md for the library's interface.

    Example:
        header = strop.save_library("tiny.strop", "libtiny.a")

    model: A `Model`, or the path of a `.strop` file. It may have been compiled for another machine.
    path: `libNAME.so`, `.dylib`, `.a` or `.o`. For Windows, it is `NAME.dll`, `.lib` or `.obj`. A DLL comes with an
        import library.
    name: The prefix of the C names. By default it comes from `path`.
    cc: The command that links a shared library. By default it is the system's C compiler, or else the one that the
        `cross` extra installs.
    pairs: The inputs with unusual names that the library's states keep, as for `Model.new_state`.
    target: Which of the model's targets to include. By default all are. They must share an architecture and an
        operating system.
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
