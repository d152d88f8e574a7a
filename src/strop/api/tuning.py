"""`strop.tune`."""

import math
from collections.abc import Callable, Mapping, Sequence

from strop.api.tasks import Sources, as_names, as_sources, checked_seconds
from strop.compiler.prepare import Dims, Names, Options, Shapes, with_shapes_of
from strop.files import PathLike
from strop.frontend.interface import open_inputs
from strop.frontend.source import load_source
from strop.graph.catalog import Catalog
from strop.ir.loops import Array
from strop.measure.local import LocalDevice
from strop.measure.stopwatch import Timer
from strop.records import database_path
from strop.records.exchange import open_to_write
from strop.tuning.results import Progress, TuneResult
from strop.tuning.selection import Selection
from strop.tuning.session import Session
from strop.tuning.settings import Settings


def tune(
    sources: Sources,
    *,
    time: float | None = None,
    trials: int | None = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int = 3,
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    inputs: Mapping[str, Array] | None = None,
    only: str | Sequence[str] = (),
    ops: str | Sequence[str] = (),
    top: int | None = None,
    min_share: float = 0,
    skip_tuned: bool = False,
    tuner: str = "xgb",
    transfer: bool = True,
    early_stopping: int | None = None,
    number: int = Timer.number,
    repeat: int = Timer.repeat,
    min_repeat_ms: float = Timer.min_repeat_ms,
    timeout: float = Timer.timeout,
    seed: int = 0,
    progress: Callable[[Progress], None] | None = None,
) -> TuneResult:
    """Search for the fastest code for each distinct task, and record every trial as it ends.

    sources: models, folders, task files, AutoTVM logs, or what `tasks` and `task` return; one or many.
    time, trials: this run's budget, in seconds or in new trials. With neither, it stops when more would not pay.
    shapes, dims, outputs, opt_level, target, threads, db, exact: as for `compile`.
    inputs: arrays on which to check the whole model's accuracy; by default seeded noise.
    only, ops, top, min_share, skip_tuned: tune only the tasks with these names (of nodes, kernels or tasks, or
        globs), of these operators, that are the slowest, that take this share of a model, that have no trial yet.
    tuner: "xgb", "random" or "grid". transfer: whether it learns from other tasks' records.
    early_stopping: leave a variant after this many trials with no gain.
    number, repeat, min_repeat_ms: the least calls in a sample, the samples, and a sample's least length.
    timeout: seconds after which a candidate counts as hung, beyond what its size explains.
    progress: called after each round.
    """
    options = Options.of(with_shapes_of(inputs, shapes), target, threads, exact, dims, outputs, opt_level)
    listed = as_sources(sources)
    if inputs and outputs and len(listed) == 1 and not isinstance(only_source := listed[0], Catalog):
        needed = {entry.name for entry in open_inputs(load_source(only_source), options.binding)}
        inputs = {name: array for name, array in inputs.items() if name in needed}  # as `run` ignores the others
    settings = Settings(
        seconds=math.inf if time is None else checked_seconds(time),
        trials=math.inf if trials is None else trials,
        selection=Selection(as_names(only), as_names(ops, ","), skip_tuned, min_share, top),
        tuner=tuner,
        transfer=transfer,
        early_stopping=early_stopping,
        seed=seed,
        inputs=inputs,
    )
    timer = Timer(number, repeat, min_repeat_ms, timeout)
    with open_to_write(database_path(db)) as store, LocalDevice(options.target, timer) as device:
        return Session(options, settings, store, device, progress or (lambda _: None)).run(listed)
