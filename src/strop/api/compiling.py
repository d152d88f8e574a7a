"""`strop.compile` and `strop.load`."""

from strop.compiler.driver import compile_model
from strop.compiler.prepare import Options, Shapes
from strop.frontend import Source
from strop.records.store import PathLike
from strop.runtime import Model, load_model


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
