"""The table of converters, and the checks of types that they share."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from strop.frontend.context import NodeContext
from strop.frontend.refusals import unsupported
from strop.graph.graph import Value
from strop.ops.elementwise import DTYPES

Converter: TypeAlias = Callable[[NodeContext], Value | Sequence[Value]]

CONVERTERS: dict[str, Converter] = {}

BOOLS = ("bool",)
FLOAT32 = ("float32",)  # exp, tanh and erf are generated to single precision only
FLOATS = ("float32", "float64")
NUMBERS = tuple(dtype for dtype in DTYPES if dtype != "bool")


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Register a function that turns an ONNX node into the values of its outputs."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def typed(value: Value, dtypes: Sequence[str]) -> Value:
    if value.dtype not in dtypes:
        raise unsupported(f"this operator on {value.dtype}", f"Cast its input to {dtypes[0]}")
    return value
