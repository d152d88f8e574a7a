"""Moving records between databases, and to and from JSON lines: one trial a line, each complete in itself."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from math import inf, isfinite
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from strop.codegen.space import schedule_from_json
from strop.errors import DatabaseError, InputError
from strop.graph.task import Json, digest
from strop.records.standings import standings
from strop.records.store import Store, database_path
from strop.records.types import StoredPlan, Trial
from strop.system.files import DATABASE_COMPANIONS, PathLike, draft_in, first_bytes, looks_like_database
from strop.text import json_records

VERSION = 1


class _Context(Struct):
    """What a line holds besides its trial."""

    task_definition: Json
    variant_definition: Json
    plans: list[StoredPlan] = []


def export_lines(store: Store, trials: Iterable[Trial] | None = None) -> Iterator[Json]:
    """A plan travels in the line of one of its trials."""
    plans, definitions = store.plans(), lru_cache(maxsize=256)(store.definitions)
    for trial in store.trials() if trials is None else trials:
        line = {"version": VERSION, **msgspec.to_builtins(trial), "seconds": trial.seconds}
        line["task_definition"], line["variant_definition"] = definitions(trial.variant)
        if carried := [plan for plan in plans if trial.variant in plan.kernels and plan.device == trial.device]:
            line["plans"] = msgspec.to_builtins(carried)
            plans = [plan for plan in plans if plan not in carried]
        yield line


def is_export(path: Path) -> bool:
    """Whether a file is text that starts like exported records, in any encoding."""
    return first_bytes(path, 4096).lstrip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff")[:1] in (b"{", b"[", b"#", b"/")


def add_lines(store: Store, lines: Iterable[tuple[str, Any]]) -> int:
    """Each line comes with its place, for messages. Returns the number of trials that were new."""
    added = 0
    with store.transaction():
        defined = set()
        for place, line in lines:
            trial, context = _parsed(line, place)
            if trial.variant not in defined:
                if trial.task != digest(context.task_definition) or trial.variant != digest(
                    {"task": trial.task, **context.variant_definition}
                ):
                    raise InputError(f"{place}: an id does not match its definition. Export the records again.")
                store.add_definitions(trial.task, context.task_definition, trial.variant, context.variant_definition)
                defined.add(trial.variant)
            added += store.add_trial(trial)
            for plan in context.plans:
                store.add_plan(plan)
    return added


def _parsed(line: Any, place: str) -> tuple[Trial, _Context]:
    if isinstance(line, dict) and ("input" in line or "i" in line):
        raise InputError(
            f"{place}: this is a TVM log, whose schedules cannot run here. Tune its tasks: strop tune FILE"
        )
    if isinstance(line, dict) and isinstance(version := line.get("version"), int) and version > VERSION:
        raise InputError(f"{place}: format {version}, and this Strop reads up to {VERSION}. Upgrade Strop.")
    try:
        trial, context = msgspec.convert(line, Trial), msgspec.convert(line, _Context)
    except msgspec.ValidationError as error:
        raise InputError(f"{place}: not a trial ({error}). Correct or remove the line.") from None
    numbers = [trial.at, trial.cost_s, trial.error, *(m.at for m in trial.measurements), *(p.at for p in context.plans)]
    if not all(map(isfinite, numbers)) or not all(0 < m.seconds < inf for m in trial.measurements):
        raise InputError(f"{place}: a time is not a positive number. Correct or remove the line.")
    if not isinstance(trial.schedule.get("template"), str) or not isinstance(trial.schedule.get("knobs"), dict):
        raise InputError(f"{place}: the schedule needs a template and knobs. Correct or remove the line.")
    if trial.status == "ok" and not trial.measurements:
        raise InputError(f"{place}: a verified trial has no measurement. Correct or remove the line.")
    return trial, context


def add_file(store: Store, path: Path) -> None:
    """From exported lines or from another database."""
    if not os.path.exists(path) or os.path.isdir(path):
        raise InputError(f"{path} is not a file. Give exported records or a Strop database.")
    if not looks_like_database(path):
        if _is_task_file(path):
            raise InputError(f"{path} is a task file, which holds no trials. Tune its tasks: strop tune FILE")
        add_lines(store, ((f"{path}, {place}", record) for place, record in json_records(path)))
        return
    try:
        with Store(path) as other:
            add_lines(store, ((str(path), line) for line in export_lines(other)))
    except DatabaseError as error:
        raise InputError(f"{str(error).partition('. ')[0]}. Copy that file again.") from None


def _is_task_file(path: Path) -> bool:
    """A trial names its `task` before its definition names an `op`. A task file has `tasks`, or starts with an `op`."""
    key = re.search(rb'"(tasks|op|task|task_definition|input|i)"\s*:', first_bytes(path, 4096))
    return key is not None and key[1] in (b"tasks", b"op")


def open_records(db: PathLike | None) -> Store:
    """For reading: a database, or exported lines. One that does not exist is empty."""
    path = database_path(db)
    if db and not os.path.exists(path):
        warnings.warn(f"{path} does not exist, so there are no tuning records.", stacklevel=3)
    if not is_export(path):
        return Store(path)
    store = Store(None)
    add_file(store, path)
    return store


def open_to_write(path: Path) -> Store:
    if is_export(path):
        raise InputError(
            f"{path} is text, which can be read as records but not added to. "
            "Copy it into a database with `strop db import FILE --db NEW.db`."
        )
    return Store(path, writable=True)


def merge_into(path: Path, source: Store) -> int:
    """Returns the number of trials that were new. A new database appears whole or not at all."""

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


def best_trials(store: Store, keep: int = 1) -> Iterator[tuple[Trial, bool]]:
    """Every trial, and whether compiling might use it.

    Those are, for each variant, device and way of timing, the `keep` fastest of each template and the fastest
    at each level of accuracy; those that a checked plan uses; failures, which must never be chosen; and those
    without which the others would rank differently.
    """
    planned = {(plan.device, variant, code) for plan in store.plans() for variant, (_, code) in plan.kernels.items()}
    for _, variant, device, _ in store.series():
        trials = list(store.trials(variant=variant, device=device))
        kept = {id(trial) for trial in trials if (device, variant, trial.code) in planned or trial.status != "ok"}
        newest = max(trials, key=lambda trial: trial.at).generator
        rankings = _rankings(trials, newest)
        for ranking in rankings:
            places = Counter[Hashable]()
            for trial in ranking:
                template, schedule = trial.schedule["template"], schedule_from_json(trial.schedule)
                accuracy = template, schedule.algorithm if schedule and not schedule.is_exact else None
                places.update([template, accuracy])
                if places[template] <= keep or places[accuracy] == 1:
                    kept.add(id(trial))
        # A trial that was timed in several rounds tells how slow the machine was in each.
        for witness in sorted(trials, key=lambda trial: -len(trial.measurements)):
            if id(witness) not in kept:
                left = [trial for trial in trials if id(trial) in kept]
                if _rankings(left, newest) == [[t for t in ranking if id(t) in kept] for ranking in rankings]:
                    break
                kept.add(id(witness))
        yield from ((trial, id(trial) in kept) for trial in trials)


def _rankings(trials: list[Trial], generator: str) -> list[list[Trial]]:
    """For each way of timing, the order of all trials and of those that one version of the compiler made."""
    groups = trials, [trial for trial in trials if trial.generator == generator]
    return [[s.trial for s in standings(group, timing)] for group in groups for timing in ("cold", "warm")]
