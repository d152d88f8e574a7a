"""Convert between float32 and narrow integers in few instructions. The results are those that `ir.evaluate` gives.

Bytes are made from four registers of floats at once, so a vector of that length costs the least for each lane.
"""

import math
from collections.abc import Sequence

from strop.codegen.cpu.intrinsics import as_scalar, from_registers, intrinsic, registers
from strop.codegen.elementary import quantizing
from strop.codegen.elementary.floats import choose, times_sign
from strop.ir.dtypes import FLOAT32, INT8, INT16, INT32, DType
from strop.ir.expr import Call, Expr, apply, bitcast, cast, constant, maximum, minimum, shuffle, where, with_lanes
from strop.ir.loops import Parameter
from strop.targets import Target
from strop.templates.vectors import joined, next_power_of_two

_WHOLE = 1.5 * 2**FLOAT32.fraction_bits  # floats near it have no fraction, so adding it rounds, with ties to even
_BEYOND_BYTES = 2.0**15  # from here on, the result is the same with any zero point
_NARROWEST = 4  # floats in the smallest register. x86's packing instructions work on each such part by itself
_X86_PACKS = {4: "x86.sse2.{}.128", 8: "x86.avx2.{}", 16: "x86.avx512.{}.512"}  # by the floats in a register


def round_to(x: Expr, zero: Expr, target: Target) -> Expr:
    if x.dtype != FLOAT32:
        return quantizing.round_to(x, zero)
    lanes = max(x.lanes, zero.lanes)
    one_zero = as_scalar(zero)
    if one_zero is None or zero.dtype.bits > INT8.bits:
        return cast(bitcast(_rounded(x, zero), INT32), zero.dtype) + zero
    width = min(max(next_power_of_two(lanes), _NARROWEST), target.lanes)
    floats = _convertible(x, lanes, width, target)
    to_bytes = _bytes_on_arm if target.architecture == "aarch64" else _bytes_on_x86
    fours = [floats[first : first + 4] for first in range(0, len(floats), 4)]
    return from_registers([to_bytes(four + four[-1:] * (4 - len(four)), one_zero) for four in fours], lanes)


def _convertible(x: Expr, lanes: int, width: int, target: Target) -> list[Expr]:
    """Return registers of `width` floats that round as `x` does, and that the target's conversion to int32 gets right.

    That of x86 gives the least int32 for NaN and for all that is out of range, which is wrong only at the top.
    That of Arm saturates, but turns NaN into 0.
    """
    if target.has_fma and (division := _fixed_division(x)):
        dividend, divisor = division
        floats = _quotients(registers(dividend, width), divisor)
    else:
        floats = registers(with_lanes(x, lanes), width)
        if isinstance(x, Call) and x.name == "bounded":
            return floats
        if target.architecture != "aarch64":
            return [minimum(piece, _BEYOND_BYTES) for piece in floats]
    return [maximum(-_BEYOND_BYTES, piece) for piece in floats] if target.architecture == "aarch64" else floats


def is_centring(call: Call) -> bool:
    """Whether it is `float32(integers) - float32(zero)` on narrow integers, as `dequantize` begins."""
    return call.name == "sub" and call.dtype == FLOAT32 and all(map(_is_narrow_as_float, call.args))


def _is_narrow_as_float(value: Expr) -> bool:
    if not isinstance(value, Call) or value.name != "cast":
        return False
    source = value.args[0].dtype
    return source.is_integer and source.bits <= INT16.bits


def centred(call: Call, target: Target) -> Expr:
    """Rewrite a call for which `is_centring` holds. Integers that have just been rounded stay floats throughout."""
    integers, zero = (arg.args[0] for arg in call.args if isinstance(arg, Call))
    zero = _plain(zero)
    if isinstance(integers, Call) and integers.name == "round_to" and integers.args[0].dtype == FLOAT32:
        x, first_zero = integers.args[0], _plain(integers.args[1])
        shift = cast(cast(zero, INT32) - cast(first_zero, INT32), FLOAT32)
        return with_lanes(_rounded(x, first_zero) - (shift + _WHOLE), call.lanes)
    if integers.lanes > target.lanes:  # LLVM would widen it in two steps
        wide = from_registers([cast(piece, INT32) for piece in registers(integers, target.lanes)], integers.lanes)
    else:
        wide = cast(integers, INT32)
    return with_lanes(cast(wide - cast(zero, INT32), FLOAT32), call.lanes)


def _plain(value: Expr) -> Expr:
    scalar = as_scalar(value)
    return value if scalar is None else scalar


def _rounded(x: Expr, zero: Expr) -> Expr:
    """Return `_WHOLE + round_to(x, zero) - zero` as a float. Its low bits are the difference as an integer."""
    offset = cast(zero, FLOAT32)
    not_too_low = maximum(zero.dtype.min - offset, x)  # NaN gives the first operand
    rounded: Expr = minimum(not_too_low, zero.dtype.max - offset) + _WHOLE
    return rounded


def _add_zero(words: Expr, zero: Expr) -> Expr:
    """The zero point is added after the rounding, since an odd one would turn ties the other way."""
    addend = with_lanes(cast(zero, INT16), words.lanes)
    return intrinsic(f"sadd.sat.v{words.lanes}i16", INT16, words.lanes, words, addend)


# Dividing by a scale


def _fixed_division(x: Expr) -> tuple[Expr, Expr] | None:
    """Return the two sides of a vector's division by a parameter, whose reciprocal no loop computes again."""
    if not isinstance(x, Call) or x.name != "div" or x.lanes == 1:
        return None
    dividend, divisor = x.args[0], as_scalar(x.args[1])
    return (with_lanes(dividend, x.lanes), divisor) if isinstance(divisor, Parameter) else None


def _quotients(dividends: Sequence[Expr], divisor: Expr) -> list[Expr]:
    """Return floats that round to the same bytes as the true quotients, in about half the time. None is far above 255.

    The product with the reciprocal may miss by a place. A fused multiply-add gives its remainder, and a second one
    the correctly rounded quotient (Brisebarre, Muller and Raina, 2004). That holds while nothing leaves the range of
    floats, so both sides are first multiplied by a power of two. It also makes the divisor positive.
    """
    lanes = dividends[0].lanes
    divisor = with_lanes(divisor, lanes)
    size = apply("abs", divisor)
    power = where(size < 2.0**-60, 2.0**100, choose(size < 2.0**60, 2.0**32, 2.0**-32, FLOAT32))
    is_usual = (size > 0) & (size < math.inf)  # for the others, the reciprocal alone is right
    factor = where(is_usual, times_sign(power, divisor), 1 / divisor)
    divisor = where(is_usual, size * power, 1)
    reciprocal = 1 / divisor

    def fused(*operands: Expr) -> Expr:
        return intrinsic(f"fma.v{lanes}f32", FLOAT32, lanes, *operands)

    def quotient(dividend: Expr) -> Expr:
        """An infinite guess gives NaN. That happens only below zero, where NaN rounds to the same."""
        dividend = minimum(dividend * factor, divisor * _BEYOND_BYTES)
        guess = dividend * reciprocal
        return fused(fused(-guess, divisor, dividend), reciprocal, guess)

    return list(map(quotient, dividends))


# x86


def _bytes_on_x86(floats: Sequence[Expr], zero: Expr) -> Expr:
    lanes = floats[0].lanes

    def pack(name: str, dtype: DType, first: Expr, second: Expr) -> Expr:
        return intrinsic(_X86_PACKS[lanes].format(name), dtype, 2 * first.lanes, first, second)

    a, b, c, d = map(_nearest_on_x86, floats)
    words = [_add_zero(pack("packssdw", INT16, *pair), zero) for pair in ((a, b), (c, d))]
    mixed = pack("packsswb" if zero.dtype.is_signed else "packuswb", zero.dtype, *words)

    # Each part of the register now has four bytes of `a`, then four of `b`, of `c` and of `d`.
    places = ((source, *divmod(at, _NARROWEST)) for source in range(4) for at in range(lanes))
    return shuffle(mixed, mixed, ((4 * part + source) * _NARROWEST + at for source, part, at in places))


def _nearest_on_x86(x: Expr) -> Expr:
    if x.lanes == 16:
        unused = with_lanes(constant(0, INT32), 16)
        all_lanes = constant(-1, INT16)
        current_rounding = constant(4, INT32)
        return intrinsic("x86.avx512.mask.cvtps2dq.512", INT32, 16, x, unused, all_lanes, current_rounding)
    return intrinsic("x86.avx.cvt.ps2dq.256" if x.lanes == 8 else "x86.sse2.cvtps2dq", INT32, x.lanes, x)


# Arm


def _bytes_on_arm(floats: Sequence[Expr], zero: Expr) -> Expr:
    integers = [intrinsic("aarch64.neon.fcvtns.v4i32.v4f32", INT32, 4, x) for x in floats]
    a, b, c, d = (intrinsic("aarch64.neon.sqxtn.v4i16", INT16, 4, x) for x in integers)
    words = [_add_zero(joined(pair), zero) for pair in ((a, b), (c, d))]
    narrowing = "sqxtn" if zero.dtype.is_signed else "sqxtun"
    return joined([intrinsic(f"aarch64.neon.{narrowing}.v8i8", zero.dtype, 8, x) for x in words])
