"""Scaled dot-product attention, in the plain form that the graph's passes fuse.

MatMul(queries, keys) -> scale, cap, mask -> Softmax -> MatMul(weights, values)
"""

import math
from dataclasses import dataclass

import onnx

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.constants import positions, scalar
from strop.frontends.onnx.converters.indexing import check_between
from strop.frontends.onnx.converters.registry import FLOATS, converts, typed
from strop.frontends.onnx.refusals import invalid
from strop.graph.graph import Value
from strop.ir.expr import BOOL
from strop.ir.tensor import Shape
from strop.ops import Concat, MatMul, Pad, Reduce, Softmax
from strop.ops.base import broadcast_shapes, require


def split_heads(node: NodeContext, x: Value, heads: int) -> Value:
    """(batch, sequence, heads * size) as (batch, heads, sequence, size)."""
    require(len(x.shape) == 3 and heads > 0 and x.shape[2] % heads == 0, f"{x.type} does not hold {heads} heads")
    return node.transpose(node.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(node: NodeContext, x: Value) -> Value:
    batch, heads, sequence, size = x.shape
    return node.reshape(node.transpose(x, (0, 2, 1, 3)), (batch, sequence, heads * size))


def after_past(node: NodeContext, past: Value | None, x: Value) -> Value:
    return x if past is None or 0 in past.shape[2:3] else node.emit(Concat(2), past, x)


def per_sample(node: NodeContext, lengths: Value, batch: int) -> Value:
    """A length for each sample, shaped to broadcast over its scores."""
    fits = lengths.type.size == batch and "int" in lengths.dtype
    require(fits, f"the lengths {lengths.type} must be one integer for each of {batch} samples")
    return node.reshape(node.cast(lengths, "int64"), (batch, 1, 1, 1))


class Mask:
    """What is done to scores of `shape`: (batch, heads, queries, keys). Its parts stay as small as they are given."""

    def __init__(self, node: NodeContext, queries: Value, keys: Value) -> None:
        require(len(queries.shape) == len(keys.shape) == 4, f"{queries.type} cannot attend to {keys.type}")
        self.node, self.shape = node, (*queries.shape[:3], keys.shape[2])
        self.dtype = queries.dtype
        self.bias: Value | None = None
        self.allowed: Value | None = None

    def _joined(self, function: str, earlier: Value | None, part: Value) -> Value:
        fits = broadcast_shapes(part.shape, self.shape) == self.shape
        require(fits, f"the mask {part.type} is larger than the scores {list(self.shape)}")
        part = self.node.reshape(part, (1,) * (4 - len(part.shape)) + part.shape)
        return part if earlier is None else self.node.apply(function, earlier, part)

    def add(self, bias: Value | None) -> None:
        if bias is not None:
            self.bias = self._joined("add", self.bias, self.node.cast(bias, self.dtype))

    def allow(self, allowed: Value) -> None:
        known = self.node.contents(allowed)
        joined = self._joined("and", self.allowed, allowed)
        if known is None or not known.all():
            self.allowed = joined

    def allow_first(self, lengths: Value) -> None:
        self.allow(self.node.apply("less", positions(self.shape[3]), lengths))

    def allow_window(self, offset: Value | int, before: int | None, after: int | None) -> None:
        """Let query i see the keys near position i + offset. None sets no bound."""
        node, keys = self.node, positions(self.shape[3])
        queries = node.apply("add", node.reshape(positions(self.shape[2]), (self.shape[2], 1)), offset)
        widest = sum(self.shape[2:])  # a wider window hides nothing, and could overflow
        if before is not None and before < widest:
            self.allow(node.apply("less_or_equal", node.apply("sub", queries, before), keys))
        if after is not None and after < widest:
            self.allow(node.apply("less_or_equal", keys, node.apply("add", queries, after)))

    def open_rows(self) -> Value | None:
        """Which queries see any key, or None if all are known to."""
        node, visible = self.node, self.allowed
        if self.bias is not None:
            visible = self._joined("and", visible, node.apply("not", node.apply("equal", self.bias, -math.inf)))
        if visible is None:
            return None
        rows = node.emit(Reduce("max", (3,)), visible)
        known = node.contents(rows)
        return None if known is not None and known.all() else rows


@dataclass(frozen=True)
class Attended:
    output: Value  # (batch, heads, queries, size)
    stages: tuple[Value, ...]  # the scores when scaled, capped, masked and normalised


def attend(
    node: NodeContext, queries: Value, keys: Value, values: Value, mask: Mask, scale: float | None, cap: float = 0
) -> Attended:
    """All three are (batch, heads, sequence, size). A query that sees no key gives zeros."""
    batch, heads, _, size = typed(queries, FLOATS).shape
    shared = keys.shape[1]
    fits = keys.shape[:3] == values.shape[:-1] and keys.shape[0] == batch and shared > 0 and heads % shared == 0
    require(fits, f"queries {queries.type}, keys {keys.type} and values {values.type} do not fit one another")

    def grouped(x: Value) -> Value:
        """Queries that share a head of keys get an axis of their own, along which the keys broadcast."""
        split: Shape = (shared, heads // shared) if x.shape[1] == heads else (x.shape[1], 1)
        return x if shared == heads else node.reshape(x, (x.shape[0], *split, *x.shape[2:]))

    def ungrouped(x: Value) -> Value:
        return node.reshape(x, (batch, heads, *x.shape[-2:]))

    scores = node.emit(MatMul(), grouped(queries), grouped(node.transpose(keys, (0, 1, 3, 2))))
    scaled = capped = node.apply("mul", scores, size**-0.5 if scale is None else scale)
    if cap > 0:
        capped = node.apply("mul", node.apply("tanh", node.apply("div", scaled, cap)), cap)
    masked = capped if mask.bias is None else node.apply("add", capped, grouped(mask.bias))
    if mask.allowed is not None:
        masked = node.apply("where", grouped(mask.allowed), masked, scalar(-math.inf, mask.dtype))
    weights = node.emit(Softmax((len(masked.shape) - 1,)), masked)
    output = node.emit(MatMul(), weights, grouped(node.cast(values, queries.dtype)))
    # Going by the mask, and not by NaN among the weights, lets a NaN in the data show in the output.
    if (rows := mask.open_rows()) is not None:
        output, weights = (node.apply("where", grouped(rows), x, scalar(0, x.dtype)) for x in (output, weights))
    return Attended(ungrouped(output), tuple(map(ungrouped, (scaled, capped, masked, weights))))


def _heads(node: NodeContext, position: int, attribute: str) -> Value:
    x = node.input(position)
    if len(x.shape) != 4:
        return split_heads(node, x, node.integer(attribute))
    require(node.integer(attribute, x.shape[1]) == x.shape[1], f"{attribute} contradicts {x.type}")
    return x


def _window_size(node: NodeContext, attribute: str) -> int | None:
    if (size := node.integer(attribute, -1)) < -1:
        raise invalid(f"{attribute} must be -1 or more, not {size}")
    return None if size == -1 else size


def _standard_mask(node: NodeContext, queries: Value, keys: Value, past: int) -> Mask:
    mask = Mask(node, queries, keys)
    batch, _, count, total = mask.shape
    if (given := node.optional(3)) is not None:
        given = given if given.dtype == BOOL else node.cast(given, mask.dtype)
        if given.shape and given.shape[-1] < total:
            pads = (*[0] * (2 * len(given.shape) - 1), total - given.shape[-1])
            given = node.emit(Pad(pads), given, scalar(False if given.dtype == BOOL else -math.inf, given.dtype))
        (mask.allow if given.dtype == BOOL else mask.add)(given)
    offset: Value | int = past
    if (lengths := node.optional(6)) is not None:
        lengths = per_sample(node, lengths, batch)
        check_between(node, lengths, 0, total, "sequence length")
        mask.allow_first(lengths)
        offset = node.apply("sub", lengths, count)
    before, after = _window_size(node, "left_window_size"), _window_size(node, "right_window_size")
    mask.allow_window(offset, before, 0 if node.flag("is_causal") else after)
    return mask


@converts("Attention", limit="the softmax is in float32 unless the queries are float64")
def attention(node: NodeContext) -> list[Value]:
    past_keys, past_values = node.optional(4), node.optional(5)
    if (past_keys is None) != (past_values is None) or (past_keys is not None and node.optional(6) is not None):
        raise invalid("past_key and past_value go together, and not with nonpad_kv_seqlen")
    queries, new_keys = _heads(node, 0, "q_num_heads"), _heads(node, 1, "kv_num_heads")
    keys = after_past(node, past_keys, new_keys)
    values = after_past(node, past_values, _heads(node, 2, "kv_num_heads"))
    if node.integer("softmax_precision", 1) == onnx.TensorProto.DOUBLE and queries.dtype != "float64":
        node.note("Attention's softmax is computed in float32, though the model asks for float64.")
    if (stage := node.integer("qk_matmul_output_mode", 0)) not in range(4):
        raise invalid(f"qk_matmul_output_mode must be 0 to 3, not {stage}")
    mask = _standard_mask(node, queries, keys, keys.shape[2] - new_keys.shape[2])
    scale = node.real("scale") if node.has("scale") else None
    result = attend(node, queries, keys, values, mask, scale, node.real("softcap", 0))
    output = result.output if len(node.input(0).shape) == 4 else merge_heads(node, result.output)
    return [output, keys, values, result.stages[stage]]
