"""Attention: two matrix products with a softmax between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.ir.expr import Expr, apply, equal, maximum, where
from strop.ir.tensor import Indices, Tensor, TensorType, compute
from strop.ops.base import Op, broadcast_shapes, require
from strop.ops.epilogue import EpilogueStep, apply_epilogue
from strop.ops.matmul import MatMul
from strop.ops.precision import Narrowable
from strop.ops.reduction import Softmax, reduce_axes


@dataclass(frozen=True)
class MaskedSoftmax(Op):
    """A softmax along the last axis that gives zeros to a row whose scores are all minus infinity.

    A second input is each row's *sink*: one more score, whose weight is left out of the result.
    """

    kind: ClassVar[str] = "masked_softmax"

    def define(self, *inputs: Tensor) -> Tensor:
        x, *sinks = inputs
        axes = (x.rank - 1,)
        largest = reduce_axes("max", x, axes)
        for sink in sinks:
            fits = broadcast_shapes(sink.shape, largest.shape) == largest.shape
            require(fits, f"the sink {sink.type} needs at most one value for each row of {x.type}")

        def peak(i: Indices) -> Expr:
            finite = maximum(largest[i], x.dtype.min)
            return maximum(finite, sinks[0].broadcast(i)) if sinks else finite

        powers = compute(x.shape, lambda i: apply("exp", x[i] - peak(i)), "powers")
        sums = reduce_axes("sum", powers, axes)
        total = sums
        if sinks:
            total = compute(sums.shape, lambda i: sums[i] + apply("exp", sinks[0].broadcast(i) - peak(i)))
        return compute(x.shape, lambda i: where(equal(total[i], 0), 0, powers[i] / total[i]))


@dataclass(frozen=True)
class Attention(Narrowable):
    """softmax(steps(q @ k)) @ v. Inputs: q (*batch, queries, depth), k (*batch, depth, keys),
    v (*batch, keys, columns), then the masks that the steps read, and last any sink. Batch axes broadcast.
    """

    kind: ClassVar[str] = "attention"

    steps: tuple[EpilogueStep, ...] = ()  # on each score: scaling, masking, capping
    zero_nan: bool = False  # a query whose softmax is NaN, as when all its keys are masked, gives zeros
    masked_softmax: bool = False  # whether the softmax is a `MaskedSoftmax`
    has_sink: bool = False  # of that

    def define(self, *inputs: Tensor) -> Tensor:
        q, k, v, *masks = inputs
        require(self.masked_softmax or not self.has_sink, "only a masked softmax has a sink")
        sinks = [masks.pop()] if self.has_sink else []
        scores = _scores(q, k, masks, self.steps, inputs)
        softmax = MaskedSoftmax() if self.masked_softmax else Softmax((scores.rank - 1,))
        shares = softmax.define(scores, *sinks)
        if not self.zero_nan:
            return MatMul().define(shares, v)
        without_nan = compute(shares.shape, lambda i: where(equal(shares[i], shares[i]), shares[i], 0))
        return MatMul().define(without_nan, v)

    def flops(self, *inputs: TensorType) -> int:
        *rows, columns = self.output_type(*inputs).shape
        depth, keys = inputs[1].shape[-2:]
        return 2 * prod(rows) * keys * (depth + columns)


@dataclass(frozen=True)
class AttentionWeights(Narrowable):
    """softmax(steps(q @ k)), for a model that needs more of it than its product with the values.

    Inputs: q (*batch, queries, depth), k (*batch, depth, keys), then the masks that the steps read.
    """

    kind: ClassVar[str] = "attention_weights"

    steps: tuple[EpilogueStep, ...] = ()

    def define(self, *inputs: Tensor) -> Tensor:
        q, k, *masks = inputs
        scores = _scores(q, k, masks, self.steps, inputs)
        return Softmax((scores.rank - 1,)).define(scores)

    def flops(self, *inputs: TensorType) -> int:
        return 2 * self.output_type(*inputs).size * inputs[0].shape[-1]


def _scores(
    q: Tensor, k: Tensor, masks: Sequence[Tensor], steps: Sequence[EpilogueStep], inputs: Sequence[Tensor]
) -> Tensor:
    """The steps name each mask by its position among all the operator's `inputs`."""
    products = MatMul().define(q, k)
    shape = broadcast_shapes(products.shape, *(mask.shape for mask in masks))
    require(shape[-2:] == products.shape[-2:], f"a mask is larger than the scores {products.type}")
    return compute(
        shape, lambda i: apply_epilogue(steps, products.broadcast(i), lambda n: inputs[n].broadcast(i)), "scores"
    )
