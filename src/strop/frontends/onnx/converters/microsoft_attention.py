"""ONNX Runtime's attention operators, with the meaning that its CPU kernels give them."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.attention import Mask, after_past, attend, merge_heads, per_sample, split_heads
from strop.frontends.onnx.converters.constants import positions, scalar
from strop.frontends.onnx.converters.indexing import check_between
from strop.frontends.onnx.converters.layers import product
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.converters.rotary import look_up, rotate
from strop.frontends.onnx.refusals import invalid, unsupported
from strop.graph.graph import Constant, Value
from strop.ir.expr import FLOAT
from strop.ops import Concat, Gather, Pad
from strop.ops.base import require

_ZERO = scalar(0, FLOAT)


def _columns(node: NodeContext, x: Value, widths: Sequence[int]) -> list[Value]:
    require(x.shape[-1:] == (sum(widths),), f"{x.type} cannot be divided into {list(widths)}")
    ends = accumulate(widths)
    return [take_ranges(node, x, {len(x.shape) - 1: range(end - width, end)}) for width, end in zip(widths, ends)]


def _only(node: NodeContext, **accepted: int) -> None:
    for name, value in accepted.items():
        if (given := node.integer(name, value)) != value:
            raise unsupported(f"{name}={given}")


def _unpadded(node: NodeContext, given: Value, mask: Mask) -> Value:
    batch, _, count, total = mask.shape
    if given.shape in ((batch, total), (batch, count, total)):
        rows = count if len(given.shape) == 3 else 1
        return node.reshape(node.apply("not", node.apply("less_or_equal", given, 0)), (batch, 1, rows, total))
    if given.shape not in ((batch,), (2 * batch,)):
        raise unsupported(f"a mask of {given.type} for scores {list(mask.shape)}", "Give one of (batch, keys)")
    parts = _columns(node, given, [batch] * (given.type.size // batch))
    below_end, *below_start = (node.apply("less", positions(total), per_sample(node, x, batch)) for x in parts)
    return node.apply("and", below_end, node.apply("not", below_start[0])) if below_start else below_end


def _attend(node: NodeContext, queries: Value, keys: Value, values: Value, padding: Value | None, past: int) -> Value:
    mask, penalty = Mask(node, queries, keys), node.real("mask_filter_value", -10000)
    if padding is not None:
        # The penalty is finite, so a sample that is all padding attends to all of it.
        mask.add(node.apply("where", _unpadded(node, padding, mask), _ZERO, scalar(penalty, FLOAT)))
    mask.add(node.optional(5))
    if node.flag("unidirectional") and queries.shape[2] > 1:
        if past + queries.shape[2] != keys.shape[2]:
            raise unsupported("unidirectional=1 with queries and keys of different lengths", "Give a mask instead")
        mask.allow_window(past, None, 0)
    return merge_heads(node, attend(node, queries, keys, values, mask, node.real("scale", 0) or None).output)


@converts(
    "com.microsoft.Attention", limit="no rotary embedding, shared cache, 4-D mask or mask of 3 * batch + 2 values"
)
def attention(node: NodeContext) -> list[Value]:
    _only(node, do_rotary=0, past_present_share_buffer=0)
    node.ignore("rotary_embedding_dim")
    packed = product(node, node.input(0), node.input(1))
    if (bias := node.optional(2)) is not None:
        packed = node.apply("add", packed, bias)
    widths = node.ints("qkv_hidden_sizes", [packed.shape[-1] // 3] * 3)
    queries, keys, values = (split_heads(node, x, node.integer("num_heads")) for x in _columns(node, packed, widths))
    if (past := node.optional(4)) is not None:
        require(len(past.shape) == 5 and past.shape[0] == 2, f"the past {past.type} must hold keys and values")
        halves = (node.reshape(take_ranges(node, past, {0: range(i, i + 1)}), past.shape[1:]) for i in range(2))
        keys, values = (after_past(node, half, new) for half, new in zip(halves, (keys, values)))
    output = _attend(node, queries, keys, values, node.optional(3), keys.shape[2] - queries.shape[2])
    if 1 not in node.wanted:
        return [output]
    return [output, node.emit(Concat(0), *(node.reshape(x, (1, *x.shape)) for x in (keys, values)))]


@converts(
    "com.microsoft.MultiHeadAttention",
    limit="no packed inputs, shared cache or mask of 3 * batch + 2 values; "
    "unidirectional needs as many new keys as queries",
)
def multi_head_attention(node: NodeContext) -> list[Value]:
    if node.optional(1) is None or node.optional(2) is None:
        raise unsupported("packed queries, keys and values", "Export the model with three inputs")
    inputs, heads = [node.input(position) for position in range(3)], node.integer("num_heads")
    if (bias := node.optional(3)) is not None:
        # Keys and values that come divided into heads were projected earlier, bias and all.
        biases = _columns(node, bias, [x.shape[-1] * (heads if len(x.shape) == 4 else 1) for x in inputs])
        inputs = [x if len(x.shape) == 4 else node.apply("add", x, part) for x, part in zip(inputs, biases)]
    queries = split_heads(node, inputs[0], heads)
    new_keys, new_values = (x if len(x.shape) == 4 else split_heads(node, x, heads) for x in inputs[1:])
    keys, values = after_past(node, node.optional(6), new_keys), after_past(node, node.optional(7), new_values)
    return [_attend(node, queries, keys, values, node.optional(4), keys.shape[2] - new_keys.shape[2]), keys, values]


def _cached(node: NodeContext, past: Value | None, new: Value, start: Value, capacity: int) -> Value:
    """A cache of each sample's past up to its `start`, then its new rows, then zeros."""
    batch, heads, count, size = new.shape
    offsets = node.apply("sub", node.reshape(positions(capacity), (capacity, 1)), start)
    firsts = node.reshape(node.apply("mul", positions(batch), count), (batch, 1, 1, 1))
    rows = node.reshape(node.apply("add", node.apply("clip", offsets, 0, count - 1), firsts), (batch, capacity))
    table = node.reshape(node.transpose(new, (0, 2, 1, 3)), (batch * count, heads, size))
    placed = node.transpose(node.emit(Gather(0), table, rows), (0, 2, 1, 3))
    placed = node.apply("where", node.apply("less", offsets, count), placed, _ZERO)
    if past is None or not past.shape[2]:
        return placed
    require(past.shape == (batch, heads, past.shape[2], size), f"the past {past.type} does not fit {new.type}")
    if spare := capacity - past.shape[2]:
        past = node.emit(Pad((0, 0, 0, 0, 0, 0, spare, 0)), past, _ZERO)
    return node.apply("where", node.apply("less", offsets, 0), past, placed)


def _grouped_heads(node: NodeContext) -> list[Value]:
    counts = [node.integer(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if node.optional(1) is None:
        inputs = _columns(node, node.input(0), [node.input(0).shape[-1] // sum(counts) * count for count in counts])
    else:
        inputs = [node.input(position) for position in range(3)]
    if len({x.shape[:2] for x in inputs}) > 1:
        raise unsupported("queries and keys of different lengths here")
    return [split_heads(node, x, count) for x, count in zip(inputs, counts)]


@converts(
    "com.microsoft.GroupQueryAttention",
    limit="constant total length; as many new keys as queries; "
    "no quantised cache, head sink, smooth softmax, or position_ids with a prompt",
)
def group_query_attention(node: NodeContext) -> list[Value]:
    _only(node, causal=1, qk_output=0, sliding_window_cache=0, kv_cache_bit_width=0)
    if node.integer("smooth_softmax", 0) == 1:
        raise unsupported("smooth_softmax=1")
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, ("NONE",))
    node.ignore("qk_norm_epsilon")  # the weights that it goes with are refused
    (queries, keys, values), (total,) = _grouped_heads(node), node.known_ints(6, "total_sequence_length")
    batch, _, count, _ = queries.shape
    past_keys, past_values = node.optional(3), node.optional(4)
    if (past_keys and past_keys.shape[:3]) != (past_values and past_values.shape[:3]):
        raise invalid("past_key and past_value must be given together, and be equally long")
    stored = 0 if past_keys is None else past_keys.shape[2]

    # A prompt starts at 0 and may be padded at its end. Later tokens end at their sample's length.
    lengths, is_prompt = node.apply("add", per_sample(node, node.input(5), batch), 1), count == total
    least, most = (1, count) if is_prompt else (count, min(total, stored + count))
    check_between(node, lengths, least, most, "sequence length (seqlens_k + 1)")
    start = Constant.of(np.zeros((1, 1, 1, 1), np.int64)) if is_prompt else node.apply("sub", lengths, count)
    *_, at = (node.optional(position) for position in (7, 8, 9))  # without do_rotary, these have no effect
    interleaved = node.flag("rotary_interleaved")
    if node.flag("do_rotary"):
        if at is not None and is_prompt:
            raise unsupported("position_ids with a prompt, of which ONNX Runtime's kernels read different parts")
        at = at or node.apply("add", node.reshape(start, (start.shape[0], 1)), positions(count))
        cos, sin = look_up(node, node.input(7), node.input(8), at)
        queries, keys = (rotate(node, x, cos, sin, interleaved) for x in (queries, keys))
    keys = _cached(node, past_keys, keys, start, max(total, stored))
    values = _cached(node, past_values, values, start, max(total, stored))

    used_keys, used_values = (take_ranges(node, x, {2: range(total)}) for x in (keys, values))
    mask, window = Mask(node, queries, used_keys), node.integer("local_window_size", -1)
    mask.add(node.optional(10))
    mask.allow_first(lengths)
    mask.allow_window(start, window - 1 if window >= 0 else None, 0)
    result = attend(node, queries, used_keys, used_values, mask, node.real("scale", 0) or None, node.real("softcap", 0))
    return [merge_heads(node, result.output), keys, values]
