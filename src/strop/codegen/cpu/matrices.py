"""Render the statements of `ir/matrices.py` as Intel's AMX instructions.

These intrinsics name their registers by number, so LLVM neither allocates nor configures any.
"""

from collections.abc import Sequence

from strop.codegen.cpu.expressions import ExpressionWriter
from strop.ir.dtypes import POINTER, UINT8
from strop.ir.expr import Expr
from strop.ir.loops import MatrixStatement, Pointer, Table
from strop.ir.matrices import MatrixDot, MatrixLoad, MatrixRegister, MatrixRelease, MatrixSetUp, MatrixStore, MatrixZero

# The configuration that `ldtilecfg` reads: its size, and where it has its fields.
_CONFIGURATION_BYTES = 64
_PALETTE = 0
_ROW_BYTES = 16  # two bytes for each register
_ROWS = 48


def write_matrix_statement(expressions: ExpressionWriter, statement: MatrixStatement) -> None:
    body = expressions.body

    def call(name: str, registers: Sequence[MatrixRegister] = (), *more: tuple[str, str]) -> None:
        numbers = [("i8", str(register.number)) for register in registers]
        body.do(body.intrinsic(f"x86.{name}", "void", *numbers, *more))

    def rows(pointer: Pointer, stride: Expr) -> list[tuple[str, str]]:
        return [("ptr", expressions.value(pointer.address)), ("i64", expressions.value(stride * pointer.dtype.bytes))]

    match statement:
        case MatrixSetUp(registers):
            body.features.add("amx-tile")
            call("ldtilecfg", (), ("ptr", expressions.value(_configuration(registers))))
        case MatrixRelease():
            call("tilerelease")
        case MatrixZero(register):
            call("tilezero", [register])
        case MatrixLoad(register, pointer, stride, is_passing):
            call("tileloaddt164" if is_passing else "tileloadd64", [register], *rows(pointer, stride))
        case MatrixStore(register, pointer, stride):
            call("tilestored64", [register], *rows(pointer, stride))
        case MatrixDot(sums, left, right):
            dot = expressions.target.matrix_dot(left.shape.dtype, right.shape.dtype)
            assert dot, "a template has used a matrix unit that its target lacks"
            body.note(dot)
            call(dot.name, [sums, left, right])


def _configuration(registers: Sequence[MatrixRegister]) -> Table:
    data = [0] * _CONFIGURATION_BYTES
    data[_PALETTE] = 1
    for number, (rows, columns, dtype) in registers:
        data[_ROW_BYTES + 2 * number] = dtype.nbytes(columns)
        data[_ROWS + number] = rows
    return Table(POINTER, 1, UINT8, tuple(data))
