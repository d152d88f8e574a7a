"""The database's tables, and opening a file that holds them."""

import os
import sqlite3
import time
from pathlib import Path

from strop.errors import InputError
from strop.system.files import UNLOCKED_VFS, database_uri

APPLICATION_ID = 0x53545250  # "STRP"
VERSION = 2
BUSY_SECONDS = 60
_NO_SHARING = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY)

_TABLES = """
CREATE TABLE tasks (id TEXT PRIMARY KEY, definition TEXT NOT NULL);
CREATE TABLE variants (id TEXT PRIMARY KEY, task TEXT NOT NULL REFERENCES tasks, definition TEXT NOT NULL);
CREATE INDEX variants_by_task ON variants (task);
CREATE TABLE devices (
    id INTEGER PRIMARY KEY, processor TEXT NOT NULL, target TEXT NOT NULL, threads INTEGER NOT NULL,
    UNIQUE (processor, target, threads)
);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY, variant TEXT NOT NULL REFERENCES variants, device INTEGER NOT NULL REFERENCES devices,
    schedule TEXT NOT NULL, code TEXT NOT NULL, status TEXT NOT NULL, generator TEXT NOT NULL, at REAL NOT NULL,
    cost_s REAL NOT NULL, error REAL NOT NULL, detail TEXT NOT NULL,
    UNIQUE (variant, device, schedule, code)
);
CREATE TABLE measurements (
    trial INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE, at REAL NOT NULL, timing TEXT NOT NULL,
    seconds REAL NOT NULL,
    PRIMARY KEY (trial, at, timing)
) WITHOUT ROWID;
CREATE TABLE plans (
    model TEXT NOT NULL, exact INTEGER NOT NULL, device INTEGER NOT NULL REFERENCES devices, at REAL NOT NULL,
    definition TEXT NOT NULL,
    PRIMARY KEY (model, exact, device)
)
"""

# All that version 2 adds. The other tables stay as they are, so a release that has the file open can go on writing.
_OPEN_MEASUREMENTS = """
CREATE TABLE open_measurements (
    trial INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE, at REAL NOT NULL, timing TEXT NOT NULL,
    seconds REAL NOT NULL, sizes TEXT NOT NULL,
    PRIMARY KEY (trial, at, timing, sizes)
) WITHOUT ROWID
"""

# What a search of precisions has measured before it has a plan to store that in. The first such search adds the table.
# Only `tune` reads it, and other releases ignore it, so it needs no new version.
INTERIM_FINDINGS = """
CREATE TABLE IF NOT EXISTS interim_findings (
    model TEXT NOT NULL, device INTEGER NOT NULL REFERENCES devices, definition TEXT NOT NULL,
    PRIMARY KEY (model, device)
)
"""


def open_memory() -> sqlite3.Connection:
    return _with_tables(_connect(":memory:"))


def open_for_writing(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    connection = _connect(database_uri(path.absolute()))
    try:
        _is_empty(connection, path)  # refuses another program's database before anything is written
        _use_write_ahead_log(connection)
        return _with_tables(connection)
    except BaseException:
        connection.close()
        raise


def open_for_reading(path: Path) -> sqlite3.Connection:
    """A missing database reads as an empty one, and is not created."""
    if not path.exists():
        return open_memory()
    # Readers and writers meet in a -shm file. Where there is none, and none can be made, nobody is writing.
    real = path.resolve()
    if os.path.exists(f"{real}-shm") or (os.access(real, os.W_OK) and os.access(real.parent, os.W_OK)):
        try:
            return _reader(path, "mode=rw")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in _NO_SHARING:
                raise
    if not os.path.exists(f"{real}-wal"):
        return _reader(path, "immutable=1")
    return _reader(path, f"mode=ro&vfs={UNLOCKED_VFS}", locking="EXCLUSIVE")  # which indexes the log in memory


def _reader(path: Path, query: str, locking: str = "NORMAL") -> sqlite3.Connection:
    connection = _connect(f"{database_uri(path.resolve())}?{query}")
    try:
        connection.execute(f"PRAGMA locking_mode = {locking}")
        connection.execute("PRAGMA query_only = ON")
        if not _is_empty(connection, path):
            return connection
    except BaseException:
        connection.close()
        raise
    connection.close()
    return open_memory()


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, uri=True)


def _is_empty(connection: sqlite3.Connection, path: Path) -> bool:
    """Whether it has no tables. Raises `InputError` if it is another program's, or of a later format."""
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != APPLICATION_ID:
        raise InputError(f"{path} is another program's SQLite database. Give Strop a file of its own.")
    if tables and version > VERSION:
        raise InputError(f"{path} has format {version}, and this Strop reads up to {VERSION}. Upgrade Strop.")
    return not tables


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Readers then never block the tuner, and a commit survives a killed process without waiting for the disk."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # this pragma does not wait for other processes
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous = NORMAL")


def has_open_measurements(connection: sqlite3.Connection) -> bool:
    """Return whether that table exists. Another process may add it at any time."""
    return int(connection.execute("PRAGMA user_version").fetchone()[0]) >= 2


def add_open_measurements(connection: sqlite3.Connection) -> None:
    """Add that table, within the caller's transaction. Until then, earlier releases can share the database."""
    if not has_open_measurements(connection):
        connection.execute(_OPEN_MEASUREMENTS)
        connection.execute(f"PRAGMA user_version = {VERSION}")


def _with_tables(connection: sqlite3.Connection) -> sqlite3.Connection:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("BEGIN IMMEDIATE")
    if not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        for statement in _TABLES.split(";"):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute("PRAGMA user_version = 1")
    connection.execute("COMMIT")
    return connection
