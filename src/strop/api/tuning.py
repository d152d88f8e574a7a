"""`strop.tune`."""

import math
from collections.abc import Callable, Mapping, Sequence

from strop.compiler.prepare import Options, Shapes
from strop.errors import InputError
from strop.frontend import Source
from strop.ir.loops import Array
from strop.measure.local import LocalDevice
from strop.measure.stopwatch import Timer
from strop.records import Store, database_path
from strop.records.store import PathLike
from strop.tuning.results import Progress, TuneResult
from strop.tuning.session import Session, Settings


def tune(
    sources: Source | Sequence[Source],
    *,
    time: float | None = None,
    trials: int | None = None,
    shapes: Shapes | None = None,
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    inputs: Mapping[str, Array] | None = None,
    seed: int = 0,
    timeout: float = Timer.timeout,
    progress: Callable[[Progress], None] | None = None,
) -> TuneResult:
    """Search for the fastest code for each operator of one or more models, and record every trial."""
    if not (time is None or time > 0) or not (trials is None or trials >= 0):
        raise InputError("a budget must be a positive time or number of trials.")
    if time is None and trials is None:
        time = 60
    options = Options.of(shapes, target, threads, exact)
    settings = Settings(time or math.inf, math.inf if trials is None else trials, seed, inputs)
    listed = sources if isinstance(sources, list | tuple) else [sources]
    with (
        LocalDevice(options.target, Timer(timeout=timeout)) as device,
        Store(database_path(db), writable=True) as store,
    ):
        return Session(options, settings, store, device, progress or (lambda _: None)).run(listed)
