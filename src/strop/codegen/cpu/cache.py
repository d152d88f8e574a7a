"""Object code kept on disk between processes. Whatever goes wrong here, the code is simply built again.

An entry is a checksum of its key and its code, then the code. Entries are spread over folders that are each
trimmed on their own, so that a write never has to list them all.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from strop.system.files import draft_in, is_private, read_private
from strop.targets import Target

_FOLDER = "kernels-v1"
_SHARDS = 64
_SHARD_BYTES = 2 << 20
_BLOCK_BYTES = 4096  # what even the smallest file takes
_CHECKSUM_BYTES = 32


def cached_code(digest: str, target: Target, build: Callable[[], bytes]) -> bytes:
    """Return what `build` returns, from the cache if it is there. `digest` stands for its LLVM text."""
    setting = os.environ.get("STROP_CACHE", "")
    if setting.lower() in ("off", "0"):
        return build()
    key = hashlib.sha256(f"{digest} {target.triple} {target.cpu} {_toolchain()}".encode()).hexdigest()
    root = Path(os.path.expanduser(setting or platformdirs.user_cache_dir("strop")), _FOLDER)
    path = root / f"{int(key, 16) % _SHARDS:02x}" / key
    with suppress(OSError):
        if code := _read(path):
            return code
    code = build()
    with suppress(OSError):
        _write(path, code)
    return code


def cached_function(description: str, target: Target, build: Callable[[], bytes]) -> bytes:
    """Like `cached_code`, for code that follows from its description and Strop's source, such as the thread pool.

    Writing the LLVM text, only to look it up, would take about as long as compiling it.
    """
    return cached_code(f"{description} {_source_digest()}", target, build)


@cache
def _source_digest() -> str:
    """Return a hash of the source that writes and renders the loop IR for processors."""
    here = Path(__file__).parent
    digest = hashlib.sha256()
    for folder in (here, here.parent.parent / "ir"):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def _toolchain() -> str:
    """Return all else that decides object code: LLVM, and the passes that are asked of it."""
    source = files("strop.codegen.cpu").joinpath("machine.py").read_bytes()
    return f"{llvmlite.__version__} {llvm.llvm_version_info} {hashlib.sha256(source).hexdigest()}"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    entry = read_private(path, _CHECKSUM_BYTES + _SHARD_BYTES)  # it is going to be run
    checksum = entry[:_CHECKSUM_BYTES]
    code = entry[_CHECKSUM_BYTES:]
    with suppress(OSError):
        os.utime(path)  # trimming drops the longest unused
    return code if checksum == _checksum(path, code) else None


def _write(path: Path, code: bytes) -> None:
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not is_private(folder.stat()):
            return
    with draft_in(path.parent) as draft:
        draft.touch(0o600)
        draft.write_bytes(_checksum(path, code) + code)
        draft.replace(path)
    _trim(path.parent)


def _trim(shard: Path) -> None:
    entries = [(path.lstat(), path) for path in shard.glob("[!.]*")]  # hidden files are other writers' drafts
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += max(status.st_size, _BLOCK_BYTES)
        if total > _SHARD_BYTES:
            path.unlink(missing_ok=True)
