"""How LLVM spells each dot instruction of `targets/dots.py`."""

from collections.abc import Callable
from typing import TypeAlias

from strop.codegen.cpu.text import Body, elements, suffix_of, type_of
from strop.ir.dtypes import INT32, DType
from strop.targets.dots import Dot

# It takes the function's body, the row, the lanes of the sums, and the three operands. It returns the new sums.
Lowering: TypeAlias = Callable[[Body, Dot, int, str, str, str], str]


def _multiply_add(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """LLVM makes this one instruction where the target has one, and two elsewhere."""
    vector = type_of(dot.accumulator, lanes)
    intrinsic = f"fmuladd.{suffix_of(dot.accumulator, lanes)}"
    return body.pure(body.intrinsic(intrinsic, vector, (vector, left), (vector, right), (vector, sums)))


def _vnni(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    vector = type_of(dot.accumulator, lanes)
    operand = type_of(dot.left, lanes * dot.products)
    intrinsic = f"x86.avx512.vpdpbusd.{lanes * dot.accumulator.bits}"
    return body.pure(body.intrinsic(intrinsic, vector, (vector, sums), (operand, left), (operand, right)))


def _widening(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """Multiply integers in the type of the sums, as any processor can."""
    count = lanes * dot.products
    wide = type_of(dot.accumulator, count)

    def widened(value: str, dtype: DType) -> str:
        return body.pure(f"{'sext' if dtype.is_signed else 'zext'} {type_of(dtype, count)} {value} to {wide}")

    products = body.pure(f"mul {wide} {widened(left, dot.left)}, {widened(right, dot.right)}")
    for first in range(dot.products):
        picks = f"<{lanes} x i32> <{elements(range(first, count, dot.products), INT32)}>"
        part = body.pure(f"shufflevector {wide} {products}, {wide} poison, {picks}")
        sums = body.pure(f"add {type_of(dot.accumulator, lanes)} {sums}, {part}")
    return sums


LOWERINGS: dict[str, Lowering] = {
    "fma": _multiply_add,
    "multiply_then_add": _multiply_add,
    "vnni": _vnni,
    "widening": _widening,
}
