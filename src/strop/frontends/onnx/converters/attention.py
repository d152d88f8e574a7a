"""Attention, rotary position embeddings and linear attention."""

import math

import onnx

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import GraphBuilder, ModelValue, require_dtype
from strop.graph.composites.attention import (
    Mask,
    attend,
    look_up_angles,
    merge_heads,
    per_sample,
    rotary_embedding,
    split_heads,
)
from strop.graph.composites.caches import append_to_cache
from strop.graph.composites.recurrent import linear_attention
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL, FLOAT32, FLOAT64
from strop.ir.sizes import Dim, equals
from strop.ops import Pad
from strop.ops.base import require


def _heads(g: GraphBuilder, node: OnnxNode, position: int, attribute: str) -> Value:
    x = node.input(position)
    if len(x.shape) != 4:
        return split_heads(g, x, node.integer(attribute))
    if node.has(attribute):
        require(equals(x.shape[1], node.integer(attribute)), f"{attribute} contradicts {x.type}")
    return x


def _window_size(node: OnnxNode, attribute: str) -> int | None:
    size = node.integer(attribute, -1)
    if size < -1:
        raise invalid(f"{attribute} must be -1 or more, not {size}")
    return None if size == -1 else size


def _standard_mask(g: GraphBuilder, node: OnnxNode, queries: Value, keys: Value, past: Dim) -> Mask:
    mask = Mask(g, queries, keys)
    batch, _, count, total = mask.shape
    given = node.optional(3)
    if given is not None:
        given = given if given.dtype == BOOL else g.cast(given, mask.dtype)
        if given.shape and g.facts.maybe(given.shape[-1] < total):
            require(given.shape[-1] <= total, f"the mask {given.type} is longer than the {total} keys")
            pads = (*[0] * (2 * len(given.shape) - 1), total - given.shape[-1])
            given = g.emit(Pad(pads), given, g.scalar(False if given.dtype == BOOL else -math.inf, given.dtype))
        if given.dtype == BOOL:
            mask.allow(given)
        else:
            mask.add(given)
    offset: Value | Dim = past
    lengths = node.optional(6)
    if lengths is not None:
        lengths = per_sample(g, lengths, batch)
        g.check_between(lengths, 0, total, "sequence length")
        mask.allow_first(lengths)
        offset = g.apply("sub", lengths, count)
    before = _window_size(node, "left_window_size")
    after = _window_size(node, "right_window_size")
    mask.allow_window(offset, before, 0 if node.flag("is_causal") else after)
    return mask


@converts("Attention", limit="the softmax is in float32 unless the queries are float64")
def convert_attention(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    past_keys = node.optional(4)
    past_values = node.optional(5)
    if (past_keys is None) != (past_values is None) or (past_keys is not None and node.optional(6) is not None):
        raise invalid("past_key and past_value go together, and not with nonpad_kv_seqlen")
    queries = _heads(g, node, 0, "q_num_heads")
    new_keys = _heads(g, node, 1, "kv_num_heads")
    keys = append_to_cache(g, past_keys, new_keys)
    values = append_to_cache(g, past_values, _heads(g, node, 2, "kv_num_heads"))
    if node.integer("softmax_precision", 1) == onnx.TensorProto.DOUBLE and queries.dtype != FLOAT64:
        g.warn("Attention's softmax is computed in float32, though the model asks for float64.")
    stage = node.integer("qk_matmul_output_mode", 0)
    if stage not in range(4):
        raise invalid(f"qk_matmul_output_mode must be 0 to 3, not {stage}")
    mask = _standard_mask(g, node, queries, keys, keys.shape[2] - new_keys.shape[2])
    scale = node.real("scale") if node.has("scale") else None
    result = attend(g, queries, keys, values, mask, scale, node.real("softcap", 0))
    output = result.output if len(node.input(0).shape) == 4 else merge_heads(g, result.output)
    return [output, keys, values, result.scores[stage]]


def _embed(g: GraphBuilder, node: OnnxNode, cos: Value, sin: Value, heads: Dim) -> Value:
    x = node.input(0)
    split = x if len(x.shape) == 4 else split_heads(g, x, heads)
    width = node.integer("rotary_embedding_dim", 0) or split.shape[3]
    problem = f"the cosines {cos.type} must be half as wide as the {width} rotated features"
    require(equals(2 * cos.shape[-1], width), problem)
    y = rotary_embedding(g, split, cos, sin, node.flag("interleaved"))
    return y if len(x.shape) == 4 else merge_heads(g, y)


@converts("RotaryEmbedding")
def convert_rotary_embedding(g: GraphBuilder, node: OnnxNode) -> Value:
    cos = node.input(1)
    sin = node.input(2)
    at = node.optional(3)
    if at is not None:
        cos, sin = look_up_angles(g, cos, sin, at)
    return _embed(g, node, cos, sin, node.integer("num_heads", 0))


@converts("com.microsoft.RotaryEmbedding", limit="no scale or packed batches")
def convert_microsoft_rotary_embedding(g: GraphBuilder, node: OnnxNode) -> Value:
    if node.flag("is_packed_batching") or node.real("scale", 1) != 1:
        raise unsupported("is_packed_batching, or a scale other than 1")
    x = node.input(0)
    at = node.input(1)
    if len(at.shape) < 2:  # only the first position is given
        at = g.apply("add", g.reshape(at, (1, 1)), g.positions(x.shape[-2]))
    cos, sin = look_up_angles(g, node.input(2), node.input(3), at)
    return _embed(g, node, cos, sin, node.integer("num_heads", 0) or x.shape[-1] // (2 * cos.shape[-1]))


def _head_counts(node: OnnxNode) -> tuple[int, int, int]:
    """Return the heads of keys, and how many heads of values and of queries share each."""
    queries = node.integer("q_num_heads")
    keys = node.integer("kv_num_heads")
    values = node.integer("v_num_heads", 0)
    if values:
        fits = queries == keys > 0 and values > 0 and values % keys == 0
    else:
        fits = min(queries, keys) > 0 and queries % keys == 0
    require(fits, f"{queries} heads of queries and {values or keys} of values cannot share {keys} of keys")
    return keys, values // keys or 1, queries // keys


@converts("LinearAttention", limit="no float64; every token's state is held in memory")
def convert_linear_attention(g: GraphBuilder, node: OnnxNode) -> list[Value | ModelValue]:
    node.ignore("chunk_size")  # a hint
    rule = node.choice("update_rule", ("gated_delta", "linear", "gated", "delta"))
    past, decay, rate = map(node.optional, (3, 4, 5))
    if (decay is not None, rate is not None) != ("gated" in rule, "delta" in rule):
        raise invalid(f"the inputs decay and beta do not match update_rule={rule!r}")
    queries = require_dtype(node.input(0), (FLOAT32,))
    require(len(queries.shape) == 3, f"the queries {queries.type} must have three axes")
    head_counts = _head_counts(node)
    inputs = (queries, node.input(1), node.input(2))
    output, *states = linear_attention(g, inputs, head_counts, past, decay, rate, node.real("scale", 0) or None)
    state_dtype = node.declared_type(0 if past is None else 3)
    return [output, *(ModelValue(state, state_dtype) for state in states)]
