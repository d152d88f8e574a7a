"""ONNX Runtime's GroupQueryAttention, with the meaning that its CPU kernel gives it."""

import numpy as np

from strop.errors import unsupported
from strop.frontends.onnx.converters.microsoft_attention import refuse_other_values, split_columns
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid, require_supported
from strop.graph.builder import AxisRange, GraphBuilder
from strop.graph.composites.arithmetic import scaled
from strop.graph.composites.attention import (
    ZERO,
    Mask,
    attend,
    look_up_angles,
    merge_heads,
    per_sample,
    rotary_embedding,
    split_heads,
)
from strop.graph.composites.caches import WindowedCache, write_into_cache
from strop.graph.composites.movement import split
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL
from strop.ir.sizes import Dim, equals, indicator, least
from strop.ir.substitution import has_open_sizes
from strop.ops.base import require, require_equal

_LENGTH = "sequence length (seqlens_k + 1)"
_LENGTH_REMEDY = "Let it, or the ones of the attention mask, count a sample's tokens in the past and its new ones"


def _grouped_heads(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    counts = [node.integer(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if node.optional(1) is None:
        inputs = split_columns(g, node.input(0), [node.input(0).shape[-1] // sum(counts) * count for count in counts])
    else:
        inputs = [node.input(position) for position in range(3)]
    for x in inputs[1:]:
        for size, wanted in zip(x.shape[:2], inputs[0].shape):
            require_supported(equals(size, wanted), "queries and keys of different lengths here")
    return [split_heads(g, x, count) for x, count in zip(inputs, counts)]


def _token_positions(g: GraphBuilder, given: Value | None, start: Value, queries: Value, has_earlier: Dim) -> Value:
    """Return each new token's position. Of those that are `given` for a prompt, only the very first counts."""
    batch, _, count, _ = queries.shape
    if given is None:
        return g.apply("add", g.reshape(start, (start.shape[0], 1)), g.positions(count))
    problem = f"position_ids {given.type} must have a position for each token of {queries.type}"
    require(len(given.shape) == 2, problem)
    if has_earlier == 1:
        return given
    require_equal(given.shape, (batch, count), problem)
    g.require(batch * count > 0, problem)
    from_first = g.apply("add", g.slice(given, {0: AxisRange(0, 1), 1: AxisRange(0, 1)}), g.positions(count))
    return from_first if has_earlier == 0 else g.apply("where", g.cast(g.sizes(has_earlier), BOOL), given, from_first)


def _rotated(g: GraphBuilder, node: OnnxNode, queries: Value, keys: Value, positions: Value) -> list[Value]:
    cos, sin = look_up_angles(g, node.input(7), node.input(8), positions)
    interleaved = node.flag("rotary_interleaved")
    # Models with fixed shapes keep the kernels of their stored plans.
    if node.optional(1) is not None or not has_open_sizes(queries.shape):
        return [rotary_embedding(g, x, cos, sin, interleaved) for x in (queries, keys)]
    # Packed queries and keys are neighbours, so one kernel rotates both.
    counts = [queries.shape[1], keys.shape[1]]
    both = g.slice(split_heads(g, node.input(0), sum(counts) + keys.shape[1]), {1: AxisRange(0, sum(counts))})
    return split(g, rotary_embedding(g, both, cos, sin, interleaved), 1, counts)


def _sink(g: GraphBuilder, node: OnnxNode, heads: Dim) -> Value | None:
    """A smooth softmax has a sink of 0, unless one is given for each head."""
    is_smooth = node.integer("smooth_softmax", 0) == 1
    given = node.optional(11)
    if given is None:
        return g.reshape(ZERO, (1, 1, 1, 1)) if is_smooth else None
    require_equal(given.shape, (heads,), f"head_sink {given.type} needs one value for each of {heads} heads")
    return g.reshape(given, (1, heads, 1, 1))


def _windowed_cache(g: GraphBuilder, node: OnnxNode, stored: Dim, count: Dim, total: Dim) -> WindowedCache | None:
    if not node.flag("sliding_window_cache"):
        return None
    window = node.integer("local_window_size", -1)
    if window < 1:
        raise invalid(f"sliding_window_cache needs a local_window_size of 1 or more, not {window}")
    if node.optional(10) is not None:
        raise unsupported("attention_bias with sliding_window_cache=1")
    return WindowedCache(g, window, stored, count, total)


@converts(
    "com.microsoft.GroupQueryAttention",
    limit="as many new keys as queries; no quantised cache, query_seqlens or norms of heads; "
    "no bias with sliding_window_cache",
)
def convert_group_query_attention(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    refuse_other_values(node, qk_output=0, kv_cache_bit_width=0)
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, ("NONE",))
    for name in ("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"):
        node.ignore(name)  # the weights that they go with are refused, as by ONNX Runtime's CPU kernel
    queries, keys, values = _grouped_heads(g, node)
    batch, _, count, _ = queries.shape
    past_keys = node.optional(3)
    past_values = node.optional(4)
    problem = "past_key and past_value must be given together, and be equally long"
    if (past_keys is None) != (past_values is None):
        raise invalid(problem)
    if past_keys and past_values:
        require_equal(past_keys.shape[:3], past_values.shape[:3], problem)
    stored = 0 if past_keys is None else past_keys.shape[2]
    (total,) = node.dims(6, "total_sequence_length", usual=stored + count)
    g.require(total >= count, f"total_sequence_length is {total}, but there are {count} new tokens")

    # A prompt starts at 0 and may be padded at its end. Later tokens end at their sample's length.
    lengths = g.apply("add", per_sample(g, node.input(5), batch), 1)
    has_earlier = indicator(total > count)  # 0 for a prompt, and otherwise 1
    shortest = 1 + (count - 1) * has_earlier
    windowed = _windowed_cache(g, node, stored, count, total)
    usable = least(total, stored + count)
    g.check_between(lengths, shortest, total if windowed else usable, _LENGTH, _LENGTH_REMEDY)
    if has_earlier == 0:
        start = g.constant(np.zeros((1, 1, 1, 1), np.int64))
    else:
        start = scaled(g, g.apply("sub", lengths, count), has_earlier)
    # Without do_rotary, the tables and the positions are accepted and have no effect.
    node.optional(7)
    node.optional(8)
    at = node.optional(9)
    node.flag("rotary_interleaved")
    if node.flag("do_rotary"):
        queries, keys = _rotated(g, node, queries, keys, _token_positions(g, at, start, queries, has_earlier))
    dropped = None
    if windowed:  # from here on, tokens are counted from the first that attention looks at
        places = windowed.places(start, lengths)
        start, lengths, dropped, _ = places
        total = windowed.tokens
        g.check_between(lengths, 0, total, f"{_LENGTH}, less the tokens that have left the window", _LENGTH_REMEDY)
    keys = write_into_cache(g, past_keys, keys, start, total, dropped)
    values = write_into_cache(g, past_values, values, start, total, dropped)

    used_keys, used_values = (g.slice(x, {2: AxisRange(0, total)}) for x in (keys, values))
    mask = Mask(g, queries, used_keys)
    window = node.integer("local_window_size", -1)
    mask.add(node.optional(10))
    mask.allow_first(lengths)
    if node.flag("causal", True):
        mask.allow_window(start, window - 1 if window >= 0 else None, 0)
    elif window != -1:
        raise invalid(f"local_window_size must be -1 if causal is 0, not {window}")
    scale = node.real("scale", 0) or None
    sink = _sink(g, node, queries.shape[1])
    result = attend(g, queries, used_keys, used_values, mask, scale, node.real("softcap", 0), sink)
    if windowed:
        keys, values = (windowed.present(x, places) for x in (keys, values))
    return [merge_heads(g, result.output), keys, values]
