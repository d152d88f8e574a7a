"""The cache of keys and values that attention keeps between runs. Each has the shape (batch, heads, sequence, size)."""

from strop.graph.builder import GraphBuilder, Span
from strop.graph.composites.attention import ZERO
from strop.graph.graph import Value
from strop.ir.sizes import Dim, greatest, least
from strop.ir.substitution import has_open_sizes
from strop.ops import Gather, Pad
from strop.ops.base import require_equal
from strop.ops.cache import WriteRows


def append_to_cache(g: GraphBuilder, past: Value | None, new: Value) -> Value:
    """Return the keys or values of earlier tokens, if there are any, followed by the new ones."""
    return new if past is None or 0 in past.shape[2:3] else g.concat([past, new], 2)


def write_into_cache(g: GraphBuilder, past: Value | None, new: Value, start: Value, total: Dim) -> Value:
    """Return each sample's past up to its `start`, then its new tokens, then zeros.

    That is `total` tokens, or as many as the past has room for if those are more.
    """
    stored = 0 if past is None else past.shape[2]
    if not has_open_sizes((new.type, stored, total)):
        return _gathered(g, past, new, start, greatest(total, stored))
    if past is None:
        past = g.slice(new, {2: Span(0, 0)})
    return g.emit(WriteRows(total), past, new, g.reshape(start, start.shape[:1]))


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


class WindowedCache:
    """A cache that keeps only the latest tokens: at least a `window` of them, from its first row on.

    When it is full, it drops as many of the oldest as it has rows beyond the window, and one more. One that is shorter
    than the window grows until it holds that.
    """

    def __init__(self, g: GraphBuilder, stored: Dim, window: int, total: Dim) -> None:
        """`stored` is the length of the past, and `total` the most tokens that any sample will have had."""
        self._g = g
        self._capacity = greatest(stored, window)
        self._dropped_together = self._capacity - window + 1
        self._rows = greatest(stored, least(total, window))

    def dropped(self, lengths: Value) -> Value:
        """Return how many tokens it no longer holds, of samples that have had so many."""
        g = self._g
        step = self._dropped_together
        excess = g.apply("max", g.apply("sub", lengths, self._capacity), 0)
        return g.apply("mul", g.apply("div", g.apply("add", excess, step - 1), step), step)

    def without_first(self, tokens: Value, counts: Value) -> Value:
        """Return the cache that holds `tokens`, but for each sample's first `counts`, which is (batch, 1, 1, 1)."""
        g = self._g
        batch, heads, length, size = tokens.shape
        rows = g.apply("add", g.reshape(counts, (batch, 1, 1)), g.positions(self._rows))
        firsts = g.reshape(g.positions(batch * heads, step=length), (batch, heads, 1))
        rows = g.apply("add", g.apply("min", rows, length - 1), firsts)
        return g.emit(Gather(0), g.reshape(tokens, (batch * heads * length, size)), rows)
