"""The table of converters, and the checks of types that they share."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from strop.frontends.onnx.context import HALF, Held, NodeContext
from strop.frontends.onnx.refusals import unsupported
from strop.graph.graph import Value
from strop.ops.elementwise import DTYPES

Converter: TypeAlias = Callable[[NodeContext], Value | Sequence[Value | Held | None]]
SomeConverter = TypeVar("SomeConverter", bound=Converter)

CONVERTERS: dict[str, Converter] = {}  # an operator outside the standard is `domain.Name`
LIMITS: dict[str, str] = {}  # for the manual's table of operators

BOOLS = ("bool",)
FLOAT32 = ("float32",)
FLOATS = ("float32", "float64")
INTEGERS = tuple(dtype for dtype in DTYPES if "int" in dtype)
NUMBERS = tuple(dtype for dtype in DTYPES if dtype != "bool")


def converts(*op_types: str, limit: str = "") -> Callable[[SomeConverter], SomeConverter]:
    """Register a function that turns an ONNX node into the values of its outputs; None for one that is not wanted."""

    def register(converter: SomeConverter) -> SomeConverter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        LIMITS.update(dict.fromkeys(op_types if limit else (), limit))
        return converter

    return register


def exactly(value: Value) -> Value | Held:
    """An output whose type the operator chose, so that a float32 is not taken for the float16 of an input."""
    return value if value.dtype == HALF else Held(value, value.dtype)


def typed(value: Value, dtypes: Sequence[str]) -> Value:
    if value.dtype not in dtypes:
        raise unsupported(f"this operator on {value.dtype}", f"Cast its input to {dtypes[0]}")
    return value
