"""Render whole functions, such as the host function and the thread pool's, as an LLVM module."""

import re
from collections.abc import Iterable, Sequence

from strop.codegen.cpu.expressions import ExpressionWriter
from strop.codegen.cpu.render import table_definition, unwinding
from strop.codegen.cpu.statements import StatementWriter
from strop.codegen.cpu.text import Body, type_of
from strop.ir.dtypes import POINTER, DType
from strop.ir.expr import Call, Const, Expr, Var
from strop.ir.functions import (
    NULL,
    Atomic,
    Break,
    Continue,
    Forever,
    Function,
    Invoke,
    Return,
    StackMemory,
    Symbol,
    Text,
    Words,
)
from strop.ir.loops import ALIGNMENT, Statement, Table
from strop.targets import Target

_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "seq_cst": "seq_cst"}


def render_functions(functions: Sequence[Function], target: Target) -> str:
    module = _Globals(function.name for function in functions)
    definitions = [_FunctionWriter(module, target).function(function) for function in functions]
    return "\n".join([f'target triple = "{target.triple}"', *definitions, *module.lines(), ""])


class _Globals:
    """The constants that a module's functions use, and the names that they import."""

    def __init__(self, defined: Iterable[str]) -> None:
        self.intrinsics: dict[str, None] = {}
        self.tables: dict[Table, str] = {}
        self._defined = set(defined)
        self._imports: dict[str, str] = {}
        self._constants: dict[str, str] = {}  # each one's name, by its type and contents

    def lines(self) -> list[str]:
        # LLVM must not look into these. It would replace a pointer to large weights, which is read from one, by
        # an offset from the code, which may not reach that far.
        linkage = "internal externally_initialized constant"
        constants = [f"{name} = {linkage} {contents}, align 8" for contents, name in self._constants.items()]
        tables = [table_definition(table, name) for table, name in self.tables.items()]
        return [*constants, *tables, *self._imports.values(), *self.intrinsics]

    def function(self, name: str, result: str, parameters: str) -> str:
        """Return the spelling of a function's name, and import it unless the module defines it."""
        spelling = _global(name)
        if name not in self._defined:
            self._imports[name] = f"declare {result} {spelling}({parameters})"
        return spelling

    def address(self, constant: Symbol | Text | Words) -> str:
        if isinstance(constant, Symbol):
            is_known = constant.name in self._imports
            return _global(constant.name) if is_known else self.function(constant.name, "void", "")
        if isinstance(constant, Text):
            data = constant.value.encode(errors="replace") + b"\0"
            contents = f"[{len(data)} x i8] c{_quoted(data)}"
        else:
            kinds = [type_of(value.dtype) for value in constant.values]
            values = [f"{kind} {self._word(value)}" for kind, value in zip(kinds, constant.values)]
            contents = f"{{{', '.join(kinds)}}} {{{', '.join(values)}}}"
        return self._constants.setdefault(contents, f"@constant{len(self._constants)}")

    def _word(self, value: Expr) -> str:
        if isinstance(value, Symbol | Text | Words):
            return self.address(value)
        assert isinstance(value, Const) and value.dtype.bytes == POINTER.bytes
        return "null" if value == NULL else str(value.value)


def _quoted(data: bytes) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%02X" % found[0][0], data)
    return f'"{escaped.decode()}"'


def _global(name: str) -> str:
    return f"@{_quoted(name.encode())}"


def _result_type(dtype: DType | None) -> str:
    return "void" if dtype is None else type_of(dtype)


class _AddressWriter(ExpressionWriter):
    """Adds what no kernel has: addresses that are constant, and addresses as numbers."""

    def __init__(self, module: _Globals, target: Target) -> None:
        super().__init__(Body(module.intrinsics), module.tables, target)
        self._module = module

    def value(self, expr: Expr, lanes: int = 1) -> str:
        match expr:
            case Const() if expr == NULL:
                return "null"
            case Symbol() | Text() | Words():
                return self._module.address(expr)
            case Call(name="cast", args=(address,)) if address.dtype == POINTER:
                return self.body.pure(f"ptrtoint ptr {self.value(address)} to {type_of(expr.dtype)}")
        return super().value(expr, lanes)


class _FunctionWriter(StatementWriter):
    def __init__(self, module: _Globals, target: Target) -> None:
        super().__init__(_AddressWriter(module, target))
        self._module = module
        self._attributes = unwinding(target)
        self._open_loops: list[str] = []  # the label of each `Forever` around this point

    def function(self, function: Function) -> str:
        for number, parameter in enumerate(function.parameters):
            self.expressions.bind(parameter, f"%parameter{number}")
        parameters = ", ".join(map(self._typed, function.parameters))
        self.block(function.body)
        self.body.do("ret void" if function.result is None else "unreachable")
        linkage = "" if function.is_exported else "internal "
        signature = f"{_result_type(function.result)} {_global(function.name)}({parameters})"
        head = f"define {linkage}{signature} {self._attributes} {{"
        return "\n".join([head, *self.body.entry, "  br label %body", "body:", *self.body.lines, "}"])

    def statement(self, statement: Statement) -> None:
        match statement:
            case Invoke():
                self._invoke(statement)
            case Atomic():
                self._atomic(statement)
            case Forever(inner):
                self._forever(inner)
            case Break():
                self._leave_block(f"br label %{self._open_loops[-1]}.done")
            case Continue():
                self._leave_block(f"br label %{self._open_loops[-1]}")
            case Return(value):
                self._leave_block("ret void" if value is None else f"ret {self._typed(value)}")
            case StackMemory(var, nbytes):
                name = self.body.fresh("%stack")
                self.body.entry.append(f"  {name} = alloca [{nbytes} x i8], align {ALIGNMENT}")
                self.expressions.bind(var, name)
            case _:
                super().statement(statement)

    def _typed(self, value: Expr) -> str:
        return f"{type_of(value.dtype)} {self.expressions.value(value)}"

    def _instruction(self, result: Var | None, instruction: str) -> None:
        if result is None:
            self.body.do(instruction)
        else:
            self.expressions.bind(result, self.body.effect(instruction))

    def _leave_block(self, instruction: str) -> None:
        self.body.do(instruction)
        self.body.label(self.body.fresh("unreached"))

    def _forever(self, inner: list[Statement]) -> None:
        loop = self.body.fresh("forever")
        self.body.do(f"br label %{loop}")
        self.body.label(loop)
        self._open_loops.append(loop)
        with self.expressions.scope():
            self.block(inner)
        self._open_loops.pop()
        self.body.do(f"br label %{loop}")
        self.body.label(f"{loop}.done")

    def _invoke(self, call: Invoke) -> None:
        result = _result_type(None if call.result is None else call.result.dtype)
        kinds = [type_of(argument.dtype) for argument in call.arguments[: call.variadic_from]]
        parameters = ", ".join(kinds if call.variadic_from is None else [*kinds, "..."])
        if isinstance(call.function, Symbol):
            function = self._module.function(call.function.name, result, parameters)
        else:
            function = self.expressions.value(call.function)
        arguments = ", ".join(map(self._typed, call.arguments))
        self._instruction(call.result, f"call {result} ({parameters}) {function}({arguments})")

    def _atomic(self, access: Atomic) -> None:
        dtype = access.pointer.dtype
        address = self._typed(access.pointer.address)
        operands = ", ".join(map(self._typed, access.operands))
        ordering = _ORDERINGS[access.ordering]
        match access.operation:
            case "load":
                instruction = f"load atomic {type_of(dtype)}, {address} {ordering}, align {dtype.bytes}"
            case "store":
                instruction = f"store atomic {operands}, {address} {ordering}, align {dtype.bytes}"
            case "add":
                instruction = f"atomicrmw add {address}, {operands} {ordering}"
            case "exchange":
                instruction = f"atomicrmw xchg {address}, {operands} {ordering}"
            case "compare_exchange":
                pair = self.body.effect(f"cmpxchg {address}, {operands} {ordering} monotonic")
                instruction = f"extractvalue {{{type_of(dtype)}, i1}} {pair}, 0"
        self._instruction(access.result, instruction)
