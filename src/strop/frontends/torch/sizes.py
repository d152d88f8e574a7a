"""An exported program's ranges and guards, as limits on the sizes of its inputs."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils._sympy.printers import PythonPrinter

from strop.errors import warn_while_compiling
from strop.frontends.size_limits import SizeLimits
from strop.frontends.torch.names import input_names
from strop.graph.open_sizes import OpenAxis, OpenSizes, Requirement
from strop.ir.formulas import symbols_in
from strop.ir.sizes import LARGEST_SYMBOL, Condition, Dim, equals, greatest, indicator, least, symbol

ASSUMED_LEAST = 2  # PyTorch gives open sizes this lower bound by default, and does not hold runs to it
_SIZE_IN_GUARD = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")  # as in L['pair'][0].size()[1]
_ARITHMETIC: dict[type, Callable[[Any, Any], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Dim, Dim], bool]] = {
    ast.Eq: equals,
    ast.NotEq: lambda left, right: abs(left - right) >= 1,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_EXTREMES = {"min": least, "max": greatest}


class Assumptions(NamedTuple):
    """What a graph needs of its sizes, in PyTorch's symbols."""

    least: Mapping[sympy.Symbol, int]
    guards: Sequence[sympy.Expr]


def traced_inputs(program: ExportedProgram) -> list[Any]:
    """Return the stand-ins with which the program was traced, one for each input of the model."""
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    return [values[spec.arg.name] for spec in specs if not isinstance(spec.arg, ConstantArgument)]


class _Axes:
    """The open axes of a program's inputs. Axis `n` has Strop's symbol `n`, and a formula in PyTorch's symbols."""

    def __init__(self, program: ExportedProgram, names: Sequence[str]) -> None:
        self.axes: list[OpenAxis] = []
        self.formulas: list[sympy.Expr] = []
        self.traced_at: list[Any] = []  # the sizes of the example
        self.shapes: list[list[Dim]] = []
        self.dims: dict[str, Dim] = {}  # PyTorch's symbols by their names, in Strop's symbols
        self.relations: list[bool] = []  # between the axes
        self.others: list[sympy.Expr] = []  # relations of other forms
        self.guards: list[sympy.Expr] = []  # all that have been noted in this process
        for name, value in zip(names, traced_inputs(program)):
            sizes = value.shape if isinstance(value, torch.Tensor) else ()
            self.shapes.append([self._dim(OpenAxis(name, axis), size) for axis, size in enumerate(sizes)])
        self._relate()

    def _dim(self, axis: OpenAxis, size: int | torch.SymInt) -> Dim:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return int(size)
        self.guards = [guard.expr for guard in size.node.shape_env.guards]
        self.axes.append(axis)
        self.traced_at.append(size.node.hint)
        self.formulas.append(size.node.expr)
        return symbol(len(self.axes) - 1)

    def _relate(self) -> None:
        """Formulas are like `s0` or `2 * s0 + 1`. The first with a symbol gives its value, and others must agree."""
        for number, formula in sorted(enumerate(self.formulas), key=lambda entry: not entry[1].is_Symbol):
            offset, term = formula.as_coeff_Add()
            factor, root = term.as_coeff_Mul()
            if not (root.is_Symbol and factor.is_Integer and factor > 0):
                self.others.append(sympy.Eq(sympy.Symbol(f"axis{number}"), formula, evaluate=False))
                self.dims[f"axis{number}"] = symbol(number)
            elif root.name in self.dims:
                self.relations.append(equals(symbol(number), int(factor) * self.dims[root.name] + int(offset)))
            else:
                self.dims[root.name] = (symbol(number) - int(offset)) // int(factor)
                self.relations.append(equals((symbol(number) - int(offset)) % int(factor), 0))

    def in_python(self, guards: Iterable[sympy.Expr]) -> list[str]:
        """Return the guards that concern only the inputs, and the relations that have the form of guards."""
        on_inputs = [guard for guard in guards if all(x.name in self.dims for x in guard.free_symbols)]
        return [PythonPrinter().doprint(guard) for guard in (*self.others, *on_inputs)]

    def requiring(self, conditions: Sequence[object]) -> OpenSizes:
        undecided = dict.fromkeys(condition for condition in conditions if isinstance(condition, Condition))
        return OpenSizes(tuple(self.axes), tuple(Requirement(condition, "the model") for condition in undecided))


def equal_axes(program: ExportedProgram, names: Sequence[str]) -> SizeLimits:
    """`names` are those of the model's inputs."""
    axes = _Axes(program, names)
    return SizeLimits(axes.requiring(axes.relations))


def limits_of(program: ExportedProgram, names: Sequence[str], known: Assumptions | None = None) -> SizeLimits:
    """Return what a run must check, by default all that PyTorch would, and the ranges that have an upper end."""
    axes = _Axes(program, names)
    if known is not None:
        guards = axes.in_python(known.guards)
    else:
        # Decomposing adds guards to the stored ones. It asks whether a size is 0 or 1 only to find strides.
        noted = [guard for guard in axes.guards if not (isinstance(guard, sympy.Ne) and guard.rhs in (0, 1))]
        guards = [*program._guards_code, *axes.in_python(noted)]

    conditions = list(axes.relations)
    ranges: dict[str, tuple[int, int]] = {}
    for root, bounds in program.range_constraints.items():
        size = axes.dims.get(str(root))
        if size is None:  # it is a formula in others, or data decides it
            continue
        low = int(bounds.lower) if bounds.lower > ASSUMED_LEAST else 0
        low = max(low, known.least.get(root, 0)) if known else low
        conditions.append(size >= low)
        if bounds.upper < LARGEST_SYMBOL:
            conditions.append(size <= int(bounds.upper))
            own = (axis.label for axis, formula in zip(axes.axes, axes.formulas) if formula == root)
            ranges |= dict.fromkeys(own, (max(low, 1), int(bounds.upper)))

    shapes = dict(zip(input_names(program), axes.shapes))
    if axes.axes:
        for guard in guards:
            conditions += _conditions_of(guard, axes, shapes)
    return SizeLimits(axes.requiring(conditions), ranges)


def _conditions_of(guard: str, axes: _Axes, shapes: dict[str, list[Dim]]) -> list[bool]:
    """A guard is Python, such as `(L['x'].size()[0] % 2) == 0` or `s0 % 2 == 0`. It is parsed, and never run.

    If it is more than arithmetic on whole numbers, it is known to hold only at the sizes that were traced.
    """
    dims = dict(axes.dims)

    def variable(found: re.Match[str]) -> str:
        name = f"size{len(dims)}"
        dims[name] = _shape_at(re.findall(r"\w+", found[1]), shapes)[int(found[2])]
        return name

    mentioned: set[int] = set()
    with suppress(LookupError, SyntaxError, TypeError):
        text = _SIZE_IN_GUARD.sub(variable, guard)
        mentioned = {number for word in re.findall(r"\w+", text) for number in symbols_in(dims.get(word, 0))}
        return [_parsed(text, dims)]
    if not mentioned or None in axes.traced_at:
        warn_while_compiling(f"the model was exported for inputs with {guard}, which runs do not check.")
        return []
    return [equals(symbol(number), axes.traced_at[number]) for number in sorted(mentioned)]


def _parsed(guard: str, dims: Mapping[str, Dim]) -> bool:
    def condition(node: ast.expr) -> bool:
        match node:
            case ast.Compare(left, [comparison], [right]):
                return _COMPARISONS[type(comparison)](number(left), number(right))
            case ast.BoolOp(ast.And(), parts):
                return reduce(least, map(indicator, map(condition, parts))) >= 1
            case ast.BoolOp(ast.Or(), parts):
                return reduce(greatest, map(indicator, map(condition, parts))) >= 1
            case ast.UnaryOp(ast.Not(), operand):
                return indicator(condition(operand)) <= 0
            case ast.Constant(bool(value)):
                return value
        raise SyntaxError

    def number(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name):
                return dims[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -number(operand)
            case ast.BinOp(left, function, right):
                return _ARITHMETIC[type(function)](number(left), number(right))
            case ast.Call(ast.Name(name), arguments):
                return reduce(_EXTREMES[name], map(number, arguments))
        raise SyntaxError

    return condition(ast.parse(guard, mode="eval").body)


def _shape_at(path: Sequence[str], shapes: dict[str, list[Dim]]) -> list[Dim]:
    if path[0] == "flat_args":  # as strict export writes it
        return list(shapes.values())[int(path[1])]
    whole = "_".join(path)
    return shapes[whole] if whole in shapes else shapes["_".join(path[1:])]  # a member of **kwargs
