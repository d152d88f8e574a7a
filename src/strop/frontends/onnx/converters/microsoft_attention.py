"""ONNX Runtime's attention operators, with the meaning that its CPU kernels give them."""

from collections.abc import Sequence

import numpy as np

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid, require_supported
from strop.graph.builder import GraphBuilder, Span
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
from strop.graph.composites.caches import append_to_cache, write_into_cache
from strop.graph.composites.movement import split
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL, FLOAT32
from strop.ir.sizes import Dim, equals, indicator, least, maybe
from strop.ir.substitution import has_open_sizes
from strop.ops.base import require, require_equal


def _split_columns(g: GraphBuilder, x: Value, widths: Sequence[Dim]) -> list[Value]:
    require_equal(x.shape[-1:], (sum(widths),), f"{x.type} cannot be divided into {list(widths)}")
    return split(g, x, len(x.shape) - 1, widths)


def _refuse_other_values(node: OnnxNode, **accepted: int) -> None:
    for name, value in accepted.items():
        given = node.integer(name, value)
        if given != value:
            raise unsupported(f"{name}={given}")


def _unpadded(g: GraphBuilder, given: Value, mask: Mask) -> Value:
    """Return which keys are not padding. `given` holds 0 for padding, or each sample's end and perhaps its start."""
    batch, _, count, total = mask.shape
    rank = len(given.shape)
    length = given.type.size
    has_starts = indicator(g.facts.decided(length > batch))
    expected = {1: (batch + batch * has_starts,), 2: (batch, total), 3: (batch, count, total)}
    refusal = (f"a mask of {given.type} for scores {list(mask.shape)}", "Give one of (batch, keys)")
    require_supported(rank in expected, *refusal)
    for size, wanted in zip(given.shape, expected[rank]):
        require_supported(equals(size, wanted), *refusal)
    if rank > 1:
        rows = count if rank == 3 else 1
        return g.reshape(g.apply("not", g.apply("less_or_equal", given, 0)), (batch, 1, rows, total))

    keys = g.positions(total)
    below_end = g.apply("less", keys, per_sample(g, g.slice(given, {0: Span(0, batch)}), batch))
    if has_starts == 0:
        return below_end
    starts = per_sample(g, g.slice(given, {0: Span(length - batch, batch)}), batch)
    return g.apply("and", below_end, g.apply("not", g.apply("less", keys, scaled(g, starts, has_starts))))


def _attend(
    g: GraphBuilder, node: OnnxNode, queries: Value, keys: Value, values: Value, padding: Value | None, past: Dim
) -> Value:
    mask = Mask(g, queries, keys)
    penalty = node.real("mask_filter_value", -10000)
    if padding is not None:
        # The penalty is finite, so a sample that is all padding attends to all of it.
        mask.add(g.apply("where", _unpadded(g, padding, mask), ZERO, g.scalar(penalty, FLOAT32)))
    mask.add(node.optional(5))
    _, _, count, total = mask.shape
    if node.flag("unidirectional") and maybe(count > 1):
        extra_keys = (total - past - count) * indicator(count > 1)  # a single query sees all keys
        feature = "unidirectional=1 with queries and keys of different lengths"
        require_supported(equals(extra_keys, 0), feature, "Give a mask instead")
        mask.allow_window(total - count, None, 0)
    return merge_heads(g, attend(g, queries, keys, values, mask, node.real("scale", 0) or None).output)


@converts(
    "com.microsoft.Attention", limit="no rotary embedding, shared cache, 4-D mask or mask of 3 * batch + 2 values"
)
def convert_attention(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    _refuse_other_values(node, do_rotary=0, past_present_share_buffer=0)
    node.ignore("rotary_embedding_dim")
    packed = g.matmul(node.input(0), node.input(1))
    bias = node.optional(2)
    if bias is not None:
        packed = g.apply("add", packed, bias)
    widths = node.ints("qkv_hidden_sizes", [packed.shape[-1] // 3] * 3)
    queries, keys, values = (split_heads(g, x, node.integer("num_heads")) for x in _split_columns(g, packed, widths))
    past = node.optional(4)
    if past is not None:
        require(len(past.shape) == 5 and equals(past.shape[0], 2), f"the past {past.type} must hold keys and values")
        halves = (g.pick(past, 0, half) for half in range(2))
        keys, values = (append_to_cache(g, half, new) for half, new in zip(halves, (keys, values)))
    output = _attend(g, node, queries, keys, values, node.optional(3), keys.shape[2] - queries.shape[2])
    if 1 not in node.wanted:
        return [output]
    return [output, g.concat([g.reshape(x, (1, *x.shape)) for x in (keys, values)], 0)]


@converts(
    "com.microsoft.MultiHeadAttention",
    limit="no packed inputs, shared cache or mask of 3 * batch + 2 values; "
    "unidirectional needs as many new keys as queries",
)
def convert_multi_head_attention(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    if node.optional(1) is None or node.optional(2) is None:
        raise unsupported("packed queries, keys and values", "Export the model with three inputs")
    inputs = [node.input(position) for position in range(3)]
    heads = node.integer("num_heads")
    bias = node.optional(3)
    if bias is not None:
        # Keys and values that come divided into heads were projected earlier, bias and all.
        biases = _split_columns(g, bias, [x.shape[-1] * (heads if len(x.shape) == 4 else 1) for x in inputs])
        inputs = [x if len(x.shape) == 4 else g.apply("add", x, part) for x, part in zip(inputs, biases)]
    queries = split_heads(g, inputs[0], heads)
    new_keys, new_values = (x if len(x.shape) == 4 else split_heads(g, x, heads) for x in inputs[1:])
    keys = append_to_cache(g, node.optional(6), new_keys)
    values = append_to_cache(g, node.optional(7), new_values)
    return [_attend(g, node, queries, keys, values, node.optional(4), keys.shape[2] - new_keys.shape[2]), keys, values]


def _grouped_heads(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    counts = [node.integer(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if node.optional(1) is None:
        inputs = _split_columns(g, node.input(0), [node.input(0).shape[-1] // sum(counts) * count for count in counts])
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
    from_first = g.apply("add", g.slice(given, {0: Span(0, 1), 1: Span(0, 1)}), g.positions(count))
    return from_first if has_earlier == 0 else g.apply("where", g.cast(g.sizes(has_earlier), BOOL), given, from_first)


def _rotated(g: GraphBuilder, node: OnnxNode, queries: Value, keys: Value, positions: Value) -> list[Value]:
    cos, sin = look_up_angles(g, node.input(7), node.input(8), positions)
    interleaved = node.flag("rotary_interleaved")
    # Models with fixed shapes keep the kernels of their stored plans.
    if node.optional(1) is not None or not has_open_sizes(queries.shape):
        return [rotary_embedding(g, x, cos, sin, interleaved) for x in (queries, keys)]
    # Packed queries and keys are neighbours, so one kernel rotates both.
    counts = [queries.shape[1], keys.shape[1]]
    both = g.slice(split_heads(g, node.input(0), sum(counts) + keys.shape[1]), {1: Span(0, sum(counts))})
    return split(g, rotary_embedding(g, both, cos, sin, interleaved), 1, counts)


def _sink(g: GraphBuilder, node: OnnxNode, heads: Dim) -> Value | None:
    """A smooth softmax has a sink of 0, unless one is given for each head."""
    is_smooth = node.integer("smooth_softmax", 0) == 1
    given = node.optional(11)
    if given is None:
        return g.reshape(ZERO, (1, 1, 1, 1)) if is_smooth else None
    require_equal(given.shape, (heads,), f"head_sink {given.type} needs one value for each of {heads} heads")
    return g.reshape(given, (1, heads, 1, 1))


@converts(
    "com.microsoft.GroupQueryAttention",
    limit="as many new keys as queries; no quantised or window-sized cache, query_seqlens, or norms of heads",
)
def convert_group_query_attention(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    _refuse_other_values(node, qk_output=0, sliding_window_cache=0, kv_cache_bit_width=0)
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
    remedy = "Let it, or the ones of the attention mask, count a sample's tokens in the past and its new ones"
    g.check_between(lengths, shortest, least(total, stored + count), "sequence length (seqlens_k + 1)", remedy)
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
    keys = write_into_cache(g, past_keys, keys, start, total)
    values = write_into_cache(g, past_values, values, start, total)

    used_keys, used_values = (g.slice(x, {2: Span(0, total)}) for x in (keys, values))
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
    return [merge_heads(g, result.output), keys, values]
