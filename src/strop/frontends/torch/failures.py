"""PyTorch's exporters print much, and their errors fill screens. This keeps them quiet, and their errors short."""

import io
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from torch._dynamo.convert_frame import compile_lock

from strop.errors import StropError, UnsupportedError

_LONGEST_CAUSE = 300  # characters
_EXPORTING_PACKAGES = ("onnx", "onnx_ir", "onnxscript", "strop", "sympy", "torch")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_NO_TRANSLATION = re.compile(r"No ONNX function found for <(?:\w+\(op='|[\w -]*function )([\w.]+)")
LEAVE_IT_TO_PYTORCH = 'use torch.compile(module, backend="strop"), which leaves such parts to PyTorch'


@contextmanager
def quietly() -> Iterator[None]:
    """These settings and export's own belong to the whole process, so threads take turns, under PyTorch's own lock."""
    with compile_lock, warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        disabled = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(disabled)


@contextmanager
def exporting(name: str) -> Iterator[None]:
    """Silence the exporter, and report its failure by the first cause. PyTorch's own error stays as `__cause__`."""
    try:
        with quietly():
            yield
    except (StropError, MemoryError):
        raise
    except Exception as error:
        raise _explained(error, name) from error


def _explained(error: BaseException, name: str) -> StropError:
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    cause = chain[-1]
    if isinstance(cause, StropError):
        return type(cause)(cause.details)
    place = _place_in_users_code(cause)
    if missing := _NO_TRANSLATION.search(str(cause)):
        return UnsupportedError(
            f"{name} uses {missing[1]}, which PyTorch cannot translate to ONNX. Replace it, or {LEAVE_IT_TO_PYTORCH}."
        )
    if type(cause).__name__ == "GuardOnDataDependentSymNode":
        return UnsupportedError(
            f"{name} lets a tensor's values decide what Python does{place}, which PyTorch cannot export. "
            f"Write that with torch.cond or torch.where, or {LEAVE_IT_TO_PYTORCH}."
        )
    return UnsupportedError(
        f"PyTorch cannot export {name}{place}: {summary_of(cause)}. Change the module, or {LEAVE_IT_TO_PYTORCH}."
    )


def summary_of(error: BaseException) -> str:
    first_line = _COLOURS.sub("", str(error)).strip().partition("\n")[0].rstrip(".: ")
    if len(first_line) > _LONGEST_CAUSE:
        first_line = first_line[:_LONGEST_CAUSE] + " [...]"
    return f"{type(error).__name__}: {first_line}"


def _place_in_users_code(error: BaseException) -> str:
    """That may be a library of models, such as timm."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        file = frame.f_code.co_filename
        if package not in _EXPORTING_PACKAGES and package not in sys.stdlib_module_names and not file.startswith("<"):
            place = f" at {file}, line {line}"
    return place
