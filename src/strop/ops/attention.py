"""Attention: two matrix products with a softmax between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.ir.expr import equal, where
from strop.ir.tensor import Tensor, TensorType, compute
from strop.ops.base import Op, broadcast_shapes, require
from strop.ops.epilogue import EpilogueStep, apply_epilogue
from strop.ops.matmul import MatMul
from strop.ops.reduction import Softmax


@dataclass(frozen=True)
class Attention(Op):
    """softmax(steps(q @ k)) @ v. Inputs: q (*batch, queries, depth), k (*batch, depth, keys),
    v (*batch, keys, columns), then the masks that the steps read. Batch axes broadcast.
    """

    kind: ClassVar[str] = "attention"

    steps: tuple[EpilogueStep, ...] = ()  # on each score: scaling, masking, capping
    zero_nan: bool = False  # a query whose softmax is NaN, as when all its keys are masked, gives zeros

    def define(self, *inputs: Tensor) -> Tensor:
        q, k, v, *masks = inputs
        shares = _weights(q, k, masks, self.steps, inputs)
        kept = (
            compute(shares.shape, lambda i: where(equal(shares[i], shares[i]), shares[i], 0))
            if self.zero_nan
            else shares
        )
        return MatMul().define(kept, v)

    def flops(self, *inputs: TensorType) -> int:
        *rows, columns = self.output_type(*inputs).shape
        depth, keys = inputs[1].shape[-2:]
        return 2 * prod(rows) * keys * (depth + columns)


@dataclass(frozen=True)
class AttentionWeights(Op):
    """softmax(steps(q @ k)), for a model that needs more of it than its product with the values.

    Inputs: q (*batch, queries, depth), k (*batch, depth, keys), then the masks that the steps read.
    """

    kind: ClassVar[str] = "attention_weights"

    steps: tuple[EpilogueStep, ...] = ()

    def define(self, *inputs: Tensor) -> Tensor:
        q, k, *masks = inputs
        return _weights(q, k, masks, self.steps, inputs)

    def flops(self, *inputs: TensorType) -> int:
        return 2 * self.output_type(*inputs).size * inputs[0].shape[-1]


def _weights(
    q: Tensor, k: Tensor, masks: Sequence[Tensor], steps: Sequence[EpilogueStep], inputs: Sequence[Tensor]
) -> Tensor:
    """The steps name each mask by its position among all the operator's `inputs`."""
    products = MatMul().define(q, k)
    shape = broadcast_shapes(products.shape, *(mask.shape for mask in masks))
    require(shape[-2:] == products.shape[-2:], f"a mask is larger than the scores {products.type}")
    scores = compute(
        shape, lambda i: apply_epilogue(steps, products.broadcast(i), lambda n: inputs[n].broadcast(i)), "scores"
    )
    return Softmax((scores.rank - 1,)).define(scores)
