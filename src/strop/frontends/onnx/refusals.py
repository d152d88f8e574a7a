"""The usual ways of turning a model down, each with its remedy."""

from strop.errors import ModelError, UnsupportedError


class DataDependentError(UnsupportedError):
    """A shape cannot be known while compiling. `decider` names a model input whose value would settle it."""

    def __init__(self, message: str, decider: str | None = None) -> None:
        super().__init__(message)
        self.decider = decider


def invalid(problem: str) -> ModelError:
    return ModelError(f"{problem}. The model is not valid ONNX: export it again")


def unsupported(feature: str, remedy: str = "Export the model without it") -> UnsupportedError:
    return UnsupportedError(f"Strop does not support {feature}. {remedy}")
