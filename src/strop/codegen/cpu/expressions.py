"""Render expressions as LLVM instructions.

Each method writes the instructions that it needs, and returns the text of the result: a name such as `%v7`, or a
literal. The order of the instructions is part of a kernel's digest.

`expansions.py` turns some primitives into other expressions first, and `operations.py` spells the plain ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from strop.codegen.cpu import half_floats, intrinsics
from strop.codegen.cpu.dots import write_block_dot, write_dot
from strop.codegen.cpu.expansions import expanded
from strop.codegen.cpu.operations import divide_by_reciprocal, write_conversion, write_operation, write_shuffle
from strop.codegen.cpu.text import Body, elements, literal, suffix_of, type_of
from strop.ir.dtypes import BOOL, BYTE_TABLE, FLOAT16, FLOAT32, HALF_DTYPES, INDEX, INT16, INT32, POINTER, UINT8, DType
from strop.ir.expr import (
    Call,
    Const,
    Expr,
    Linear,
    Var,
    bounds,
    constant,
    lane,
    require_dim,
    require_static,
    split_offset,
    static,
    where,
)
from strop.ir.loops import Address, Buffer, Load, Parameter, Pointer, Register, Table, lane_mask, mask_length
from strop.ir.rewrite import ParameterTracker
from strop.ir.size_code import function_code, size_code
from strop.ir.sizes import Atom, Dim, Size, from_atom, greatest, range_of
from strop.targets import Target


def memory_type(dtype: DType) -> DType:
    """A bool is one bit in a register, but a byte in memory."""
    return UINT8 if dtype == BOOL else dtype


def _zeros(dtype: DType, count: int) -> Pointer:
    return Pointer(Table(POINTER, 1, dtype, (0,) * count), dtype)


def _contiguous_or_repeated(start: Pointer, load: Load) -> Expr:
    """Return a load whose stride is 0 or 1 at run time, as for an operand that may broadcast. It needs no gather."""
    is_contiguous = load.stride > 0
    contiguous = start.only_if(is_contiguous, _zeros(start.dtype, load.lanes)).load(load.lanes, 1, load.active)
    return where(is_contiguous, contiguous, start.load(load.lanes, 0, load.active))


class ExpressionWriter:
    """Writes the expressions of one function, and reuses the values that it has written for as long as they hold."""

    def __init__(self, body: Body, tables: dict[Table, str], target: Target, first_symbol: int = 0) -> None:
        """`first_symbol` is the position of symbol 0 in a kernel's `%arguments`."""
        self.body = body
        self.tables = tables
        self.target = target
        self._first_symbol = first_symbol
        self._sizes: dict[Size | Atom, Var] = {}  # those that the entry block has computed
        self.slots: dict[Expr, str] = {}  # the addresses of registers and buffers, which are found on entry
        self._in_block: dict[Expr, str] = {}  # values that hold until their block ends
        # Values that hold until the next statement, by id. Keeping the expression keeps its id from being reused.
        self._in_statement: dict[int, tuple[Expr, str]] = {}
        self._parameters = ParameterTracker()
        self._is_entry = False
        self._reads = 0  # of memory and of registers. A value that needed one may change with the next statement

    @cached_property
    def _on_entry(self) -> "ExpressionWriter":
        """Writes to the function's entry block. LLVM would not move a division out of a loop."""
        writer = ExpressionWriter(self.body.entry_block(), self.tables, self.target)
        writer.body.features = self.body.features
        writer._is_entry = True
        return writer

    def bind(self, expr: Expr, name: str) -> None:
        """Let `name` stand for `expr` until the block ends."""
        self._in_block[expr] = name

    def next_statement(self) -> None:
        self._in_statement.clear()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A block that may not run, so that the code after it cannot use its values."""
        outside = self._in_block
        self._in_block = dict(outside)
        with self.body.scope():
            yield
        self._in_block = outside

    def value(self, expr: Expr, lanes: int = 1) -> str:
        """Write an expression. A scalar is broadcast to `lanes`."""
        if isinstance(expr, Const):
            return literal(expr.value, expr.dtype, lanes)
        if not self._is_entry and self._parameters.is_fixed(expr):
            return self._on_entry.value(expr, lanes)
        name = self._write_once(expr)
        if expr.lanes >= lanes:
            return name
        vector = type_of(expr.dtype, lanes)
        first = self.body.pure(f"insertelement {vector} poison, {type_of(expr.dtype)} {name}, i32 0")
        return self.body.pure(f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer")

    def _write_once(self, expr: Expr) -> str:
        if id(expr) in self._in_statement:
            self._reads += 1
            _, name = self._in_statement[id(expr)]
            return name
        known = self._in_block.get(expr)
        if known is not None:
            return known
        reads_before = self._reads
        name = self._write(expr)
        # Floats cannot be keys, since 0.0 equals -0.0. `Body.pure` avoids repeating their instructions anyway.
        if self._reads == reads_before and not expr.dtype.is_float:
            self._in_block[expr] = name
        else:
            self._in_statement[id(expr)] = expr, name
        return name

    def _write(self, expr: Expr) -> str:
        match expr:
            case Call():
                return self._call(expr)
            case Parameter():
                return self._parameter(expr)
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

    # Memory

    def _parameter(self, parameter: Parameter) -> str:
        assert isinstance(parameter.base, Buffer)
        pure = self.body.pure
        slot = pure(f"getelementptr ptr, ptr %arguments, i64 {parameter.base.argument}")
        start = pure(f"load ptr, ptr {slot}")
        byte_offset = parameter.dtype.nbytes(require_static(parameter.offset))
        address = pure(f"getelementptr i8, ptr {start}, i64 {byte_offset}")
        if parameter.dtype == BYTE_TABLE:
            return address
        stored = pure(f"load {type_of(memory_type(parameter.dtype))}, ptr {address}, align 1")
        return pure(f"icmp ne i8 {stored}, 0") if parameter.dtype == BOOL else stored

    def _buffer(self, buffer: Buffer) -> str:
        if buffer in self.slots:
            return self.slots[buffer]
        name = self.body.fresh("%buffer")
        offset = self._dim(buffer.byte_offset)
        if buffer.argument is None:
            base = "%private"
        else:
            base = f"{name}.base"
            self.body.entry.append(f"  {name}.slot = getelementptr ptr, ptr %arguments, i64 {buffer.argument}")
            self.body.entry.append(f"  {base} = load ptr, ptr {name}.slot")
        self.body.entry.append(f"  {name} = getelementptr i8, ptr {base}, i64 {offset}")
        self.slots[buffer] = name
        return name

    def address(self, base: Expr, element: DType, offset: Expr) -> str:
        """Write `base + offset`. The constant part is added last, so that neighbouring accesses share the rest."""
        varying, displacement = split_offset(offset)
        element_type = type_of(memory_type(element))
        address = self.value(base)
        if not isinstance(varying, Const):
            distance = self.value(varying if displacement else offset)
            address = self.body.pure(f"getelementptr {element_type}, ptr {address}, i64 {distance}")
        if displacement:
            address = self.body.pure(f"getelementptr {element_type}, ptr {address}, i64 {displacement}")
        return address

    def _load(self, load: Load) -> str:
        if load.dtype == BYTE_TABLE:  # no register holds one, and none is ever written, so its address stands for it
            return self.address(load.base, UINT8, load.offset * BYTE_TABLE.bytes)
        dtype = memory_type(load.dtype)
        vector_type = type_of(dtype, load.lanes)
        is_gather = load.offset.lanes > 1
        start = Pointer(load.base, dtype, load.offset)
        if load.lanes == 1 or (not is_gather and static(load.stride) == 1):
            vector = self._load_contiguous(start, load.lanes, load.active)
        elif not is_gather and bounds(load.stride) == (0, 1):
            vector = self.value(_contiguous_or_repeated(start, load))
        else:
            vector = "poison"
            for at in range(load.lanes):
                offset = lane(load.offset, at) if is_gather else load.offset + load.stride * at
                active = None if load.active is None else mask_length(load.active - at, 1)
                element = self._load_contiguous(Pointer(load.base, dtype, offset), 1, active)
                vector = self.body.pure(f"insertelement {vector_type} {vector}, {type_of(dtype)} {element}, i32 {at}")
        if load.dtype == BOOL:
            return self.body.pure(f"icmp ne {vector_type} {vector}, zeroinitializer")
        return vector

    def _load_contiguous(self, start: Pointer, lanes: int, active: Expr | None) -> str:
        dtype = start.dtype
        vector_type = type_of(dtype, lanes)
        if active is not None and lanes == 1:
            start = start.only_if(active > 0, _zeros(dtype, 1))
        address = self.address(start.base, dtype, start.offset)
        if active is None or lanes == 1:
            return self.body.effect(f"load {vector_type}, ptr {address}, align {dtype.bytes}")
        operands = (*self.masked_access(address, dtype, lanes, active), (vector_type, "zeroinitializer"))
        intrinsic = f"masked.load.{suffix_of(dtype, lanes)}.p0"
        return self.body.effect(self.body.intrinsic(intrinsic, vector_type, *operands))

    def masked_access(self, address: str, dtype: DType, lanes: int, active: Expr) -> list[tuple[str, str]]:
        """Return the operands that a masked load and a masked store share.

        Where a target has no such instruction, LLVM writes a branch for each lane.
        """
        mask = self.value(lane_mask(active, lanes))
        return [("ptr", address), ("i32", str(dtype.bytes)), (type_of(BOOL, lanes), mask)]

    # Sizes

    def _dim(self, dim: Dim, lanes: int = 1) -> str:
        """Write a number, or an open size. That is computed once, when the function is entered."""
        if not isinstance(dim, Size):
            return literal(dim, INDEX, lanes)
        return self._on_entry.value(self._computed(dim), lanes)

    def _computed(self, size: Dim | Atom) -> Expr:
        """Return a variable of the entry block that holds a size."""
        if not isinstance(size, Size | Atom):
            return constant(size)
        if size not in self._sizes:
            entry = self._on_entry
            if isinstance(size, Size):
                name = entry.value(size_code(size, self._computed))
            elif size.name == "symbol":
                slot = entry.body.pure(f"getelementptr i64, ptr %arguments, i64 {self._first_symbol + size.args[0]}")
                name = entry.body.pure(f"load i64, ptr {slot}")
            else:
                name = entry.value(function_code(size, self._computed))
            known = range_of(size if isinstance(size, Size) else from_atom(size))
            self._sizes[size] = Var(INDEX, 1, "size", *known)
            entry.bind(self._sizes[size], name)
        return self._sizes[size]

    # Indices

    def _linear(self, index: Linear) -> str:
        llvm_type = type_of(INDEX, index.lanes)
        total = None
        for atom, coefficient in index.terms:
            term = self.value(atom, index.lanes)
            if coefficient != 1:
                term = self.body.pure(f"mul nsw {llvm_type} {term}, {self._dim(coefficient, index.lanes)}")
            total = term if total is None else self.body.pure(f"add nsw {llvm_type} {total}, {term}")
        if total is None:
            return self._dim(index.offset)
        if index.offset:
            total = self.body.pure(f"add nsw {llvm_type} {total}, {self._dim(index.offset, index.lanes)}")
        return total

    def _index_division(self, call: Call) -> str:
        """Write `//` or `%` by a positive dim. They round down, while LLVM's division rounds toward zero."""
        pure = self.body.pure
        wide = type_of(INDEX, call.lanes)
        dividend = self.value(call.args[0], call.lanes)
        divisor = self.value(call.args[1], call.lanes)
        low, high = bounds(call.args[0])
        open_divisor = require_dim(call.args[1]) if static(call.args[1]) is None else None
        if open_divisor is not None:  # a loop of no turns may still divide by its extent
            divisor = self._dim(greatest(open_divisor, 1), call.lanes)
        if low >= 0 and open_divisor is not None and call.lanes == 1:
            quotient = divide_by_reciprocal(self.body, self._on_entry.body, dividend, divisor)
        elif low >= 0 and (high > INT32.max or open_divisor is not None):
            quotient = pure(f"udiv {wide} {dividend}, {divisor}")
        elif low >= 0:  # a 32-bit division by a constant becomes one ordinary multiplication
            narrow = type_of(INT32, call.lanes)
            narrow_dividend = pure(f"trunc {wide} {dividend} to {narrow}")
            narrow_divisor = literal(require_static(call.args[1]), INT32, call.lanes)
            narrow_quotient = pure(f"udiv {narrow} {narrow_dividend}, {narrow_divisor}")
            quotient = pure(f"zext {narrow} {narrow_quotient} to {wide}")
        else:
            remainder = pure(f"srem {wide} {dividend}, {divisor}")
            borrow = pure(f"ashr {wide} {remainder}, {literal(INDEX.bits - 1, INDEX, call.lanes)}")  # -1 if negative
            toward_zero = pure(f"sdiv {wide} {dividend}, {divisor}")
            quotient = pure(f"add {wide} {toward_zero}, {borrow}")
        if call.name == "floordiv":
            return quotient
        multiple = pure(f"mul nsw {wide} {quotient}, {divisor}")
        return pure(f"sub nsw {wide} {dividend}, {multiple}")

    # Primitives

    def _call(self, call: Call) -> str:
        expansion = expanded(call, self.target, self.body.features)
        if expansion is not None:
            return self.value(expansion)
        match call.name:
            case "dot":
                return self._dot(call)
            case "block_dot":
                left, right, _ = call.args
                return write_block_dot(self.body, self.target.dot(left.dtype, right.dtype), *map(self.value, call.args))
            case "regroup":
                (source,) = call.args
                old_type, new_type = type_of(source.dtype, source.lanes), type_of(call.dtype, call.lanes)
                return self.body.pure(f"bitcast {old_type} {self.value(source)} to {new_type}")
            case "iota":
                return f"<{elements(range(call.lanes), INDEX)}>"
            case "resize" | "lane":
                return self._resize(call)
            case "shuffle":
                return self._shuffle(call)
            case "floordiv" | "mod":
                return self._index_division(call)
            case "div" if call.dtype == INDEX and bounds(call.args[0])[0] >= 0 and bounds(call.args[1])[0] > 0:
                dividend, divisor = (self.value(arg, call.lanes) for arg in call.args)
                return self.body.pure(f"udiv {type_of(INDEX, call.lanes)} {dividend}, {divisor}")  # it cannot trap
            case "widen":
                (source,) = call.args
                halves, value = half_floats.as_floats(self.body, self.value(source), FLOAT16, call.lanes)
                return self.body.pure(f"fpext {halves} {value} to {type_of(FLOAT32, call.lanes)}")
            case "narrow":
                wide = self.value(call.args[0])
                return half_floats.write_narrowing(self.body, self.target, wide, call.dtype, call.lanes)
            case name if name.startswith(intrinsics.PREFIX):
                return self._intrinsic(call)
        args = [self.value(arg, call.lanes) for arg in call.args]
        operand_dtype = call.args[-1].dtype  # the first operand of a select is its condition
        if call.name in ("cast", "bitcast"):
            return write_conversion(self.body, call, operand_dtype, args[0])
        return write_operation(self.body, operand_dtype, call.lanes, call.name, *args)

    def _intrinsic(self, call: Call) -> str:
        operands = [(type_of(arg.dtype, arg.lanes), self.value(arg)) for arg in call.args]
        name = call.name.removeprefix(intrinsics.PREFIX)
        return self.body.pure(self.body.intrinsic(name, type_of(call.dtype, call.lanes), *operands))

    def _dot(self, call: Call) -> str:
        left, right, sums = call.args
        dot = self.target.dot(left.dtype, right.dtype, sums.dtype if sums.dtype in (INT16, FLOAT16) else None)
        if dot.architecture is None and dot.left in HALF_DTYPES:
            self.body.note(dot)
            return self.value(half_floats.widening_dot(left, right, sums, self.target))
        lanes = call.lanes * dot.products
        if sums.dtype != dot.accumulator or not {left.lanes, right.lanes} <= {1, lanes}:
            raise TypeError(f"{dot.name} adds {dot.products} products into each {dot.accumulator}")
        operands = self.value(left, lanes), self.value(right, lanes), self.value(sums)
        return write_dot(self.body, self.target, dot, call.lanes, *operands)

    # Moving lanes

    def _resize(self, call: Call) -> str:
        """Write `with_lanes` or `lane`."""
        source = call.args[0]
        if source.lanes == 1:
            return self.value(source, call.lanes)
        vector_type = type_of(source.dtype, source.lanes)
        vector = self.value(source)
        if call.lanes == 1:
            position = require_static(call.args[1]) if call.name == "lane" else 0
            return self.body.pure(f"extractelement {vector_type} {vector}, i32 {position}")
        picks = [min(position, source.lanes) for position in range(call.lanes)]  # past its end, a lane of zeros
        return write_shuffle(self.body, source.dtype, source.lanes, vector, "zeroinitializer", picks)

    def _shuffle(self, call: Call) -> str:
        first, second, *positions = call.args
        picks = [require_static(position) for position in positions]
        return write_shuffle(self.body, call.dtype, first.lanes, self.value(first), self.value(second), picks)
