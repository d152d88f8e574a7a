"""Look bytes up in a table of 256, and floats in one of 16, with each processor's instructions for shuffling."""

import operator
from functools import reduce

from strop.codegen.cpu.intrinsics import as_scalar, from_registers, intrinsic, registers
from strop.ir.dtypes import BYTE_TABLE, FLOAT32, INDEX, INT8, INT32, UINT8
from strop.ir.expr import Expr, apply, bitcast, cast, lane, regrouped, repeated, where
from strop.ir.loops import Pointer
from strop.targets import Target
from strop.templates.vectors import next_power_of_two

_ROW = 16  # bytes in the smallest register
_HALF = BYTE_TABLE.bytes // 2
_FEW = 4  # lanes that are quicker to read one by one
_X86_SHUFFLES = {16: "x86.ssse3.pshuf.b.128", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}
_X86_PERMUTES = {8: "x86.avx2.permps", 16: "x86.avx512.permvar.sf.512"}  # by the floats in a register


def look_up(x: Expr, table: Expr, target: Target, used_features: set[str]) -> Expr:
    """In generated code, the value of a table is its address. Any extension that is needed joins `used_features`."""
    address = as_scalar(table)
    assert address is not None, "all lanes must have the same table"
    entries = Pointer(address, UINT8)
    lanes = target.lanes_of(UINT8)
    available = target.features | target.extensions
    if x.lanes > _FEW and "avx512vbmi" in available:
        used_features.add("avx512vbmi")
        pieces = [_by_halves(piece, entries) for piece in registers(x, lanes)]
    elif x.lanes > _FEW and "ssse3" in available:
        lanes = min(max(next_power_of_two(x.lanes), _ROW), lanes)
        pieces = [_by_rows(piece, entries) for piece in registers(x, lanes)]
    elif x.lanes > _FEW and target.architecture == "aarch64":
        pieces = [_by_quarters(piece, entries) for piece in registers(x, _ROW)]
    else:
        return (entries + cast(x, INDEX)).load()
    return from_registers(pieces, x.lanes)


def pick(positions: Expr, levels: Expr, target: Target) -> Expr:
    """Write `narrow_numbers.pick`. If the levels take several registers, each position's upper bits choose one."""
    lanes = target.register_bits // FLOAT32.bits
    tables = registers(levels, lanes)

    def from_tables(x: Expr) -> Expr:
        if target.architecture == "aarch64":
            rows = [regrouped(table, UINT8) for table in tables]
            found = intrinsic("aarch64.neon.tbl4.v16i8", UINT8, _ROW, *rows, _byte_positions(x, levels.lanes))
            return regrouped(found, FLOAT32)
        if lanes in _X86_PERMUTES:
            return _by_bits(x, [intrinsic(_X86_PERMUTES[lanes], FLOAT32, lanes, table, x) for table in tables], lanes)
        if "ssse3" in target.features:
            places = _byte_positions(x, lanes)
            shuffled = (intrinsic(_X86_SHUFFLES[_ROW], UINT8, _ROW, regrouped(row, UINT8), places) for row in tables)
            return _by_bits(x, [regrouped(vector, FLOAT32) for vector in shuffled], lanes)
        return _by_bits(x, [lane(levels, at) for at in range(levels.lanes)], 1)

    return from_registers([from_tables(piece) for piece in registers(positions, lanes)], positions.lanes)


def _byte_positions(x: Expr, count: int) -> Expr:
    """Return the positions of the four bytes of float `x % count`."""
    return regrouped(apply("and", x, count - 1) * 0x04040404 + 0x03020100, UINT8)


def _by_bits(x: Expr, options: list[Expr], place: int) -> Expr:
    """Return option `x // place % len(options)` in each lane. Both numbers are powers of two."""
    while len(options) > 1:
        is_odd = apply("shl", x, INT32.bits - place.bit_length()) < 0
        options = [where(is_odd, odd, even) for even, odd in zip(options[::2], options[1::2])]
        place *= 2
    return options[0]


def _is_in_upper_half(x: Expr) -> Expr:
    return bitcast(x, INT8) < 0


def _by_halves(x: Expr, entries: Pointer) -> Expr:
    """`vpermi2b` picks from two registers, by the low seven bits of each byte."""
    a, b, c, d = registers(entries.load(BYTE_TABLE.bytes), x.lanes)
    lower = intrinsic("x86.avx512.vpermi2var.qi.512", UINT8, x.lanes, a, x, b)
    upper = intrinsic("x86.avx512.vpermi2var.qi.512", UINT8, x.lanes, c, x, d)
    return where(_is_in_upper_half(x), upper, lower)


def _by_rows(x: Expr, entries: Pointer) -> Expr:
    """`pshufb` picks from a row of 16 by the low four bits of each byte, and gives 0 where the top bit is set."""
    in_half = apply("and", x, _HALF - 1)
    picks = {first: apply("xor", in_half, first) + (_HALF - _ROW) for first in range(0, _HALF, _ROW)}

    def from_half(half: Pointer) -> Expr:
        rows = {first: repeated((half + first).load(_ROW), x.lanes // _ROW) for first in picks}
        found = (intrinsic(_X86_SHUFFLES[x.lanes], UINT8, x.lanes, rows[first], picks[first]) for first in picks)
        return reduce(operator.or_, found)

    return where(_is_in_upper_half(x), from_half(entries + _HALF), from_half(entries))


def _by_quarters(x: Expr, entries: Pointer) -> Expr:
    """`tbl` picks from four registers. `tbx` does too, and keeps the earlier result where a byte lies beyond them."""
    rows = registers(entries.load(BYTE_TABLE.bytes), _ROW)
    result = intrinsic("aarch64.neon.tbl4.v16i8", UINT8, _ROW, *rows[:4], x)
    for first in range(4, len(rows), 4):
        result = intrinsic("aarch64.neon.tbx4.v16i8", UINT8, _ROW, result, *rows[first : first + 4], x - first * _ROW)
    return result
