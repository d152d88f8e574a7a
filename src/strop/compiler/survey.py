"""Collect the tasks of any number of sources, with one model in memory at a time."""

import gc
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from strop.compiler.expected import OpenDim, SizeHints
from strop.compiler.options import Options
from strop.compiler.plan import stored_layouts, stored_plan
from strop.compiler.prepare import Prepared, prepare
from strop.compiler.recordings import Recording, recordings_of
from strop.errors import InputError, Listing
from strop.frontends.autotvm import read_log
from strop.frontends.kinds import kind_of, models_in
from strop.frontends.onnx import Binding, Source, source_name
from strop.frontends.sources import load_model
from strop.frontends.task_file import read_task_file
from strop.graph.catalog import Catalog
from strop.records import RecordStore
from strop.system.files import PathLike

TaskSource: TypeAlias = Source | Catalog | Recording
Trace: TypeAlias = Callable[[Prepared, Options], Prepared]  # runs a model to learn its courses; see `measure.tracing`


class Failure(Struct, frozen=True):
    source: str
    message: str


@dataclass(frozen=True)
class SourceInfo:
    """One source, as it is remembered once its weights are out of memory."""

    name: str
    catalog: Catalog
    model: Source | None = None  # None for a task file or a log
    options: Options | None = None  # with the shapes that are this model's
    nodes: int = 0
    read_seconds: float = 0
    binding: Binding = field(default_factory=Binding)  # the part that the model took
    hints: SizeHints = field(default_factory=SizeHints)  # likewise
    open_dims: tuple[OpenDim, ...] = ()


@dataclass
class Survey:
    sources: list[SourceInfo] = field(default_factory=list)
    catalog: Catalog = field(default_factory=Catalog)
    failures: list[Failure] = field(default_factory=list)
    unusable: Counter[str] = field(default_factory=Counter)  # workloads of logs, by reason

    @property
    def open_dims(self) -> dict[str, tuple[OpenDim, ...]]:
        return {info.name: info.open_dims for info in self.sources if info.open_dims}


def survey(
    sources: Sequence[TaskSource],
    options: Options,
    store: RecordStore | None = None,
    visit: Callable[[SourceInfo, Prepared | None], None] | None = None,
    trace: Trace | None = None,
) -> Survey:
    """A bad source is noted and the rest go on; if all are bad, that is an error. `visit` sees each in turn.

    With a `store`, models take the layouts that are on record.
    """
    result = Survey()
    errors: list[InputError] = []

    def fail(source: TaskSource, error: InputError) -> None:
        result.failures.append(Failure(label_of(source), error.details))
        errors.append(type(error)(str(error)).quoting(error))  # without the traceback, which holds the model

    expanded = list(_expanded(sources, fail))
    for source, name in zip(expanded, _names(expanded)):
        try:
            info = _read(source, name, options, len(expanded) > 1, result, store, visit, trace)
        except InputError as error:
            fail(source, error)
        else:
            result.sources.append(info)
            result.catalog.merge(info.catalog)
            if len(expanded) > 1 and info.model is not None:
                gc.collect()  # its graph holds cycles, and with them its weights
    if len(errors) == 1 and not result.sources:
        raise errors[0]
    if errors and not result.sources:
        each = Listing((f"  {failure.source}: {error}" for failure, error in zip(result.failures, errors)), "\n")
        raise InputError(f"no source could be used:\n{each}").quoting(each, *errors)
    if not result.sources:
        raise InputError("no source was given. Give a model.")
    _warn_of_unused(options, result.sources)
    for failure, cause in zip(result.failures, errors):
        warnings.warn(f"{failure.source} was left out: {cause}", stacklevel=3)
    return result


def _warn_of_unused(options: Options, sources: Sequence[SourceInfo]) -> None:
    """Name each shape, size, range or set of samples that no model has taken."""
    for name in options.binding.shapes:
        if not any(name in info.binding.shapes for info in sources):
            named = f" {name!r}" if name else ""
            warnings.warn(f"no model has an open input{named}, so its shape was not used.", stacklevel=4)
    for name in options.binding.dims:
        if not any(name in info.binding.dims for info in sources):
            warnings.warn(f"no model has an open dimension {name!r}, so its size was not used.", stacklevel=4)
    for name in options.hints.ranges:
        if not any(name in info.hints.ranges for info in sources):
            warnings.warn(f"no model has an open dimension {name!r}, so its range was not used.", stacklevel=4)
    if options.hints.samples and not any(info.hints.samples for info in sources):
        warnings.warn("no model takes the inputs of the sample requests, so they were not used.", stacklevel=4)


def label_of(source: TaskSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "a model in memory"


def by_recorded_threads(sources: Sequence[TaskSource]) -> dict[int | None, list[TaskSource]]:
    """Group sources by the thread counts of the sessions that recorded them. All other sources are under None."""
    unreadable: list[TaskSource] = []
    with warnings.catch_warnings(action="ignore"):  # `survey` reports whatever is wrong
        expanded = list(_expanded(sources, lambda source, _: unreadable.append(source)))
    groups: dict[int | None, list[TaskSource]] = {}
    for source in expanded:
        try:
            threads = source.settings.threads if isinstance(source, Recording) else None
        except InputError:
            unreadable.append(source)
        else:
            groups.setdefault(threads, []).append(source)
    if not any(groups):
        return {None: list(sources)}
    next(iter(groups.values())).extend(unreadable)
    return groups


def recorded_threads(sources: Sequence[TaskSource]) -> int | None:
    """Return the one thread count for a command that has only one: that of most of the sources."""
    groups = by_recorded_threads(sources)
    threads = max(groups, key=lambda count: len(groups[count]))
    if len(groups) > 1:
        chosen = f"--threads {threads}" if threads else "the default"
        warnings.warn(f"the sources use several thread counts, and all are shown with {chosen}.", stacklevel=3)
    return threads


def _expanded(sources: Sequence[TaskSource], fail: Callable[[TaskSource, InputError], None]) -> Iterator[TaskSource]:
    seen = set()
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            yield source
            continue
        try:
            paths = _members(source)
        except InputError as error:
            fail(source, error)
            continue
        for path in paths:
            if os.path.abspath(path) not in seen:
                seen.add(os.path.abspath(path))
                yield path


def _members(source: PathLike) -> Sequence[PathLike]:
    """A folder stands for its models, or for their recordings if they have any."""
    if isinstance(source, Recording) or not os.path.isdir(source):
        return [source]
    members: list[PathLike] = []
    for model in models_in(Path(source)):
        members += recordings_of(model) or [model]
    return members


def _names(sources: Sequence[TaskSource]) -> list[str]:
    """Short names, unless two sources would share one."""
    short = list(map(_short_name, sources))
    counts = Counter(short)
    names = []
    for number, (name, source) in enumerate(zip(short, sources), 1):
        if counts[name] == 1:
            names.append(name)
        elif isinstance(source, str | os.PathLike):
            names.append(os.fspath(source))
        else:
            names.append(f"{name}#{number}")
    return names


def _short_name(source: TaskSource) -> str:
    if isinstance(source, Catalog):
        return "tasks"
    return source.name if isinstance(source, Recording) else source_name(source)


def _read(
    source: TaskSource,
    name: str,
    options: Options,
    is_one_of_many: bool,
    result: Survey,
    store: RecordStore | None,
    visit: Callable[[SourceInfo, Prepared | None], None] | None,
    trace: Trace | None,
) -> SourceInfo:
    model = None
    if isinstance(source, Recording):
        options = source.applied_to(options)
        source = source.model
    if isinstance(source, Catalog):
        info = SourceInfo(name, source)
    elif isinstance(source, str | os.PathLike) and (kind := kind_of(Path(source))) != "model":
        if kind == "log":
            catalog, unusable = read_log(Path(source))
            result.unusable += unusable
        else:
            catalog = read_task_file(Path(source))
        info = SourceInfo(name, catalog)
    else:
        start = time.monotonic()
        if is_one_of_many:
            options = options.for_one_of_many(name)
        # A visitor may keep the model for hours, and meanwhile the user may export it again.
        model = prepare(load_model(source).detached() if visit else source, options)
        if trace:
            model = trace(model, options)
        stored = stored_plan(model, options, store) if store and model.open_sites else None
        catalog = Catalog.of(name, model.laid_out(stored_layouts(model, stored)))
        seconds = time.monotonic() - start
        open_dims = model.expected.open_dims
        info = SourceInfo(name, catalog, source, options, model.nodes, seconds, model.binding, model.hints, open_dims)
    if visit:
        visit(info, model)
    return info
