"""The two usual ways of turning a model down, each with its remedy."""

from strop.errors import ModelError, UnsupportedError


def invalid(problem: str) -> ModelError:
    return ModelError(f"{problem}. The model is not valid ONNX: export it again")


def unsupported(feature: str, remedy: str = "Export the model without it") -> UnsupportedError:
    return UnsupportedError(f"Strop does not support {feature}. {remedy}")
