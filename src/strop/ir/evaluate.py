"""Evaluate tensor expressions with NumPy, one tensor after another.

This is the oracle for generated code and the engine of constant folding. It shares nothing with
the code generator, and it sums floats in double precision.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from strop.ir.dtypes import BOOL, FLOAT64, DType, is_float_dtype
from strop.ir.expr import Call, Const, Expr, Linear, Var, split, static
from strop.ir.loops import Array
from strop.ir.rewrite import dependencies, walk
from strop.ir.tensor import Read, Scan, Tensor, identity

_LARGEST_TEMPORARY = 1 << 23  # elements; larger tensors are evaluated in slices
_ERF_ENTRIES = 2048  # in its table, from one whole number to the next: enough for double precision


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b  # integers round toward zero, and x / 0 is 0


def _cast(value: Array, dtype: DType) -> Array:
    """Integers wrap. A float that an integer type cannot hold becomes its nearest limit, and NaN 0."""
    if not dtype.is_integer or not is_float_dtype(value.dtype):
        return value.astype(dtype.numpy)
    value = value.astype(np.promote_types(value.dtype, np.float32), copy=False)  # which holds the limits' powers of 2
    result = np.where(np.isnan(value), 0, value).astype(dtype.numpy)
    result[value <= float(dtype.min)] = dtype.min
    result[value >= float(dtype.max)] = dtype.max
    return result


def _round_to(value: Array, zero: Array) -> Any:
    limits = np.iinfo(zero.dtype)
    return np.fmin(np.fmax(np.rint(value) + zero, limits.min), limits.max)


def _power(x: Array, y: Array) -> Any:
    # NumPy takes a square root for a single exponent of 0.5, which differs at -0 and at minus infinity.
    return np.power(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), x), y, dtype=np.float64)


@cache
def _erf_table() -> Array:
    return np.array([math.erf(entry / _ERF_ENTRIES) for entry in range(6 * _ERF_ENTRIES + 1)])


def _erf(x: Array) -> Any:
    """The nearest entry of a table, plus the integral from there by the midpoint rule and its first correction."""
    size = np.minimum(np.abs(x, dtype=np.float64), 6)
    entry = np.rint(np.fmax(size, 0) * _ERF_ENTRIES)
    width = size - entry / _ERF_ENTRIES
    square = np.square(size - width / 2)
    integral = width * np.exp(-square) * (1 + width * width * (2 * square - 1) / 12) * (2 / math.sqrt(math.pi))
    return np.copysign(_erf_table()[entry.astype(np.intp)] + integral, x)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "fma": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "min": lambda a, b: np.where(b < a, b, a),
    "max": lambda a, b: np.where(b > a, b, a),
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "round_to": _round_to,
    "bounded": lambda x: x,
    "look_up": lambda value, table: np.frombuffer(table.tobytes(), np.uint8)[value],
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "pow": _power,
    "fmod": np.fmod,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: x * (0.5 + 0.5 * _erf(x * np.sqrt(0.5))),
    "gelu_tanh": lambda x: x * (0.5 + 0.5 * np.tanh(np.sqrt(2 / np.pi) * x * (1 + 0.044715 * x * x))),
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "within": lambda index, extent: (index >= 0) & (index < extent),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,  # by less than the type's width
    "shr": np.right_shift,
    "select": np.where,
}
_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.fmax,
    "min": np.fmin,
    "max_or_nan": np.maximum,
    "min_or_nan": np.minimum,
}


def evaluate(output: Tensor, inputs: Mapping[Tensor, Array]) -> Array:
    """Return the value of `output`, given that of each placeholder."""
    values = dict(inputs)
    with np.errstate(all="ignore"):
        for tensor in dependencies(output, inputs):
            if tensor in values:
                continue
            if isinstance(tensor, Scan):
                values[tensor] = _evaluate_scan(tensor, values)
            else:
                values[tensor] = _evaluate_tensor(tensor, values)
    return values[output]


def _evaluate_scan(scan: Scan, values: Mapping[Tensor, Array]) -> Array:
    states = np.empty(scan.shape, scan.dtype)
    state = evaluate(scan.initial, values)
    for time in range(len(states)):
        state = evaluate(scan.next_state, {**values, scan.previous: state, scan.time: np.array(time)})
        states[time] = state
    return states


def _evaluate_tensor(tensor: Tensor, values: Mapping[Tensor, Array]) -> Array:
    """The tensor's indices are halved again and again, until each part needs little enough memory."""
    assert tensor.body is not None, f"no value was given for {tensor.name}"
    result = np.empty(tensor.shape, tensor.dtype)
    whole = {axis: range(axis.high + 1) for axis in tensor.axes + tensor.reduced}
    is_empty = not all(whole.values())
    if is_empty:
        if tensor.reducer:
            result[...] = _Region({}, values).value(identity(tensor.reducer, tensor.dtype))
        return result
    pending = [whole]
    while pending:
        ranges = pending.pop()
        axis = _axis_to_halve(tensor, ranges)
        if axis is None:
            window = tuple(slice(ranges[var].start, ranges[var].stop) for var in tensor.axes)
            result[window] = _Region(ranges, values).elements(tensor)
        else:
            middle = len(ranges[axis]) // 2
            pending.append(ranges | {axis: ranges[axis][:middle]})
            pending.append(ranges | {axis: ranges[axis][middle:]})
    return result


def _factors(tensor: Tensor) -> tuple[Expr, ...]:
    """Return the two sides of a sum of products, or else the whole body. Products are summed without storing them."""
    body = tensor.body
    assert body is not None
    if tensor.reducer == "sum" and isinstance(body, Call) and body.name == "mul" and body.dtype != BOOL:
        return body.args
    return (body,)


def _exact_type(factors: list[Array], terms: int) -> type[np.generic]:
    """Return the type in which to sum products of integers: float64, which BLAS has, if no sum is too large for it."""
    largest = math.prod(max(int(factor.max()), -int(factor.min())) for factor in factors)
    return np.float64 if largest * terms <= 1 / FLOAT64.epsilon else np.int64


def _axis_to_halve(tensor: Tensor, ranges: Mapping[Var, range]) -> Var | None:
    """If a factor would be too large an array, return its longest axis that is not reduced."""
    for factor in _factors(tensor):
        used = {node for node in walk(factor) if isinstance(node, Var)}
        if math.prod(len(ranges[var]) for var in used) > _LARGEST_TEMPORARY:
            divisible = [var for var in tensor.axes if var in used and len(ranges[var]) > 1]
            return max(reversed(divisible), key=lambda var: len(ranges[var]), default=None)
    return None


class _Region:
    """Evaluates expressions over a range of each variable. Every array has one dimension for each, and broadcasts."""

    def __init__(self, ranges: Mapping[Var, range], values: Mapping[Tensor, Array]) -> None:
        self.ranges = ranges
        self.values = values
        self.dimension: dict[Expr, int] = {var: position for position, var in enumerate(ranges)}
        self.extents = tuple(map(len, ranges.values()))
        self.known: dict[int, Array] = {}  # by the expression's id

    def elements(self, tensor: Tensor) -> Array:
        """Return the part of a computed tensor that lies in the region."""
        factors = [self.value(factor) for factor in _factors(tensor)]
        if tensor.reducer is None:
            return factors[0]
        if len(factors) == 2:
            return self._contract(factors, tensor.rank)
        reduced = tuple(range(tensor.rank, len(self.extents)))
        precise = FLOAT64 if tensor.dtype.is_float else tensor.dtype
        start = self.value(identity(tensor.reducer, tensor.dtype)).item()
        elements = np.broadcast_to(factors[0], self.extents)
        return np.asarray(_REDUCERS[tensor.reducer].reduce(elements, reduced, precise.numpy, initial=start))

    def _contract(self, factors: list[Array], rank: int) -> Array:
        """Sum the product of the factors over all dimensions from `rank` on."""
        operands: list[Any] = []
        used: set[int] = set()
        terms = math.prod(self.extents[rank:])
        is_integer = factors[0].dtype.kind != "f"
        precise = _exact_type(factors, terms) if is_integer else np.float64
        for factor in factors:
            dimensions = [d for d, size in enumerate(factor.shape) if size > 1]
            operands += [factor.squeeze().astype(precise), dimensions]
            used.update(dimensions)
        total = np.einsum(*operands, sorted(d for d in used if d < rank), optimize=True)
        # Along a reduced axis that neither factor uses, the same product is added many times.
        repeats = math.prod(size for d, size in enumerate(self.extents) if d >= rank and d not in used)
        sums = np.reshape(total * repeats, [self.extents[d] if d in used else 1 for d in range(rank)])
        return sums.astype(np.int64).astype(factors[0].dtype) if is_integer else sums  # integers wrap

    def value(self, expr: Expr) -> Array:
        if isinstance(expr, Const):
            return self._typed(expr.value, expr.dtype)
        if id(expr) not in self.known:
            self.known[id(expr)] = self._typed(self._compute(expr), expr.dtype)
        return self.known[id(expr)]

    def _typed(self, value: Any, dtype: DType) -> Array:
        array = np.asarray(value).astype(dtype.numpy, copy=False)
        return array.reshape((1,) * len(self.extents)) if array.ndim == 0 else array

    def _compute(self, expr: Expr) -> Any:
        match expr:
            case Var():
                shape = [-1 if var is expr else 1 for var in self.ranges]
                return np.arange(self.ranges[expr].start, self.ranges[expr].stop).reshape(shape)
            case Linear():
                return sum(self.value(atom) * coefficient for atom, coefficient in expr.terms) + expr.offset
            case Call(name="cast"):
                return _cast(self.value(expr.args[0]), expr.dtype)
            case Call(name="bitcast"):
                return self.value(expr.args[0]).view(expr.dtype.numpy)
            case Call():
                return PRIMITIVES[expr.name](*map(self.value, expr.args))
        assert isinstance(expr, Read)
        return self._read(self.values[expr.tensor], expr)

    def _read(self, array: Array, read: Read) -> Array:
        positions = [self.value(index) for index in read.indices]
        for position, size in zip(positions, array.shape):
            if position.min() < 0 or position.max() >= size:
                raise IndexError(f"a definition reads outside {read.tensor.name}")
        terms = [split(index)[0] for index in read.indices if static(index) is None]
        if not all(isinstance(atom, Var) for part in terms for atom, _ in part):
            return np.asarray(array[tuple(positions)])
        # Indices that are linear in the variables are a strided view, which costs no copy.
        shape = [1] * len(self.extents)
        strides = [0] * len(self.extents)
        for index, stride in zip(read.indices, array.strides):
            for atom, coefficient in split(index)[0]:
                shape[self.dimension[atom]] = self.extents[self.dimension[atom]]
                strides[self.dimension[atom]] += coefficient * stride
        onwards = tuple(slice(position.flat[0], None) for position in positions)
        return as_strided(array[onwards] if onwards else array, shape, strides, writeable=False)
