"""The primitives that a processor computes as other expressions, such as `exp`, or a cast to float16."""

from strop.codegen.cpu import byte_tables, half_floats, requantizing
from strop.codegen.cpu.intrinsics import from_registers
from strop.codegen.cpu.rounding import ROUNDINGS
from strop.codegen.cpu.text import is_llvm_float
from strop.codegen.elementary import EXPANSIONS
from strop.codegen.half import cast_half
from strop.ir.dtypes import BFLOAT16, FLOAT32, HALF_DTYPES, DType
from strop.ir.expr import Call, Expr
from strop.targets import Target


def expanded(call: Call, target: Target, used_features: set[str]) -> Expr | None:
    """Return the expression to write in the place of a call, or None if LLVM has an instruction for the call itself.

    Any extension of the target that the expression needs joins `used_features`.
    """
    args = call.args
    match call.name:
        case "cast" if call.dtype in HALF_DTYPES or args[0].dtype in HALF_DTYPES:
            return cast_half(args[0], call.dtype)
        case "widen" if args[0].dtype == BFLOAT16:
            return cast_half(args[0], FLOAT32)
        case "narrow":
            return _narrowed(args[0], call.dtype, target)
        case "round_to":
            return requantizing.round_to(args[0], args[1], target)
        case "bounded":
            return args[0]
        case "look_up":
            return byte_tables.look_up(args[0], args[1], target, used_features)
        case "pick":
            return byte_tables.pick(args[0], args[1], target)
        case "sub" if requantizing.is_centring(call):
            return requantizing.centred(call, target)
        case name if name in ROUNDINGS and is_llvm_float(call.dtype) and not target.has_rounding:
            return ROUNDINGS[name](*args)
        case name if name in EXPANSIONS:
            return EXPANSIONS[name](*args)
    return None


def _narrowed(wide: Expr, dtype: DType, target: Target) -> Expr | None:
    """Return None if one instruction narrows the whole vector."""
    if not half_floats.has_narrowing(target, dtype):
        return cast_half(wide, dtype)
    pieces = half_floats.narrowed_pieces(wide, dtype, target)
    if len(pieces) == 1 and pieces[0].lanes == wide.lanes:
        return None
    return from_registers(pieces, wide.lanes)
