"""A tensor expression as canonical data, and back. Data may come from any file, so reading it checks everything.

A stage lists its terms, each of which refers to earlier ones by number; the last is its body. Tensors are
numbered through the inputs and then the stages. A matrix product's one stage:

    axis 0, axis 2, read 0 (0, 1), axis 1, read 1 (1, 3), mul (2, 4)

Version 2 has open sizes. They are stored as text, in symbols of the definition's own, each of which is the size of
an input's axis. So one definition serves inputs of any such sizes, and `ir.substitution` leaves it as it is.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from strop.ir.dtypes import BOOL, FLOAT32, FLOAT64, HALF_DTYPES, INDEX, TENSOR_DTYPES, DType
from strop.ir.expr import (
    UNBOUNDED,
    Call,
    Const,
    Expr,
    Linear,
    Var,
    apply,
    as_dim,
    bounds,
    cast,
    clamp,
    constant,
    limits,
    linear,
    where,
)
from strop.ir.formulas import replace_atoms, symbols_in
from strop.ir.rewrite import children, dependencies, rebuild
from strop.ir.sizes import (
    Atom,
    Condition,
    Dim,
    Relation,
    Size,
    compare,
    equals,
    exact_quotient,
    is_open,
    least,
    maybe,
    sole_atom,
    surely,
)
from strop.ir.tensor import Indices, Read, Reducer, Shape, Tensor, compute, placeholder, reduce
from strop.ops.base import require

Term: TypeAlias = tuple[str | int, ...]
EncodedDim: TypeAlias = int | str  # a number, or the formula of an open size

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


class PaddedRead(Read, frozen=True):
    """`Tensor.padded` of a tensor with open sizes, as it is encoded. The last of its `indices` is the fill.

    It is spelt out when it is decoded, since only then is it known whether the tensor is empty.
    """


class EncodedInput(Struct, frozen=True, forbid_unknown_fields=True):
    shape: tuple[EncodedDim, ...]
    dtype: DType = FLOAT32

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class EncodedTensor(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One computed tensor, which the stored format calls a stage."""

    shape: tuple[EncodedDim, ...]
    terms: tuple[Term, ...]
    reducer: Reducer | None = None
    extents: tuple[EncodedDim, ...] = ()  # of the reduced axes, which are numbered after the others


class Definition(Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True, omit_defaults=True):
    version: Literal[1, 2]
    inputs: tuple[EncodedInput, ...]
    stages: tuple[EncodedTensor, ...]  # the last is the output
    conditions: tuple[tuple[EncodedDim, Relation, EncodedDim], ...] = ()  # that its author requires of open sizes

    def placeholders(self) -> list[Tensor]:
        """Return inputs of the types that it was written for."""
        return [placeholder(list(map(_parsed_dim, x.shape)), x.dtype) for x in self.inputs]


def encode(inputs: Sequence[Tensor], output: Tensor, conditions: Iterable[Condition] = ()) -> Definition:
    """Return the computation of `output` as data. Names are left out, so equal computations give equal data.

    Each open size of the inputs must be a symbol.
    """
    computed = [tensor for tensor in dependencies(output) if tensor not in inputs]
    numbers = {tensor: number for number, tensor in enumerate([*inputs, *computed])}
    return Definition(
        version=2 if any(is_open(size) for x in inputs for size in x.shape) else 1,
        inputs=tuple(EncodedInput(_encode_dims(x.shape), x.dtype) for x in inputs),
        stages=tuple(_encode_stage(stage, numbers) for stage in computed),
        conditions=tuple((_encode_dim(x.left), x.relation, _encode_dim(x.right)) for x in dict.fromkeys(conditions)),
    )


def _encode_dim(dim: Dim) -> EncodedDim:
    return str(dim) if is_open(dim) else dim


def _encode_dims(dims: Iterable[Dim]) -> tuple[EncodedDim, ...]:
    return tuple(map(_encode_dim, dims))


def _parsed_dim(dim: EncodedDim) -> Dim:
    return Size(dim) if isinstance(dim, str) else dim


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
                pairs = [(at, _encode_dim(factor)) for at, (_, factor) in zip(operands, expr.terms)]
                return "linear", _encode_dim(expr.offset), *(entry for pair in pairs for entry in pair)
            case PaddedRead():
                return "padded", tensors[expr.tensor], *operands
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
    extents = _encode_dims(axis.high + 1 for axis in stage.reduced)
    return EncodedTensor(_encode_dims(stage.shape), tuple(terms), stage.reducer, extents)


def decode(definition: Definition, inputs: Sequence[Tensor]) -> Tensor:
    """Undo `encode`. Raise `ValueError` unless every operation is well typed and every read stays in its tensor.

    Where that depends on open sizes, it is left to `require`, which has each run check it.
    """
    _check(bool(inputs), "it needs at least one input")
    symbols = _Symbols(definition, inputs)
    for left, relation, right in definition.conditions:
        holds = compare(symbols.dim(left), relation, symbols.dim(right))
        _check(holds, f"it requires {left} {relation} {right}")
    _check(0 < len(definition.stages) <= _MOST_STAGES, f"it must have 1 to {_MOST_STAGES} stages")
    _check(sum(len(x.terms) for x in definition.stages) <= _MOST_TERMS, "it has too many terms. Write loops as reduce")
    for tensor in inputs:
        _check_shape(tensor.shape, _MOST_ELEMENTS)
        _check(tensor.dtype in TENSOR_DTYPES, f"{tensor.dtype!r} is not a type of tensor")
    tensors = list(inputs)
    for stage in definition.stages:
        tensors.append(_decode_stage(stage, tensors, symbols))
    return tensors[-1]


class _Symbols:
    """What the symbols of a definition stand for, given its inputs."""

    def __init__(self, definition: Definition, inputs: Sequence[Tensor]) -> None:
        self._values: dict[Atom, Dim] = {}
        problem = "these are not the inputs that it was traced for"
        _check(len(inputs) == len(definition.inputs), problem)
        for traced, given in zip(definition.placeholders(), inputs):
            _check(traced.dtype == given.dtype and traced.rank == given.rank, problem)
            for own, size in zip(traced.shape, given.shape):
                atom = sole_atom(own)
                if atom and atom.name == "symbol":
                    own = self._values.setdefault(atom, size)
                else:
                    _check(not is_open(own), f"the size {own} of an input is neither a number nor a symbol")
                _check(equals(size, own), problem)

    def dim(self, encoded: EncodedDim) -> Dim:
        dim = _parsed_dim(encoded)
        _check(symbols_in(dim) <= {atom.args[0] for atom in self._values}, f"no input has the sizes in {dim}")
        return replace_atoms(dim, self._values)


def _check(condition: bool, problem: str) -> None:
    if not maybe(condition):
        raise ValueError(problem)
    require(condition, problem)


def _least_volume(shape: Shape) -> int:
    """Return the product of the extents that are numbers other than 0."""
    return math.prod(size for size in shape if size != 0 and not is_open(size))


def _check_shape(shape: Shape, most: int) -> None:
    problem = f"the extents {list(shape)} are negative, too many or too large"
    _check(len(shape) <= _MOST_AXES and _least_volume(shape) <= most, problem)
    for size in shape:
        _check(size >= 0, problem)


def _decode_stage(stage: EncodedTensor, tensors: Sequence[Tensor], symbols: _Symbols) -> Tensor:
    shape = tuple(map(symbols.dim, stage.shape))
    extents = tuple(map(symbols.dim, stage.extents))
    _check_shape(shape, _MOST_ELEMENTS)
    _check_shape(extents, _MOST_POINTS // _least_volume(shape))
    _check(bool(stage.terms) and (bool(stage.reducer) or not stage.extents), "a stage lacks its body or its reducer")

    def body(i: Indices, r: Indices = ()) -> Expr:
        reader = _TermReader(tensors, i + r, shape + extents, symbols)
        result = [reader.read(term) for term in stage.terms][-1]
        types = set(TENSOR_DTYPES)
        if stage.reducer:
            types.difference_update(HALF_DTYPES)
            if stage.reducer not in ("min", "max"):
                types.remove(BOOL)
        _check(result.dtype in types, f"a {stage.reducer or 'stage'} cannot be of type {result.dtype}. Cast it")
        return result

    return reduce(stage.reducer, shape, extents, body) if stage.reducer else compute(shape, body)


class _TermReader:
    def __init__(self, tensors: Sequence[Tensor], axes: Indices, extents: Shape, symbols: _Symbols) -> None:
        self._tensors = tensors
        self._axes = axes
        self._symbols = symbols
        self._extents = set(extents)
        self._terms: list[tuple[Expr, int, int]] = []  # with its depth, and its size as a tree of indices

    def read(self, term: Term) -> Expr:
        match term:
            case ("const", str(), str()) | ("axis", int()):
                numbers: Term = ()
            case ("linear", _, *pairs) if len(pairs) % 2 == 0:
                numbers = term[2::2]
            case ("read" | "padded", int(), *_) | ("cast", str(), _):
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
            low, high = limits(expr)
            _check(low > -UNBOUNDED // 4, "an index could overflow")
            _check(high < UNBOUNDED // 4, "an index could overflow")
        self._terms.append((expr, depth, size))
        return expr

    def _check_at_most(self, left: Dim, right: Dim, problem: str) -> None:
        """Check that `left <= right`, unless the stage has no elements to compute."""
        if surely(left <= right) or 0 in self._extents:
            return
        others = [extent for extent in self._extents if exact_quotient(left, extent) is None]
        _check(left * math.prod(least(extent, 1) for extent in others) <= right, problem)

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
                offset, *factors = map(self._symbols.dim, term[1::2])
                _check(all(maybe(abs(x) <= LARGEST_INDEX) for x in (offset, *factors)), "an index could overflow")
                return linear(zip(args, factors), offset)
            case "padded":
                source: Tensor = _item(self._tensors, term[1])
                _check(types == [*[INDEX] * source.rank, source.dtype], f"{source.type} cannot be padded with {types}")
                return source.padded(args[:-1], args[-1])
            case "read":
                tensor: Tensor = _item(self._tensors, term[1])
                _check(types == [INDEX] * tensor.rank, f"{tensor.type} is read with indices of types {types}")
                for (low, high), size in zip(map(limits, args), tensor.shape):
                    self._check_at_most(-low, 0, f"a read can leave {tensor.type}")
                    self._check_at_most(high + 1, size, f"a read can leave {tensor.type}")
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
            divisor = as_dim(args[1]) or 0
            self._check_at_most(1, divisor, f"{name} needs a positive constant")
            if surely(divisor < 1):  # in an empty stage
                args = [args[0], constant(1)]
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
