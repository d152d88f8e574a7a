"""Several layers as one operator, so that they can run together on strips of rows."""

import json
from dataclasses import dataclass
from typing import ClassVar

import msgspec
from msgspec import Struct

from strop.ir.tensor import Tensor, TensorType, compute, placeholder, reduce
from strop.ops.base import KINDS, Op
from strop.ops.epilogue import EpilogueStep, apply_epilogue

PREVIOUS = -1


class Layer(Struct, frozen=True):
    kind: str
    attributes: str  # as JSON
    operands: tuple[int, ...]  # the chain's inputs by number, or PREVIOUS for the result of the layer before
    own: int  # how many of them the operator takes; the others are for its steps
    steps: tuple[EpilogueStep, ...] = ()

    @property
    def op(self) -> Op:
        return msgspec.convert(json.loads(self.attributes), KINDS[self.kind])


@dataclass(frozen=True)
class Chain(Op):
    kind: ClassVar[str] = "chain"
    prefers_channels_last: ClassVar[bool] = True

    layers: tuple[Layer, ...]

    def define(self, *inputs: Tensor) -> Tensor:
        return self.stages(*inputs)[-1][1]

    def stages(self, *inputs: Tensor) -> list[tuple[list[Tensor], Tensor]]:
        """Each layer's operands and result."""
        done: list[tuple[list[Tensor], Tensor]] = []
        for layer in self.layers:
            operands = [done[-1][1] if number == PREVIOUS else inputs[number] for number in layer.operands]
            main = layer.op.define(*operands[: layer.own])
            result = compute(
                main.shape, lambda i: apply_epilogue(layer.steps, main[i], lambda n: operands[n].broadcast(i))
            )
            done.append((operands, _stored(result)))
        return done

    def largest_link(self, *inputs: TensorType) -> int:
        """Return the bytes of the largest tensor between two layers."""
        *links, _ = self.stages(*(placeholder(x.shape, x.dtype) for x in inputs))
        return max(result.type.nbytes for _, result in links)

    def layer_inputs(self, *inputs: TensorType) -> list[tuple[TensorType, ...]]:
        """Return what each layer's operator takes."""
        stages = self.stages(*(placeholder(x.shape, x.dtype) for x in inputs))
        return [tuple(x.type for x in operands[: layer.own]) for layer, (operands, _) in zip(self.layers, stages)]

    def flops(self, *inputs: TensorType) -> int:
        return sum(layer.op.flops(*own) for layer, own in zip(self.layers, self.layer_inputs(*inputs)))


def _stored(tensor: Tensor) -> Tensor:
    """A sum of one term is kept, where a plain stage would be computed again for each use."""
    return reduce("sum", tensor.shape, (1,), lambda i, _: tensor[i], "layer")
