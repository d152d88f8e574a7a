"""`strop.save_library`."""

import os
from pathlib import Path

from strop.codegen.back_ends import target_of
from strop.errors import InputError
from strop.export.library import Library
from strop.runtime import Model, read_program
from strop.runtime.state_plan import Pairs
from strop.system.files import PathLike


def save_library(
    model: Model | PathLike,
    path: PathLike,
    *,
    name: str | None = None,
    cc: str | None = None,
    pairs: Pairs | None = None,
) -> Path:
    """Write a compiled model as a C library, with `NAME.h` beside it. Returns the header's path.

    model: from `strop.compile` or `strop.load`, or the path of a `.strop` file. It may be for another machine.
    path: `libNAME.so`, `.dylib`, `.a` or `.o`; for Windows `NAME.dll`, `.lib` or `.obj`. A DLL gets an import library.
    name: the prefix of the C names; by default from `path`.
    cc: the command that links a shared library; by default the system's C compiler, else that of the `cross` extra.
    pairs: for the library's states, the inputs to keep that have unusual names, as in `Model.new_state`.
    """
    if isinstance(model, Model):
        program = model._sole_program()
        sources = list(model._sources)
    elif isinstance(model, str | os.PathLike):
        program = read_program(model)
        sources = [model]
    else:
        raise InputError(f"a library is made of a compiled model, not {type(model).__name__}. Use strop.compile first.")
    library = Library.plan(path, [target_of(program.manifest)], name, cc, sources)
    library.write([program], pairs)
    return library.header
