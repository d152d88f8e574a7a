"""Expressions that convert to and from narrow numbers: quantised integers, and floats of 16 bits.

They name no instruction set. The back end picks the instructions for its target.
"""

from strop.ir.dtypes import BYTE_TABLE, FLOAT32, UINT8, DType
from strop.ir.expr import Call, Expr, apply


def round_to(value: Expr, zero: Expr) -> Expr:
    """Round a float, ties to even, and add the integer `zero`. The result has its type, of at most 16 bits.

    A value beyond the type becomes the nearest limit, and NaN the least value.
    """
    return Call(zero.dtype, max(value.lanes, zero.lanes), "round_to", (value, zero))


def bounded(value: Expr) -> Expr:
    """Return a float as it is, with the promise that it is a number in the range of int32. It rounds more cheaply."""
    return apply("bounded", value)


def look_up(value: Expr, table: Expr) -> Expr:
    """Return the byte at position `value` of a table, which must be the same for all lanes."""
    if (value.dtype, table.dtype) != (UINT8, BYTE_TABLE):
        raise TypeError(f"look_up takes {UINT8} and a table, not {value.dtype} and {table.dtype}")
    return Call(UINT8, value.lanes, "look_up", (value, table))


def pick(positions: Expr, levels: Expr) -> Expr:
    """Return lanes of `levels`, which are 16 floats. Of each position, an int32, only the lowest 4 bits count."""
    return Call(FLOAT32, positions.lanes, "pick", (positions, levels))


def widen(value: Expr) -> Expr:
    """Convert a float of 16 bits to float32 in one or two instructions. The target must have them: see `widens`."""
    return Call(FLOAT32, value.lanes, "widen", (value,))


def narrow(value: Expr, dtype: DType) -> Expr:
    """Round a float32 to a float of 16 bits, as fast as the target can.

    Unlike `cast`, it may use the target's extensions, and may take a subnormal float32 for zero.
    """
    return Call(dtype, value.lanes, "narrow", (value,))
