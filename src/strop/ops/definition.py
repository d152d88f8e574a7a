"""A tensor expression as canonical data, and back. Data may come from any file, so reading it checks everything.

A stage lists its terms, each of which refers to earlier ones by number; the last is its body. Tensors are
numbered through the inputs and then the stages. A matrix product's one stage:

    axis 0, axis 2, read 0 (0, 1), axis 1, read 1 (1, 3), mul (2, 4)
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from strop.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, TENSOR_DTYPES, DType
from strop.ir.expr import (
    UNBOUNDED,
    Call,
    Const,
    Expr,
    Linear,
    Var,
    apply,
    bounds,
    cast,
    clamp,
    constant,
    linear,
    rebuild,
    static,
    where,
)
from strop.ir.rewrite import children, dependencies
from strop.ir.tensor import Indices, Read, Reducer, Shape, Tensor, TensorType, compute, reduce

Term: TypeAlias = tuple[str | int, ...]

_MOST_STAGES = 100
_MOST_TERMS = 10_000
_MOST_AXES = 16
_DEEPEST = 150  # the compiler recurses over expressions
_MOST_ELEMENTS = 1 << 34
_MOST_POINTS = 1 << 50
LARGEST_INDEX = 1 << 40  # one that comes from data is held within this, so that no sum of indices overflows

_FLOATS = frozenset({FLOAT32, FLOAT64})
_WHOLE = frozenset(dtype for dtype in TENSOR_DTYPES if dtype.is_integer)
_NUMBERS = _FLOATS | _WHOLE | {INDEX}
_ELEMENTARY = (
    *("sqrt", "floor", "ceil", "round", "exp", "expm1", "log", "log1p", "erf", "gelu", "gelu_tanh", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
# The number of operands, and their possible types.
_PRIMITIVES: dict[str, tuple[int, frozenset[DType]]] = {
    **dict.fromkeys(_ELEMENTARY, (1, _FLOATS)),
    **dict.fromkeys(("pow", "fmod"), (2, _FLOATS)),
    **dict.fromkeys(("add", "sub", "div"), (2, _FLOATS | _WHOLE)),
    **dict.fromkeys(("mul", "min", "max", "lt", "le"), (2, _NUMBERS)),
    **dict.fromkeys(("eq", "ne"), (2, _NUMBERS | {BOOL})),
    **dict.fromkeys(("neg", "abs"), (1, _NUMBERS)),
    **dict.fromkeys(("and", "or", "xor"), (2, _WHOLE | {BOOL})),
    **dict.fromkeys(("floordiv", "mod", "within"), (2, frozenset({INDEX}))),
    "not": (1, _WHOLE | {BOOL}),
    "fma": (3, _FLOATS | _WHOLE),
}


class EncodedTensor(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One computed tensor, which the stored format calls a stage."""

    shape: Shape
    terms: tuple[Term, ...]
    reducer: Reducer | None = None
    extents: Shape = ()  # of the reduced axes, which are numbered after the others


class Definition(Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    version: Literal[1]
    inputs: tuple[TensorType, ...]
    stages: tuple[EncodedTensor, ...]  # the last is the output


def encode(inputs: Sequence[Tensor], output: Tensor) -> Definition:
    """Return the computation of `output` as data. Names are left out, so equal computations give equal data."""
    computed = [tensor for tensor in dependencies(output) if tensor not in inputs]
    numbers = {tensor: number for number, tensor in enumerate([*inputs, *computed])}
    return Definition(1, tuple(x.type for x in inputs), tuple(_encode_stage(stage, numbers) for stage in computed))


def _encode_stage(stage: Tensor, tensors: dict[Tensor, int]) -> EncodedTensor:
    axes = {axis: number for number, axis in enumerate(stage.axes + stage.reduced)}
    terms: dict[Term, int] = {}
    visited: dict[int, int] = {}

    def number(expr: Expr) -> int:
        if id(expr) not in visited:
            visited[id(expr)] = terms.setdefault(term(expr, list(map(number, children(expr)))), len(terms))
        return visited[id(expr)]

    def term(expr: Expr, operands: Sequence[int]) -> Term:
        match expr:
            case Const():  # as text, since JSON has no infinity and 0.0 equals -0.0
                return "const", expr.dtype, repr(float(expr.value)) if expr.dtype.is_float else str(int(expr.value))
            case Var() if expr in axes:
                return "axis", axes[expr]
            case Linear():
                return "linear", expr.offset, *(x for at, (_, by) in zip(operands, expr.terms) for x in (at, by))
            case Read():
                return "read", tensors[expr.tensor], *operands
            case Call() if expr.name == "cast":
                return "cast", expr.dtype, *operands
            case Call():
                return expr.name, *operands
        raise ValueError("a stage uses an index of another stage. Give it an axis of its own for that index")

    _check(stage.body is not None, "it reads a tensor from another call. Use only the function's arguments")
    assert stage.body is not None
    number(stage.body)
    return EncodedTensor(stage.shape, tuple(terms), stage.reducer, tuple(axis.high + 1 for axis in stage.reduced))


def decode(definition: Definition, inputs: Sequence[Tensor]) -> Tensor:
    """Undo `encode`. Raise `ValueError` unless every operation is well typed and every read stays in its tensor."""
    _check(bool(inputs), "it needs at least one input")
    _check(0 < len(definition.stages) <= _MOST_STAGES, f"it must have 1 to {_MOST_STAGES} stages")
    _check(sum(len(x.terms) for x in definition.stages) <= _MOST_TERMS, "it has too many terms. Write loops as reduce")
    for tensor in inputs:
        _check_shape(tensor.shape, _MOST_ELEMENTS)
        _check(tensor.dtype in TENSOR_DTYPES, f"{tensor.dtype!r} is not a type of tensor")
    tensors = list(inputs)
    for stage in definition.stages:
        tensors.append(_decode_stage(stage, tensors))
    return tensors[-1]


def _check(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _check_shape(shape: Shape, most: int) -> None:
    fits = len(shape) <= _MOST_AXES and min(shape, default=0) >= 0 and math.prod(filter(None, shape)) <= most
    _check(fits, f"the extents {list(shape)} are negative, too many or too large")


def _decode_stage(stage: EncodedTensor, tensors: Sequence[Tensor]) -> Tensor:
    _check_shape(stage.shape, _MOST_ELEMENTS)
    _check_shape(stage.extents, _MOST_POINTS // math.prod(filter(None, stage.shape)))
    _check(bool(stage.terms) and (bool(stage.reducer) or not stage.extents), "a stage lacks its body or its reducer")

    def body(i: Indices, r: Indices = ()) -> Expr:
        reader = _TermReader(tensors, i + r, is_empty=0 in stage.shape + stage.extents)
        result = [reader.read(term) for term in stage.terms][-1]
        types = set(TENSOR_DTYPES)
        if stage.reducer:
            types.remove(FLOAT16)
            if stage.reducer not in ("min", "max"):
                types.remove(BOOL)
        _check(result.dtype in types, f"a {stage.reducer or 'stage'} cannot be of type {result.dtype}. Cast it")
        return result

    return reduce(stage.reducer, stage.shape, stage.extents, body) if stage.reducer else compute(stage.shape, body)


class _TermReader:
    def __init__(self, tensors: Sequence[Tensor], axes: Indices, is_empty: bool) -> None:
        self._tensors = tensors
        self._axes = axes
        self._is_empty = is_empty
        self._terms: list[tuple[Expr, int, int]] = []  # with its depth, and its size as a tree of indices

    def read(self, term: Term) -> Expr:
        match term:
            case ("const", str(), str()) | ("axis", int()):
                numbers: Term = ()
            case ("linear", int(), *pairs) if len(pairs) % 2 == 0 and all(type(x) is int for x in pairs):
                numbers = term[2::2]
            case ("read", int(), *_) | ("cast", str(), _):
                numbers = term[2:]
            case (str() as name, *_) if name in _PRIMITIVES or name == "select":
                numbers = term[1:]
            case _:
                raise ValueError(f"{list(term)} is not a term")
        operands = [_item(self._terms, number) for number in numbers]
        depth = 1 + max((depth for _, depth, _ in operands), default=0)
        size = 1 + sum(size for expr, _, size in operands if expr.dtype == INDEX)
        _check(depth <= _DEEPEST and size <= _MOST_TERMS, "an expression is nested too deeply. Write loops as reduce")
        expr = self._expression(term, [expr for expr, _, _ in operands])
        if expr.dtype == INDEX:
            if isinstance(expr, Call) and bounds(expr) == (-UNBOUNDED, UNBOUNDED):
                expr = clamp(expr, -LARGEST_INDEX, LARGEST_INDEX)
            _check(max(map(abs, bounds(expr))) < UNBOUNDED // 4, "an index could overflow")
        self._terms.append((expr, depth, size))
        return expr

    def _expression(self, term: tuple[Any, ...], args: Sequence[Expr]) -> Expr:
        name = term[0]
        types = [arg.dtype for arg in args]
        match name:
            case "const":
                return _constant(*term[1:])
            case "axis":
                return constant(_item(self._axes, term[1]))
            case "linear":
                _check(set(types) <= {INDEX}, "a sum of indices has a term that is no index")
                _check(all(abs(x) <= LARGEST_INDEX for x in term[1:]), "an index could overflow")
                return linear(zip(args, term[3::2]), term[1])
            case "read":
                tensor: Tensor = _item(self._tensors, term[1])
                _check(types == [INDEX] * tensor.rank, f"{tensor.type} is read with indices of types {types}")
                is_inside = all(low >= 0 and high < size for (low, high), size in zip(map(bounds, args), tensor.shape))
                _check(is_inside or self._is_empty, f"a read can leave {tensor.type}")
                return tensor[args]
            case "cast":
                _check(
                    term[1] in (*TENSOR_DTYPES, INDEX),
                    f"there is no type {term[1]!r}. Choose from {', '.join(TENSOR_DTYPES)}",
                )
                return cast(args[0], term[1])
            case "select":
                _check(len(args) == 3 and types == [BOOL, types[1], types[1]], f"where cannot take {types}")
                return where(*args)
        count, allowed = _PRIMITIVES[name]
        _check(len(args) == count and len(set(types)) == 1 and types[0] in allowed, f"{name} cannot take {types}")
        if name in ("floordiv", "mod", "within"):
            _check((static(args[1]) or 0) > 0, f"{name} needs a positive constant")
        call = apply(name, *args)
        assert isinstance(call, Call)
        return rebuild(call, call.args)


def _item(items: Sequence[Any], number: object) -> Any:
    _check(type(number) is int and 0 <= number < len(items), f"there is no earlier term, axis or tensor {number!r}")
    return items[number]  # type: ignore[call-overload]


def _constant(name: str, text: str) -> Expr:
    _check(name in (*TENSOR_DTYPES, INDEX), f"there is no type {name!r}")
    dtype = DType.of(name)
    if dtype.is_float:
        return constant(float(text), dtype)
    _check(dtype.min <= int(text) <= dtype.max, f"{dtype} cannot hold {text}")
    return constant(int(text), dtype)
