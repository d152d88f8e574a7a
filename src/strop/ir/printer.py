"""The loop IR as pseudo-code, for people."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from strop.ir.expr import Call, Const, Expr, Linear, Var, static
from strop.ir.loops import (
    Address,
    Assign,
    Barrier,
    Buffer,
    If,
    Let,
    Load,
    Loop,
    LoopKernel,
    MatrixStatement,
    Pointer,
    Prefetch,
    Register,
    Statement,
    Store,
    Table,
)
from strop.ir.matrices import MatrixDot, MatrixLoad, MatrixSetUp, MatrixStore, MatrixZero
from strop.ir.sizes import Dim, terms_of

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "lt": "<", "le": "<="}
_INFIX |= {"eq": "==", "ne": "!=", "and": "and", "or": "or"}
_LONGEST_LINE = 110


def pseudo_code(kernel: LoopKernel, longest_run: int | None = None) -> str:
    """Return a kernel as text. Given `longest_run`, long lines and longer runs of unrolled statements are cut."""
    lines = []
    for stage in kernel.stages:
        printer = _Printer(longest_run)
        rounds = "" if stage.rounds == 1 else f"  # in each of {stage.rounds} rounds"
        lines.append(f"parallel for {printer.name(stage.item)} in range({stage.items}):{rounds}")
        if stage.thread is not None:
            lines.append(f"  together for {printer.name(stage.thread)} in range({stage.group_size}):")
        lines += printer.block(stage.body, "  " if stage.thread is None else "    ")
    if longest_run:
        lines = [line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..." for line in lines]
    return "\n".join(lines)


def _factor(factor: Dim) -> str:
    return f"({factor})" if len(terms_of(factor)) > 1 else str(factor)


class _Printer:
    def __init__(self, longest_run: int | None) -> None:
        self.longest_run = longest_run
        self.names: dict[Expr, str] = {}
        self.counts: Counter[str] = Counter()

    def name(self, var: Var | Register) -> str:
        if var not in self.names:
            self.names[var] = f"{var.name}{self.counts[var.name] or ''}"
            self.counts[var.name] += 1
        return self.names[var]

    def block(self, statements: Sequence[Statement], indent: str) -> Iterator[str]:
        for is_nested, same in groupby(statements, lambda statement: isinstance(statement, Loop | If)):
            run = list(same)
            limit = self.longest_run
            has_loop = is_nested and any(isinstance(statement, Loop) for statement in run)
            if limit and len(run) > limit + 1 and not has_loop:
                for statement in run[: limit - 1]:
                    yield from self.statement(statement, indent)
                yield f"{indent}... {len(run) - limit} more"
                run = run[-1:]
            for statement in run:
                yield from self.statement(statement, indent)

    def statement(self, statement: Statement, indent: str) -> Iterator[str]:
        match statement:
            case Let(target, value) | Assign(target, value):
                yield f"{indent}{self.name(target)} = {self.expr(value)}"
            case Store(pointer, value, stride, active):
                yield f"{indent}{self.elements(pointer, value.lanes, stride, active)} = {self.expr(value)}"
            case Prefetch(pointer):
                yield f"{indent}prefetch({self.elements(pointer)})"
            case MatrixStatement():
                yield indent + self.matrix_statement(statement)
            case Barrier():
                yield f"{indent}barrier()"
            case Loop(var, start, stop, body):
                limits = self.expr(stop) if static(start) == 0 else f"{self.expr(start)}, {self.expr(stop)}"
                yield f"{indent}for {self.name(var)} in range({limits}):"
                yield from self.block(body, indent + "  ")
            case If(condition, body):
                yield f"{indent}if {self.expr(condition)}:"
                yield from self.block(body, indent + "  ")

    def matrix_statement(self, statement: MatrixStatement) -> str:
        match statement:
            case MatrixSetUp(registers):
                return f"set_up_matrices({', '.join(f'{x.shape.rows}x{x.shape.columns}' for x in registers)})"
            case MatrixZero(register):
                return f"{register} = 0"
            case MatrixLoad(register, pointer, stride):
                return f"{register} = rows({self.elements(pointer)}, {self.expr(stride)})"
            case MatrixStore(register, pointer, stride):
                return f"rows({self.elements(pointer)}, {self.expr(stride)}) = {register}"
            case MatrixDot(sums, left, right):
                return f"{sums} += {left} @ {right}"
        return "release_matrices()"

    def elements(self, pointer: Pointer, lanes: int = 1, stride: object = 1, active: Expr | None = None) -> str:
        """Such as `x[i]` for one element, or `x[i :+8 by 2]` for every second one of sixteen."""
        position = self.expr(pointer.offset)
        if lanes > 1:
            position += f" :+{lanes}"
            if str(stride) != "1":
                position += f" by {stride}"
        if active is not None:
            position += f", first {self.expr(active)}"
        return f"{self.expr(pointer.base)}[{position}]"

    def operand(self, expr: Expr) -> str:
        is_compound = isinstance(expr, Linear) or (isinstance(expr, Call) and expr.name in _INFIX)
        return f"({self.expr(expr)})" if is_compound else self.expr(expr)

    def expr(self, expr: Expr) -> str:
        match expr:
            case Const():
                return f"{expr.value:g}" if isinstance(expr.value, float) else str(expr.value)
            case Var() | Register():
                return self.name(expr)
            case Buffer():
                return expr.name
            case Table():
                return str(list(expr.values)) if any(expr.values) else "zeros"
            case Address():
                return "&" + self.elements(Pointer(expr.base, expr.element, expr.offset))
            case Load():
                start = Pointer(expr.base, expr.dtype, expr.offset)
                return self.elements(start, expr.lanes, self.expr(expr.stride), expr.active)
            case Linear():
                return self.sum(expr)
        assert isinstance(expr, Call)
        return self.call(expr)

    def sum(self, index: Linear) -> str:
        terms = [
            self.operand(atom) if factor == 1 else f"{_factor(factor)}*{self.operand(atom)}"
            for atom, factor in index.terms
        ]
        if index.offset or not terms:
            terms.append(str(index.offset))
        return " + ".join(terms).replace("+ -", "- ").replace(" 1*", " ")

    def call(self, call: Call) -> str:
        if call.name in _INFIX:
            return f" {_INFIX[call.name]} ".join(map(self.operand, call.args))
        spellings = {"resize": f"vector{call.lanes}", "iota": f"iota{call.lanes}", "cast": call.dtype}
        name = spellings.get(call.name, call.name)
        return f"{name}({', '.join(map(self.expr, call.args))})"
