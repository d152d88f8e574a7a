"""Bytes whose innermost axis is too short for a vector, as when each pixel of a row is repeated.

The nest is written once for each step of that axis, as a *strand*. Vectors lie along the next axis, and those of all
strands are interleaved and stored as one. Otherwise each byte would take a store of its own.
"""

from collections.abc import Mapping, Sequence

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Var, constant, with_lanes
from strop.ir.loops import Pointer
from strop.ir.rewrite import substitute
from strop.templates.auto.lanes import LaneSpan, store, vectorised
from strop.templates.auto.nest import Nest, extent, stride_along
from strop.templates.vectors import interleaved

_STRANDS = (2, 3, 4)


def strands_of(nest: Nest, vector: Var | None) -> list[Nest]:
    """Return the nest alone, unless a short axis exactly fills the gaps between the lanes of its vectors."""
    offset = nest.destination.offset
    count = stride_along(offset, vector) if vector is not None and nest.writes_bytes else None
    if count is not None and count in _STRANDS:
        for axis in nest.axes:
            if extent(axis) == count and stride_along(offset, axis) == 1:
                return [nest.with_axes(axis, (), {axis: constant(step)}) for step in range(count)]
    return [nest]


def store_strands(k: KernelBuilder, strands: Sequence[Nest], at: Mapping[Var, LaneSpan], vector: Var) -> None:
    lanes = at[vector].size
    if len(strands) == 1 or lanes == 1:
        for strand in strands:
            store(k, strand, at, vector)
        return
    vectors = [k.let(with_lanes(vectorised(strand.value, at), lanes)) for strand in strands]
    first = strands[0].destination
    offset = substitute(first.offset, {axis: span.start for axis, span in at.items()})
    k.store(Pointer(first.base, first.dtype, offset), interleaved(vectors))
