"""The `.strop` file. It has this for each target, the best first:

8 bytes   "\\x89STROP\\r\\n"
4 bytes   format version      (integers are little-endian)
4 bytes   CRC-32 of the version, the header, the objects and the weights
8 bytes   length of the header
header    JSON: the manifest, the length of each object, the length of the weights
the objects, then the weights, some of them narrowed or left to an earlier target: see `stored_weights.py`

A file of several targets ends with the CRC-32 of all its headers, since those decide which program is read.
"""

import io
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import BinaryIO, NamedTuple

import msgspec

from strop.codegen.program import Manifest, Program
from strop.errors import InputError
from strop.runtime.old_formats import OLD_VERSIONS, is_from_between_releases, upgraded
from strop.runtime.stored_weights import (
    EarlierWeights,
    NarrowRun,
    Span,
    narrow_runs,
    own_spans,
    read_parts,
    stored_parts,
)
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
    shared: list[Span] = []  # the weights that an earlier target has stored
    is_followed: bool = False  # by another target
    weight_sizes: tuple[int, ...] = ()  # so that equal weights are found again when the program is saved with others


def write_programs(programs: Sequence[Program], path: PathLike) -> None:
    with replacing(path) as file:
        file.writelines(file_contents(programs))


def programs_to_bytes(programs: Sequence[Program]) -> bytes:
    """Return what their file would hold."""
    return b"".join(file_contents(programs))


def programs_from_bytes(data: bytes) -> list[Program]:
    return ProgramFile(io.BytesIO(data), len(data), "the pickled model").read_all()


def file_contents(programs: Sequence[Program]) -> list[bytes | memoryview]:
    """Return the parts of a file, in order."""
    contents: list[bytes | memoryview] = []
    headers = []
    earlier = EarlierWeights()
    for number, program in enumerate(programs, 1):
        weights = program.weights
        is_followed = number < len(programs)
        shared = earlier.shared_with(program)
        runs = narrow_runs(weights, shared)
        object_bytes = list(map(len, program.objects))
        fields = _FileHeader(
            program.manifest, object_bytes, weights.size, runs, shared, is_followed, program.weight_sizes
        )
        header = msgspec.json.encode(fields)
        code = b"".join(program.objects)
        weights_offset = sum(map(len, contents)) + _PREFIX.size + len(header) + len(code)
        own = own_spans(weights.size, runs, shared, weights_offset)
        parts = list(stored_parts(weights, own))
        checksum = _checksum(VERSION, header + code, chain(parts, stored_parts(weights, shared)))
        contents += [_PREFIX.pack(MAGIC, VERSION, checksum, len(header)) + header + code, *parts]
        headers.append(header)
        if is_followed:
            earlier.add(program, own)
    return [*contents, _ending(headers)]


def _checksum(version: int, header_and_code: bytes, weights: Iterable[memoryview]) -> int:
    """It covers the version, so that damage cannot make a file pass for one whose code is called in another way."""
    covered_version = b"" if version in OLD_VERSIONS else version.to_bytes(4, "little")
    checksum = zlib.crc32(covered_version + header_and_code)
    for part in weights:
        checksum = zlib.crc32(part, checksum)
    return checksum


def _ending(headers: Sequence[bytes]) -> bytes:
    return zlib.crc32(b"".join(headers)).to_bytes(4, "little") if len(headers) > 1 else b""


def is_program(path: PathLike) -> bool:
    return first_bytes(path, len(MAGIC)) == MAGIC


@contextmanager
def open_programs(path: PathLike) -> Iterator["ProgramFile"]:
    try:
        with open_to_read(path) as file:
            yield ProgramFile(file, os.fstat(file.fileno()).st_size, str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def read_programs(path: PathLike) -> list[Program]:
    with open_programs(path) as stored:
        return stored.read_all()


def read_program(path: PathLike) -> Program:
    """Return a file's first program, whichever machine it is for."""
    with open_programs(path) as stored:
        return stored.read(0)


class _Entry(NamedTuple):
    """One target's part of a file."""

    checksum: int
    text: bytes  # of the header
    header: _FileHeader
    objects_offset: int
    own_spans: list[Span]

    @property
    def end(self) -> int:
        last = self.own_spans[-1]
        return last.offset_of(last.end)


class ProgramFile:
    """An open file, of which only the headers have been read."""

    def __init__(self, file: BinaryIO, size: int, name: str) -> None:
        """The file has `size` bytes. Errors call it `name`."""
        self.name = name
        self._file = file
        self._size = size
        self._version = self._read_version()
        self._entries = [self._read_entry(0)]
        while self._entries[-1].header.is_followed:
            self._entries.append(self._read_entry(self._entries[-1].end))
        ending = _ending([entry.text for entry in self._entries])
        file.seek(self._entries[-1].end)
        if file.read(len(ending) + 1) != ending:
            raise self._damaged()

    @property
    def manifests(self) -> list[Manifest]:
        """Those of its programs, the best first. In a file of just one, only `read` finds damage to it."""
        return [entry.header.manifest for entry in self._entries]

    def read(self, number: int) -> Program:
        """Read one program, and check it against its checksum."""
        entry = self._entries[number]
        header = entry.header
        self._file.seek(entry.objects_offset)
        objects = tuple(self._file.read(length) for length in header.object_bytes)
        weights = allocate(header.weight_bytes)
        parts = read_parts(self._file, weights, [*entry.own_spans, *header.shared])
        if _checksum(self._version, entry.text + b"".join(objects), parts) != entry.checksum:
            raise self._damaged()
        program = Program(header.manifest, objects, weights, weight_sizes=header.weight_sizes)
        if self._version in OLD_VERSIONS:
            return upgraded(program)
        if is_from_between_releases(program):
            raise InputError(f"{self.name} was written by a development version of Strop. Compile the model again.")
        return program

    def read_all(self) -> list[Program]:
        return list(map(self.read, range(len(self._entries))))

    def _read_version(self) -> int:
        prefix = self._file.read(_PREFIX.size)
        if not prefix.startswith(MAGIC):
            raise InputError(f"{self.name} is not a compiled Strop model. Make one with `strop compile MODEL -o FILE`.")
        if len(prefix) < _PREFIX.size:
            raise self._damaged()
        version: int = _PREFIX.unpack(prefix)[1]
        if version > VERSION:
            raise InputError(f"{self.name} has format {version}, and this Strop reads up to {VERSION}. Upgrade Strop.")
        if version < 1:
            raise self._damaged()
        return version

    def _read_entry(self, offset: int) -> _Entry:
        self._file.seek(offset)
        try:
            magic, version, checksum, header_bytes = _PREFIX.unpack(self._file.read(_PREFIX.size))
            text = self._file.read(min(header_bytes, self._size))
            header = msgspec.json.decode(text, type=_FileHeader)
            objects_offset = offset + _PREFIX.size + header_bytes
            weights_offset = objects_offset + sum(header.object_bytes)
            spans = own_spans(header.weight_bytes, header.narrow_runs, header.shared, weights_offset)
        except (struct.error, msgspec.DecodeError, ValueError, RecursionError):
            raise self._damaged() from None
        entry = _Entry(checksum, text, header, objects_offset, spans)
        is_within_file = min(header.object_bytes, default=0) >= 0 and entry.end <= self._size
        if (magic, version) != (MAGIC, self._version) or not is_within_file:
            raise self._damaged()
        return entry

    def _damaged(self) -> InputError:
        return InputError(f"{self.name} is truncated or damaged. Copy it again, or compile the model again.")
