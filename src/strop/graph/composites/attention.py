"""Scaled dot-product attention with its masks, and rotary position embeddings.

Attention is built in the plain form that the pass `fuse_attention` turns into one kernel:

    MatMul(queries, keys) -> scale, cap, mask -> Softmax -> MatMul(weights, values)

Queries, keys and values have the shape (batch, heads, sequence, size).
"""

import math
from dataclasses import dataclass

import numpy as np

from strop.graph.builder import FLOATS, AxisRange, GraphBuilder, require_dtype
from strop.graph.composites.arithmetic import inverse_root
from strop.graph.graph import Constant, Value
from strop.ir.dtypes import FLOAT32, INT64
from strop.ir.sizes import Dim, equals, maybe
from strop.ir.substitution import has_open_sizes
from strop.ops import Gather, MatMul, Reduce, Softmax
from strop.ops.attention import MaskedSoftmax
from strop.ops.base import require, require_equal
from strop.ops.rotary import Rotate

# One constant for all layers of a model, so that a program stores it once.
ZERO = Constant.of(np.zeros((), FLOAT32))


def split_heads(g: GraphBuilder, x: Value, heads: Dim) -> Value:
    """Turn (batch, sequence, heads * size) into (batch, heads, sequence, size)."""
    problem = f"{x.type} does not hold {heads} heads"
    require(len(x.shape) == 3 and heads > 0, problem)
    require(equals(x.shape[2] % heads, 0), problem)
    return g.transpose(g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(g: GraphBuilder, x: Value) -> Value:
    """Undo `split_heads`."""
    batch, heads, sequence, size = x.shape
    return g.reshape(g.transpose(x, (0, 2, 1, 3)), (batch, sequence, heads * size))


def per_sample(g: GraphBuilder, lengths: Value, batch: Dim) -> Value:
    """Shape one length for each sample so that it broadcasts over that sample's scores."""
    fits = lengths.dtype.is_integer and equals(lengths.type.size, batch)
    require(fits, f"the lengths {lengths.type} must be one integer for each of {batch} samples")
    return g.reshape(g.cast(lengths, INT64), (batch, 1, 1, 1))


class Mask:
    """Which keys each query sees, and what is added to its scores. A new mask hides nothing.

    Its parts broadcast to the scores' `shape`, (batch, heads, queries, keys), and stay as small as they are given.
    """

    def __init__(self, g: GraphBuilder, queries: Value, keys: Value) -> None:
        require(len(queries.shape) == len(keys.shape) == 4, f"{queries.type} cannot attend to {keys.type}")
        self._g = g
        self.shape = (*queries.shape[:3], keys.shape[2])
        self.dtype = queries.dtype
        self.bias: Value | None = None
        self.allowed: Value | None = None
        self._may_hide_all = False  # whether `allowed` may leave a query without any key

    def _combine(self, function: str, earlier: Value | None, part: Value) -> Value:
        part = self._g.fitted(
            part, self.shape, f"the mask {part.type} cannot be broadcast to the scores {list(self.shape)}"
        )
        part = self._g.reshape(part, (1,) * (4 - len(part.shape)) + part.shape)
        return part if earlier is None else self._g.apply(function, earlier, part)

    def add(self, bias: Value | None) -> None:
        """Add a bias to the scores, if there is one."""
        if bias is not None:
            self.bias = self._combine("add", self.bias, self._g.cast(bias, self.dtype))

    def allow(self, allowed: Value) -> None:
        """Hide the keys for which `allowed` is false."""
        combined = self._combine("and", self.allowed, allowed)
        if not self._g.is_all_true(allowed):
            self.allowed = combined
            self._may_hide_all = True

    def allow_first(self, lengths: Value) -> None:
        """Hide the keys beyond each sample's length, which comes from `per_sample`."""
        self.allow(self._g.apply("less", self._g.positions(self.shape[3]), lengths))

    def allow_window(self, offset: Value | Dim, before: int | None, after: int | None) -> None:
        """Let query i see only the keys from `i + offset - before` to `i + offset + after`. None sets no bound.

        A causal mask is `allow_window(0, None, 0)`.
        """
        g = self._g
        _, _, query_count, key_count = self.shape
        keys = g.positions(key_count)
        queries = g.apply("add", g.reshape(g.positions(query_count), (query_count, 1)), offset)
        widest = query_count + key_count  # a wider window hides nothing, and could overflow
        last_key = key_count - 1
        # The least and the greatest `i + offset`.
        low, high = (-widest, widest) if isinstance(offset, Value) else (offset, query_count - 1 + offset)
        # A query sees the first key if nothing limits its window on the left, or else the key at its own position.
        reaches_keys = before is None or (before >= 0 and g.facts.surely(high <= last_key))
        may_hide_all = self.allowed is not None or not g.facts.surely(low >= 0) or not reaches_keys
        if before is not None and maybe(before < widest) and g.facts.maybe(high - before > 0):
            self.allow(g.apply("less_or_equal", g.apply("sub", queries, before), keys))
        if after is not None and maybe(after < widest) and g.facts.maybe(low + after < last_key):
            self.allow(g.apply("less_or_equal", keys, g.apply("add", queries, after)))
        self._may_hide_all = self._may_hide_all and may_hide_all

    @property
    def may_hide_all(self) -> bool:
        """Whether some query may be left without any key."""
        return self.bias is not None or (self.allowed is not None and self._may_hide_all)

    def sees_any_key(self) -> Value | None:
        """Return a bool for each query, or None if all are known to see a key."""
        if not self.may_hide_all:
            return None
        g = self._g
        visible = self.allowed
        if self.bias is not None:
            visible = self._combine("and", visible, g.apply("not", g.apply("equal", self.bias, -math.inf)))
        assert visible is not None
        rows = g.emit(Reduce("max", (3,)), visible)
        return None if g.is_all_true(rows) else rows


@dataclass(frozen=True)
class AttentionResult:
    output: Value  # (batch, heads, queries, size)
    scores: tuple[Value, ...]  # after scaling, after capping, after masking, and after the softmax


def attend(
    g: GraphBuilder,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Mask,
    scale: float | None = None,
    cap: float = 0,
    sink: Value | None = None,
) -> AttentionResult:
    """Return `softmax(mask(scale * queries @ keys.T)) @ values`. A query that sees no key gives zeros.

    Several heads of queries may share one head of keys and values. `scale` is by default `size ** -0.5`.
    A positive `cap` limits each score to `cap * tanh(score / cap)`. A `sink`, (1, heads or 1, 1, 1), is one more score
    of each query, which takes a share of the softmax and has no value.
    """
    batch, heads, _, size = require_dtype(queries, FLOATS).shape
    key_heads = keys.shape[1]
    problem = f"queries {queries.type}, keys {keys.type} and values {values.type} do not fit one another"
    require_equal(keys.shape[:3], values.shape[:-1], problem)
    require(equals(keys.shape[0], batch), problem)
    require(key_heads > 0, problem)
    require(equals(heads % key_heads, 0), problem)

    def grouped(x: Value) -> Value:
        """Queries that share a head of keys get an axis of their own, along which the keys broadcast."""
        if key_heads == heads:
            return x
        split = (key_heads, heads // key_heads) if x.shape[1] == heads else (x.shape[1], 1)
        return g.reshape(x, (x.shape[0], *split, *x.shape[2:]))

    def ungrouped(x: Value) -> Value:
        return g.reshape(x, (batch, heads, *x.shape[-2:]))

    products = g.emit(MatMul(), grouped(queries), grouped(g.transpose(keys, (0, 1, 3, 2))))
    scaled = g.apply("mul", products, inverse_root(size) if scale is None else scale)
    capped = g.apply("mul", g.apply("tanh", g.apply("div", scaled, cap)), cap) if cap > 0 else scaled
    masked = capped if mask.bias is None else g.apply("add", capped, grouped(mask.bias))
    if mask.allowed is not None:
        masked = g.apply("where", grouped(mask.allowed), masked, g.scalar(-math.inf, mask.dtype))
    # With open lengths, the mask is never stored. Models with fixed shapes keep the kernels of their stored plans.
    is_masked = sink is not None or (mask.may_hide_all and has_open_sizes(mask.shape[2:]))
    sinks = [] if sink is None else [grouped(g.cast(sink, mask.dtype))]
    weights = g.emit(MaskedSoftmax() if is_masked else Softmax((len(masked.shape) - 1,)), masked, *sinks)
    output = g.emit(MatMul(), weights, grouped(g.cast(values, queries.dtype)))
    # Going by the mask, and not by NaN among the weights, lets a NaN in the data show in the output.
    sees_a_key = None if is_masked else mask.sees_any_key()
    if sees_a_key is not None:
        output = g.apply("where", grouped(sees_a_key), output, g.scalar(0, output.dtype))
        weights = g.apply("where", grouped(sees_a_key), weights, g.scalar(0, weights.dtype))
    return AttentionResult(ungrouped(output), tuple(map(ungrouped, (scaled, capped, masked, weights))))


def look_up_angles(g: GraphBuilder, cos: Value, sin: Value, positions: Value) -> tuple[Value, Value]:
    """Return the rows of two tables, (positions, pairs), for tokens at the given positions."""
    problem = f"cosines {cos.type} and sines {sin.type} cannot be looked up by {positions.type}"
    require(len(cos.shape) == 2 and positions.dtype.is_integer, problem)
    require_equal(cos.shape, sin.shape, problem)
    g.check_between(positions, 0, cos.shape[0] - 1, "position")
    return g.emit(Gather(0), cos, positions), g.emit(Gather(0), sin, positions)


def rotary_embedding(g: GraphBuilder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Rotate pairs of features by angles of the shape (batch, sequence, pairs). Features beyond the pairs stay.

    Feature i is paired with `i + pairs` or, if `interleaved`, with its neighbour.
    """
    batch, _, sequence, size = require_dtype(x, FLOATS).shape
    problem = f"cosines {cos.type} and sines {sin.type} do not fit heads {x.type}"
    require_equal(cos.shape, sin.shape, problem)
    require(len(cos.shape) == 3 and equals(cos.shape[1], sequence), problem)
    pairs = cos.shape[2]
    require(2 * pairs <= size, problem)
    cos, sin = (g.fitted(table, (batch, sequence, pairs), problem) for table in (cos, sin))
    # Models with fixed shapes keep the kernels of their stored plans.
    if has_open_sizes(x.shape) and not has_open_sizes((size, pairs)) and pairs and x.dtype == cos.dtype == FLOAT32:
        tables = (g.reshape(table, (table.shape[0], 1, *table.shape[1:])) for table in (cos, sin))
        return g.emit(Rotate(pairs, interleaved), x, *tables)
    # With an axis for the two of a pair, the rotation is x * cos + swapped * (-sin, sin), and nothing is joined.
    pair_axis = 4 if interleaved else 3
    feature_shape = (pairs, 2) if interleaved else (2, pairs)
    angle_shape = (pairs, 1) if interleaved else (1, pairs)
    paired = g.reshape(g.slice(x, {3: AxisRange(0, 2 * pairs)}), (*x.shape[:3], *feature_shape))
    cos, sin = (g.reshape(table, (table.shape[0], 1, sequence, *angle_shape)) for table in (cos, sin))
    signs = g.constant(np.array([-1, 1], x.dtype).reshape((1, 2) if interleaved else (2, 1)))
    swapped = g.slice(paired, {pair_axis: range(1, -1, -1)})
    across = g.apply("mul", swapped, g.apply("mul", sin, signs))
    rotated = g.reshape(g.apply("add", g.apply("mul", paired, cos), across), (*x.shape[:3], 2 * pairs))
    if 2 * pairs == size:
        return rotated
    return g.concat([rotated, g.slice(x, {3: AxisRange(2 * pairs, size - 2 * pairs)})], 3)
