"""Pages for machine code on Windows, and the system's functions that such code calls."""

import ctypes
from ctypes import c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

from strop.errors import StropError

_MEM_COMMIT_AND_RESERVE = 0x3000
_MEM_RELEASE = 0x8000
_PAGE_READWRITE = 0x04
_PAGE_EXECUTE_READ = 0x20
_RUNTIME_FUNCTION_BYTES = 12
_LIBRARIES = ("kernel32.dll", "ucrtbase.dll")


class CodePages:
    """Pages that are written once, and from then on only read and run."""

    def __init__(self, nbytes: int) -> None:
        allocate = _function("VirtualAlloc", c_void_p, c_void_p, c_size_t, c_uint32, c_uint32)
        self.address: int = allocate(None, nbytes, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
        if not self.address:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes")
        self._table = 0

    def fill(self, code: bytes, function_table: range) -> None:
        """`function_table` says where in the code its `.pdata` lies, with which Windows walks the stack."""
        ctypes.memmove(self.address, code, len(code))
        protect = _function("VirtualProtect", c_int, c_void_p, c_size_t, c_uint32, c_void_p)
        if not protect(self.address, len(code), _PAGE_EXECUTE_READ, ctypes.byref(c_uint32())):
            self.close()
            raise StropError(
                "Windows does not let this process run generated code. Turn off Arbitrary Code Guard for Python, "
                "or compile the model to a .dll."
            )
        flush = _function("FlushInstructionCache", c_int, c_void_p, c_void_p, c_size_t)
        flush(_function("GetCurrentProcess", c_void_p)(), self.address, len(code))
        if function_table:
            self._table = self.address + function_table.start
            add_table = _function("RtlAddFunctionTable", None, c_void_p, c_uint32, c_void_p)
            add_table(self._table, len(function_table) // _RUNTIME_FUNCTION_BYTES, self.address)

    def close(self) -> None:
        if self._table:
            _function("RtlDeleteFunctionTable", None, c_void_p)(self._table)
        _function("VirtualFree", c_int, c_void_p, c_size_t, c_uint32)(self.address, 0, _MEM_RELEASE)


@cache
def system_function(name: str) -> int:
    """Return the address of a function of Windows or of its C library."""
    for library in _LIBRARIES:
        if function := getattr(ctypes.CDLL(library), name, None):
            return ctypes.cast(function, c_void_p).value or 0
    raise StropError(f"this Windows has no function {name}. Strop needs Windows 10 or later.")


@cache
def _function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *parameters)(system_function(name))
