"""Moving records between databases, and to and from JSON lines: one trial a line, each complete in itself."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import product
from math import inf, isfinite
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct

from strop.codegen.space import schedule_from_json
from strop.errors import DatabaseError, InputError
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Json, digest
from strop.ir.sizes import LARGEST_SIZE
from strop.records.standings import standings
from strop.records.store import RecordStore, database_path
from strop.records.types import StoredPlan, Timing, Trial
from strop.system.files import DATABASE_COMPANIONS, PathLike, draft_in, first_bytes, looks_like_database
from strop.targets.facts import without_extensions
from strop.text import json_records

VERSION = 2  # a line whose measurements have no sizes is written as version 1, which earlier releases read


class _LineExtras(Struct):
    """What a line holds besides its trial."""

    task_definition: Json
    variant_definition: Json
    plans: list[StoredPlan] = []


def export_lines(store: RecordStore, trials: Iterable[Trial] | None = None) -> Iterator[Json]:
    """Yield a JSON object for each trial, by default of all. A plan goes in the line of one of its trials."""
    plans = store.plans()
    definitions = lru_cache(maxsize=256)(store.definitions)
    for trial in store.trials() if trials is None else trials:
        version = VERSION if any(measurement.sizes for measurement in trial.measurements) else 1
        line = {"version": version, **msgspec.to_builtins(trial), "seconds": trial.seconds}
        line["task_definition"], line["variant_definition"] = definitions(trial.variant)
        carried = [plan for plan in plans if _goes_with(plan, trial)]
        if carried:
            line["plans"] = msgspec.to_builtins(carried)
            plans = [plan for plan in plans if plan not in carried]
        yield line


def _goes_with(plan: StoredPlan, trial: Trial) -> bool:
    """A plan for a tolerance is worth keeping for its precisions, even if none of its own kernels has a trial."""
    if plan.tolerated:
        return without_extensions(plan.device) == without_extensions(trial.device)
    return trial.variant in plan.kernels and plan.device == trial.device


def is_export(path: Path) -> bool:
    """Whether a file is text that starts like exported records, in any encoding."""
    return first_bytes(path, 4096).lstrip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff")[:1] in (b"{", b"[", b"#", b"/")


def add_lines(store: RecordStore, lines: Iterable[tuple[str, Any]]) -> int:
    """Add exported lines, and return the number of new trials. Each line comes after its place, for messages."""
    added = 0
    with store.transaction():
        defined = set()
        for place, line in lines:
            trial, extras = _parsed(line, place)
            if trial.variant not in defined:
                task_id = digest(extras.task_definition)
                variant_id = digest({"task": trial.task, **extras.variant_definition})
                if (trial.task, trial.variant) != (task_id, variant_id):
                    raise InputError(f"{place}: an id does not match its definition. Export the records again.")
                store.add_definitions(trial.task, extras.task_definition, trial.variant, extras.variant_definition)
                defined.add(trial.variant)
            if store.add_trial(trial):
                added += 1
            for plan in extras.plans:
                store.add_plan(plan)
    return added


def _parsed(line: Any, place: str) -> tuple[Trial, _LineExtras]:
    if isinstance(line, dict) and ("input" in line or "i" in line):
        raise InputError(
            f"{place}: this is a TVM log, whose schedules cannot run here. Tune its tasks: strop tune FILE"
        )
    version = line.get("version") if isinstance(line, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise InputError(f"{place}: format {version}, and this Strop reads up to {VERSION}. Upgrade Strop.")
    try:
        trial = msgspec.convert(line, Trial)
        extras = msgspec.convert(line, _LineExtras)
    except msgspec.ValidationError as error:
        raise InputError(f"{place}: not a trial ({error}). Correct or remove that record.") from None
    numbers = [trial.at, trial.cost_s, trial.error, *(m.at for m in trial.measurements), *(p.at for p in extras.plans)]
    if not all(map(isfinite, numbers)) or not all(0 < m.seconds < inf for m in trial.measurements):
        raise InputError(f"{place}: a time is not a positive number. Correct or remove that record.")
    if not all(0 <= size <= LARGEST_SIZE for m in trial.measurements for size in m.sizes):
        raise InputError(f"{place}: a size is negative or too large. Correct or remove that record.")
    if not isinstance(trial.schedule.get("template"), str) or not isinstance(trial.schedule.get("knobs"), dict):
        raise InputError(f"{place}: the schedule needs a template and knobs. Correct or remove that record.")
    if trial.status == "ok" and not trial.measurements:
        raise InputError(f"{place}: a verified trial has no measurement. Correct or remove that record.")
    return trial, extras


def add_file(store: RecordStore, path: Path) -> None:
    """Add the records of an exported file or of another database."""
    if not os.path.exists(path) or os.path.isdir(path):
        raise InputError(f"{path} is not a file. Give exported records or a Strop database.")
    if not looks_like_database(path):
        if _is_task_file(path):
            raise InputError(f"{path} is a task file, which holds no trials. Tune its tasks: strop tune FILE")
        add_lines(store, ((f"{path}, {place}", record) for place, record in json_records(path)))
        return
    try:
        with RecordStore(path) as other:
            add_lines(store, ((str(path), line) for line in export_lines(other)))
    except DatabaseError as error:
        raise InputError(f"{str(error).partition('. ')[0]}. Copy that file again.") from None


def _is_task_file(path: Path) -> bool:
    """A trial names its `task` before its definition names an `op`. A task file has `tasks`, or starts with an `op`."""
    key = re.search(rb'"(tasks|op|task|task_definition|input|i)"\s*:', first_bytes(path, 4096))
    return key is not None and key[1] in (b"tasks", b"op")


def open_records(db: PathLike | None) -> RecordStore:
    """Open a database or an exported file for reading. One that does not exist is empty."""
    path = database_path(db)
    if db and not os.path.exists(path):
        warnings.warn(f"{path} does not exist, so there are no tuning records.", stacklevel=3)
    if not is_export(path):
        return RecordStore(path)
    store = RecordStore(None)
    add_file(store, path)
    return store


def open_to_write(path: Path) -> RecordStore:
    if is_export(path):
        raise InputError(
            f"{path} is text, which can be read as records but not added to. "
            "Copy it into a database with `strop db import FILE --db NEW.db`."
        )
    return RecordStore(path, writable=True)


def merge_into(path: Path, source: RecordStore) -> int:
    """Add all of `source`, and return the number of new trials. A new database appears whole or not at all."""

    def add_to(file: Path) -> int:
        with open_to_write(file) as store:
            return add_lines(store, ((str(path), line) for line in export_lines(source)))

    if any(os.path.lexists(f"{path}{ending}") for ending in ("", *DATABASE_COMPANIONS)):
        return add_to(path)
    # Another process may make the database meanwhile, or there may be no hard links. Then it is written in place,
    # which also explains a folder that cannot be written.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft_in(path.parent) as draft:
            try:
                added = add_to(draft)
            except DatabaseError as error:
                raise DatabaseError(str(error).replace(str(draft), str(path))) from None
            if not os.path.exists(f"{draft}-wal"):  # which stays if closing could not empty it
                os.link(draft, path)
                return added
    return add_to(path)


def best_trials(store: RecordStore, keep: int = 1) -> Iterator[tuple[Trial, bool]]:
    """Yield every trial, and whether compiling might use it.

    Those are, for each variant, device and way of timing, the `keep` fastest of each template and the fastest
    at each level of accuracy; those that a checked plan uses; failures, which must never be chosen; and those
    without which the others would rank differently.
    """
    # A plan's kernels of float32 have their trials on the device without its extensions.
    planned = {
        (device, variant, code)
        for plan in store.plans()
        for device in (plan.device, without_extensions(plan.device))
        for variant, (_, code) in plan.kernels.items()
    }
    for _, variant, device, _ in store.series():
        trials = list(store.trials(variant=variant, device=device))
        kept = {id(trial) for trial in trials if (device, variant, trial.code) in planned or trial.status != "ok"}
        newest = max(trials, key=lambda trial: trial.at).generator
        sizes = [None, *sorted({m.sizes for trial in trials for m in trial.measurements if m.sizes})]
        rankings = _rankings(trials, newest, sizes)
        for ranking in rankings:
            kept.update(id(trial) for trial in _leaders(ranking, keep))
        # A trial that was timed in several rounds tells how slow the machine was in each. Such trials are put back,
        # the most often timed first, until those that are kept rank as they did among all.
        for extra in sorted(trials, key=lambda trial: -len(trial.measurements)):
            if id(extra) in kept:
                continue
            wanted = [[trial for trial in ranking if id(trial) in kept] for ranking in rankings]
            if _rankings([trial for trial in trials if id(trial) in kept], newest, sizes) == wanted:
                break
            kept.add(id(extra))
        yield from ((trial, id(trial) in kept) for trial in trials)


def _leaders(ranking: list[Trial], keep: int) -> Iterator[Trial]:
    """Yield the first `keep` trials of each template, and its first at each level of accuracy."""
    of_template = Counter[str]()
    accuracies: set[Hashable] = set()
    for trial in ranking:
        template = trial.schedule["template"]
        schedule = schedule_from_json(trial.schedule)
        inexact_algorithm = schedule.algorithm if schedule and not schedule.is_exact else None
        of_template[template] += 1
        if of_template[template] <= keep or (template, inexact_algorithm) not in accuracies:
            yield trial
        accuracies.add((template, inexact_algorithm))


def _rankings(trials: list[Trial], generator: str, sizes: list[SymbolValues | None]) -> list[list[Trial]]:
    """Return, for each way of timing, the order of all trials and of those that one version of the compiler made.

    An open variant has such orders for each of the `sizes` at which it was timed.
    """
    groups = trials, [trial for trial in trials if trial.generator == generator]
    cases = product(groups, get_args(Timing), sizes)
    return [[standing.trial for standing in standings(group, timing, sizes=at)] for group, timing, at in cases]
