"""The limits of what the ONNX reader takes, and its ways of refusing a model."""

from strop.errors import ModelError, UnsupportedError, unsupported
from strop.ir.sizes import maybe
from strop.ops.base import require

NEWEST_OPSET = 29  # a later one may change what an operator means
DEEPEST_NESTING = 32  # functions and branches inside one another


def invalid(problem: str) -> ModelError:
    return ModelError(f"{problem}. The model is not valid ONNX: export it again")


def require_supported(condition: bool, feature: str, remedy: str = "Export the model without it") -> None:
    """Refuse a model unless a comparison of dims holds. If that depends on open sizes, each run checks it."""
    if not maybe(condition):
        raise unsupported(feature, remedy)
    require(condition, feature)


def check_nesting(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise UnsupportedError(
            f"functions or branches are nested more than {DEEPEST_NESTING} deep, or a function calls itself. "
            "Export the model with its functions inlined"
        )
