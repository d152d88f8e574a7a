"""The cache of keys and values that attention keeps between runs. Each has the shape (batch, heads, sequence, size)."""

from typing import NamedTuple

from strop.graph.builder import AxisRange, GraphBuilder
from strop.graph.composites.arithmetic import scaled
from strop.graph.composites.attention import ZERO
from strop.graph.graph import Value
from strop.ir.sizes import Dim, greatest, least
from strop.ir.substitution import has_open_sizes
from strop.ops import Gather, Pad
from strop.ops.base import require_equal
from strop.ops.cache import LatestRows, WriteRows


def append_to_cache(g: GraphBuilder, past: Value | None, new: Value) -> Value:
    """Return the keys or values of earlier tokens, if there are any, followed by the new ones."""
    return new if past is None or 0 in past.shape[2:3] else g.concat([past, new], 2)


def write_into_cache(
    g: GraphBuilder, past: Value | None, new: Value, start: Value, total: Dim, dropped: Value | None = None
) -> Value:
    """Return each sample's past up to its `start`, then its new tokens, then zeros.

    That is `total` tokens, or as many as the past has room for if those are more. Each sample's past
    may first lose its oldest rows, as many as are `dropped`.
    """
    stored = 0 if past is None else past.shape[2]
    if not has_open_sizes((new.type, stored, total)) and dropped is None:
        return _gathered(g, past, new, start, greatest(total, stored))
    if past is None:
        past = g.slice(new, {2: AxisRange(0, 0)})
    places = [g.reshape(x, x.shape[:1]) for x in (start, dropped) if x is not None]
    return g.emit(WriteRows(total), past, new, *places)


def _gathered(g: GraphBuilder, past: Value | None, new: Value, start: Value, capacity: Dim) -> Value:
    """`WriteRows` in plain operators. Stored plans of models with fixed shapes count on these kernels."""
    batch, heads, count, size = new.shape
    offsets = g.apply("sub", g.reshape(g.positions(capacity), (capacity, 1)), start)
    firsts = g.reshape(g.apply("mul", g.positions(batch), count), (batch, 1, 1, 1))
    rows = g.reshape(g.apply("add", g.apply("clip", offsets, 0, count - 1), firsts), (batch, capacity))
    table = g.reshape(g.transpose(new, (0, 2, 1, 3)), (batch * count, heads, size))
    placed = g.transpose(g.emit(Gather(0), table, rows), (0, 2, 1, 3))
    placed = g.apply("where", g.apply("less", offsets, count), placed, ZERO)
    if past is None or past.shape[2] == 0:
        return placed
    require_equal(past.shape, (batch, heads, past.shape[2], size), f"the past {past.type} does not fit {new.type}")
    spare = capacity - past.shape[2]
    if spare != 0:
        past = g.emit(Pad((0, 0, 0, 0, 0, 0, spare, 0)), past, ZERO)
    return g.apply("where", g.apply("less", offsets, 0), past, placed)


class WindowPlaces(NamedTuple):
    """Numbers of rows for each sample, as (batch, 1, 1, 1)."""

    start: Value  # of the new tokens, among those that attention looks at
    lengths: Value  # their end
    dropped_first: Value | None  # from the past, before attention
    dropped_last: Value  # after it


class WindowedCache:
    """A cache that keeps only the latest tokens: at least a `window` of them, from its first row on.

    When it is full, it drops as many of the oldest as it has rows beyond the window, and one more. One that is shorter
    than the window grows until it holds that.

    A run first writes all the tokens that its attention needs, and then keeps the latest of those. One new token needs
    none that leaves. So a step drops them at once, and the second copy changes nothing and can be left out.
    """

    def __init__(self, g: GraphBuilder, window: int, stored: Dim, count: Dim, total: Dim) -> None:
        """`stored` is the length of the past, `count` that of the new tokens, and `total` the most of any sample."""
        self._g = g
        self._capacity = greatest(stored, window)
        self._dropped_together = self._capacity - window + 1
        missing = total - count - stored
        rows = greatest(stored, least(least(total, stored + count), window))
        self._latest = LatestRows(rows, window, greatest(missing, 0))
        # This is 1 for one new token and a full window, unless the past holds every token, as that of a state does.
        is_one_token = least(count, 2 - count)
        drops_first = greatest(least(is_one_token, least(stored - window + 1, missing)), 0)
        self._drops_first = drops_first if has_open_sizes((stored, count, total)) else 0
        self.tokens = least(total, stored + count - self._drops_first)  # that attention looks at

    def places(self, start: Value, lengths: Value) -> WindowPlaces:
        """Given where each sample's new tokens start and end among all that it has had, return their places here."""
        g = self._g
        dropped = self._dropped(start)
        leaving = g.apply("sub", self._dropped(lengths), dropped)
        first = None
        if self._drops_first != 0:
            first = scaled(g, leaving, self._drops_first)
            dropped = g.apply("add", dropped, first)
            leaving = g.apply("sub", leaving, first)
        return WindowPlaces(g.apply("sub", start, dropped), g.apply("sub", lengths, dropped), first, leaving)

    def _dropped(self, lengths: Value) -> Value:
        """Return how many tokens it no longer holds, of samples that have had so many."""
        g = self._g
        step = self._dropped_together
        excess = g.apply("max", g.apply("sub", lengths, self._capacity), 0)
        return g.apply("mul", g.apply("div", g.apply("add", excess, step - 1), step), step)

    def present(self, tokens: Value, places: WindowPlaces) -> Value:
        """Return what it keeps of the tokens that attention has looked at."""
        return self._g.emit(self._latest, tokens, places.dropped_last)
