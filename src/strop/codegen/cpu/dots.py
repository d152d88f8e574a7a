"""How LLVM spells each dot instruction of `targets/dots.py`."""

from collections.abc import Callable
from typing import TypeAlias

from strop.codegen.cpu.half_floats import as_bits, as_floats
from strop.codegen.cpu.operations import write_shuffle
from strop.codegen.cpu.text import Body, elements, literal, suffix_of, type_of
from strop.ir.dtypes import FLOAT16, FLOAT32, INT8, INT16, INT32, DType
from strop.targets import Target
from strop.targets.dots import Dot

# It takes the function's body, the row, the lanes of the sums, and the three operands. It returns the new sums.
Lowering: TypeAlias = Callable[[Body, Dot, int, str, str, str], str]

_LEAST_BITS = 128  # of the narrowest vector register
_ARM_SUMS = type_of(INT32, _LEAST_BITS // INT32.bits)
_ARM_BYTES = type_of(INT8, 16)


def write_dot(body: Body, target: Target, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """Write `expr.dot` for any number of lanes of sums."""
    body.note(dot)
    lowering = LOWERINGS[dot.name]
    if lowering is _multiply_add:
        return lowering(body, dot, lanes, left, right, sums)

    # An intrinsic takes whole registers, so longer vectors are cut and shorter ones are filled.
    bits = dot.accumulator.bits
    size = min(max(1 << (lanes - 1).bit_length(), _LEAST_BITS // bits), target.register_bits // bits)
    if size == lanes:
        return lowering(body, dot, lanes, left, right, sums)
    operands = ((left, dot.left, dot.products), (right, dot.right, dot.products), (sums, dot.accumulator, 1))
    for start in range(0, lanes, size):
        parts = [_part(body, value, dtype, lanes * n, start * n, size * n) for value, dtype, n in operands]
        sums = _replaced(body, sums, dot.accumulator, lanes, start, lowering(body, dot, size, *parts), size)
    return sums


def write_block_dot(body: Body, dot: Dot, left: str, right: str, sums: str) -> str:
    """Write `expr.block_dot`."""
    body.note(dot)
    return _in_order(body, _ARM_SUMS, _arm_bytes(body, dot.name, left, right, sums), "w")


def _in_order(body: Body, vector: str, sums: str, register_class: str) -> str:
    """Pass sums through an empty line of assembly, across which LLVM moves no loads and regroups no additions.

    For some instructions it would otherwise do so, and spill the sums of a tile that fits the registers.
    """
    return body.effect(f'call {vector} asm sideeffect "", "={register_class},0"({vector} {sums})')


# Moving and widening lanes


def _part(body: Body, value: str, dtype: DType, lanes: int, start: int, count: int) -> str:
    """Return `count` lanes from `start` on, with zeros past the end."""
    if lanes == 1:
        return body.pure(f"insertelement {type_of(dtype, count)} zeroinitializer, {type_of(dtype)} {value}, i32 0")
    return write_shuffle(body, dtype, lanes, value, "zeroinitializer", (min(start + at, lanes) for at in range(count)))


def _replaced(body: Body, value: str, dtype: DType, lanes: int, start: int, part: str, count: int) -> str:
    """Return `value` with the `count` lanes of `part` from `start` on, as far as they fit."""
    if lanes == 1:
        return body.pure(f"extractelement {type_of(dtype, count)} {part}, i32 0")
    as_long = _part(body, part, dtype, count, 0, lanes)
    picks = (lanes + at - start if start <= at < start + count else at for at in range(lanes))
    return write_shuffle(body, dtype, lanes, value, as_long, picks)


def _widened(body: Body, value: str, dtype: DType, lanes: int, wider: DType) -> str:
    if dtype.bits == wider.bits:
        return value
    instruction = "sext" if dtype.is_signed else "zext"
    return body.pure(f"{instruction} {type_of(dtype, lanes)} {value} to {type_of(wider, lanes)}")


# For any processor


def _multiply_add(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """LLVM makes this one instruction where the target has one, and two elsewhere."""
    vector = type_of(dot.accumulator, lanes)
    intrinsic = f"fmuladd.{suffix_of(dot.accumulator, lanes)}"
    return body.pure(body.intrinsic(intrinsic, vector, (vector, left), (vector, right), (vector, sums)))


def _widening(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """Multiply integers in the type of the sums."""
    count = lanes * dot.products
    wide_left = _widened(body, left, dot.left, count, dot.accumulator)
    wide_right = _widened(body, right, dot.right, count, dot.accumulator)
    products = body.pure(f"mul {type_of(dot.accumulator, count)} {wide_left}, {wide_right}")
    for first in range(dot.products):
        part = write_shuffle(body, dot.accumulator, count, products, "poison", range(first, count, dot.products))
        sums = body.pure(f"add {type_of(dot.accumulator, lanes)} {sums}, {part}")
    return sums


# For x86-64


def _vnni(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """AVX-VNNI and AVX-512 VNNI share their intrinsics. The kernel's features decide the encoding."""
    vector = type_of(dot.accumulator, lanes)
    operand = type_of(dot.left, lanes * dot.products)
    intrinsic = f"x86.avx512.{dot.name}.{lanes * dot.accumulator.bits}"
    return body.pure(body.intrinsic(intrinsic, vector, (vector, sums), (operand, left), (operand, right)))


def _vdpbf16ps(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    vector = type_of(dot.accumulator, lanes)
    operands = [as_floats(body, value, dot.left, lanes * dot.products) for value in (right, left)]
    intrinsic = f"x86.avx512bf16.dpbf16ps.{lanes * dot.accumulator.bits}"
    return body.pure(body.intrinsic(intrinsic, vector, (vector, sums), *operands))


_PMADDWD = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}  # by lanes


def _pmaddwd(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """Bytes are widened first. `pmaddubsw` would take them as they are, but it saturates."""
    count = lanes * dot.products
    vector = type_of(dot.accumulator, lanes)
    operand = type_of(INT16, count)
    wide_left = _widened(body, left, dot.left, count, INT16)
    wide_right = _widened(body, right, dot.right, count, INT16)
    pairs = body.pure(body.intrinsic(_PMADDWD[lanes], vector, (operand, wide_left), (operand, wide_right)))
    return _in_order(body, vector, body.pure(f"add {vector} {sums}, {pairs}"), "v")


_PMADDUBSW = {8: "x86.ssse3.pmadd.ub.sw.128", 16: "x86.avx2.pmadd.ub.sw", 32: "x86.avx512.pmaddubs.w.512"}  # by lanes


def _pmaddubsw(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    vector = type_of(dot.accumulator, lanes)
    operand = type_of(dot.left, lanes * dot.products)
    pairs = body.pure(body.intrinsic(_PMADDUBSW[lanes], vector, (operand, left), (operand, right)))
    return _in_order(body, vector, body.pure(f"add {vector} {sums}, {pairs}"), "v")


# For AArch64


def _arm_bytes(body: Body, instruction: str, left: str, right: str, sums: str) -> str:
    operands = (_ARM_SUMS, sums), (_ARM_BYTES, left), (_ARM_BYTES, right)
    return body.pure(body.intrinsic(f"aarch64.neon.{instruction}.v4i32.v16i8", _ARM_SUMS, *operands))


def _sdot(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """It takes only signed bytes. An unsigned `x` is the sum of two: `(x - 128) - (-128)`."""
    if dot.left.is_signed:
        return _arm_bytes(body, "sdot", right, left, sums)  # only the last operand can be picked by lane
    least = literal(INT8.min, INT8, lanes * dot.products)
    flipped = body.pure(f"xor {_ARM_BYTES} {left}, {least}")
    excess = _arm_bytes(body, "sdot", least, right, "zeroinitializer")
    return body.pure(f"sub {_ARM_SUMS} {_arm_bytes(body, 'sdot', flipped, right, sums)}, {excess}")


def _usmmla_by_lanes(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """Outside a block of two rows, the eight products of a lane are two halves from `usdot`."""
    count = lanes * dot.products
    halves = []
    for start in (0, count // 2):
        operands = [_part(body, value, INT8, count, start, count // 2) for value in (left, right)]
        halves.append((_ARM_SUMS, _arm_bytes(body, "usdot", operands[0], operands[1], "zeroinitializer")))
    whole = body.pure(body.intrinsic("aarch64.neon.addp.v4i32", _ARM_SUMS, *halves))
    return body.pure(f"add {_ARM_SUMS} {sums}, {whole}")


def _smlal(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """It multiplies integers that are half as wide as its sums."""
    factor = DType.integer(dot.accumulator.bits // 2)
    vector = type_of(dot.accumulator, lanes)
    operand = type_of(factor, lanes)
    wide_left = _widened(body, left, dot.left, lanes, factor)
    wide_right = _widened(body, right, dot.right, lanes, factor)
    intrinsic = f"aarch64.neon.smull.{suffix_of(dot.accumulator, lanes)}"
    call = body.intrinsic(intrinsic, vector, (operand, wide_left), (operand, wide_right))
    return body.pure(f"add {vector} {sums}, {body.pure(call)}")


def _bfdot(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    vector = type_of(dot.accumulator, lanes)
    operands = [as_floats(body, value, dot.left, lanes * dot.products) for value in (right, left)]
    return body.pure(body.intrinsic("aarch64.neon.bfdot.v4f32.v8bf16", vector, (vector, sums), *operands))


def _fmla_8h(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """With sums of float16 it is one instruction. For those of float32, each pair of products is added and widened."""
    count = lanes * dot.products
    halves, left = as_floats(body, left, FLOAT16, count)
    _, right = as_floats(body, right, FLOAT16, count)
    if dot.accumulator == FLOAT16:
        operands = (halves, right), (halves, left), as_floats(body, sums, FLOAT16, count)
        return as_bits(body, body.pure(body.intrinsic("fma.v8f16", halves, *operands)), FLOAT16, count)
    products = halves, body.pure(f"fmul {halves} {left}, {right}")
    pairs = body.pure(body.intrinsic("aarch64.neon.faddp.v8f16", halves, products, products))
    lower = body.pure(f"shufflevector {halves} {pairs}, {halves} poison, <4 x i32> <{elements(range(lanes), INT32)}>")
    vector = type_of(FLOAT32, lanes)
    return body.pure(f"fadd {vector} {sums}, {body.pure(f'fpext <4 x half> {lower} to {vector}')}")


LOWERINGS: dict[str, Lowering] = {
    "fma": _multiply_add,
    "multiply_then_add": _multiply_add,
    "widening": _widening,
    "vpdpbusd": _vnni,
    "vpdpwssd": _vnni,
    "pmaddwd": _pmaddwd,
    "pmaddubsw": _pmaddubsw,
    "sdot": _sdot,
    "usmmla": _usmmla_by_lanes,
    "smlal": _smlal,
    "smlal.8h": _smlal,
    "vdpbf16ps": _vdpbf16ps,
    "bfdot": _bfdot,
    "fmla.8h": _fmla_8h,
}
