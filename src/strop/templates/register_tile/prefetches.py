"""What a register tile fetches ahead while it sums."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import FLOAT32, DType
from strop.ir.expr import Expr, Index, constant, equal, minimum, where
from strop.ir.loops import Pointer, ceil_div
from strop.ir.sizes import Dim, greatest, is_open, nominal
from strop.targets import Target
from strop.templates.register_tile.panels import line_elements

_FAR_STREAMS = 8  # pages that are fetched side by side; one at a time leaves a quarter of the bandwidth unused
_FEW_TILES = 4  # with no more to a panel, a product is limited by memory
_NEAR_LINES = 64  # how far ahead of its sums the first of them prefetches


class PrefetchSlot(NamedTuple):
    """The tiles that use one panel share the work of prefetching. This tile does part `number` of `of`."""

    number: Expr
    of: Dim
    near: bool = False  # whether a few tiles fetch just ahead of their sums, even from a far cache


class PrefetchRange(NamedTuple):
    """Memory that a tile prefetches, a little at each step of its sum."""

    start: Pointer
    size: Dim  # elements


def prefetch_streams(target: Target | None, elements: int, slot: PrefetchSlot, dtype: DType = FLOAT32) -> int:
    """Return in how many parts, side by side, the next panel is prefetched. One turn of a tile reads `elements`."""
    if target is None or not target.has_far_cache:
        return 1
    return min(_FAR_STREAMS, ceil_div(elements, slot.of * line_elements(dtype)))


class PrefetchStream(NamedTuple):
    """Prefetches that move through memory by `advance` elements in each turn of a sum."""

    start: Pointer
    advance: Dim
    turn_steps: int

    def emit(self, k: KernelBuilder, steps: Span) -> None:
        """Prefetch the share of some steps, which are one turn or the rest after the last."""
        start = self.start + steps.start // self.turn_steps * self.advance
        line = line_elements(start.dtype)
        if not is_open(self.advance):
            for distance in range(0, self.advance * steps.size // self.turn_steps, line):
                k.prefetch(start + distance)
        elif steps.size == self.turn_steps:
            k.prefetch(start)
            for number in k.loop(ceil_div(self.advance, line), 1, "line"):
                k.prefetch(start + number * line)


def just_ahead(weights: Pointer, width: int, turn_steps: int) -> PrefetchStream:
    """Return the prefetches that keep a little ahead of a tile in its own panel."""
    return PrefetchStream(weights + _NEAR_LINES * line_elements(weights.dtype), turn_steps * width, turn_steps)


class PrefetchRows(NamedTuple):
    """A tile's rows in some tensors, which it prefetches while it sums. All at once, they would hold up its loads."""

    starts: Sequence[tuple[Pointer, Dim]]  # in each tensor, the first row and the distance to the next
    height: int
    width: int
    depth: Dim  # of the sum

    def emit(self, k: KernelBuilder, steps: Span) -> None:
        """A short sum takes several rows in each turn, and a long one a row in every few turns."""
        turn = steps.start // steps.size
        turns = max(nominal(self.depth) // steps.size, 1)
        rows_at_once = ceil_div(self.height, turns)
        period = 1 << (max(turns // self.height, 1).bit_length() - 1)  # a power of two needs no division
        with k.when(equal(turn % period, 0)):
            for start, stride in self.starts:
                for row in range(rows_at_once):
                    for column in range(0, self.width, line_elements(start.dtype)):
                        k.prefetch(start + (turn // period * rows_at_once + row) * stride + column)


class PanelInUse(NamedTuple):
    """A panel, and the step at which a tile starts to read it."""

    start: Pointer
    depth: Dim
    width: int
    first: Index
    weights: Pointer  # those of step `first`


class OpenPrefetches:
    """The prefetches of weights for a panel that an open number of tiles share.

    A few tiles cannot hide the wait for memory. The first does best to fetch just ahead of its own sums, and the
    others share the next panel, in order. For more tiles, the next panel is cut into as many parts as one turn reads
    cache lines, and each tile takes some. Either way a turn pays only for a few branches that always go the same way.

    Most far caches reach their bandwidth only on several pages at once. There, even a single tile fetches by parts,
    unless its slot is `near`.
    """

    def __init__(
        self, k: KernelBuilder, target: Target | None, panel: PanelInUse, slot: PrefetchSlot, turn_steps: int
    ) -> None:
        panel_size = panel.depth * panel.width
        self.turn_steps = turn_steps
        self.turn_size = turn_steps * panel.width
        self.line = line_elements(panel.weights.dtype)
        self.parts = ceil_div(self.turn_size, self.line)
        self.part_size = panel_size // self.parts
        self.few_tiles = 0 if target and target.has_far_cache and not slot.near else _FEW_TILES
        self.has_few_tiles = constant(slot.of) <= self.few_tiles
        self.taken = constant(ceil_div(self.parts, slot.of))
        is_first = slot.number < 1
        shares = greatest(slot.of - 1, 2)  # a second tile alone would wait for a whole panel
        share_of_next = panel_size + (slot.number - 1) * (panel_size // shares)
        self.near = k.pin(panel.weights + where(is_first, _NEAR_LINES * self.line, share_of_next), "ahead")
        self.near_advance = k.let(where(is_first, self.turn_size, self.turn_size // shares), "advance")
        progress = (
            minimum(slot.number * self.taken, self.parts) * self.part_size + panel.first * panel.width // self.parts
        )
        self.first_part = k.pin(panel.start + panel_size + progress, "ahead")

    def emit(self, k: KernelBuilder, steps: Span) -> None:
        if steps.size < self.turn_steps:
            return
        turn = steps.start // self.turn_steps
        with k.when(self.has_few_tiles):
            for distance in range(0, self.turn_size, self.line):
                k.prefetch(self.near + turn * self.near_advance + distance)
        start = self.first_part + turn * ceil_div(self.turn_size, self.parts)
        counts = {1} | {ceil_div(self.parts, tiles) for tiles in range(self.few_tiles + 1, self.parts)}
        with k.when(~self.has_few_tiles), ExitStack() as branches:
            k.prefetch(start)
            for fewer, more in pairwise(sorted(counts)):
                branches.enter_context(k.when(self.taken > fewer))
                for part in range(fewer, more):
                    k.prefetch(start + part * self.part_size)
