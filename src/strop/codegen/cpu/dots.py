"""How LLVM spells each dot instruction of `targets/dots.py`."""

from collections.abc import Callable
from typing import TypeAlias

from strop.codegen.cpu.text import Body, suffix_of, type_of
from strop.targets.dots import Dot

# It takes the function's body, the row, the lanes of the sums, and the three operands. It returns the new sums.
Lowering: TypeAlias = Callable[[Body, Dot, int, str, str, str], str]


def _multiply_add(body: Body, dot: Dot, lanes: int, left: str, right: str, sums: str) -> str:
    """LLVM makes this one instruction where the target has one, and two elsewhere."""
    vector = type_of(dot.accumulator, lanes)
    intrinsic = f"fmuladd.{suffix_of(dot.accumulator, lanes)}"
    return body.pure(body.intrinsic(intrinsic, vector, (vector, left), (vector, right), (vector, sums)))


LOWERINGS: dict[str, Lowering] = {"fma": _multiply_add, "multiply_then_add": _multiply_add}
