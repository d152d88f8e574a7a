"""A program's weights as its file holds them: in 16 bits wherever that loses nothing.

Only some kernels read narrow weights, so a model of float16 has many that are float32 in memory. They are found by
their bits, whichever kernel packed them, and widened again while the file is read.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import BinaryIO, Literal, NamedTuple, TypeAlias

import numpy as np

from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from strop.ir.loops import Array

_Narrow: TypeAlias = Literal["float16", "bfloat16"]

_PIECE = 1024  # floats, which are narrowed either all or not at all
_PIECES_AT_ONCE = 64  # so that temporary arrays stay in the cache
_SAMPLE = 16  # floats of each piece, which rule out nearly all ordinary weights
_UNUSED_BY_FLOAT16 = (1 << FLOAT32.fraction_bits - FLOAT16.fraction_bits) - 1  # bits of a float32
_UNUSED_BY_BFLOAT16 = (1 << BFLOAT16.bits) - 1


class NarrowRun(NamedTuple):
    """Neighbouring floats that the file holds in 16 bits."""

    start: int  # counted in floats, from the start of the weights in memory
    floats: int
    dtype: _Narrow


def narrow_runs(weights: Array) -> list[NarrowRun]:
    """Return the runs in a block of bytes that 16 bits hold exactly, if it is read as float32."""
    count = weights.size // FLOAT32.nbytes(_PIECE)
    pieces = weights[: FLOAT32.nbytes(count * _PIECE)].view(np.uint32).reshape(count, _PIECE)
    candidates = np.flatnonzero(np.bitwise_or.reduce(pieces[:, :_SAMPLE], 1) & _UNUSED_BY_FLOAT16 == 0)
    dtypes: list[_Narrow | None] = [None] * count
    for first in range(0, len(candidates), _PIECES_AT_ONCE):
        numbers = candidates[first : first + _PIECES_AT_ONCE]
        for number, dtype in zip(numbers, _fitting_dtypes(pieces[numbers])):
            dtypes[number] = dtype

    runs = []
    start = 0
    for dtype, alike in groupby(dtypes):
        floats = len(list(alike)) * _PIECE
        if dtype:
            runs.append(NarrowRun(start, floats, dtype))
        start += floats
    return runs


def _fitting_dtypes(pieces: Array) -> Iterator[_Narrow | None]:
    are_bfloat16 = np.bitwise_or.reduce(pieces, 1) & _UNUSED_BY_BFLOAT16 == 0
    floats = pieces.view(np.float32)
    with np.errstate(all="ignore"):
        again = floats.astype(np.float16).astype(np.float32)
    # Processors differ in the bits that they leave a NaN, so none is narrowed.
    are_float16 = ((again.view(np.uint32) == pieces) & ~np.isnan(floats)).all(1)
    for is_bfloat16, is_float16 in zip(are_bfloat16, are_float16):
        if is_bfloat16:
            yield "bfloat16"
        else:
            yield "float16" if is_float16 else None


def are_in_order(runs: Sequence[NarrowRun], weight_bytes: int) -> bool:
    """Whether runs from a file's header follow one another, within the weights."""
    edges = [0, *(edge for run in runs for edge in (run.start, run.start + run.floats)), weight_bytes // FLOAT32.bytes]
    return edges == sorted(edges)


def stored_bytes(weight_bytes: int, runs: Sequence[NarrowRun]) -> int:
    return weight_bytes - sum(FLOAT16.nbytes(run.floats) for run in runs)


def stored_parts(weights: Array, runs: Sequence[NarrowRun]) -> Iterator[memoryview]:
    """Yield what the file holds, in order. Only the runs are copied."""
    for part, dtype in _parts(weights, runs):
        if dtype == BFLOAT16:
            yield (part.view(np.uint32) >> BFLOAT16.bits).astype(np.uint16).view(np.uint8).data
        elif dtype == FLOAT16:
            with np.errstate(under="ignore"):
                halves = part.view(np.float32).astype(np.float16)
            yield halves.view(np.uint8).data
        else:
            yield part.data


def read_parts(file: BinaryIO, weights: Array, runs: Sequence[NarrowRun]) -> Iterator[memoryview]:
    """Fill `weights` from a file. Yield what the file held, in order."""
    for part, dtype in _parts(weights, runs):
        stored = np.zeros(part.size // 2, np.uint8) if dtype else part
        file.readinto(stored.data)  # type: ignore[attr-defined]
        if dtype == BFLOAT16:
            np.left_shift(stored.view(np.uint16), BFLOAT16.bits, out=part.view(np.uint32), dtype=np.uint32)
        elif dtype == FLOAT16:
            part.view(np.float32)[:] = stored.view(np.float16)
        yield stored.data


def _parts(weights: Array, runs: Sequence[NarrowRun]) -> Iterator[tuple[Array, _Narrow | None]]:
    """Cut the weights into what lies between the runs, and short parts of each run."""
    most = FLOAT32.nbytes(_PIECES_AT_ONCE * _PIECE)
    end = 0
    for run in runs:
        start = FLOAT32.nbytes(run.start)
        yield weights[end:start], None
        end = start + FLOAT32.nbytes(run.floats)
        for first in range(start, end, most):
            yield weights[first : min(first + most, end)], run.dtype
    yield weights[end:], None
