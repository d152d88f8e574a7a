"""A processor's own instructions for floats of 16 bits. Everywhere else, LLVM sees such floats as integers."""

from strop.codegen.cpu.intrinsics import registers
from strop.codegen.cpu.text import Body, type_of
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from strop.ir.expr import Expr, cast, fma, lane, shuffle, with_lanes
from strop.ir.narrow_numbers import narrow, widen
from strop.targets import Target

_LLVM_NAMES = {FLOAT16: "half", BFLOAT16: "bfloat"}


def _float_type(dtype: DType, lanes: int) -> str:
    return _LLVM_NAMES[dtype] if lanes == 1 else f"<{lanes} x {_LLVM_NAMES[dtype]}>"


def as_floats(body: Body, bits: str, dtype: DType, lanes: int) -> tuple[str, str]:
    """Return LLVM's float type for a value, and the value in that type."""
    floats = _float_type(dtype, lanes)
    return floats, body.pure(f"bitcast {type_of(dtype, lanes)} {bits} to {floats}")


def as_bits(body: Body, value: str, dtype: DType, lanes: int) -> str:
    """The reverse of `as_floats`."""
    return body.pure(f"bitcast {_float_type(dtype, lanes)} {value} to {type_of(dtype, lanes)}")


def has_narrowing(target: Target, dtype: DType) -> bool:
    """Whether an instruction rounds float32 to this type. That for bfloat16 comes with its dot instruction."""
    return target.widens(dtype) if dtype == FLOAT16 else target.dot(dtype).architecture is not None


def narrowed_pieces(wide: Expr, dtype: DType, target: Target) -> list[Expr]:
    """Narrow a vector in pieces of one or two whole registers, which is what `write_narrowing` takes."""
    lanes = target.lanes if wide.lanes <= target.lanes else 2 * target.lanes
    return [narrow(piece, dtype) for piece in registers(wide, lanes)]


def write_narrowing(body: Body, target: Target, value: str, dtype: DType, lanes: int) -> str:
    wide = type_of(FLOAT32, lanes)
    result = _float_type(dtype, lanes)
    if dtype == BFLOAT16:
        body.features |= target.dot(dtype).needs
    if dtype == FLOAT16 or target.architecture == "aarch64":
        return as_bits(body, body.pure(f"fptrunc {wide} {value} to {result}"), dtype, lanes)
    if lanes == target.lanes:
        call = body.intrinsic("x86.avx512bf16.cvtneps2bf16.512", result, (wide, value))
        return as_bits(body, body.pure(call), dtype, lanes)
    register = type_of(FLOAT32, target.lanes)
    upper_first = []
    for start in (target.lanes, 0):
        extraction = f"vector.extract.v{target.lanes}f32.v{lanes}f32"
        half = body.pure(body.intrinsic(extraction, register, (wide, value), ("i64", str(start))))
        upper_first.append((register, half))
    call = body.intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", result, *upper_first)
    return as_bits(body, body.pure(call), dtype, lanes)


def widening_dot(left: Expr, right: Expr, sums: Expr, target: Target) -> Expr:
    """Compute `expr.dot` on pairs in float32, for a target that has no instruction for them."""
    count = 2 * sums.lanes
    operands = [with_lanes(x, count) for x in (left, right)]
    wide = [widen(x) if target.widens(x.dtype) else cast(x, FLOAT32) for x in operands]
    for first in (0, 1):
        factors = [lane(x, first) if sums.lanes == 1 else shuffle(x, x, range(first, count, 2)) for x in wide]
        sums = fma(factors[0], factors[1], sums)
    return sums
