"""An operator that a user wrote. It holds its definition as data, so nothing that meets it needs the user's code."""

import math
import re
from dataclasses import dataclass
from typing import ClassVar

from strop.ir.dtypes import INDEX
from strop.ir.expr import Call
from strop.ir.rewrite import dependencies, walk
from strop.ir.tensor import Tensor, TensorType, placeholder
from strop.ops.base import Op, require
from strop.ops.definition import Definition, decode

_NOT_ARITHMETIC = frozenset({"select", "cast", "and", "or", "not"})


@dataclass(frozen=True)
class Custom(Op):
    kind: ClassVar[str] = "custom"

    name: str
    definition: Definition

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", self.name):
            raise ValueError(f"{self.name!r} cannot name an operator. Use letters, digits and underscores")
        decode(self.definition, _placeholders(self.definition.inputs))

    def define(self, *inputs: Tensor) -> Tensor:
        traced = self.definition.inputs
        given = tuple(tensor.type for tensor in inputs)
        listed = [", ".join(map(str, types)) for types in (traced, given)]
        require(given == traced, f"{self.name} was traced for {listed[0]}, not {listed[1]}. Trace it again")
        return decode(self.definition, inputs)

    def flops(self, *inputs: TensorType) -> int:
        output = self.define(*_placeholders(inputs))
        return max(sum(map(_operations, dependencies(output))), output.type.size)


def _placeholders(types: tuple[TensorType, ...]) -> list[Tensor]:
    return [placeholder(tensor.shape, tensor.dtype) for tensor in types]


def _operations(tensor: Tensor) -> int:
    """Count a tensor's arithmetic on data. That on indices, and the choices that padding makes, do not count."""
    calls = [x for x in walk(tensor.body) if isinstance(x, Call)] if tensor.body is not None else []
    arithmetic = [x for x in calls if x.name not in _NOT_ARITHMETIC and x.args[0].dtype != INDEX]
    each = sum(2 if x.name == "fma" else 1 for x in arithmetic)
    if tensor.reducer:
        each += 1
    return each * math.prod(axis.high + 1 for axis in tensor.axes + tensor.reduced)
