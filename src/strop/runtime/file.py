"""The `.strop` file.

8 bytes   "\\x89STROP\\r\\n"
4 bytes   format version      (integers are little-endian)
4 bytes   CRC-32 of the version, the header, the objects and the weights
8 bytes   length of the header
header    JSON: the manifest, the length of each object, the length of the weights
the objects, then the weights, some of them narrowed: see `stored_weights.py`
"""

import io
import os
import struct
import zlib
from collections.abc import Iterable
from typing import BinaryIO

import msgspec

from strop.codegen.program import Manifest, Program
from strop.errors import InputError
from strop.runtime.old_formats import OLD_VERSIONS, is_from_between_releases, upgraded
from strop.runtime.stored_weights import NarrowRun, are_in_order, narrow_runs, read_parts, stored_bytes, stored_parts
from strop.system.files import PathLike, first_bytes, open_to_read, replacing
from strop.system.memory import allocate

MAGIC = b"\x89STROP\r\n"
VERSION = 4  # no release has written version 3
LIBRARY_SUFFIXES = (".so", ".dylib", ".dll", ".a", ".lib", ".o", ".obj")  # of the other files that a model compiles to
_PREFIX = struct.Struct("<8sIIQ")


class _FileHeader(msgspec.Struct, omit_defaults=True):
    manifest: Manifest
    object_bytes: list[int]
    weight_bytes: int  # in memory
    narrow_runs: list[NarrowRun] = []


def write_program(program: Program, path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        file.writelines(program_contents(program))


def program_to_bytes(program: Program) -> bytes:
    """Return what its file would hold."""
    return b"".join(program_contents(program))


def program_from_bytes(data: bytes) -> Program:
    return read_open_program(io.BytesIO(data), len(data), "the pickled model")


def program_contents(program: Program) -> list[bytes | memoryview]:
    """Return all that precedes the weights, and then the parts of the weights."""
    runs = narrow_runs(program.weights)
    parts = list(stored_parts(program.weights, runs))
    object_bytes = list(map(len, program.objects))
    header = msgspec.json.encode(_FileHeader(program.manifest, object_bytes, program.weights.size, runs))
    code = b"".join(program.objects)
    checksum = _checksum(VERSION, header + code, parts)
    return [_PREFIX.pack(MAGIC, VERSION, checksum, len(header)) + header + code, *parts]


def _checksum(version: int, header_and_code: bytes, weights: Iterable[memoryview]) -> int:
    """It covers the version, so that damage cannot make a file pass for one whose code is called in another way."""
    covered_version = b"" if version in OLD_VERSIONS else version.to_bytes(4, "little")
    checksum = zlib.crc32(covered_version + header_and_code)
    for part in weights:
        checksum = zlib.crc32(part, checksum)
    return checksum


def is_program(path: PathLike) -> bool:
    return first_bytes(path, len(MAGIC)) == MAGIC


def read_program(path: str | os.PathLike[str]) -> Program:
    try:
        with open_to_read(path) as file:
            return read_open_program(file, os.fstat(file.fileno()).st_size, str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def read_open_program(file: BinaryIO, size: int, name: str) -> Program:
    """Read a file of `size` bytes from its start. Errors call it `name`."""
    damaged = InputError(f"{name} is truncated or damaged. Copy it again, or compile the model again.")
    prefix = file.read(_PREFIX.size)
    if not prefix.startswith(MAGIC):
        raise InputError(f"{name} is not a compiled Strop model. Make one with `strop compile MODEL -o FILE`.")
    if len(prefix) < _PREFIX.size:
        raise damaged
    _, version, checksum, header_bytes = _PREFIX.unpack(prefix)
    if version > VERSION:
        raise InputError(f"{name} has format {version}, and this Strop reads up to {VERSION}. Upgrade Strop.")
    if version < 1:
        raise damaged
    text = file.read(min(header_bytes, size))
    try:
        header = msgspec.json.decode(text, type=_FileHeader)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise damaged from None
    if not are_in_order(header.narrow_runs, header.weight_bytes):
        raise damaged
    sizes = [*header.object_bytes, stored_bytes(header.weight_bytes, header.narrow_runs)]
    if min(sizes) < 0 or _PREFIX.size + header_bytes + sum(sizes) != size:
        raise damaged
    objects = tuple(file.read(length) for length in header.object_bytes)
    weights = allocate(header.weight_bytes)
    if _checksum(version, text + b"".join(objects), read_parts(file, weights, header.narrow_runs)) != checksum:
        raise damaged
    program = Program(header.manifest, objects, weights)
    if version in OLD_VERSIONS:
        return upgraded(program)
    if is_from_between_releases(program):
        raise InputError(f"{name} was written by a development version of Strop. Compile the model again.")
    return program
