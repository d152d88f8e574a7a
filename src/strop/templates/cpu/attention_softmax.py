"""The parts of the softmax that the templates of attention share: masks, sinks, and queries that see no key."""

from collections.abc import Sequence

from strop.ir.builder import KernelBuilder, MaskedSpan
from strop.ir.expr import Expr, apply, constant, equal, maximum, where, with_lanes
from strop.ops.attention import Attention
from strop.ops.epilogue import EpilogueStep, apply_epilogue
from strop.templates.cpu.visible_keys import head_matrix
from strop.templates.operands import Operands


def masked_scores(
    k: KernelBuilder,
    io: Operands,
    steps: Sequence[EpilogueStep],
    products: Expr,
    head: Sequence[Expr],
    queries: MaskedSpan,
    key: Expr,
) -> Expr:
    """Apply the `steps` that scale and mask to the products of one key with a vector of queries."""

    def read_mask(number: int) -> Expr:
        return head_matrix(io.inputs[number], head).load((queries.start, key), 0, queries.size, queries.active)

    return k.let(with_lanes(apply_epilogue(steps, products, read_mask), io.target.lanes), "score")


def peak_with_sink(
    k: KernelBuilder, io: Operands, head: Sequence[Expr], queries: MaskedSpan, largest: Expr
) -> tuple[Expr, Expr]:
    """Given the `largest` score of each query, return what is taken from its scores, and where their sum starts."""
    op = io.variant.task.op
    assert isinstance(op, Attention)
    zero = with_lanes(constant(0, largest.dtype), largest.lanes)
    if not op.masked_softmax:
        return largest, zero
    peak = k.let(maximum(largest, largest.dtype.min), "peak")
    if not op.has_sink:
        return peak, zero
    sinks = head_matrix(io.inputs[len(io.variant.task.inputs) - 1], head)
    sink = k.let(with_lanes(sinks.load((queries.start, 0), 0, queries.size, queries.active), largest.lanes), "sink")
    peak = k.let(maximum(peak, sink), "peak")
    return peak, apply("exp", sink - peak)


def inverse_total(io: Operands, total: Expr) -> Expr:
    """Return what turns a query's powers into its weights, given their sum."""
    op = io.variant.task.op
    zero = with_lanes(constant(0, total.dtype), total.lanes)
    if isinstance(op, Attention) and op.masked_softmax:
        return where(equal(total, zero), zero, 1 / total)
    has_keys = constant(io.inputs[1].shape[-1]) > 0  # with none, the result is a sum of nothing
    return where(has_keys, 1 / total, zero)


def finished(op: Attention, sums: Expr, scale: Expr) -> Expr:
    """Return a query's results, given its sums of powers times values. If all its keys are hidden, `scale` is NaN."""
    return where(equal(scale, scale), sums * scale, 0) if op.zero_nan else sums * scale
