"""An operator that a user wrote. It holds its definition as data, so nothing that meets it needs the user's code."""

import math
import re
from dataclasses import dataclass
from typing import ClassVar

from strop.errors import ShapeError
from strop.ir.dtypes import INDEX
from strop.ir.expr import Call
from strop.ir.rewrite import dependencies, walk
from strop.ir.tensor import Tensor, TensorType, placeholder
from strop.ops.base import Op, noting_conditions
from strop.ops.definition import Definition, decode

_NOT_ARITHMETIC = frozenset({"select", "cast", "and", "or", "not"})


@dataclass(frozen=True)
class Custom(Op):
    """An operator that was defined with `strop.extend.operator`."""

    kind: ClassVar[str] = "custom"

    name: str
    definition: Definition

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", self.name):
            raise ValueError(f"{self.name!r} cannot name an operator. Use letters, digits and underscores")
        with noting_conditions():  # these are in the definition's own symbols, and so of no use to a graph
            decode(self.definition, self.definition.placeholders())

    def define(self, *inputs: Tensor) -> Tensor:
        try:
            return decode(self.definition, inputs)
        except ValueError as error:
            traced = ", ".join(map(str, self.definition.inputs))
            given = ", ".join(str(tensor.type) for tensor in inputs)
            raise ShapeError(f"{self.name} was traced for {traced}, not {given}: {error}. Trace it again") from None

    def flops(self, *inputs: TensorType) -> int:
        output = self.define(*(placeholder(x.shape, x.dtype) for x in inputs))
        return max(sum(map(_operations, dependencies(output))), output.type.size)


def _operations(tensor: Tensor) -> int:
    """Count a tensor's arithmetic on data. That on indices, and the choices that padding makes, do not count."""
    calls = [x for x in walk(tensor.body) if isinstance(x, Call)] if tensor.body is not None else []
    arithmetic = [x for x in calls if x.name not in _NOT_ARITHMETIC and x.args[0].dtype != INDEX]
    each = sum(2 if x.name == "fma" else 1 for x in arithmetic)
    if tensor.reducer:
        each += 1
    return each * math.prod(axis.high + 1 for axis in tensor.axes + tensor.reduced)
