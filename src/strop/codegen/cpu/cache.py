"""Object code kept on disk between processes. Whatever goes wrong here, the code is simply built again.

An entry is a checksum of its key and its code, then the code. Entries are spread over folders that are each
trimmed on their own, so that a write never has to list them all.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from strop.system.cache import CacheFolder
from strop.targets import Target

_FOLDER = "kernels-v1"
_SHARDS = 64
_SHARD_BYTES = 2 << 20
_CHECKSUM_BYTES = 32


def cached_code(digest: str, target: Target, build: Callable[[], bytes]) -> bytes:
    """Return what `build` returns, from the cache if it is there. `digest` stands for its LLVM text."""
    code = find_code(digest, target)
    if not code:
        code = build()
        keep_code(digest, target, code)
    return code


def find_code(digest: str, target: Target) -> bytes:
    """Return the code that is kept for a digest of LLVM text, or else nothing."""
    shard, key = _place_of(digest, target)
    with suppress(OSError), shard.open(key) as file:
        checksum = file.read(_CHECKSUM_BYTES)
        code = file.read(_SHARD_BYTES)
        if checksum == _checksum(key, code):
            return code
    return b""


def keep_code(digest: str, target: Target, code: bytes) -> None:
    shard, key = _place_of(digest, target)
    shard.add(key, [_checksum(key, code), code])


def _place_of(digest: str, target: Target) -> tuple[CacheFolder, str]:
    key = hashlib.sha256(f"{digest} {target.triple} {target.cpu} {_toolchain()}".encode()).hexdigest()
    return CacheFolder(f"{_FOLDER}/{int(key, 16) % _SHARDS:02x}", _SHARD_BYTES), key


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


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
