"""`strop.write_report`."""

import os
from collections.abc import Sequence

from msgspec import Struct

from strop.api.devices import Devices, place_of
from strop.api.extensions.plugins import Plugins, options_of
from strop.api.models import ExampleInputs, with_exports
from strop.api.tasks import Sources, as_sources, checked_seconds
from strop.compiler.expected import OpenDim
from strop.compiler.options import Dims, Names, Shapes
from strop.compiler.samples import Inputs
from strop.compiler.survey import Failure, TaskSource, recorded_threads
from strop.compiler.tolerance import ToleranceLike
from strop.errors import InputError
from strop.graph.pipeline import Pipeline
from strop.records import database_path
from strop.records.exchange import open_records
from strop.report.page.gather import gather
from strop.report.page.render import render
from strop.system.files import DATABASE_COMPANIONS, PathLike, first_bytes, refuse_to_replace, replacing


class Report(Struct, frozen=True):
    """What `strop.write_report` wrote.

    models, kernels, tasks, trials, failed_trials: How many of each the page describes.
    current_s: The latency, summed over the models.
    floor_s: The least latency that the machine's peak rates allow.
    failures: The sources that could not be read.
    open_dims: The open dimensions of each model that has any.
    """

    path: str
    models: int
    kernels: int
    tasks: int
    trials: int
    failed_trials: int
    current_s: float
    floor_s: float
    failures: tuple[Failure, ...]
    open_dims: dict[str, tuple[OpenDim, ...]] = {}


def write_report(
    sources: Sources,
    path: PathLike,
    *,
    example_inputs: ExampleInputs = None,
    time: float | None = None,
    inputs: Inputs = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    tolerance: ToleranceLike = None,
    seed: int = 0,
    device: Devices = None,
) -> Report:
    """Write one HTML page on the latency, kernels, tasks and trials of some models. See docs/reference/report.md.

    sources: One source or a list, as for `strop.tune`.
    path: The page to write.
    time: How many seconds to run each model for. The default is 2 for a single model, and 0.2 for each of several.
    seed: The seed of the noise that stands in for missing `inputs`.
    device: Another machine to run the models on. The page then shows that machine's trials.

    The other arguments are those of `strop.compile`.
    """
    listed = as_sources(sources)
    seconds = None if time is None else checked_seconds(time)
    _check_output(path, listed, database_path(db))
    threads = recorded_threads(listed) if threads is None else threads
    options = options_of(shapes, target, threads, exact, dims, outputs, opt_level, pipeline, plugins, inputs, tolerance)
    listed = with_exports(listed, example_inputs, options)
    with open_records(db) as store, place_of(options, device, target, threads) as place:
        page = gather(listed, place.options, store, seconds, seed, place.worker)
    text = render(page).encode()
    with replacing(path) as file:
        file.write(text)
    return Report(
        path=os.fspath(path),
        models=len(page.models),
        kernels=len(page.kernels),
        tasks=len(page.tasks),
        trials=page.trials,
        failed_trials=sum(cause.trials for cause in page.causes),
        current_s=page.curve.past[-1][1],
        floor_s=page.curve.floor_s,
        failures=page.failures,
        open_dims={entry.model: entry.open_dims for entry in page.by_size},
    )


def _check_output(path: PathLike, sources: Sequence[TaskSource], database: PathLike) -> None:
    """Refuse a bad path before the work starts, which may take minutes."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InputError(f"{path!r} is not a path. Give the page's file, such as report.html.")
    name = os.fspath(path)
    real = os.path.realpath(path)
    if real in (os.path.realpath(database) + suffix for suffix in ("", *DATABASE_COMPANIONS)):
        raise InputError(f"{name} is the database, and would be lost. Choose another output.")
    refuse_to_replace(path, [database, *(source for source in sources if isinstance(source, str | os.PathLike))])
    # This also guards the inputs that no argument names: a folder's models, external weights and plugins.
    start = first_bytes(path, 256)
    if start and not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise InputError(f"{name} is not an HTML page, and would be lost. Choose another output, or remove it.")
    if os.path.isdir(real):
        raise InputError(f"{name} is a folder. Give a file, such as {os.path.join(name, 'report.html')}.")
    if not os.path.exists(path) and not os.access(os.path.join(os.path.dirname(real), ""), os.W_OK):
        raise InputError(f"cannot write {name}: its folder is missing or read-only. Choose another place.")
