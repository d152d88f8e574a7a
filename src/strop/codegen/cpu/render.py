"""Render a kernel's loop IR as an LLVM module, one function a stage."""

import hashlib

from strop.codegen.cpu.expressions import ExpressionWriter, memory_type
from strop.codegen.cpu.text import Body, elements, type_of
from strop.codegen.module import Module
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import Var, bounds, cast, lane
from strop.ir.loops import Assign, If, Let, Loop, LoopKernel, Prefetch, Stage, Statement, Store, Table
from strop.targets import Target

_PLACEHOLDER = "@stage."
_USUAL_TURNS, _MOST_WEIGHT = 4, 1 << 20


def render_for_processor(kernel: LoopKernel, target: Target) -> Module:
    declarations: dict[str, None] = {}
    tables: dict[Table, str] = {}
    functions = [
        _StageWriter(declarations, tables, target).function(stage, f"{_PLACEHOLDER}{number}")
        for number, stage in enumerate(kernel.stages)
    ]
    width = target.lanes * 32
    attributes = f'nounwind "no-builtins" "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
    parts = [f'target triple = "{target.triple}"', f"; cpu: {target.cpu}"]
    parts += [_table(table, name) for table, name in tables.items()]
    text = "\n".join([*parts, *functions, *declarations, f"attributes #0 = {{ {attributes} }}\n"])
    digest = hashlib.sha256(text.encode()).hexdigest()[:20]
    symbols = tuple(f"strop_{digest}_{number}" for number in range(len(functions)))
    return Module(text.replace(_PLACEHOLDER, f"@strop_{digest}_"), digest, symbols)


def _table(table: Table, name: str) -> str:
    contents = f"[{elements(table.values, table.element)}]" if any(table.values) else "zeroinitializer"
    return f"{name} = private constant [{len(table.values)} x {type_of(table.element)}] {contents}, align 64"


class _StageWriter:
    def __init__(self, declarations: dict[str, None], tables: dict[Table, str], target: Target) -> None:
        self.body = Body(declarations)
        self.expressions = ExpressionWriter(self.body, tables, target)

    def function(self, stage: Stage, name: str) -> str:
        self._repeat(stage.item, "%first", "%end", stage.body, turns=(1, stage.items))
        head = f"define void {name}(ptr %arguments, ptr %private, i64 %first, i64 %end) #0 {{"
        lines = [f"; {stage.items} items", head, *self.body.entry, "  br label %body", "body:", *self.body.lines]
        return "\n".join([*lines, "  ret void", "}"])

    def _block(self, statements: list[Statement]) -> None:
        body, expressions = self.body, self.expressions
        for statement in statements:
            expressions.next_statement()
            match statement:
                case Assign(register, value):
                    kind = type_of(register.dtype, register.lanes)
                    if register not in expressions.slots:
                        expressions.slots[register] = body.fresh("%register")
                        body.entry.append(f"  {expressions.slots[register]} = alloca {kind}")
                    name = expressions.value(value, register.lanes)
                    body.do(f"store {kind} {name}, ptr {expressions.slots[register]}")
                case Let(var, value):
                    name = expressions.value(value)
                    if var.dtype == POINTER:
                        # Hiding how it was computed spares LLVM's loop optimiser most of its time.
                        name = body.pure(f"freeze ptr {name}")
                    expressions.bind(var, name)
                case Store():
                    self._store(statement)
                case Prefetch(pointer):
                    address = ("ptr", expressions.value(pointer.address))
                    read, into_l2, data = ("i32", "0"), ("i32", "2"), ("i32", "1")
                    body.do(body.intrinsic("prefetch.p0", "void", address, read, into_l2, data))
                case Loop(var, start, stop, inner):
                    limits = expressions.value(start), expressions.value(stop)
                    self._repeat(var, *limits, inner, turns=bounds(stop - start))
                case If(condition, inner):
                    then, after = body.fresh("then"), body.fresh("after")
                    body.do(f"br i1 {expressions.value(condition)}, label %{then}, label %{after}")
                    body.label(then)
                    with expressions.scope():
                        self._block(inner)
                    body.do(f"br label %{after}")
                    body.label(after)

    def _repeat(self, var: Var, start: str, stop: str, inner: list[Statement], turns: tuple[int, int]) -> None:
        """`turns` bounds the number of iterations."""
        body = self.body
        loop, counter, before = body.fresh("loop"), body.fresh("%i"), body.block
        if turns[0] < 1:
            body.do(f"br i1 {body.pure(f'icmp slt i64 {start}, {stop}')}, label %{loop}, label %{loop}.done")
        else:
            body.do(f"br label %{loop}")
        body.label(loop)
        phi = len(body.lines)
        body.do("")
        with self.expressions.scope():
            self.expressions.bind(var, counter)
            self._block(inner)
        body.do(f"{counter}.next = add nsw {type_of(INDEX)} {counter}, 1")
        more = body.effect(f"icmp ne i64 {counter}.next, {stop}")
        # Left to guess, LLVM takes the deepest loop for the hottest, and may give it the registers of the real one.
        usual = min(turns[1], _MOST_WEIGHT if turns[0] == turns[1] else _USUAL_TURNS)
        weights = f'!{{!"branch_weights", i32 {max(usual - 1, 1)}, i32 1}}'
        body.do(f"br i1 {more}, label %{loop}, label %{loop}.done, !prof {weights}")
        body.lines[phi] = f"  {counter} = phi i64 [{start}, %{before}], [{counter}.next, %{body.block}]"
        body.label(f"{loop}.done")

    def _store(self, store: Store) -> None:
        pointer, dtype = store.pointer, memory_type(store.pointer.dtype)
        if store.value.dtype != pointer.dtype:
            raise TypeError(f"a {store.value.dtype} cannot be stored as {pointer.dtype}")
        value = cast(store.value, dtype)
        parts = [value] if store.stride == 1 else [lane(value, at) for at in range(value.lanes)]
        for at, part in enumerate(parts):
            name = self.expressions.value(part)
            address = self.expressions.address(pointer.base, dtype, pointer.offset + at * store.stride)
            self.body.do(f"store {type_of(dtype, part.lanes)} {name}, ptr {address}, align {dtype.bytes}")
