"""Locks on files, between processes and between threads. The system frees them when their holder dies."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    from strop.system.windows import files as system
else:
    from strop.system.posix import files as system

# The same for all users, unlike TMPDIR, and for one machine only, unlike the home folder.
MACHINE_FOLDER = system.MACHINE_FOLDER


@contextmanager
def try_lock(path: Path, shared: bool = False) -> Iterator[bool]:
    """Lock an existing file for the block if that needs no waiting, and yield whether it is locked.

    Another user may own the file, so no link is followed and nothing is read or written. Raises `OSError` if the file
    cannot be opened, or its file system has no locks.
    """
    import portalocker  # not at the top, as `strop --help` imports this module

    mode = portalocker.LockFlags.SHARED if shared else portalocker.LockFlags.EXCLUSIVE
    # Where a network's file system stands in for flock, an exclusive lock needs a file that is open for writing.
    descriptor = system.open_without_following(path, writable=not shared and os.access(path, os.W_OK))
    is_locked = False
    try:
        try:
            portalocker.lock(descriptor, mode | portalocker.LockFlags.NON_BLOCKING)
            is_locked = True
        except portalocker.AlreadyLocked:
            pass
        except portalocker.LockException:
            raise OSError(errno.ENOLCK, "its file system has no locks") from None
        yield is_locked
    finally:
        if is_locked:
            portalocker.unlock(descriptor)  # closing is not enough if a forked child has the descriptor too
        os.close(descriptor)


def make_public_lock_file(path: Path) -> None:
    """Create an empty file that every user can lock, and its folder, unless they exist."""
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o1777)
    if path.parent.is_symlink():  # another user could have pointed it anywhere
        raise OSError(errno.ENOTDIR, "it is a link")
    with suppress(FileExistsError):
        system.create_public_file(path)


def is_held_by_stopped_process(path: Path) -> bool:
    """Whether a process of this user has the file open and is stopped, as by Ctrl-Z or a debugger."""
    if sys.platform == "win32":  # which has no Ctrl-Z, and where listing a process's files may hang
        return False
    import psutil

    real_path = os.path.realpath(path)
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # it has ended, or is another user's
            is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            if is_stopped and any(file.path == real_path for file in process.open_files()):
                return True
    return False
