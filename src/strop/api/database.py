"""`strop.Database`."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from strop.codegen.space import schedule_from_json
from strop.errors import InputError, ShapeError
from strop.export.toolchain import scratch_folder
from strop.graph.describe import describe_task
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Json, Variant
from strop.records import RecordStore, StoredPlan, Trial, database_path, standings
from strop.records.exchange import (
    add_file,
    add_lines,
    best_trials,
    export_lines,
    merge_into,
    open_records,
    open_to_write,
)
from strop.system.files import PathLike, refuse_to_replace, replacing
from strop.targets import Device
from strop.text import escaped_json

_TEXT_SUFFIXES = (".json", ".jsonl", ".log", ".txt")


class TaskRecords(Struct, frozen=True):
    """What is known of one task on one device."""

    task: str
    description: str
    device: Device
    variants: int
    trials: int
    failed: int
    seconds: float | None  # of the best trial; for an open task, at the sizes in its description
    schedule: str | None


class Database:
    """A tuning database. You can give it to any function as `db`.

    It holds nothing open between calls, and you may read it while a tuner writes to it.

    path: The file. By default it is the one that `STROP_DB` names, or else `tuning.db` in your data folder.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self.path = database_path(path)
        self._given = self.path if path else None  # only a missing file that the user named earns a warning

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        return f"Database({os.fspath(self)!r})"

    def _read(self) -> RecordStore:
        return open_records(self._given)

    def trials(self, task: str | None = None) -> Iterator[Trial]:
        """Yield all trials, or those of the task with this id. The oldest comes first."""
        with self._read() as store:
            yield from store.trials(task=task)

    def plans(self) -> list[StoredPlan]:
        """Return the plans of the whole models that were tuned."""
        with self._read() as store:
            return store.plans()

    def tasks(self) -> list[TaskRecords]:
        """Return a summary for each task and device, as `strop db list` shows. The last one tuned comes first."""
        with self._read() as store:
            groups: dict[tuple[str, Device], list[str]] = {}
            for task, variant, device, _ in store.series():
                groups.setdefault((task, device), []).append(variant)
            return [_summarised(store, task, device, variants) for (task, device), variants in groups.items()]

    def lines(self, *, best: bool = False) -> Iterator[str]:
        """Yield the lines of JSON that `export` writes. With `best`, yield only those that compiling might use."""
        with self._read() as store:
            yield from (escaped_json(msgspec.json.encode(line).decode()) + "\n" for line in _lines(store, best))

    def export(self, path: PathLike) -> int:
        """Write every trial as a line of JSON, and return their number."""
        return self._write_lines(path, best=False)

    def best(self, path: PathLike) -> int:
        """Write the few trials and plans that compiling uses, and return the number of trials.

        The file is lines of JSON if its name ends in .json or .jsonl, and a database otherwise.
        """
        if Path(path).suffix.lower() in _TEXT_SUFFIXES:
            return self._write_lines(path, best=True)
        self._check_output(path)
        if os.path.exists(f"{path}-wal") or (os.path.isfile(path) and not _holds_only_best(Path(path))):
            raise InputError(f"{path} holds more than best trials, or is in use. Choose another output.")
        with scratch_folder() as folder, self._read() as store:
            draft = folder / "best.db"
            with RecordStore(draft, writable=True) as small:
                added = add_lines(small, ((str(self.path), line) for line in _lines(store, best=True)))
            with replacing(path, database=True) as file:
                file.write(draft.read_bytes())
        return added

    def merge(self, *paths: PathLike) -> int:
        """Add the trials and plans of other databases or exported files, and return how many trials were new.

        If any file has a fault, nothing is added.
        """
        with RecordStore(None) as staged:
            for path in paths:
                add_file(staged, Path(path))
            return merge_into(self.path, staged)

    def prune(self, keep: int = 5) -> int:
        """Keep only the `keep` fastest trials of each kernel, template and device. Return how many were dropped.

        Failed trials stay, so that their schedules are never chosen. Later tuning may try the dropped schedules again.
        """
        if keep < 1:
            raise InputError(f"pruning must keep at least 1 trial of each template, not {keep}.")
        if not os.path.exists(self.path):
            return 0
        with open_to_write(self.path) as store:
            with store.transaction():
                dropped = [trial for trial, is_kept in best_trials(store, keep) if not is_kept]
                store.remove_trials(dropped)
            store.compact()
        return len(dropped)

    def _check_output(self, path: PathLike) -> None:
        if not os.path.exists(self.path):
            raise InputError(f"{self.path} does not exist, so there is nothing to write. Check --db.")
        refuse_to_replace(path, [self.path])

    def _write_lines(self, path: PathLike, best: bool) -> int:
        self._check_output(path)
        count = 0
        with replacing(path) as file:
            for line in self.lines(best=best):
                file.write(line.encode())
                count += 1
        return count


def _holds_only_best(path: Path) -> bool:
    with RecordStore(path) as store:
        return all(is_kept for _, is_kept in best_trials(store))


def _lines(store: RecordStore, best: bool) -> Iterable[Json]:
    return export_lines(store, (trial for trial, is_kept in best_trials(store) if is_kept) if best else None)


def _latest_sizes(trials: Iterable[Trial]) -> SymbolValues:
    """Return the largest sizes of the last round. With fixed shapes, they are `()`."""
    rounds = ((m.at, math.prod(m.sizes), m.sizes) for trial in trials for m in trial.measurements)
    return max(rounds, default=(0, 0, ()))[2]


def _description(variant: Variant | None, sizes: SymbolValues) -> str:
    if variant is None:
        return "an operator that this version lacks"
    with suppress(LookupError, ShapeError):  # the sizes may be damaged
        return describe_task(variant.task, ((sizes, 1.0),) if sizes else ())
    return str(variant.task)


def _summarised(store: RecordStore, task: str, device: Device, variants: list[str]) -> TaskRecords:
    groups = [list(store.trials(variant=variant, device=device)) for variant in variants]
    known = store.variant(variants[0])
    sizes = _latest_sizes(groups[0])
    if sizes:  # each variant numbers its symbols in its own way, so only the latest has a time at these sizes
        leaders = standings(groups[0], "cold", sizes=sizes)[:1]
    else:
        leaders = [standing for trials in groups for standing in standings(trials, "cold")[:1]]
    best = min(leaders, key=lambda standing: standing.seconds, default=None)
    return TaskRecords(
        task=task,
        description=_description(known, sizes),
        device=device,
        variants=len(variants),
        trials=sum(map(len, groups)),
        failed=sum(trial.status != "ok" for trials in groups for trial in trials),
        seconds=best.seconds if best else None,
        schedule=str(schedule_from_json(best.trial.schedule) or best.trial.schedule["template"]) if best else None,
    )
