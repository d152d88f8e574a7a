"""Opening, replacing and trusting files."""

import os
import stat
import sys
from pathlib import Path

assert sys.platform != "win32"

MACHINE_FOLDER = Path("/tmp")
UNLOCKED_VFS = "unix-none"


def open_without_following(path: Path, writable: bool = False) -> int:
    """Return a descriptor of an existing file, without following a link or waiting for a pipe's other end."""
    return os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | os.O_NOFOLLOW | os.O_NONBLOCK)


def create_public_file(path: Path) -> None:
    """Create an empty file that every user can read. Raises `FileExistsError` if there is one."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o444)
    os.fchmod(descriptor, 0o444)  # whatever the user's umask
    os.close(descriptor)


def is_private(file: Path | int) -> bool:
    """Whether a file or folder is this user's, and nobody else may write to it. A link is not followed."""
    status = os.fstat(file) if isinstance(file, int) else os.lstat(file)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def is_stream(name: str) -> bool:
    """Whether the path is that of a pipe, a device or a standard stream."""
    return name.startswith(("/dev/std", "/dev/fd/")) or (os.path.exists(name) and not os.path.isfile(name))


def is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


def replace(draft: Path, final: Path) -> None:
    """Give a file the name of another in one step."""
    os.replace(draft, final)
