"""A program's weights as its file holds them: in 16 bits wherever that loses nothing, and once for all its targets.

Only some kernels read narrow weights, so a model of float16 has many that are float32 in memory. They are found by
their bits, whichever kernel packed them, and widened again while the file is read.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import BinaryIO, Literal, NamedTuple, TypeAlias

import numpy as np

from strop.codegen.program import Program
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from strop.ir.loops import Array

_Narrow: TypeAlias = Literal["float16", "bfloat16"]

_PIECE = 1024  # floats, which are narrowed either all or not at all
_PIECES_AT_ONCE = 64  # so that temporary arrays stay in the cache
_SAMPLE = 16  # floats of each piece, which rule out nearly all ordinary weights
_LEAST_SHARED_BYTES = 4096  # a smaller weight is not worth a read of its own
_UNUSED_BY_FLOAT16 = (1 << FLOAT32.fraction_bits - FLOAT16.fraction_bits) - 1  # bits of a float32
_UNUSED_BY_BFLOAT16 = (1 << BFLOAT16.bits) - 1


class NarrowRun(NamedTuple):
    """Neighbouring floats that the file holds in 16 bits."""

    start: int  # counted in floats, from the start of the weights in memory
    floats: int
    dtype: _Narrow


class Span(NamedTuple):
    """Neighbouring bytes of a program's weights, and where the file holds them."""

    start: int  # in memory
    nbytes: int  # likewise
    offset: int  # from the start of the file
    dtype: _Narrow | None

    @property
    def end(self) -> int:
        return self.start + self.nbytes

    def offset_of(self, position: int) -> int:
        """Return where the file holds the byte at that position in memory."""
        distance = position - self.start
        return self.offset + (distance // 2 if self.dtype else distance)


def narrow_runs(weights: Array, shared: Sequence[Span]) -> list[NarrowRun]:
    """Return the runs that 16 bits hold exactly, outside the spans that an earlier program has stored."""
    edges = [0, *(edge for span in shared for edge in (span.start, span.end)), weights.size]
    runs = []
    for start, end in zip(edges[::2], edges[1::2]):
        runs += _narrow_runs(weights[start:end], start // FLOAT32.bytes)
    return runs


def _narrow_runs(weights: Array, start: int) -> list[NarrowRun]:
    """Read a block of bytes as float32. Its first float has the number `start`."""
    count = weights.size // FLOAT32.nbytes(_PIECE)
    pieces = weights[: FLOAT32.nbytes(count * _PIECE)].view(np.uint32).reshape(count, _PIECE)
    candidates = np.flatnonzero(np.bitwise_or.reduce(pieces[:, :_SAMPLE], 1) & _UNUSED_BY_FLOAT16 == 0)
    dtypes: list[_Narrow | None] = [None] * count
    for first in range(0, len(candidates), _PIECES_AT_ONCE):
        numbers = candidates[first : first + _PIECES_AT_ONCE]
        for number, dtype in zip(numbers, _fitting_dtypes(pieces[numbers])):
            dtypes[number] = dtype

    runs = []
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


def own_spans(weight_bytes: int, runs: Sequence[NarrowRun], shared: Sequence[Span], offset: int) -> list[Span]:
    """Return the spans that a program stores itself, one after the other from `offset`. There is at least one.

    Raise `ValueError` if the arguments do not fit together, as those from a damaged header may not.
    """
    narrow = [Span(FLOAT32.nbytes(run.start), FLOAT32.nbytes(run.floats), 0, run.dtype) for run in runs]
    for span in shared:
        if not 0 <= span.offset <= span.offset_of(span.end) <= offset or span.nbytes % FLOAT32.bytes:
            raise ValueError("a shared span is not among the earlier weights")
    spans = []

    def add(start: int, end: int, dtype: _Narrow | None) -> None:
        nonlocal offset
        if end < start:
            raise ValueError("spans overlap")
        spans.append(Span(start, end - start, offset, dtype))
        offset = spans[-1].offset_of(end)

    end = 0
    listed = [(span, True) for span in narrow] + [(span, False) for span in shared]
    for span, is_own in sorted(listed, key=lambda entry: entry[0].start):
        add(end, span.start, None)
        if is_own:
            add(span.start, span.end, span.dtype)
        end = span.end
    add(end, weight_bytes, None)
    return spans


class EarlierWeights:
    """The weights that a file already holds, by their contents."""

    def __init__(self) -> None:
        self._spans: dict[bytes, list[Span]] = {}  # their starts count from that of the weight

    def shared_with(self, program: Program) -> list[Span]:
        """Return the spans of a further program that need not be stored again."""
        shared = []
        for digest, start, _ in _large_weights(program) if self._spans else ():
            shared += [span._replace(start=start + span.start) for span in self._spans.get(digest, ())]
        return shared

    def add(self, program: Program, own: Sequence[Span]) -> None:
        for digest, start, end in _large_weights(program):
            if digest not in self._spans:
                self._spans[digest] = list(_cut_out(own, start, end))


def _large_weights(program: Program) -> Iterator[tuple[bytes, int, int]]:
    """Yield each one's hash, start and end."""
    for start, end in pairwise(accumulate(program.weight_sizes or [program.weights.size], initial=0)):
        if end - start >= _LEAST_SHARED_BYTES:
            yield hashlib.sha256(program.weights[start:end].data).digest(), start, end


def _cut_out(spans: Sequence[Span], start: int, end: int) -> Iterator[Span]:
    for span in spans:
        first = max(start, span.start)
        last = min(end, span.end)
        if first < last:
            yield Span(first - start, last - first, span.offset_of(first), span.dtype)


def stored_parts(weights: Array, spans: Sequence[Span]) -> Iterator[memoryview]:
    """Yield what the file holds for these spans, in order. Only narrow ones are copied."""
    for span in spans:
        for part in _parts(weights, span):
            if span.dtype == BFLOAT16:
                yield (part.view(np.uint32) >> BFLOAT16.bits).astype(np.uint16).view(np.uint8).data
            elif span.dtype == FLOAT16:
                with np.errstate(under="ignore"):
                    halves = part.view(np.float32).astype(np.float16)
                yield halves.view(np.uint8).data
            else:
                yield part.data


def read_parts(file: BinaryIO, weights: Array, spans: Sequence[Span]) -> Iterator[memoryview]:
    """Fill these spans of `weights` from a file. Yield what the file held, in order."""
    for span in spans:
        file.seek(span.offset)
        for part in _parts(weights, span):
            stored = np.zeros(part.size // 2, np.uint8) if span.dtype else part
            file.readinto(stored.data)  # type: ignore[attr-defined]
            if span.dtype == BFLOAT16:
                np.left_shift(stored.view(np.uint16), BFLOAT16.bits, out=part.view(np.uint32), dtype=np.uint32)
            elif span.dtype == FLOAT16:
                part.view(np.float32)[:] = stored.view(np.float16)
            yield stored.data


def _parts(weights: Array, span: Span) -> list[Array]:
    """Return a span's memory. A narrow one comes in short parts."""
    whole = weights[span.start : span.end]
    most = FLOAT32.nbytes(_PIECES_AT_ONCE * _PIECE)
    return [whole[first : first + most] for first in range(0, whole.size, most)] if span.dtype else [whole]
