"""Write single operations as LLVM instructions.

Each function takes the text of operands that are written already, such as `%v7`, and returns that of its result.
`expressions.py` decides what is written, and in what order.
"""

from collections.abc import Iterable
from functools import partial

from strop.codegen.cpu.text import Body, elements, is_llvm_float, literal, suffix_of, type_of
from strop.ir.dtypes import BOOL, HALF_DTYPES, INT32, DType
from strop.ir.expr import Call

_SAME_IN_LLVM = frozenset({"add", "sub", "mul", "and", "or", "xor", "shl"})  # on floats, with an "f" in front
_FLOAT_INTRINSICS = {
    "fma": "fmuladd",  # unlike llvm.fma, never a library call
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
}
_FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_SIGNED_COMPARISONS = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}
_UNSIGNED_COMPARISONS = {"lt": "ult", "le": "ule", "eq": "eq", "ne": "ne"}


def write_operation(body: Body, dtype: DType, lanes: int, name: str, *args: str) -> str:
    """Write arithmetic, a comparison or a choice. `dtype` is that of the operands."""
    if dtype in HALF_DTYPES and name != "select":
        raise ValueError(f"there is no primitive {name} on {dtype}, which is only stored")
    llvm_type = type_of(dtype, lanes)
    is_float = is_llvm_float(dtype)
    pure = body.pure
    if is_float and name in _FLOAT_INTRINSICS:
        intrinsic = f"{_FLOAT_INTRINSICS[name]}.{suffix_of(dtype, lanes)}"
        return pure(body.intrinsic(intrinsic, llvm_type, *[(llvm_type, arg) for arg in args]))

    write = partial(write_operation, body, dtype, lanes)
    match name, args:
        case _, [a, b] if name in _SAME_IN_LLVM:
            instruction = f"f{name}" if is_float else name
            return pure(f"{instruction} {llvm_type} {a}, {b}")
        case "div", [a, b]:
            return pure(f"fdiv {llvm_type} {a}, {b}") if is_float else _integer_division(body, dtype, lanes, a, b)
        case "lt" | "le" | "eq" | "ne", [a, b]:
            if is_float:
                return pure(f"fcmp {_FLOAT_COMPARISONS[name]} {llvm_type} {a}, {b}")
            comparisons = _SIGNED_COMPARISONS if dtype.is_signed else _UNSIGNED_COMPARISONS
            return pure(f"icmp {comparisons[name]} {llvm_type} {a}, {b}")
        case "shr", [a, b]:
            instruction = "ashr" if dtype.is_signed else "lshr"
            return pure(f"{instruction} {llvm_type} {a}, {b}")
        case "within", [index, extent]:  # as an unsigned number, a negative index is above any extent
            return pure(f"icmp ult {llvm_type} {index}, {extent}")
        case "select", [condition, a, b]:
            return pure(f"select {type_of(BOOL, lanes)} {condition}, {llvm_type} {a}, {llvm_type} {b}")
        case "min", [a, b]:
            return write("select", write("lt", b, a), b, a)
        case "max", [a, b]:
            return write("select", write("lt", a, b), b, a)
        case "neg", [a]:
            return pure(f"fneg {llvm_type} {a}") if is_float else write("sub", literal(0, dtype, lanes), a)
        case "not", [a]:
            return pure(f"xor {llvm_type} {a}, {literal(-1, dtype, lanes)}")
        # Floats have intrinsics for the rest.
        case "fma", [a, b, c]:
            return write("add", write("mul", a, b), c)
        case "abs", [a]:
            return write("select", write("lt", a, literal(0, dtype, lanes)), write("neg", a), a)
        case "floor" | "ceil" | "round", [a]:
            return a
    raise ValueError(f"there is no primitive {name} on {dtype}")


def _integer_division(body: Body, dtype: DType, lanes: int, a: str, b: str) -> str:
    """Processors trap on `x / 0` and on `MIN / -1`. So those lanes divide by 1, and get their answer afterwards."""
    write = partial(write_operation, body, dtype, lanes)
    llvm_type = type_of(dtype, lanes)
    zero = literal(0, dtype, lanes)
    one = literal(1, dtype, lanes)
    is_by_zero = write("eq", b, zero)
    divisor = write("select", is_by_zero, one, b)
    if dtype.is_signed:
        is_by_minus_one = write("eq", b, literal(-1, dtype, lanes))
        divisor = write("select", is_by_minus_one, one, divisor)
        quotient = body.pure(f"sdiv {llvm_type} {a}, {divisor}")
        quotient = write("select", is_by_minus_one, write("neg", a), quotient)
    else:
        quotient = body.pure(f"udiv {llvm_type} {a}, {divisor}")
    return write("select", is_by_zero, zero, quotient)


def divide_by_reciprocal(body: Body, entry: Body, dividend: str, divisor: str) -> str:
    """Divide an index that is not negative by a positive size, with no division outside the `entry` block.

    It multiplies by `(2**64 - 1) // divisor`. The product's upper half is the quotient, or 1 less.
    """
    pure = body.pure
    reciprocal = entry.pure(f"udiv i64 -1, {divisor}")
    # If a factor is not frozen, LLVM may widen the division that made it, and call a library for that.
    frozen_dividend = pure(f"freeze i64 {dividend}")
    frozen_reciprocal = entry.pure(f"freeze i64 {reciprocal}")
    wide_dividend = pure(f"zext i64 {frozen_dividend} to i128")
    wide_reciprocal = pure(f"zext i64 {frozen_reciprocal} to i128")
    product = pure(f"mul nuw i128 {wide_dividend}, {wide_reciprocal}")
    upper_half = pure(f"lshr i128 {product}, 64")
    estimate = pure(f"trunc i128 {upper_half} to i64")
    multiple = pure(f"mul i64 {estimate}, {divisor}")
    rest = pure(f"sub i64 {dividend}, {multiple}")
    is_short = pure(f"icmp uge i64 {rest}, {divisor}")
    correction = pure(f"zext i1 {is_short} to i64")
    return pure(f"add i64 {estimate}, {correction}")


def write_shuffle(body: Body, dtype: DType, lanes: int, first: str, second: str, picks: Iterable[int]) -> str:
    """Pick lanes from two vectors that have `lanes` each. Those of the second are numbered after those of the first."""
    picks = list(picks)
    vector = type_of(dtype, lanes)
    mask = f"<{len(picks)} x i32> <{elements(picks, INT32)}>"
    return body.pure(f"shufflevector {vector} {first}, {vector} {second}, {mask}")


def write_conversion(body: Body, call: Call, source: DType, value: str) -> str:
    """Write a cast or a bitcast of `value`, whose type is `source`."""
    result = call.dtype
    old_type = type_of(source, call.lanes)
    new_type = type_of(result, call.lanes)
    if old_type == new_type:
        return value
    if call.name == "bitcast":
        return body.pure(f"bitcast {old_type} {value} to {new_type}")
    if result == BOOL:
        return write_operation(body, source, call.lanes, "ne", value, literal(0, source, call.lanes))
    if source.is_float and result.is_integer:
        return _float_to_integer(body, source, result, call.lanes, value)

    widens = source == BOOL or source.bits < result.bits
    if source.is_float:
        instruction = "fpext" if widens else "fptrunc"
    elif result.is_float:
        instruction = "sitofp" if source.is_signed else "uitofp"
    elif widens:
        instruction = "sext" if source.is_signed else "zext"
    else:
        instruction = "trunc"
    return body.pure(f"{instruction} {old_type} {value} to {new_type}")


def _float_to_integer(body: Body, source: DType, result: DType, lanes: int, value: str) -> str:
    """NaN becomes 0, and a value out of range the nearest limit. LLVM's plain conversion leaves both undefined."""
    float_type = type_of(source, lanes)
    result_type = type_of(result, lanes)
    if result.max > INT32.max:
        conversion = "fptosi" if result.is_signed else "fptoui"
        intrinsic = f"{conversion}.sat.{suffix_of(result, lanes)}.{suffix_of(source, lanes)}"
        return body.pure(body.intrinsic(intrinsic, result_type, (float_type, value)))

    # That intrinsic takes vectors apart on x86, so narrow types are clamped here and go through int32.
    on_floats = partial(write_operation, body, source, lanes)
    is_number = on_floats("eq", value, value)
    not_too_low = on_floats("max", value, literal(result.min, source, lanes))
    number = on_floats("select", is_number, not_too_low, literal(0, source, lanes))
    int32_type = type_of(INT32, lanes)
    whole = body.pure(f"fptosi {float_type} {number} to {int32_type}")
    fits = on_floats("lt", number, literal(result.max + 1, source, lanes))
    whole = write_operation(body, INT32, lanes, "select", fits, whole, literal(result.max, INT32, lanes))
    return whole if result == INT32 else body.pure(f"trunc {int32_type} {whole} to {result_type}")
