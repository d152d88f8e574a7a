"""Which roundings to integers a right kernel may decide the other way, and what then comes of them.

Sums of integers, and plain arithmetic on floats, give the same bits everywhere. A sigmoid or a sum of floats does not,
so a value that it puts next to a tie may round either way.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, product

from strop.ir.expr import Call, Expr
from strop.ir.narrow_numbers import round_to
from strop.ir.rewrite import children, dependencies, rewrite_from_root, walk
from strop.ir.tensor import Read, Tensor

_EXACT_ON_FLOATS = frozenset(
    {"add", "sub", "mul", "div", "sqrt", "floor", "ceil", "round", "cast"}
    | {"neg", "abs", "min", "max", "select", "bounded"}  # these only pick or change signs
)
_NUDGE = 1e-5  # the error of an approximate function, as a share of the range of the integers
_MOST_PATTERNS = 8  # each of which is also tried in reverse


def is_rounding(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.name == "round_to"


def has_roundings(output: Tensor) -> bool:
    return any(is_rounding(node) for x in dependencies(output) if x.body is not None for node in walk(x.body))


class Roundings:
    """The roundings of one definition."""

    def __init__(self, output: Tensor) -> None:
        self._output = output
        self._exact: dict[int, bool] = {}  # by the id of an expression of the definition
        bodies = (tensor.body for tensor in dependencies(output) if tensor.body is not None)
        roundings = (node for body in bodies for node in walk(body) if is_rounding(node))
        self.doubtful = [node for node in roundings if not all(map(self._is_exact, children(node)))]

    def is_exact(self, tensor: Tensor) -> bool:
        """Whether every right kernel gives the same bits, if its roundings so far have gone the same way."""
        if tensor.body is None:
            return type(tensor) is Tensor  # and no scan
        is_float_sum = tensor.dtype.is_float and tensor.reducer in ("sum", "product")
        return not is_float_sum and self._is_exact(tensor.body)

    def _is_exact(self, expr: Expr) -> bool:
        if id(expr) not in self._exact:
            if isinstance(expr, Read):
                is_exact = self.is_exact(expr.tensor)
            elif isinstance(expr, Call) and expr.dtype.is_float and expr.name not in _EXACT_ON_FLOATS:
                is_exact = False
            else:
                is_exact = is_rounding(expr) or all(map(self._is_exact, children(expr)))
            self._exact[id(expr)] = is_exact
        return self._exact[id(expr)]

    def nudged(self) -> Iterator[Tensor]:
        """Yield the definition again for each way to push its doubtful roundings up or down a little."""
        if not self.doubtful:
            return
        for others in islice(product((1, -1), repeat=len(self.doubtful) - 1), _MOST_PATTERNS):
            for way in (1, -1):
                yield self._with_signs({id(node): way * sign for node, sign in zip(self.doubtful, (1, *others))})

    def _with_signs(self, signs: Mapping[int, int]) -> Tensor:
        """Tensors that come before all doubtful roundings stay the same objects, so their values can be reused."""
        changed: dict[Tensor, Tensor] = {}
        done: dict[int, Expr] = {}

        def visit(node: Expr) -> Expr | None:
            if isinstance(node, Read) and node.tensor in changed:
                return changed[node.tensor][node.indices]
            if id(node) in signs and id(node) not in done:
                x, zero = (rewrite_from_root(arg, visit) for arg in children(node))
                done[id(node)] = round_to(x + signs[id(node)] * _NUDGE * (zero.dtype.max - zero.dtype.min), zero)
            return done.get(id(node))

        for tensor in dependencies(self._output):
            if tensor.body is not None and (body := rewrite_from_root(tensor.body, visit)) is not tensor.body:
                changed[tensor] = replace(tensor, body=body)
        return changed[self._output]
