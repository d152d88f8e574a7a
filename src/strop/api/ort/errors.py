"""The exceptions that programs written for ONNX Runtime catch.

An error that a session raises is of up to three classes at once: Strop's own, one of those below, and ONNX Runtime's
class of that name. So it is caught whichever the program names.
"""

from functools import cache
from typing import Any

from strop.api.ort.original import native_class
from strop.errors import StropError


class Fail(Exception):
    """A run was stopped, or something else went wrong that is no fault of the model or its inputs."""


class InvalidArgument(Exception):
    """An input, an output's name or an option cannot be used."""


class NoSuchFile(Exception):
    """The model's file does not exist."""


class InvalidProtobuf(Exception):
    """The model cannot be read."""


class InvalidGraph(Exception):
    """The model was read, and is not valid."""


class NotImplemented(Exception):
    """The model or an option needs something that Strop lacks."""


class RuntimeException(Exception):
    """Never raised. It is here for programs that catch it."""


class EPFail(Exception):
    """Never raised. It is here for programs that catch it."""


class EngineError(Exception):
    """Never raised. It is here for programs that catch it."""


class NoModel(Exception):
    """Never raised. It is here for programs that catch it."""


def also(kind: type[Exception], error: StropError) -> StropError:
    """Return a copy of the error that `except kind` catches too."""
    own_class = getattr(error, "own_class", type(error))
    return _rebuilt(own_class, kind, error.args, {"_full_forms": error._full_forms})


def _rebuilt(own_class: type, kind: type, args: tuple[Any, ...], state: dict[str, Any]) -> StropError:
    joined = _joined(own_class, kind, native_class(kind.__name__))
    error = joined.__new__(joined, *args)  # a subclass may have a constructor of its own
    vars(error).update(state)
    return error


@cache
def _joined(own_class: type, kind: type, theirs: type | None) -> type[StropError]:
    def reduce(error: StropError) -> tuple[Any, ...]:
        """A process pool sends errors as pickles, which could not find this class by its name."""
        return _rebuilt, (own_class, kind, error.args, vars(error))

    bases = (own_class, kind, theirs) if theirs else (own_class, kind)
    return type(kind.__name__, bases, {"__module__": "strop.ort", "__reduce__": reduce, "own_class": own_class})
