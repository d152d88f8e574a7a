"""Functions of Windows's libraries, with the types of their arguments."""

import ctypes
import sys
from ctypes.wintypes import BOOL, HANDLE
from functools import cache
from typing import Any

assert sys.platform == "win32"

THIS_PROCESS = HANDLE(-1)
_FAILURES = (0, None, HANDLE(-1).value)


def function(name: str, *arguments: Any, result: Any = BOOL, library: str = "kernel32", checked: bool = True) -> Any:
    """Return a function. If it is `checked`, it raises `OSError` instead of returning 0 or an invalid handle."""
    found = _library(library)[name]
    found.argtypes = arguments
    found.restype = result
    if checked:
        found.errcheck = _raise_on_failure
    return found


@cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.WinDLL(name, use_last_error=True)


def _raise_on_failure(result: Any, _function: Any, _arguments: Any) -> Any:
    if result in _FAILURES:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


close_handle = function("CloseHandle", HANDLE, checked=False)
