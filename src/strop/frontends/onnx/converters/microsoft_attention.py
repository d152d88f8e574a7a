"""ONNX Runtime's attention operators, with the meaning that its CPU kernels give them."""

from collections.abc import Sequence

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import require_supported
from strop.graph.builder import AxisRange, GraphBuilder
from strop.graph.composites.arithmetic import scaled
from strop.graph.composites.attention import ZERO, Mask, attend, merge_heads, per_sample, split_heads
from strop.graph.composites.caches import append_to_cache
from strop.graph.composites.movement import split
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT32
from strop.ir.sizes import Dim, equals, indicator, maybe
from strop.ops.base import require, require_equal


def split_columns(g: GraphBuilder, x: Value, widths: Sequence[Dim]) -> list[Value]:
    require_equal(x.shape[-1:], (sum(widths),), f"{x.type} cannot be divided into {list(widths)}")
    return split(g, x, len(x.shape) - 1, widths)


def refuse_other_values(node: OnnxNode, **accepted: int) -> None:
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
    below_end = g.apply("less", keys, per_sample(g, g.slice(given, {0: AxisRange(0, batch)}), batch))
    if has_starts == 0:
        return below_end
    starts = per_sample(g, g.slice(given, {0: AxisRange(length - batch, batch)}), batch)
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
    refuse_other_values(node, do_rotary=0, past_present_share_buffer=0)
    node.ignore("rotary_embedding_dim")
    packed = g.matmul(node.input(0), node.input(1))
    bias = node.optional(2)
    if bias is not None:
        packed = g.apply("add", packed, bias)
    widths = node.ints("qkv_hidden_sizes", [packed.shape[-1] // 3] * 3)
    queries, keys, values = (split_heads(g, x, node.integer("num_heads")) for x in split_columns(g, packed, widths))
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
        biases = split_columns(g, bias, [x.shape[-1] * (heads if len(x.shape) == 4 else 1) for x in inputs])
        inputs = [x if len(x.shape) == 4 else g.apply("add", x, part) for x, part in zip(inputs, biases)]
    queries = split_heads(g, inputs[0], heads)
    new_keys, new_values = (x if len(x.shape) == 4 else split_heads(g, x, heads) for x in inputs[1:])
    keys = append_to_cache(g, node.optional(6), new_keys)
    values = append_to_cache(g, node.optional(7), new_values)
    return [_attend(g, node, queries, keys, values, node.optional(4), keys.shape[2] - new_keys.shape[2]), keys, values]
