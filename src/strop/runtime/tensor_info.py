"""How a model describes its inputs and outputs to its users."""

from dataclasses import dataclass
from typing import Any

from strop.codegen.program import DeclaredShape
from strop.ir.tensor import TensorType

_ONNX_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model.

    shape: Its sizes. An open dimension appears as its name, or as `None`.
    dtype: Its element type, as NumPy names it.
    is_sequence: Whether it is a list of arrays. `shape` is then what the model declares for each of them.
    is_optional: Whether it may be `None`.
    """

    name: str
    shape: list[Any]
    dtype: str
    is_sequence: bool = False
    is_optional: bool = False

    @property
    def type(self) -> str:
        """Its type as ONNX Runtime names it, such as `tensor(float)`."""
        name = f"tensor({_ONNX_TYPES.get(self.dtype, self.dtype)})"
        name = f"seq({name})" if self.is_sequence else name
        return f"optional({name})" if self.is_optional else name


def described(name: str, shape: DeclaredShape, tensor: TensorType) -> TensorInfo:
    return TensorInfo(name, list(shape), str(tensor.dtype))
