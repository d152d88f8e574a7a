"""Whole programs kept on disk, so that a later process has a model ready without compiling it.

An entry is a `.strop` file. Its name is a hash of all that decides its bytes: the model's files, the options, the
state of the records, and Strop itself.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import Program
from strop.compiler.options import Options
from strop.compiler.samples import Sample
from strop.errors import InputError
from strop.graph.pipeline import ResolvedPipeline
from strop.records.exchange import open_records
from strop.runtime.file import ProgramFile, file_contents
from strop.system.cache import CacheFolder
from strop.system.files import PathLike, open_to_read
from strop.templates.template import Scope

_FOLDER = "programs-v1"
_FOLDER_BYTES = 1 << 30
_LARGEST_BYTES = _FOLDER_BYTES // 4  # of weights; a larger model spends its time on them, however they are read
MANY_OBJECTS = 10  # a program with fewer is quick to compile, and leaves little behind


class ProgramCache:
    """The programs that were compiled with one set of options. It has none where the user's own code takes part."""

    def __init__(self, options: Options, db: PathLike | None, strict: bool) -> None:
        self._folder = CacheFolder(_FOLDER, _FOLDER_BYTES)
        self._options = options
        self._db = db
        self._strict = strict
        self._keys: dict[tuple[Path, ...], str] = {}  # as the files and the records were before compiling
        self._found: dict[tuple[Path, ...], Program] = {}

    def find(self, files: Sequence[Path]) -> Program | None:
        """Return the program of the model that consists of exactly these files. Asking again costs nothing."""
        paths = tuple(files)
        if paths not in self._keys:
            key = self._keys[paths] = self._key(files)
            if key:
                with suppress(OSError, InputError), self._folder.open(key) as file:
                    self._found[paths] = ProgramFile(file, os.fstat(file.fileno()).st_size, key).read(0)
        return self._found.get(paths)

    def keep(self, files: Sequence[Path], program: Program) -> None:
        """Add the program that `find` has missed, unless its files or the records have changed meanwhile."""
        key = self._keys[tuple(files)]
        is_worth_keeping = len(program.objects) >= MANY_OBJECTS and program.weights.nbytes <= _LARGEST_BYTES
        if key and is_worth_keeping and key == self._key(files):
            self._folder.add(key, file_contents([program]))

    def _key(self, files: Sequence[Path]) -> str:
        """Return the name of a model's entry, or "" if it can have none."""
        options = self._options
        is_plain = options.pipeline == ResolvedPipeline() and options.scope == Scope() and not options.operators
        if not (self._folder.is_on and is_plain and back_end_of(options.target).makes_object_code):
            return ""
        if options.tolerance and (options.has_inputs or not options.tolerance.is_built_in):
            return ""  # what the samples hold, or the user's metric, may then decide the precisions
        digests = _digests(files)
        if not digests:
            return ""
        with open_records(self._db) as store:
            records = store.fingerprint()
        hints = replace(options.hints, samples=())
        settings = replace(options, pipeline=ResolvedPipeline(passes=()), hints=hints, feeds=None, tolerance=None)
        samples = list(map(_outline, options.hints.samples))
        parts = (
            _strop_digest(),
            digests,
            settings,
            str(options.tolerance),
            samples,
            options.device,
            records,
            self._strict,
        )
        return hashlib.sha256(msgspec.json.encode(parts, enc_hook=repr, order="deterministic")).hexdigest()


def _outline(sample: Sample) -> list[tuple[str, object]]:
    """Return what compiling uses of a sample request: its arrays' types and shapes, and not their contents."""
    return [(name, (x.dtype, x.shape) if isinstance(x, np.ndarray) else x) for name, x in sample.outlines.items()]


def _digests(files: Sequence[Path]) -> list[str]:
    """Return a hash of each file, or nothing if they are too large or cannot be read twice, as a pipe cannot."""
    if not all(map(os.path.isfile, files)):
        return []
    digests = []
    try:
        if sum(map(os.path.getsize, files)) > _LARGEST_BYTES:
            return []
        for path in files:
            with open_to_read(path) as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    except OSError:  # reading the model will say what is wrong
        return []
    return digests


@cache
def _strop_digest() -> str:
    """Return a hash of Strop's source, and of the versions of the libraries that have a part in compiling."""
    digest = hashlib.sha256(" ".join(map(version, ("llvmlite", "numpy", "onnx"))).encode())
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
