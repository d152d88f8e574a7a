"""Render statements as LLVM instructions."""

from functools import cached_property

from strop.codegen.cpu.expressions import ExpressionWriter, memory_type
from strop.codegen.cpu.matrices import write_matrix_statement
from strop.codegen.cpu.text import suffix_of, type_of
from strop.ir.dtypes import POINTER
from strop.ir.expr import Expr, Var, bounds, cast, lane
from strop.ir.loops import Assign, If, Let, Loop, MatrixStatement, Prefetch, Register, Statement, Store

_USUAL_ITERATIONS = 4  # of a loop whose length is not known
_LARGEST_WEIGHT = 1 << 20


class StatementWriter:
    """Adds statements to the body of one function."""

    def __init__(self, expressions: ExpressionWriter) -> None:
        self.expressions = expressions
        self.body = expressions.body

    def block(self, statements: list[Statement]) -> None:
        for statement in statements:
            self.expressions.next_statement()
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Assign(register, value):
                self._assign(register, value)
            case Let(var, value):
                name = self.expressions.value(value)
                if var.dtype == POINTER:
                    # Hiding how it was computed spares LLVM's loop optimiser most of its time.
                    name = self.body.pure(f"freeze ptr {name}")
                self.expressions.bind(var, name)
            case Store():
                self._store(statement)
            case Prefetch(pointer, soon):
                address = ("ptr", self.expressions.value(pointer.address))
                for_reading = ("i32", "0")
                locality = ("i32", "3" if soon else "2")
                of_data = ("i32", "1")
                self.body.do(self.body.intrinsic("prefetch.p0", "void", address, for_reading, locality, of_data))
            case MatrixStatement():
                write_matrix_statement(self.expressions, statement)
            case Loop(var, start, stop, inner):
                limits = self.expressions.value(start), self.expressions.value(stop)
                self.loop(var, *limits, inner, iterations=bounds(stop - start))
            case If(condition, inner):
                self._if(condition, inner)

    def loop(self, var: Var, start: str, stop: str, inner: list[Statement], iterations: tuple[int, int]) -> None:
        """`iterations` are the fewest and the most that the loop can make."""
        body = self.body
        fewest, most = iterations
        loop = body.fresh("loop")
        counter = body.fresh("%i")
        before = body.block
        if fewest < 1:
            body.do(f"br i1 {body.pure(f'icmp slt i64 {start}, {stop}')}, label %{loop}, label %{loop}.done")
        else:
            body.do(f"br label %{loop}")
        body.label(loop)
        phi = len(body.lines)
        body.do("")  # the counter's definition, which has to name the block in which the loop ends
        with self.expressions.scope():
            self.expressions.bind(var, counter)
            self.begin_turn(var, counter)
            self.block(inner)
        body.do(f"{counter}.next = add nsw i64 {counter}, 1")
        more = body.effect(f"icmp ne i64 {counter}.next, {stop}")
        # Left to guess, LLVM takes the deepest loop for the hottest, and may give it the registers of the real one.
        usual = min(most, _LARGEST_WEIGHT if fewest == most else _USUAL_ITERATIONS)
        weights = f'!{{!"branch_weights", i32 {max(usual - 1, 1)}, i32 1}}'
        body.do(f"br i1 {more}, label %{loop}, label %{loop}.done, !prof {weights}")
        body.lines[phi] = f"  {counter} = phi i64 [{start}, %{before}], [{counter}.next, %{body.block}]"
        body.label(f"{loop}.done")

    def begin_turn(self, var: Var, counter: str) -> None:
        """A subclass may add code at the start of each turn of a loop."""

    def _assign(self, register: Register, value: Expr) -> None:
        slots = self.expressions.slots
        kind = type_of(register.dtype, register.lanes)
        if register not in slots:
            slots[register] = self.body.fresh("%register")
            self.body.entry.append(f"  {slots[register]} = alloca {kind}")
        name = self.expressions.value(value, register.lanes)
        self.body.do(f"store {kind} {name}, ptr {slots[register]}")

    def _if(self, condition: Expr, inner: list[Statement]) -> None:
        then = self.body.fresh("then")
        after = self.body.fresh("after")
        self.body.do(f"br i1 {self.expressions.value(condition)}, label %{then}, label %{after}")
        self.body.label(then)
        with self.expressions.scope():
            self.block(inner)
        self.body.do(f"br label %{after}")
        self.body.label(after)

    def _store(self, store: Store) -> None:
        pointer = store.pointer
        dtype = memory_type(pointer.dtype)
        if store.value.dtype != pointer.dtype:
            raise TypeError(f"a {store.value.dtype} cannot be stored as {pointer.dtype}")
        value = cast(store.value, dtype)
        parts = [value] if store.stride == 1 else [lane(value, at) for at in range(value.lanes)]
        for at, part in enumerate(parts):
            name = self.expressions.value(part)
            address = self.expressions.address(pointer.base, dtype, pointer.offset + at * store.stride)
            part_type = type_of(dtype, part.lanes)
            if store.active is not None and part.lanes > 1:
                access = self.expressions.masked_access(address, dtype, part.lanes, store.active)
                intrinsic = f"masked.store.{suffix_of(dtype, part.lanes)}.p0"
                self.body.do(self.body.intrinsic(intrinsic, "void", (part_type, name), *access))
                continue
            if store.active is not None:
                is_active = self.expressions.value(store.active > at)
                address = self.body.pure(f"select i1 {is_active}, ptr {address}, ptr {self._unread_slot}")
            self.body.do(f"store {part_type} {name}, ptr {address}, align {dtype.bytes}")

    @cached_property
    def _unread_slot(self) -> str:
        """Where an inactive lane is stored, so that it needs no branch."""
        name = self.body.fresh("%unread")
        self.body.entry.append(f"  {name} = alloca i64")
        return name
