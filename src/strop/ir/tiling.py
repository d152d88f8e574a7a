"""Loops over the tiles of an extent, which need not be a multiple of the tile's size.

Any extent may be open (see `ir.sizes`). Tiles then keep their size, and the loops around them take their length at run
time. What is left over is done in smaller tiles, so one template serves every size. Along a vector's
lanes, `masked_tiles` is faster and makes less code: it finishes with one vector of which only some lanes are active.
"""

from collections.abc import Iterator, Sequence
from math import isqrt
from typing import NamedTuple

from strop.ir.block_builder import BlockBuilder
from strop.ir.expr import Expr, Index, bounds, clamp, constant, maximum, minimum, static


class Span(NamedTuple):
    """Consecutive indices. Their number is known while generating code, though the first may not be."""

    start: Expr
    size: int

    def indices(self) -> list[Expr]:
        return [self.start + offset for offset in range(self.size)]


class Piece(NamedTuple):
    """Consecutive indices, whose number may be known only at run time."""

    start: Expr
    size: Index


class MaskedSpan(NamedTuple):
    """Consecutive indices in the lanes of vectors. If `active` is given, they are one vector and only so many exist."""

    start: Expr
    size: int
    active: Expr | None = None


def tail_sizes(size: int) -> list[int]:
    """Return the smaller tiles that finish an open extent: 3 and 1 after tiles of 6, and 4 and 1 after tiles of 16.

    Each is one more version of the loop's body, and so adds to the time that building takes.
    """
    if size == 1:
        return []
    root = isqrt(size - 1) + 1  # rounded up
    return [root, 1] if root < size - 1 else [1]


class TilingBuilder(BlockBuilder):
    """Adds the loops that cut an extent into tiles."""

    def tiles(
        self,
        extent: Index,
        size: int,
        first: Index = 0,
        end: Index | None = None,
        name: str = "tile",
        tails: Sequence[int] | None = None,
    ) -> Iterator[Span]:
        """Cut `extent` indices into tiles of `size`, and loop over them all, or over those from `first` up to `end`.

        `tiles(10, 4)` yields twice: a tile of 4 inside a loop of two turns, and then the tile of 2 that starts at 8.

        If the last tile's size is known only at run time, it is covered by tiles of the sizes in `tails`, which go down
        to 1. By default those are `tail_sizes(size)`.
        """
        whole_tiles, last_size = self._divided(extent, size)
        first = constant(first)
        is_to_the_end = end is None
        end = constant((constant(extent) + size - 1) // size if end is None else end)
        if static(whole_tiles) != 0:
            stop = whole_tiles if is_to_the_end else minimum(end, whole_tiles)
            for tile in self.loop(end if static(last_size) == 0 else stop, first, name):
                yield Span(tile * size, size)
        if static(last_size) != 0:
            is_included = first <= whole_tiles
            with self.when(is_included if is_to_the_end else (end > whole_tiles) & is_included):
                yield from self._tail(whole_tiles * size, last_size, size, tails, name)

    def tile(self, extent: Index, size: int, number: Expr, tails: Sequence[int] | None = None) -> Iterator[Span]:
        """Yield the tile with this `number`, among those that `tiles` loops over.

        Use it in a `for` statement. If the last tile is shorter than the others, the body is written again for that
        tile.
        """
        whole_tiles, last_size = self._divided(extent, size)
        if static(whole_tiles) != 0:
            with self.when(number < whole_tiles):
                yield Span(number * size, size)
        if static(last_size) != 0:
            with self.when(number >= whole_tiles):
                yield from self._tail(whole_tiles * size, last_size, size, tails, "tail")

    def _divided(self, extent: Index, size: int) -> tuple[Expr, Expr]:
        """Return the number of whole tiles, and of the indices that are left."""
        extent = self.let(constant(extent), "extent")
        return extent // size, extent % size

    def _tail(self, start: Expr, count: Expr, size: int, tails: Sequence[int] | None, name: str) -> Iterator[Span]:
        """Loop over the `count` indices that the whole tiles leave."""
        known = static(count)
        if known is not None:
            yield Span(start, known)
            return
        for tail in tail_sizes(size) if tails is None else tails:
            for turn in self.loop(count // tail, name=name):
                yield Span(start + turn * tail, tail)
            start += count // tail * tail
            count %= tail

    def masked_tiles(
        self, extent: Index, size: int, lanes: int, first: Index = 0, end: Index | None = None, name: str = "tile"
    ) -> Iterator[MaskedSpan]:
        """Like `tiles`, for an axis that lies along the lanes of vectors. `size` must be a multiple of `lanes`.

        The last tile's size may be known only at run time. That tile is then covered by a loop over single vectors, in
        which only the first `active` lanes exist. Pass the span's `active` to each load and store.
        """
        whole_tiles, last_size = self._divided(extent, size)
        if static(last_size) is not None:
            for span in self.tiles(extent, size, first, end, name):
                yield MaskedSpan(*span)
            return
        if static(whole_tiles) != 0:
            for tile in self.loop(whole_tiles if end is None else minimum(end, whole_tiles), first, name):
                yield MaskedSpan(tile * size, size)
        is_included = whole_tiles >= first
        with self.when(is_included if end is None else is_included & (whole_tiles < end)):
            yield from self._masked_tail(whole_tiles * size, last_size, lanes)

    def masked_tile(self, extent: Index, size: int, lanes: int, number: Expr) -> Iterator[MaskedSpan]:
        """Pick tile `number` of those that `masked_tiles` loops over."""
        whole_tiles, last_size = self._divided(extent, size)
        if static(last_size) is not None:
            for span in self.tile(extent, size, number):
                yield MaskedSpan(*span)
            return
        if static(whole_tiles) != 0:
            with self.when(number < whole_tiles):
                yield MaskedSpan(number * size, size)
        with self.when(number >= whole_tiles):
            yield from self._masked_tail(whole_tiles * size, last_size, lanes)

    def _masked_tail(self, start: Expr, count: Expr, lanes: int) -> Iterator[MaskedSpan]:
        for vector in self.loop((count + lanes - 1) // lanes, name="vector"):
            active = self.let(clamp(count - vector * lanes, 1, lanes), "active")
            yield MaskedSpan(start + vector * lanes, lanes, active)

    def pieces(self, extent: Index, size: int, name: str = "piece") -> Iterator[Piece]:
        """Cut `extent` indices into pieces of at most `size`, and loop over them.

        Unlike a tile's size, a piece's size may be known only at run time. So the body must loop over the piece's
        indices. For an open extent, the body is then written only once.
        """
        if static(extent) is not None:
            for span in self.tiles(extent, size, name=name):
                yield Piece(*span)
            return
        for number in self.loop((constant(extent) + size - 1) // size, name=name):
            start = number * size
            yield Piece(start, self.let(maximum(minimum(extent - start, size), 1), "count"))

    def piece(self, extent: Index, size: int, number: Expr) -> Iterator[Piece]:
        """Pick piece `number` of those that `pieces` loops over."""
        if static(extent) is not None:
            for span in self.tile(extent, size, number):
                yield Piece(*span)
        else:
            start = number * size
            yield Piece(start, self.let(clamp(extent - start, 1, size), "count"))

    def overlapping_tiles(self, extent: Index, size: int, name: str = "tile") -> Iterator[Span]:
        """Loop over tiles that all have the same size. The last tile is moved back, so that it ends with the extent.

        The tiles of `overlapping_tiles(10, 4)` start at 0, 4 and 6. Use it only for work that is harmless to repeat.

        The body is written once. An open extent may be shorter than one tile, so the body is then written a second
        time, for single indices.
        """
        size = min(size, bounds(extent)[1])
        has_whole_tile = constant(extent) >= size
        with self.when(has_whole_tile):
            for tile in self.loop((extent + size - 1) // size, name=name):
                yield Span(minimum(tile * size, extent - size), size)
        if size > 1 and static(has_whole_tile) != 1:
            with self.when(~has_whole_tile):
                for index in self.loop(extent, name=name):
                    yield Span(index, 1)
