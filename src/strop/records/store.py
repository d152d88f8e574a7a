"""Reading and writing tuning records."""

from __future__ import annotations

import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypedDict

import msgspec
import platformdirs

from strop.errors import DatabaseError, InputError
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Json, Task, Variant, canonical_json, digest
from strop.ir.sizes import LARGEST_SIZE
from strop.records import schema
from strop.records.types import Measurement, PrecisionFindings, Status, StoredPlan, Timing, Trial
from strop.system.files import PathLike, is_database_companion
from strop.targets import Device

_DEVICE = "(SELECT id FROM devices WHERE processor = ? AND target = ? AND threads = ?)"
_TRIAL = f"variant = ? AND device = {_DEVICE} AND schedule = ? AND code = ?"

# SQLite keeps any value in any column, so rows are checked as they are read.
_Threads: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
_Number: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]
_Seconds: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=1e300)]
_Size: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_SIZE)]


class _TrialRow(msgspec.Struct, array_like=True, gc=False):
    """A trial with one of its measurements. Checking against a tuple type would analyse that type for each row."""

    id: int
    task: str
    variant: str
    processor: str
    target: str
    threads: _Threads
    schedule: str
    status: Status
    code: str
    generator: str
    at: _Number
    cost_s: _Number
    error: float
    detail: str
    seconds: _Seconds | None
    timing: Timing | None
    measured_at: _Number | None
    sizes: str | None


class _StoredSchedule(TypedDict):
    template: str
    knobs: Json


_decode_schedule: Callable[[str], Any] = msgspec.json.Decoder(_StoredSchedule).decode
_decode_sizes: Callable[[str], SymbolValues] = lru_cache(1024)(msgspec.json.Decoder(tuple[_Size, ...]).decode)


def _trial(rows: Sequence[_TrialRow]) -> Trial:
    row = rows[0]
    measurements = tuple(
        Measurement(m.seconds, m.timing, m.measured_at, _decode_sizes(m.sizes or "[]"))
        for m in rows
        if m.seconds and m.timing and m.measured_at is not None
    )
    return Trial(
        task=row.task,
        variant=row.variant,
        device=Device(row.processor, row.target, row.threads),
        schedule=_decode_schedule(row.schedule),
        status=row.status,
        code=row.code,
        generator=row.generator,
        at=row.at,
        cost_s=row.cost_s,
        error=row.error,
        detail=row.detail,
        measurements=measurements,
    )


def database_path(path: PathLike | None) -> Path:
    """Return the given file; else the one that STROP_DB names; else the user's own."""
    chosen = path or os.environ.get("STROP_DB")
    return Path(chosen or platformdirs.user_data_path("strop", appauthor=False) / "tuning.db").expanduser()


def tolerated_key(model: str, tolerance: str) -> str:
    """Return what stands for the model in a plan for a tolerance."""
    return f"{model}@{tolerance}"


def _device_key(device: Device) -> tuple[str, str, int]:
    return device.processor, device.target, device.threads


def _trial_key(trial: Trial) -> tuple[object, ...]:
    return trial.variant, *_device_key(trial.device), canonical_json(trial.schedule), trial.code


class RecordStore:
    """An open database. Each write is committed before it returns, unless it is inside `transaction`."""

    def __init__(self, path: Path | None, writable: bool = False) -> None:
        """With no path, the database is in memory."""
        self.path = path
        with self._with_clear_errors():
            if path is None:
                self._connection = schema.open_memory()
            elif path.is_dir():
                raise InputError(f"{path} is a folder. Give a file for the database, such as {path / 'tuning.db'}.")
            elif is_database_companion(path):
                raise InputError(f"{path} is only a part of a database. Give the name without its last ending.")
            else:
                self._connection = (schema.open_for_writing if writable else schema.open_for_reading)(path)

    def __enter__(self) -> RecordStore:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _with_clear_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB:
                raise InputError(f"{self.path} is not a Strop database. Give another file.") from None
            remedy = {
                sqlite3.SQLITE_CORRUPT: "Restore a copy, or start a new database with --db",
                sqlite3.SQLITE_FULL: "Free some space and run the same command; finished trials are kept",
                sqlite3.SQLITE_IOERR: "Check that its disk works and has space; finished trials are kept",
                sqlite3.SQLITE_BUSY: "Another process holds it; try again when that has ended",
            }.get(code, "Check that the file and its folder can be written, or choose another with --db")
            raise DatabaseError(f"cannot use the database {self.path}: {error}. {remedy}.") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DatabaseError(f"{self.path} holds a damaged record ({error}). Restore a copy.") from None
        except OSError as error:
            raise DatabaseError(f"cannot use the database {self.path}: {error.strerror}. Choose another.") from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All that is written inside is kept, or none of it."""
        if self._connection.in_transaction:
            yield
            return
        with self._with_clear_errors():
            self._connection.execute("BEGIN IMMEDIATE")
            with self._connection:
                yield

    def _rows(self, query: str, *values: object) -> Iterator[Any]:
        with self._with_clear_errors():
            # `yield from cursor` would close the cursor with this generator, which fails once the store is closed.
            yield from iter(self._connection.execute(query, values).fetchone, None)

    def add_variant(self, variant: Variant) -> None:
        self.add_definitions(variant.task.id, variant.task.to_json(), variant.id, variant.to_json())

    def add_definitions(self, task: str, task_definition: Json, variant: str, variant_definition: Json) -> None:
        with self.transaction():
            execute = self._connection.execute
            execute("INSERT OR IGNORE INTO tasks VALUES (?, ?)", (task, canonical_json(task_definition)))
            execute(
                "INSERT OR IGNORE INTO variants VALUES (?, ?, ?)", (variant, task, canonical_json(variant_definition))
            )

    def _add_device(self, device: Device) -> None:
        query = "INSERT OR IGNORE INTO devices (processor, target, threads) VALUES (?, ?, ?)"
        self._connection.execute(query, _device_key(device))

    def add_trial(self, trial: Trial) -> bool:
        """Store a trial, and return whether it is new. A known one only gains the measurements that it lacks."""
        key = _trial_key(trial)
        execute = self._connection.execute
        with self.transaction():
            self._add_device(trial.device)
            added = execute(
                f"INSERT OR IGNORE INTO trials VALUES (NULL, ?, {_DEVICE}, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*key, trial.status, trial.generator, trial.at, trial.cost_s, trial.error, trial.detail),
            ).rowcount
            (number,) = execute(f"SELECT id FROM trials WHERE {_TRIAL}", key).fetchone()
            if not added and trial.status != "ok":  # a kernel that has failed once is not to be trusted
                execute("UPDATE trials SET status = ?, detail = ? WHERE id = ?", (trial.status, trial.detail, number))
            self._add_measurements(number, trial.measurements)
        return bool(added)

    def _add_measurements(self, trial: int, measurements: Sequence[Measurement]) -> None:
        fixed_rows = [(trial, m.at, m.timing, m.seconds) for m in measurements if not m.sizes]
        self._connection.executemany("INSERT OR IGNORE INTO measurements VALUES (?, ?, ?, ?)", fixed_rows)
        open_rows = [(trial, m.at, m.timing, m.seconds, canonical_json(m.sizes)) for m in measurements if m.sizes]
        if open_rows:
            schema.add_open_measurements(self._connection)
            self._connection.executemany("INSERT OR IGNORE INTO open_measurements VALUES (?, ?, ?, ?, ?)", open_rows)

    def _has_open_measurements(self) -> bool:
        with self._with_clear_errors():
            return schema.has_open_measurements(self._connection)

    def confirm(self, trial: Trial, generator: str) -> None:
        """Note that another version of the compiler generates the same code."""
        with self.transaction():
            self._connection.execute(f"UPDATE trials SET generator = ? WHERE {_TRIAL}", (generator, *_trial_key(trial)))

    def trials(
        self, *, task: str | None = None, variant: str | None = None, device: Device | None = None
    ) -> Iterator[Trial]:
        """Yield the trials that match all that is given, in the order in which they were added."""
        conditions: dict[str, Sequence[object]] = {}
        if task is not None:
            conditions["t.variant IN (SELECT id FROM variants WHERE task = ?)"] = [task]
        if variant is not None:
            conditions["t.variant = ?"] = [variant]
        if device is not None:
            conditions[f"t.device = {_DEVICE}"] = _device_key(device)
        measured = "m.seconds, m.timing, m.at, NULL"
        joins = "LEFT JOIN measurements m ON m.trial = t.id"
        if self._has_open_measurements():  # a trial's measurements are all in one of the two tables
            measured = "coalesce(o.seconds, m.seconds), coalesce(o.timing, m.timing), coalesce(o.at, m.at), o.sizes"
            joins += " LEFT JOIN open_measurements o ON o.trial = t.id"
        query = f"""
            SELECT t.id, v.task, t.variant, d.processor, d.target, d.threads, t.schedule, t.status, t.code,
                t.generator, t.at, t.cost_s, t.error, t.detail, {measured}
            FROM trials t CROSS JOIN variants v ON v.id = t.variant CROSS JOIN devices d ON d.id = t.device
            {joins} WHERE {" AND ".join(conditions) or "1"} ORDER BY t.id"""
        rows = self._rows(query, *(value for values in conditions.values() for value in values))
        with self._with_clear_errors():
            for _, same in groupby(rows, lambda row: row[0]):
                yield _trial([msgspec.convert(row, _TrialRow) for row in same])

    def definitions(self, variant: str) -> tuple[Json, Json]:
        """Return the definitions of a stored variant's task, and of the variant itself."""
        query = "SELECT t.definition, v.definition FROM variants v JOIN tasks t ON t.id = v.task WHERE v.id = ?"
        with self._with_clear_errors():
            ((task, own),) = msgspec.convert(list(self._rows(query, variant)), tuple[tuple[str, str]])
            return msgspec.json.decode(task, type=Json), msgspec.json.decode(own, type=Json)

    def variant(self, variant: str) -> Variant | None:
        """Return the variant with this id; None if this version lacks its operator, or its definition is damaged."""
        task, definition = self.definitions(variant)
        if variant != digest({"task": digest(task), **definition}):
            return None
        try:
            return Variant.from_json(Task.from_json(task), definition)
        except (LookupError, msgspec.ValidationError):
            return None

    def series(self) -> list[tuple[str, str, Device, int]]:
        """Return each task, variant and device that has trials, and how many; the most recently tuned first."""
        query = """
            SELECT v.task, t.variant, d.processor, d.target, d.threads, t.count
            FROM (SELECT variant, device, count(*) AS count, max(id) AS last FROM trials GROUP BY variant, device) t
            JOIN variants v ON v.id = t.variant JOIN devices d ON d.id = t.device ORDER BY t.last DESC"""
        with self._with_clear_errors():
            rows = msgspec.convert(list(self._rows(query)), list[tuple[str, str, str, str, _Threads, int]])
        return [
            (task, variant, Device(processor, target, threads), count)
            for task, variant, processor, target, threads, count in rows
        ]

    def recent_series(self, trials: int) -> list[tuple[str, Device]]:
        """Return the variants and devices of that many of the last trials; the most recently tuned first."""
        query = """
            SELECT t.variant, d.processor, d.target, d.threads
            FROM (SELECT id, variant, device FROM trials ORDER BY id DESC LIMIT ?) t
            CROSS JOIN devices d ON d.id = t.device GROUP BY t.variant, t.device ORDER BY max(t.id) DESC"""
        with self._with_clear_errors():
            rows = msgspec.convert(list(self._rows(query, trials)), list[tuple[str, str, str, _Threads]])
        return [(variant, Device(processor, target, threads)) for variant, processor, target, threads in rows]

    def tuned_variants(self, device: Device, task: str | None = None) -> list[str]:
        """Return the ids of the variants that have trials on the device. The cost does not grow with their trials."""
        query = f"""
            SELECT id FROM variants v WHERE {"task = ?" if task else "? IS NULL"}
            AND EXISTS (SELECT 1 FROM trials WHERE variant = v.id AND device = {_DEVICE}) ORDER BY rowid"""
        return [str(name) for (name,) in self._rows(query, task, *_device_key(device))]

    def devices(self, task: str) -> list[Device]:
        """Return the devices that have trials of a task, the newest device first."""
        query = """
            SELECT processor, target, threads FROM devices d WHERE EXISTS (
                SELECT 1 FROM variants v CROSS JOIN trials t ON t.variant = v.id AND t.device = d.id WHERE v.task = ?
            ) ORDER BY d.id DESC"""
        with self._with_clear_errors():
            rows = msgspec.convert(list(self._rows(query, task)), list[tuple[str, str, _Threads]])
        return [Device(*row) for row in rows]

    def last_trial(self) -> int:
        """Return a number that grows with each new trial, and is at least the number of trials."""
        ((number,),) = self._rows("SELECT coalesce(max(id), 0) FROM trials")
        return int(number)

    def fingerprint(self) -> list[tuple[float, ...]]:
        """Return numbers that change whenever Strop adds, changes or removes a record."""
        queries = [
            "SELECT count(*), total(at), total(status = 'ok') FROM trials",
            "SELECT count(*), total(at), total(seconds) FROM measurements",
            "SELECT count(*), total(at) FROM plans",
        ]
        if self._has_open_measurements():
            queries.append("SELECT count(*), total(at), total(seconds) FROM open_measurements")
        return [row for query in queries for row in self._rows(query)]

    def remove_trials(self, trials: Iterable[Trial]) -> None:
        with self.transaction():
            self._connection.executemany(f"DELETE FROM trials WHERE {_TRIAL}", list(map(_trial_key, trials)))

    def add_plan(self, plan: StoredPlan) -> None:
        """Store a plan, in the place of any older one for the same model, options and device."""
        with self.transaction():
            self._add_device(plan.device)
            self._connection.execute(
                f"""INSERT INTO plans VALUES (?, ?, {_DEVICE}, ?, ?) ON CONFLICT (model, exact, device)
                DO UPDATE SET at = excluded.at, definition = excluded.definition WHERE excluded.at > at""",
                (plan.model, plan.exact, *_device_key(plan.device), plan.at, canonical_json(plan)),
            )

    def plan(self, model: str, exact: bool, device: Device) -> StoredPlan | None:
        """Return a model's plan, if any. One that was chosen by a broken clock, which gave zero, does not count."""
        condition = f"WHERE model = ? AND exact = ? AND device = {_DEVICE}"
        plans = self._plans(condition, model, exact, *_device_key(device))
        return next((plan for plan in plans if plan.seconds > 0), None)

    def tolerated_plans(self, model: str, device: Device) -> list[StoredPlan]:
        """Return a model's plans for any tolerance, the oldest first."""
        condition = f"WHERE model GLOB ? AND device = {_DEVICE} ORDER BY at"
        plans = self._plans(condition, tolerated_key(model, "*"), *_device_key(device))
        return [plan for plan in plans if plan.tolerated and plan.tolerated.limit > 0 and plan.seconds > 0]

    def has_plans(self, device: Device) -> bool:
        return bool(list(self._rows(f"SELECT 1 FROM plans WHERE device = {_DEVICE} LIMIT 1", *_device_key(device))))

    def plans(self) -> list[StoredPlan]:
        return self._plans("ORDER BY at")

    def plans_like(self, structure: str, device: Device) -> list[StoredPlan]:
        """Return the plans of models with this structure, whatever their weights and pipelines; the oldest first."""
        condition = f"WHERE device = {_DEVICE} AND instr(definition, ?) ORDER BY at"
        return self._plans(condition, *_device_key(device), f'"{structure}"')

    def _plans(self, condition: str, *values: object) -> list[StoredPlan]:
        with self._with_clear_errors():
            rows = self._rows(f"SELECT CAST(definition AS TEXT) FROM plans {condition}", *values)
            # Where a clock gave zeros, earlier releases divided by them and stored the result, which is not JSON.
            texts = (re.sub(r'"seconds":(NaN|Infinity)', '"seconds":0', text) for (text,) in rows)
            return [msgspec.json.decode(text, type=StoredPlan) for text in texts]

    def interim_findings(self, model: str, device: Device) -> PrecisionFindings | None:
        """Return what an unfinished search of a model's precisions has measured. The store must be writable."""
        with self.transaction():
            self._connection.execute(schema.INTERIM_FINDINGS)
            query = f"SELECT CAST(definition AS TEXT) FROM interim_findings WHERE model = ? AND device = {_DEVICE}"
            texts = [text for (text,) in self._rows(query, model, *_device_key(device))]
            return msgspec.json.decode(texts[0], type=PrecisionFindings) if texts else None

    def set_interim_findings(self, model: str, device: Device, findings: PrecisionFindings | None) -> None:
        """Store what a search has measured so far, or with None remove that."""
        key = (model, *_device_key(device))
        with self.transaction():
            self._connection.execute(schema.INTERIM_FINDINGS)
            self._add_device(device)
            self._connection.execute(f"DELETE FROM interim_findings WHERE model = ? AND device = {_DEVICE}", key)
            if findings:
                row = (*key, canonical_json(findings))
                self._connection.execute(f"INSERT INTO interim_findings VALUES (?, {_DEVICE}, ?)", row)

    def compact(self) -> None:
        """Remove the tasks and variants that have no trials, and shrink the file."""
        with self._with_clear_errors():
            self._connection.execute("DELETE FROM variants WHERE id NOT IN (SELECT variant FROM trials)")
            self._connection.execute("DELETE FROM tasks WHERE id NOT IN (SELECT task FROM variants)")
            self._connection.execute("VACUUM")
