"""Compute open sizes in a host function, with arithmetic that cannot overflow.

Before a formula is computed in integers, each of its products is estimated in float64, and `main` returns `TOO_LARGE`
if the formula could pass `LARGEST_SIZE`. The estimate takes a factor of 0 for 1. So it also bounds every part of the
product, such as the strides that a kernel computes for an empty tensor.
"""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from math import prod

from strop.codegen.cpu.dims import BYTES_CEILING, TOO_LARGE
from strop.ir.dtypes import FLOAT64
from strop.ir.expr import Expr, Index, apply, bounds, cast, clamp, constant, equal, maximum
from strop.ir.host import HostBuilder
from strop.ir.size_code import function_code, size_code
from strop.ir.sizes import LARGEST_SIZE, LARGEST_SYMBOL, Atom, Condition, Dim, Monomial, Size


class SizeWriter:
    """Computes each size once, where it is first asked for. So each branch and loop needs a `scope`."""

    def __init__(self, host: HostBuilder) -> None:
        self._host = host
        self._symbols: dict[int, Expr] = {}
        self._values = ChainMap[Size | Atom, Expr]()
        self._bounds = ChainMap[Monomial, int]()  # that the code so far has made sure of
        self._refused = ChainMap[Expr, None]()  # conditions that it has tested

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what is computed inside the block."""
        outer = self._values, self._bounds, self._refused
        self._values = self._values.new_child()
        self._bounds = self._bounds.new_child()
        self._refused = self._refused.new_child()
        yield
        self._values, self._bounds, self._refused = outer

    def bind(self, symbol: int, size: Expr) -> None:
        """Let a symbol stand for a number that is not negative. One above `LARGEST_SYMBOL` is refused."""
        self.refuse_above(size, LARGEST_SYMBOL)
        self._symbols[symbol] = self._host.let(clamp(size, 0, LARGEST_SYMBOL), "size")

    def bind_greatest(self, symbol: int, dims: Iterable[Dim]) -> None:
        """Let a symbol stand for the greatest of some dims, kept between 0 and `BYTES_CEILING`."""
        greatest = reduce(maximum, map(self.value, dims))
        self._symbols[symbol] = self._host.let(clamp(greatest, 0, BYTES_CEILING), "size")

    def refuse_above(self, value: Expr, most: Index) -> None:
        is_above = value > most
        if is_above not in self._refused:
            self._refused[is_above] = None
            self._host.return_if(is_above, TOO_LARGE)

    def value(self, dim: Dim) -> Expr:
        if not isinstance(dim, Size):
            return constant(dim)
        if dim not in self._values:
            self.bound(dim)
            self._values[dim] = self._host.let(size_code(dim, self._atom), "size")
        return self._values[dim]

    def holds(self, condition: Condition) -> Expr:
        left = self.value(condition.left)
        right = self.value(condition.right)
        if condition.relation == "<=":
            return left <= right
        return equal(left, right) if condition.relation == "==" else equal(left, right) | equal(left, 1)

    def bound(self, dim: Dim) -> None:
        """Refuse the run if any step of a dim could overflow, without computing the dim."""
        if isinstance(dim, Size):
            for monomial, factor in dim.terms.items():
                self._bound_product(monomial, LARGEST_SIZE // (abs(factor) * len(dim.terms)))

    def _bound_product(self, monomial: Monomial, most: int) -> None:
        factors = list(map(self._atom, monomial))
        if monomial not in self._bounds:
            self._bounds[monomial] = prod(max(*map(abs, bounds(factor)), 1) for factor in factors)
        if self._bounds[monomial] > most:
            magnitudes = (maximum(apply("abs", cast(factor, FLOAT64)), 1.0) for factor in factors)
            estimate = reduce(Expr.__mul__, magnitudes, constant(1.0, FLOAT64))
            self._host.return_if(estimate > float(most), TOO_LARGE)
            self._bounds[monomial] = most

    def _atom(self, atom: Atom) -> Expr:
        if atom.name == "symbol":
            number: int = atom.args[0]
            return self._symbols[number]
        if atom not in self._values:
            self._values[atom] = self._host.let(function_code(atom, self.value), "size")
        return self._values[atom]
