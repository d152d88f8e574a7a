"""Files that are kept between processes, in the user's cache folder. They hold code, so only their owner's count."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from strop.system.files import draft_in, is_private, open_private

_BLOCK_BYTES = 4096  # what even the smallest file takes


class CacheFolder:
    """A folder of the cache that stays within `most_bytes`. The entries that have been unused for longest go first."""

    def __init__(self, name: str, most_bytes: int) -> None:
        setting = os.environ.get("STROP_CACHE", "")
        self.is_on = setting.lower() not in ("off", "0")
        self._root = Path(os.path.expanduser(setting or platformdirs.user_cache_dir("strop", appauthor=False)))
        self._parts = Path(name).parts
        self._path = self._root / name
        self._most_bytes = most_bytes

    @contextmanager
    def open(self, entry: str) -> Iterator[BinaryIO]:
        """Open an entry to read it. Raises `OSError` if there is none that can be trusted."""
        if not self.is_on:
            raise FileNotFoundError(errno.ENOENT, "The cache is off", entry)
        with open_private(self._path / entry) as file:
            with suppress(OSError):
                os.utime(self._path / entry)
            yield file

    def add(self, entry: str, contents: Iterable[bytes | memoryview]) -> None:
        """Write an entry, whole or not at all. Where the folder cannot be written, nothing happens."""
        with suppress(OSError):
            if self.is_on and self._is_made_private():
                with draft_in(self._path) as draft:
                    draft.touch(0o600)
                    with draft.open("wb") as file:
                        file.writelines(contents)
                    draft.replace(self._path / entry)
                self._trim()

    def _is_made_private(self) -> bool:
        folder = self._root
        for part in self._parts:
            folder /= part
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not is_private(folder.resolve()):
                return False
        return True

    def _trim(self) -> None:
        with os.scandir(self._path) as found:  # hidden files are other writers' drafts
            entries = [(x.stat(follow_symlinks=False), x.name) for x in found if not x.name.startswith(".")]
        total = 0
        for status, name in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += max(status.st_size, _BLOCK_BYTES)
            if total > self._most_bytes:
                (self._path / name).unlink(missing_ok=True)
