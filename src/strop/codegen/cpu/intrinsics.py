"""Name a processor's own instructions in expressions, and cut long vectors into the registers that they work on."""

from collections.abc import Sequence

from strop.ir.dtypes import DType
from strop.ir.expr import Call, Expr, static, with_lanes
from strop.ir.loops import Load, Pointer, round_up
from strop.templates.vectors import joined, next_power_of_two, parts

PREFIX = "llvm."


def intrinsic(name: str, dtype: DType, lanes: int, *args: Expr) -> Expr:
    """Call one of LLVM's intrinsics that has no side effects. No operand is broadcast."""
    return Call(dtype, lanes, PREFIX + name, args)


def registers(vector: Expr, lanes: int) -> list[Expr]:
    """Cut a vector into pieces of `lanes`. The last is filled with zeros."""
    is_whole = vector.lanes % lanes == 0
    if isinstance(vector, Load) and is_whole and static(vector.stride) == 1 and vector.offset.lanes == 1:
        start = Pointer(vector.base, vector.dtype, vector.offset)  # loading each piece costs less than extracting it
        firsts = range(0, vector.lanes, lanes)
        return [(start + at).load(lanes, 1, None if vector.active is None else vector.active - at) for at in firsts]
    return parts(with_lanes(vector, round_up(vector.lanes, lanes)), lanes)


def from_registers(pieces: Sequence[Expr], lanes: int) -> Expr:
    """Return the first `lanes` of some vectors, put end to end. This is the reverse of `registers`."""
    filling = [pieces[-1]] * (next_power_of_two(len(pieces)) - len(pieces))
    return with_lanes(joined([*pieces, *filling]), lanes)


def as_scalar(value: Expr) -> Expr | None:
    """Return the scalar that fills all lanes of a value, if it is plain that one does."""
    if value.lanes == 1:
        return value
    if not isinstance(value, Call):
        return None
    if value.name == "resize" and value.args[0].lanes == 1:
        return value.args[0]
    if value.name == "shuffle":
        first, second = map(as_scalar, value.args[:2])
        return first if first == second else None
    return None
