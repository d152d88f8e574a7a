"""Reading and writing users' files safely.

Reading: only SQLite opens a database. Closing any descriptor of a file drops all of the process's POSIX locks on it,
and another process would then delete the log that this one's tuner is still writing to
(https://sqlite.org/howtocorrupt.html, section 2.2). So a path that a user gave is read with `first_bytes` or
`open_to_read`, never with `open`.

Writing: a file appears whole or not at all, and never in the place of something precious.
"""

import errno
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, TypeAlias

from strop.errors import InputError
from strop.system.locks import try_lock

if sys.platform == "win32":
    from strop.system.windows import files as system
else:
    from strop.system.posix import files as system

PathLike: TypeAlias = str | os.PathLike[str]

SQLITE_MAGIC = b"SQLite format 3\0"
DATABASE_COMPANIONS = ("-wal", "-shm", "-journal")  # the endings of the files that SQLite keeps beside a database
UNLOCKED_VFS = system.UNLOCKED_VFS  # SQLite's name for its way of opening a file without locks
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_REMEDIES: dict[int | None, str] = dict.fromkeys(NO_ROOM, "Free some space, or choose another place")
_REMEDIES[errno.EBUSY] = "Close it there, or choose another place"
_SMALLEST_DATABASE = 512  # bytes: one page of the smallest size
_DRAFT_FILE = re.compile(r"(\.strop-[0-9a-f]{12})\.(?:lock|part)")
_UNLOCKED_DRAFT_SECONDS = 600  # earlier releases lock no draft, so theirs count as abandoned after this long unchanged


class IsADatabaseError(OSError):
    """Like `IsADirectoryError`, so that a reader's handling of unreadable files covers it."""


def database_uri(path: Path) -> str:
    """Return SQLite's name for an absolute path, to which a query may be added."""
    uri = path.as_uri()
    # SQLite allows no host in a URI, so the server of a Windows share must be a part of the path.
    return uri if uri.startswith("file:///") else uri.replace("file:", "file://", 1)


def _is_database(path: PathLike) -> bool:
    """Ask SQLite, which keeps its descriptor open for as long as the process has locks on the file."""
    if not os.path.isfile(path) or os.path.getsize(path) < _SMALLEST_DATABASE:
        return False
    import sqlite3  # not at the top, as `strop --help` imports this module

    uri = f"{database_uri(Path(path).resolve())}?mode=ro&immutable=1"  # so it waits for no lock and creates no file
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        # A database that is being written may look corrupt from here, and is a database all the same.
        return error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)
    return True


def is_database_companion(path: PathLike) -> bool:
    """Whether the path is that of a database's log or index, such as `tuning.db-wal`."""
    name = os.path.realpath(path)
    return name.endswith(DATABASE_COMPANIONS) and _is_database(name.rpartition("-")[0])


def open_to_read(path: PathLike) -> BufferedReader:
    """Like `open(path, "rb")`, but it raises `IsADatabaseError` for a database or one of its companions."""
    if is_database_companion(path) or _is_database(path):
        raise IsADatabaseError(errno.EINVAL, "Is an SQLite database", os.fspath(path))
    _refuse_folder(path)
    return open(path, "rb")


def _refuse_folder(path: PathLike) -> None:
    """Windows would only say that permission is denied."""
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))


def first_bytes(path: PathLike, count: int) -> bytes:
    """Return the start of a regular file, and nothing for anything else.

    A database and its companions are not opened, and give `SQLITE_MAGIC`.
    """
    try:
        if not os.path.isfile(path) or not os.path.getsize(path):  # an empty file may be a database in the making
            return b""
        with open_to_read(path) as file:
            return file.read(count)
    except IsADatabaseError:
        return SQLITE_MAGIC[:count]
    except (OSError, ValueError):
        return b""


def looks_like_database(path: PathLike) -> bool:
    """Whether it is a database, however damaged, or one of a database's companions."""
    return first_bytes(path, len(SQLITE_MAGIC)) == SQLITE_MAGIC


def is_private(file: Path | int) -> bool:
    """Whether a file or folder is this user's, and nobody else may write to it. A link is not followed."""
    return system.is_private(file)


@contextmanager
def open_private(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file that `is_private`, and is no link. Raises `OSError` for anything else."""
    with open(system.open_without_following(path), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode) or not is_private(file.fileno()):
            raise PermissionError(errno.EPERM, "Others may have written it", os.fspath(path))
        yield file


def refuse_to_replace(output: PathLike, inputs: Iterable[PathLike | None]) -> None:
    """Raise `InputError` if `output` is one of the `inputs`, which are gone through only if `output` exists."""
    for path in filter(None, inputs if os.path.isfile(output) else ()):
        if os.path.isfile(path) and os.path.samefile(output, path):
            raise InputError(f"{os.fspath(output)} is also an input, and would be lost. Choose another output.")


@contextmanager
def replacing(path: PathLike, database: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once the block has ended without error.

    Only a `database` may replace a database. A pipe or a device is written to directly.
    """
    name = os.fspath(path)
    if "\0" in name:
        raise InputError(f"{name!r} is not a path. Choose another output.")
    if is_database_companion(name) or (not database and looks_like_database(name)):
        raise InputError(f"{name} is a database, and would be lost. Choose another output.")
    try:
        _refuse_folder(name)
        if system.is_stream(name):
            with open(name, "ab") as file:
                yield file
            return
        final = Path(os.path.realpath(name))
        with draft_in(final.parent) as draft:
            with draft.open("xb") as file:
                yield file
                # A full disk may show only now, and a power cut must not leave an empty file.
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(final, draft)
            system.replace(draft, final)
    except OSError as error:
        remedy = _REMEDIES.get(error.errno, "Choose another place")
        raise InputError(f"cannot write {name}: {error.strerror}. {remedy}.") from None


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a new hidden path in `folder`, at which the caller may create a file, a folder or a database.

    Whatever is there when the block ends is removed. If the process is killed first, the next draft in that folder
    removes it: beside each `.strop-ID.part` lies a `.strop-ID.lock`, which is locked while its owner lives. The lock
    is a file of its own because a draft may be a database, which must not be opened.
    """
    _remove_abandoned_drafts(folder)
    while True:
        lock = folder / f".strop-{os.urandom(6).hex()}.lock"
        lock.touch(exist_ok=False)
        with ExitStack() as cleanup:
            cleanup.callback(_remove_draft, lock)
            is_mine = True
            with suppress(OSError):  # where the file system has no locks, nobody takes a draft for abandoned
                is_mine = cleanup.enter_context(try_lock(lock))
            if is_mine and lock.exists():  # another save may have found it in the moment before it was locked
                yield lock.with_suffix(".part")
                return


def _remove_abandoned_drafts(folder: Path) -> None:
    try:
        names = os.listdir(folder)
    except OSError:  # a folder may allow writing and forbid listing
        return
    for stem in {match[1] for match in map(_DRAFT_FILE.fullmatch, names) if match}:
        with suppress(OSError):  # it is in use, or has just gone
            _remove_if_abandoned(folder / f"{stem}.lock")


def _remove_if_abandoned(lock: Path) -> None:
    try:
        with try_lock(lock, shared=True) as is_abandoned:
            if is_abandoned:
                _remove_draft(lock)
    except FileNotFoundError:
        if time.time() - lock.with_suffix(".part").lstat().st_mtime > _UNLOCKED_DRAFT_SECONDS:
            _remove_draft(lock)


def _remove_draft(lock: Path) -> None:
    """The lock goes last, so that a removal that is itself killed can be finished later."""
    draft = lock.with_suffix(".part")
    for path in (*(Path(f"{draft}{ending}") for ending in DATABASE_COMPANIONS), draft, lock):
        with suppress(OSError):
            if stat.S_ISDIR(os.lstat(path).st_mode):
                shutil.rmtree(path)
            else:
                os.unlink(path)


def is_closed_pipe(error: OSError) -> bool:
    """Whether the error says that nobody reads the standard output any more, as after `| head`."""
    return system.is_closed_pipe(error)


def discard_stdout() -> None:
    """Send all later output nowhere, and with it whatever is still buffered."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
