"""`strop.compile` and `strop.load`."""

import os
from typing import TypeGuard

from strop.compiler.accuracy import seeded_inputs
from strop.compiler.driver import compile_model
from strop.compiler.prepare import Options, Shapes
from strop.errors import InputError
from strop.files import PathLike
from strop.frontend import Source
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.runtime import Model, load_model
from strop.runtime.file import is_program
from strop.targets import resolve_target


def compile(
    model: Source,
    *,
    shapes: Shapes | None = None,
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    strict: bool = False,
) -> Model:
    """Compile a model with the best schedules on record, and good defaults for the rest.

    model: a path, `zoo:NAME`, ONNX bytes or an `onnx.ModelProto`.
    shapes: by name, the shapes of inputs that have open dimensions.
    target: the instruction set; by default the best that this processor runs.
    threads: by default, the physical cores that the process may use.
    db: the tuning database; by default the file that STROP_DB names, else the user's own.
    exact: leave out algorithms that trade rounding error for speed (Winograd).
    strict: raise `NotTunedError` if a tunable task has no verified trial on this device.
    """
    options = Options.of(shapes, target, threads, exact)
    return Model(compile_model(model, options, db, strict)[0], options.threads)


def load(path: PathLike, *, threads: int | None = None) -> Model:
    """Load a `.strop` file. It holds native code, so trust it as you would a program.

    threads: by default those that it was compiled for, as far as this machine has them.
    """
    return load_model(path, threads)


def is_compiled(model: Source) -> TypeGuard[PathLike]:
    return isinstance(model, str | os.PathLike) and (os.fspath(model).lower().endswith(".strop") or is_program(model))


def open_model(
    model: Source, shapes: Shapes, target: str | None, threads: int | None, db: PathLike | None, exact: bool
) -> Model:
    """Compile a model, or load a `.strop` file that agrees with the options."""
    if not is_compiled(model):
        return compile(model, shapes=shapes, target=target, threads=threads, db=db, exact=exact)
    loaded = load(model, threads=threads)
    fixed = {x.name: tuple(x.shape) for x in loaded.get_inputs()}
    is_same = all(fixed.get(name) == tuple(shape) for name, shape in shapes.items())
    if not is_same or exact or (target and resolve_target(target).name != loaded.target):
        listed = ", ".join(f"{name!r} of shape {list(shape)}" for name, shape in fixed.items())
        raise InputError(
            f"{os.fspath(model)} is already compiled, for {loaded.target} and inputs {listed}. "
            "Give such inputs and no --exact, or give the ONNX model."
        )
    return loaded


def seeded_feeds(model: Model, seed: int) -> dict[str, Array]:
    return seeded_inputs({x.name: TensorType(tuple(x.shape), x.dtype) for x in model.get_inputs()}, seed)
