"""Operators that the host function carries out between kernels. `graph/subgraphs.py` has those that own a graph."""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.dtypes import BOOL, INT32, INT64
from strop.ir.tensor import Tensor, TensorType, placeholder
from strop.ops.base import Op, require

SIZE_DTYPES = (BOOL, INT32, INT64)  # that the host function can read as sizes


@dataclass(frozen=True)
class Control(Op):
    """It gives values to symbols, so its node stays where it is, even if no other node reads it.

    Every node that uses those symbols comes after it. Its own output is empty.
    """

    is_task: ClassVar[bool] = False

    def define(self, *inputs: Tensor) -> Tensor:
        return placeholder((0,), BOOL)


@dataclass(frozen=True)
class ReadSizes(Control):
    """Give each of some symbols the value of one element of the input, in row-major order."""

    kind: ClassVar[str] = "read_sizes"

    symbols: tuple[int, ...]

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        require(x.dtype in SIZE_DTYPES, f"sizes cannot be read from {x.type}")
        require(x.type.size == len(self.symbols), f"{x.type} does not hold {len(self.symbols)} sizes")
        return super().define()


@dataclass(frozen=True)
class Draw(Control):
    """Give some symbols the words of a new key for random numbers. They are no sizes."""

    kind: ClassVar[str] = "draw"

    symbols: tuple[int, ...]
    seed: int | None  # the node's own, which takes the place of the model's


@dataclass(frozen=True)
class Result(Op):
    """One of the tensors that a branch or a loop gives. Its input is the node of that branch or loop."""

    kind: ClassVar[str] = "result"
    is_task: ClassVar[bool] = False

    number: int
    type: TensorType

    def define(self, *inputs: Tensor) -> Tensor:
        return placeholder(self.type.shape, self.type.dtype)
