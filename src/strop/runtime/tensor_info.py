"""How a model describes its inputs and outputs to its users."""

from dataclasses import dataclass
from typing import Any

from strop.codegen.program import DeclaredShape
from strop.ir.tensor import TensorType

_ONNX_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model."""

    name: str
    shape: list[Any]  # sizes; an open dimension has its name, or None
    dtype: str  # as NumPy names it
    is_sequence: bool = False  # if so, it is a list of arrays, and `shape` is what the model declares of each
    is_optional: bool = False  # if so, it may be None

    @property
    def type(self) -> str:
        """As ONNX Runtime names it."""
        name = f"tensor({_ONNX_TYPES.get(self.dtype, self.dtype)})"
        name = f"seq({name})" if self.is_sequence else name
        return f"optional({name})" if self.is_optional else name


def described(name: str, shape: DeclaredShape, tensor: TensorType) -> TensorInfo:
    return TensorInfo(name, list(shape), str(tensor.dtype))
