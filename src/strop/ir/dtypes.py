"""Element types, as values that know their kind, width and limits.

A `DType` is also the string that names it. So `dtype == "float32"` holds, NumPy accepts it, and it is hashed, printed
and stored as that string. Task ids and users' plugins rely on this.
"""

from __future__ import annotations

from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from strop.errors import InputError

Kind: TypeAlias = Literal["bool", "signed", "unsigned", "float", "pointer", "table"]
DTypeLike: TypeAlias = "str | np.dtype[Any] | type"


class DType(StrEnum):
    """The type of one element. Other modules use the constants at the end of this one."""

    kind: Kind
    bits: int  # in memory
    fraction_bits: int  # of a float, without the leading 1 that is not stored
    is_float: bool
    is_integer: bool  # INDEX is one, and BOOL is not
    is_signed: bool  # whether it is a signed integer

    BOOL = "bool", "bool", 8
    INT4 = "int4", "signed", 4
    INT8 = "int8", "signed", 8
    INT16 = "int16", "signed", 16
    INT32 = "int32", "signed", 32
    INT64 = "int64", "signed", 64
    UINT4 = "uint4", "unsigned", 4
    UINT8 = "uint8", "unsigned", 8
    UINT16 = "uint16", "unsigned", 16
    UINT32 = "uint32", "unsigned", 32
    UINT64 = "uint64", "unsigned", 64
    BFLOAT16 = "bfloat16", "float", 16, 7
    FLOAT16 = "float16", "float", 16, 10
    FLOAT32 = "float32", "float", 32, 23
    FLOAT64 = "float64", "float", 64, 52
    INDEX = "index", "signed", 64  # a position or a size: it never overflows, and `//` and `%` round down
    POINTER = "pointer", "pointer", 64
    BYTE_TABLE = "V256", "table", 2048  # what `look_up` reads: 256 bytes as one element, by NumPy's name for that

    def __new__(cls, name: str, kind: Kind, bits: int, fraction_bits: int = 0) -> DType:
        dtype = str.__new__(cls, name)
        dtype._value_ = name
        dtype.kind = kind
        dtype.bits = bits
        dtype.fraction_bits = fraction_bits
        dtype.is_float = kind == "float"
        dtype.is_integer = kind in ("signed", "unsigned")
        dtype.is_signed = kind == "signed"
        return dtype

    def __repr__(self) -> str:
        return repr(str(self))

    @staticmethod
    def of(spelling: DTypeLike) -> DType:
        """Return the type that a name or a NumPy type stands for: `"float32"`, `np.float32` or `array.dtype`."""
        if isinstance(spelling, str) and spelling in _BY_NAME:
            dtype = _BY_NAME[spelling]
            if dtype is DType.BFLOAT16:
                _ = dtype.numpy  # NumPy accepts its name only from then on
            return dtype
        try:
            return _BY_NAME[np.dtype(spelling).name]
        except (KeyError, TypeError):
            raise InputError(f"there is no type {spelling}. Choose from {', '.join(TENSOR_DTYPES)}.") from None

    @staticmethod
    def integer(bits: int, signed: bool = True) -> DType:
        """Return the integer type of that width."""
        return _BY_NAME[f"int{bits}" if signed else f"uint{bits}"]

    @cached_property
    def bytes(self) -> int:
        """The size of one element. Elements that share a byte have none: use `nbytes` for those."""
        if self.bits % 8:
            raise TypeError(f"an element of {self} is only part of a byte")
        return self.bits // 8

    def nbytes(self, count: int) -> int:
        """Return the size of `count` elements with no gaps between them. Three of int4 take two bytes."""
        return (count * self.bits + 7) // 8

    @property
    def max(self) -> float:
        """The greatest finite value. It is an exact `int` unless the type is a float."""
        if self.is_float:
            return (2 - self.epsilon) * 2.0**self.exponent_bias
        if self.kind == "bool":
            return 1
        value_bits = self.bits - 1 if self.is_signed else self.bits
        return (1 << value_bits) - 1

    @property
    def min(self) -> float:
        """The least finite value. It is an exact `int` unless the type is a float."""
        if self.is_float:
            return -self.max
        return -self.max - 1 if self.is_signed else 0

    @property
    def exponent_bias(self) -> int:
        """What a float adds to its exponent before storing it. This is also the greatest exponent."""
        exponent_bits = self.bits - 1 - self.fraction_bits
        return (1 << (exponent_bits - 1)) - 1

    @property
    def epsilon(self) -> float:
        """The distance from 1 to the next float."""
        return 2.0**-self.fraction_bits

    @property
    def smallest_normal(self) -> float:
        """The least positive float that has full precision."""
        return 2.0 ** (1 - self.exponent_bias)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that holds such values. There, an element of 4 bits takes a whole byte."""
        if self in (INDEX, POINTER):
            return np.dtype(DType.integer(self.bits, self.is_signed))
        if self not in (BFLOAT16, INT4, UINT4):
            return np.dtype(self)
        import ml_dtypes  # only here, so that running a saved model need not import it

        scalar_type: type[np.generic] = getattr(ml_dtypes, self)
        return np.dtype(scalar_type)


_BY_NAME = {str(dtype): dtype for dtype in DType}
_BY_NAME |= dict.fromkeys((DType.BYTE_TABLE.lower(), np.dtype(DType.BYTE_TABLE).name), DType.BYTE_TABLE)

BOOL = DType.BOOL
INT4 = DType.INT4
INT8 = DType.INT8
INT16 = DType.INT16
INT32 = DType.INT32
INT64 = DType.INT64
UINT4 = DType.UINT4
UINT8 = DType.UINT8
UINT16 = DType.UINT16
UINT32 = DType.UINT32
UINT64 = DType.UINT64
BFLOAT16 = DType.BFLOAT16
FLOAT16 = DType.FLOAT16
FLOAT32 = DType.FLOAT32
FLOAT64 = DType.FLOAT64
INDEX = DType.INDEX
POINTER = DType.POINTER
BYTE_TABLE = DType.BYTE_TABLE

HALF_DTYPES = (FLOAT16, BFLOAT16)  # these are only stored, and computed with as float32
# What a model's tensors may hold. No kernel reads the 4-bit types.
TENSOR_DTYPES = (*HALF_DTYPES, FLOAT32, FLOAT64, BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)


def is_float_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether a NumPy type is a float. NumPy itself does not count bfloat16 as one."""
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == BFLOAT16)
