"""Give a kernel symbols of its own, so that its code does not depend on the model around it.

In the graph, a layer's image may be `(n1 + 7) // 8` pixels high. Its kernel only has to know that the height is some
`n0`, and is told the number in each run. So equal layers share one task and one kernel, at any depth of any model.
"""

from collections.abc import Iterable
from math import gcd

from msgspec.structs import replace

from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import (
    Dim,
    Size,
    exact_quotient,
    greatest,
    is_open,
    least,
    nominal,
    range_of,
    surely,
    symbol,
    terms_of,
)
from strop.ir.substitution import has_open_sizes, with_sizes
from strop.ir.tensor import Shape, TensorType

_SMALL = 64  # a kernel is told the range of a size that stays below this, such as a pad that is 0 or 1


def with_own_symbols(variant: Variant, viewed: Iterable[TensorType] = ()) -> tuple[Variant, tuple[Dim, ...]]:
    """Return a variant in symbols of its own, and what each of them stands for.

    `viewed` are the tensors that its operands are views of. Their sizes tell the signs of strides.
    """
    if not has_open_sizes(variant):
        return variant, ()
    symbols = _Symbols([dim for tensor in viewed for dim in tensor.shape if is_open(dim)])
    types = tuple(TensorType(tuple(map(symbols.extent, x.shape)), x.dtype) for x in variant.task.inputs)
    task = Task(with_sizes(variant.task.op, symbols.any_dim), types)
    for outer, own in zip(variant.output.shape, task.output.shape):
        symbols.known.setdefault(outer, own)

    shapes = [x.shape for x in types]
    for operand in variant.inputs[len(types) :]:  # these broadcast to the output
        ends = zip(reversed(operand.shape), reversed(task.output.shape))
        shapes.append(tuple(own if is_open(outer) else outer for outer, own in ends)[::-1])
    inputs = tuple(map(symbols.operand, variant.inputs, shapes))
    output = symbols.operand(variant.output, task.output.shape)
    return Variant(task, inputs, output, variant.steps), tuple(symbols.meanings)


class _Symbols:
    def __init__(self, viewed_sizes: list[Dim]) -> None:
        self._viewed_sizes = viewed_sizes
        self.meanings: list[Dim] = []  # of each of the kernel's symbols, in the graph's
        self.known: dict[Dim, Dim] = {}  # the kernel's formula for each of the graph's

    def _new(self, meaning: Dim) -> Dim:
        self.meanings.append(meaning)
        return symbol(len(self.meanings) - 1)

    def extent(self, dim: Dim) -> Dim:
        """Translate a dim that is never negative when the kernel runs."""
        if not is_open(dim):
            return dim
        if dim not in self.known:
            _, high = range_of(dim)
            self.known[dim] = least(self._new(dim), high) if high < _SMALL else self._new(dim)
        return self.known[dim]

    def any_dim(self, dim: Dim) -> Dim:
        if not is_open(dim) or dim in self.known or surely(dim >= 0):
            return self.extent(dim)
        low, _ = range_of(dim)
        if low > -_SMALL:
            return self.extent(dim - low) + low
        return self.extent(greatest(dim, 0)) - self.extent(greatest(-dim, 0))

    def operand(self, operand: Operand, shape: Shape) -> Operand:
        """Translate the strides, so that the kernel still sees which axes follow each other in memory."""
        strides = list(operand.strides)
        units: dict[Dim, Dim] = {1: 1}  # what the next stride may be a multiple of
        for axis in sorted(range(len(shape)), key=lambda axis: abs(nominal(operand.strides[axis]))):
            outer = operand.strides[axis]
            if isinstance(outer, Size):
                strides[axis] = self._multiple(outer, units)
            if outer != 0:
                units[outer] = strides[axis]
                units[outer * operand.shape[axis]] = strides[axis] * shape[axis]
        return replace(operand, shape=shape, strides=tuple(strides))

    def _multiple(self, stride: Size, units: dict[Dim, Dim]) -> Dim:
        """Return a stride as a multiple of the last unit that divides it."""
        quotients = ((exact_quotient(stride, outer), own) for outer, own in reversed(units.items()))
        quotient, unit = next((quotient, own) for quotient, own in quotients if quotient is not None)
        if not is_open(quotient) or quotient in self.known:
            return unit * self.extent(quotient)
        number = gcd(*terms_of(quotient).values())
        for factor in (number, -number):
            if self._is_never_negative(quotient // factor):
                return unit * factor * self.extent(quotient // factor)
        return unit * number * self.any_dim(quotient // number)

    def _is_never_negative(self, dim: Dim) -> bool:
        """The size of an axis is never negative, even if its formula, such as `512 - n0`, does not show that."""
        for size in self._viewed_sizes:
            if surely(dim >= 0):
                break
            dim = exact_quotient(dim, size // gcd(*terms_of(size).values())) or dim
        return surely(dim >= 0)
