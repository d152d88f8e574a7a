"""Whole programs kept on disk, so that a later process has a model ready without compiling it.

An entry is a `.strop` file. Its name is a hash of all that decides its bytes: the model's contents, the options, the
state of the records, and Strop itself.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import Program
from strop.compiler.prepare import Options
from strop.errors import InputError
from strop.graph.pipeline import ResolvedPipeline
from strop.records.exchange import open_records
from strop.runtime.file import program_contents, read_open_program
from strop.system.cache import CacheFolder
from strop.system.files import PathLike
from strop.templates.template import Scope

if TYPE_CHECKING:
    from strop.frontends.onnx.source import Loaded

_FOLDER = "programs-v1"
_FOLDER_BYTES = 1 << 30
_LARGEST_BYTES = _FOLDER_BYTES // 4  # of weights; a larger model spends its time on them, however they are read
_FEWEST_OBJECTS = 10  # a program with fewer is quick to compile


class CachedProgram:
    """The place in the cache of one model's program. It has none where the user's own code takes part."""

    def __init__(self, model: "Loaded", options: Options, db: PathLike | None, strict: bool) -> None:
        self._folder = CacheFolder(_FOLDER, _FOLDER_BYTES)
        self._key = ""
        is_plain = options.pipeline == ResolvedPipeline() and options.scope == Scope() and not options.operators
        is_small = bool(model.files) and sum(data.nbytes for data in model.outside) <= _LARGEST_BYTES
        if self._folder.is_on and is_plain and is_small and back_end_of(options.target).makes_object_code:
            with open_records(db) as store:
                records = store.fingerprint()
            settings = replace(options, pipeline=ResolvedPipeline(passes=()), feeds=None)
            parts = (_strop_digest(), model.digest(), settings, options.device, records, strict)
            self._key = hashlib.sha256(msgspec.json.encode(parts, enc_hook=repr, order="deterministic")).hexdigest()

    def find(self) -> Program | None:
        if self._key:
            with suppress(OSError, InputError), self._folder.open(self._key) as file:
                return read_open_program(file, os.fstat(file.fileno()).st_size, self._key)
        return None

    def keep(self, program: Program) -> None:
        if self._key and len(program.objects) >= _FEWEST_OBJECTS and program.weights.nbytes <= _LARGEST_BYTES:
            self._folder.add(self._key, program_contents(program))


@cache
def _strop_digest() -> str:
    """Return a hash of Strop's source, and of the versions of the libraries that have a part in compiling."""
    digest = hashlib.sha256(" ".join(map(version, ("llvmlite", "numpy", "onnx"))).encode())
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
