"""Render expressions as LLVM instructions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from strop.codegen.cpu.rounding import ROUNDINGS
from strop.codegen.cpu.text import Body, elements, is_float, literal, suffix_of, type_of
from strop.codegen.elementary import EXPANSIONS
from strop.codegen.half import cast_half
from strop.ir.dtypes import BOOL, FLOAT16, INDEX, INT8, INT16, INT32, UINT8, UINT16, DType
from strop.ir.expr import Call, Const, Expr, Linear, bounds, lane, linear, split, static
from strop.ir.loops import Address, Buffer, Load, Register, Table
from strop.targets import Target

_ARITHMETIC = frozenset({"add", "sub", "mul", "and", "or", "xor", "shl"})
_FLOAT_INTRINSICS = {
    "fma": "fmuladd",  # unlike llvm.fma, never a library call
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
}
_WITHIN_INT32 = frozenset({INT8, UINT8, INT16, UINT16, INT32})
_FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


def memory_type(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype


class ExpressionWriter:
    def __init__(self, body: Body, tables: dict[Table, str], target: Target) -> None:
        self.body, self.tables, self.target = body, tables, target
        self.slots: dict[Expr, str] = {}  # registers, and buffers found on entry
        self._scopes: list[dict[Expr, str]] = [{}]  # values that hold until their block ends
        self._momentary: dict[int, tuple[Expr, str]] = {}  # values that hold until the next statement
        self._reads = 0

    def bind(self, expr: Expr, name: str) -> None:
        self._scopes[-1][expr] = name

    def next_statement(self) -> None:
        self._momentary.clear()

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append({})
        with self.body.scope():
            yield
        self._scopes.pop()

    def value(self, expr: Expr, lanes: int = 1) -> str:
        """The name of an expression's value; a scalar is broadcast to `lanes`."""
        if isinstance(expr, Const):
            return literal(expr.value, expr.dtype, lanes)
        name = self._cached(expr)
        if expr.lanes >= lanes:
            return name
        vector = type_of(expr.dtype, lanes)
        first = self.body.pure(f"insertelement {vector} poison, {type_of(expr.dtype)} {name}, i32 0")
        return self.body.pure(f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer")

    def _cached(self, expr: Expr) -> str:
        if id(expr) in self._momentary:
            self._reads += 1
            return self._momentary[id(expr)][1]
        for scope in reversed(self._scopes):
            if expr in scope:
                return scope[expr]
        reads = self._reads
        name = self._write(expr)
        # Floats are not keys: 0.0 and -0.0 compare equal. The body numbers their instructions anyway.
        if reads == self._reads and not expr.dtype.is_float:
            self.bind(expr, name)
        else:
            self._momentary[id(expr)] = expr, name
        return name

    def _write(self, expr: Expr) -> str:
        match expr:
            case Call():
                return self._call(expr)
            case Load():
                self._reads += 1
                return self._load(expr)
            case Register():
                self._reads += 1
                return self.body.effect(f"load {type_of(expr.dtype, expr.lanes)}, ptr {self.slots[expr]}")
            case Linear():
                return self._linear(expr)
            case Address():
                return self.address(expr.base, expr.element, expr.offset)
            case Buffer():
                return self._buffer(expr)
            case Table():
                return self.tables.setdefault(expr, f"@table{len(self.tables)}")
        raise ValueError(f"{expr} is used outside the block that defines it")

    def _buffer(self, buffer: Buffer) -> str:
        if buffer not in self.slots:
            name, base = self.body.fresh("%buffer"), "%private"
            if buffer.argument is not None:
                base = f"{name}.base"
                self.body.entry.append(f"  {name}.slot = getelementptr ptr, ptr %arguments, i64 {buffer.argument}")
                self.body.entry.append(f"  {base} = load ptr, ptr {name}.slot")
            self.body.entry.append(f"  {name} = getelementptr i8, ptr {base}, i64 {buffer.byte_offset}")
            self.slots[buffer] = name
        return self.slots[buffer]

    def address(self, base: Expr, element: DType, offset: Expr) -> str:
        """The constant part is added last, so that neighbouring accesses share the rest."""
        terms, displacement = split(offset)
        kind, name = type_of(memory_type(element)), self.value(base)
        if terms:
            moving = self.value(linear(terms) if displacement else offset)
            name = self.body.pure(f"getelementptr {kind}, ptr {name}, i64 {moving}")
        return self.body.pure(f"getelementptr {kind}, ptr {name}, i64 {displacement}") if displacement else name

    def _load(self, load: Load) -> str:
        dtype = memory_type(load.dtype)
        kind = type_of(dtype, load.lanes)

        def read(lanes: int, offset: Expr) -> str:
            address = self.address(load.base, dtype, offset)
            return self.body.effect(f"load {type_of(dtype, lanes)}, ptr {address}, align {dtype.bytes}")

        if load.lanes == 1 or (load.offset.lanes == 1 and static(load.stride) == 1):
            name = read(load.lanes, load.offset)
        else:
            name = "poison"
            for at in range(load.lanes):
                offset = lane(load.offset, at) if load.offset.lanes > 1 else load.offset + load.stride * at
                name = self.body.pure(f"insertelement {kind} {name}, {type_of(dtype)} {read(1, offset)}, i32 {at}")
        return self.body.pure(f"icmp ne {kind} {name}, zeroinitializer") if load.dtype == BOOL else name

    def _linear(self, index: Linear) -> str:
        kind, total = type_of(INDEX, index.lanes), None
        for atom, coefficient in index.terms:
            term = self.value(atom, index.lanes)
            if coefficient != 1:
                term = self.body.pure(f"mul nsw {kind} {term}, {literal(coefficient, INDEX, index.lanes)}")
            total = term if total is None else self.body.pure(f"add nsw {kind} {total}, {term}")
        assert total is not None
        if index.offset:
            total = self.body.pure(f"add nsw {kind} {total}, {literal(index.offset, INDEX, index.lanes)}")
        return total

    def _call(self, call: Call) -> str:
        match call.name:
            case "iota":
                return f"<{elements(range(call.lanes), INDEX)}>"
            case "resize" | "lane":
                return self._shuffle(call)
            case "shuffle":
                (a, b, *picks), kind = call.args, type_of(call.dtype, call.args[0].lanes)
                mask = f"<{call.lanes} x i32> <{elements((static(pick) or 0 for pick in picks), INT32)}>"
                return self.body.pure(f"shufflevector {kind} {self.value(a)}, {kind} {self.value(b)}, {mask}")
            case "floordiv" | "mod":
                return self._index_division(call)
            case "cast" if FLOAT16 in (call.dtype, call.args[0].dtype):
                return self.value(cast_half(call.args[0], call.dtype))
            case name if name in ROUNDINGS and is_float(call.dtype) and not self.target.has_rounding:
                return self.value(ROUNDINGS[name](*call.args))
            case name if name in EXPANSIONS:
                return self.value(EXPANSIONS[name](*call.args))
        args = [self.value(arg, call.lanes) for arg in call.args]
        dtype = call.args[-1].dtype
        if call.name in ("cast", "bitcast"):
            return self._convert(call, dtype, args[0])
        return self._operation(call.name, dtype, call.lanes, args)

    def _operation(self, name: str, dtype: DType, lanes: int, args: list[str]) -> str:
        kind, pure, floating = type_of(dtype, lanes), self.body.pure, is_float(dtype)

        def then(operation: str, *operands: str) -> str:
            return self._operation(operation, dtype, lanes, list(operands))

        if dtype == FLOAT16 and name != "select":
            raise ValueError(f"there is no primitive {name} on {FLOAT16}, which is only stored")
        if floating and name in _FLOAT_INTRINSICS:
            intrinsic = f"{_FLOAT_INTRINSICS[name]}.{suffix_of(dtype, lanes)}"
            return pure(self.body.intrinsic(intrinsic, kind, *((kind, arg) for arg in args)))
        zero, one = literal(0, dtype, lanes), literal(1, dtype, lanes)
        match name, args:
            case _, [a, b] if name in _ARITHMETIC or (floating and name == "div"):
                return pure(f"{'f' * floating}{name} {kind} {a}, {b}")
            case _, [a, b] if name in _FLOAT_COMPARISONS:
                if floating:
                    return pure(f"fcmp {_FLOAT_COMPARISONS[name]} {kind} {a}, {b}")
                sign = "" if name in ("eq", "ne") else "s" if dtype.is_signed else "u"
                return pure(f"icmp {sign}{name} {kind} {a}, {b}")
            case "shr", [a, b]:
                return pure(f"{'ashr' if dtype.is_signed else 'lshr'} {kind} {a}, {b}")
            case "within", [a, b]:
                return pure(f"icmp ult {kind} {a}, {b}")
            case "select", [condition, a, b]:
                return pure(f"select {type_of(BOOL, lanes)} {condition}, {kind} {a}, {kind} {b}")
            case "min", [a, b]:
                return then("select", then("lt", b, a), b, a)
            case "max", [a, b]:
                return then("select", then("lt", a, b), b, a)
            case "fma", [a, b, c]:
                return then("add", then("mul", a, b), c)
            case "neg", [a]:
                return pure(f"fneg {kind} {a}") if floating else then("sub", zero, a)
            case "abs", [a]:
                return then("select", then("lt", a, zero), then("neg", a), a)
            case "not", [a]:
                return pure(f"xor {kind} {a}, {literal(-1, dtype, lanes)}")
            case "floor" | "ceil" | "round", [a]:
                return a
            case "div", [a, b]:
                # Processors trap on x / 0 and on MIN / -1, so those divide by 1 and are put right after.
                by_zero = then("eq", b, zero)
                divisor = then("select", by_zero, one, b)
                if not dtype.is_signed:
                    return then("select", by_zero, zero, pure(f"udiv {kind} {a}, {divisor}"))
                negates = then("eq", b, literal(-1, dtype, lanes))
                quotient = pure(f"sdiv {kind} {a}, {then('select', negates, one, divisor)}")
                return then("select", by_zero, zero, then("select", negates, then("neg", a), quotient))
        raise ValueError(f"there is no primitive {name} on {dtype}")

    def _shuffle(self, call: Call) -> str:
        source = call.args[0]
        if source.lanes == 1:
            return self.value(source, call.lanes)
        kind, vector = type_of(source.dtype, source.lanes), self.value(source)
        if call.lanes == 1:
            position = static(call.args[1]) if call.name == "lane" else 0
            return self.body.pure(f"extractelement {kind} {vector}, i32 {position}")
        picks = elements((min(position, source.lanes) for position in range(call.lanes)), INT32)
        return self.body.pure(f"shufflevector {kind} {vector}, {kind} zeroinitializer, <{call.lanes} x i32> <{picks}>")

    def _index_division(self, call: Call) -> str:
        (dividend, divisor), kind, pure = call.args, type_of(INDEX, call.lanes), self.body.pure
        a, b = self.value(dividend, call.lanes), self.value(divisor, call.lanes)
        low, high = bounds(dividend)
        if low >= 0 and high < 1 << 31:  # a 32-bit division by a constant is one ordinary multiplication
            narrow = type_of(INT32, call.lanes)
            short, by = (pure(f"trunc {kind} {a} to {narrow}"), literal(bounds(divisor)[0], INT32, call.lanes))
            quotient = pure(f"zext {narrow} {pure(f'udiv {narrow} {short}, {by}')} to {kind}")
        else:
            rest = pure(f"srem {kind} {a}, {b}")
            borrow = pure(f"ashr {kind} {rest}, {literal(63, INDEX, call.lanes)}")
            quotient = pure(f"add {kind} {pure(f'sdiv {kind} {a}, {b}')}, {borrow}")
        if call.name == "floordiv":
            return quotient
        return pure(f"sub nsw {kind} {a}, {pure(f'mul nsw {kind} {quotient}, {b}')}")

    def _saturate(self, call: Call, source: DType, value: str) -> str:
        """A float as an integer. LLVM's own saturating conversion takes vectors apart on x86."""
        limits, lanes = call.dtype, call.lanes
        low, beyond, zero = (literal(number, source, lanes) for number in (limits.min, limits.max + 1, 0))
        then, wide = partial(self._operation, dtype=source, lanes=lanes), type_of(INT32, lanes)
        number = then("select", args=[then("eq", args=[value, value]), then("max", args=[value, low]), zero])
        whole = self.body.pure(f"fptosi {type_of(source, lanes)} {number} to {wide}")
        choices = [then("lt", args=[number, beyond]), whole, literal(limits.max, INT32, lanes)]
        whole = self._operation("select", INT32, lanes, choices)
        return whole if call.dtype == INT32 else self.body.pure(f"trunc {wide} {whole} to {type_of(call.dtype, lanes)}")

    def _convert(self, call: Call, source: DType, value: str) -> str:
        old, new = type_of(source, call.lanes), type_of(call.dtype, call.lanes)
        if old == new:
            return value
        if call.name == "bitcast":
            return self.body.pure(f"bitcast {old} {value} to {new}")
        if call.dtype == BOOL:
            return self._operation("ne", source, call.lanes, [value, literal(0, source, call.lanes)])
        widens = source == BOOL or source.bits < call.dtype.bits
        if is_float(source) and call.dtype in _WITHIN_INT32:
            return self._saturate(call, source, value)
        if is_float(source) and not is_float(call.dtype):
            # The plain conversion is undefined out of range, which would poison an address.
            types = f"{suffix_of(call.dtype, call.lanes)}.{suffix_of(source, call.lanes)}"
            intrinsic = f"fpto{'s' if call.dtype.is_signed else 'u'}i.sat.{types}"
            return self.body.pure(self.body.intrinsic(intrinsic, new, (old, value)))
        if is_float(source):
            instruction = "fpext" if widens else "fptrunc"
        elif is_float(call.dtype):
            instruction = "sitofp" if source.is_signed else "uitofp"
        else:
            instruction = "trunc" if not widens else "sext" if source.is_signed else "zext"
        return self.body.pure(f"{instruction} {old} {value} to {new}")
