"""Moving records between databases, and to and from JSON lines: one trial a line, each complete in itself."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import inf, isfinite
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from strop.errors import InputError
from strop.graph.task import Json, digest
from strop.records.standings import standings
from strop.records.store import Store
from strop.records.types import StoredPlan, Trial
from strop.text import json_lines

VERSION = 1
_SQLITE_MAGIC = b"SQLite format 3\0"


class _Context(Struct):
    """What a line holds besides its trial."""

    task_definition: Json
    variant_definition: Json
    plans: list[StoredPlan] = []


@dataclass
class Added:
    trials: int = 0
    known: int = 0  # trials that were there already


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
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError:
        return False
    return not start.startswith(_SQLITE_MAGIC) and start.lstrip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff")[:1] in (b"{", b"#")


def add_lines(store: Store, lines: Iterable[tuple[str, Any]], added: Added) -> None:
    """Each line comes with its place, for messages."""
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
            is_new = store.add_trial(trial)
            added.trials, added.known = added.trials + is_new, added.known + (not is_new)
            for plan in context.plans:
                store.add_plan(plan)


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


def add_file(store: Store, path: Path, added: Added, warn: Callable[[str], None]) -> None:
    """From exported lines or from another database."""
    if not path.is_file() and not path.is_fifo():
        raise InputError(f"{path} is not a file. Give exported records or a Strop database.")
    if path.is_fifo() or is_export(path) or not path.stat().st_size:
        add_lines(store, ((f"{path}, line {number}", line) for number, line in json_lines(path, warn)), added)
    else:
        with Store(path) as other:
            add_lines(store, ((str(path), line) for line in export_lines(other)), added)


def open_records(path: Path, warn: Callable[[str], None]) -> Store:
    """For reading: a database, or exported lines."""
    if not is_export(path):
        return Store(path)
    store = Store(None)
    add_file(store, path, Added(), warn)
    return store


def open_to_write(path: Path) -> Store:
    if is_export(path):
        raise InputError(
            f"{path} is text, which can be read as records but not added to. "
            "Copy it into a database with `strop db import FILE --db NEW.db`."
        )
    return Store(path, writable=True)


def best_trials(store: Store, keep: int = 1) -> Iterator[tuple[Trial, bool]]:
    """Every trial, and whether compiling might use it.

    Those are the `keep` fastest of each template, variant, device and way of timing; each more accurate
    one that is the fastest of its accuracy; and those that a checked plan uses.
    """
    planned = {(plan.device, variant, code) for plan in store.plans() for variant, (_, code) in plan.kernels.items()}
    for _, variant, device, _ in store.series():
        trials = list(store.trials(variant=variant, device=device))
        kept = {id(trial) for trial in trials if (device, variant, trial.code) in planned}
        newest = max(trials, key=lambda trial: trial.at).generator
        for group in (trials, [trial for trial in trials if trial.generator == newest]):
            for timing in ("cold", "warm"):
                places: dict[str, int] = {}
                least_error = inf
                for trial, *_ in standings(group, timing):
                    place = places[trial.schedule["template"]] = places.get(trial.schedule["template"], 0) + 1
                    if place <= keep or trial.error < 0.8 * least_error:
                        kept.add(id(trial))
                    least_error = min(least_error, trial.error)
        yield from ((trial, id(trial) in kept) for trial in trials)
