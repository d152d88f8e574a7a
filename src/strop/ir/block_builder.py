"""The statements that kernels and whole functions both have: values, stores, loops and branches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from strop.ir.dtypes import FLOAT32, INDEX, POINTER, DType, DTypeLike
from strop.ir.expr import Const, Expr, Index, Var, as_dim, bounds, constant, limits, split_offset, static, variable
from strop.ir.loops import Assign, If, Let, Loop, Pointer, Prefetch, Register, Statement, Store, Table, mask_length
from strop.ir.sizes import Dim, range_of

_LONGEST_LIMIT = 60  # characters of a formula


def _brief_limits(index: Expr) -> tuple[Dim, Dim]:
    """Return an index's limits, with a number in the place of a long formula.

    A long formula seldom decides a comparison, and each index that is computed from it would get a longer one.
    """
    low, high = limits(index)
    if len(str(low)) > _LONGEST_LIMIT:
        low, _ = range_of(low)
    if len(str(high)) > _LONGEST_LIMIT:
        _, high = range_of(high)
    return low, high


class BlockBuilder:
    """Builds a list of statements: values, stores, loops and branches."""

    def __init__(self) -> None:
        self._body: list[Statement] = []  # where the next statement goes

    @contextmanager
    def _inside(self, body: list[Statement]) -> Iterator[None]:
        """Send statements to the body of a loop or a branch."""
        outer = self._body
        self._body = body
        yield
        self._body = outer

    def append(self, statement: Statement) -> None:
        """Add a statement for which there is no method here."""
        self._body.append(statement)

    # Values

    def let(self, value: Expr, name: str = "t") -> Expr:
        """Evaluate `value` at this place in the code, and return a name for the result.

        Without `let`, each use evaluates the expression again. A later use then sees any store or assignment in
        between.
        """
        if isinstance(value, Const | Var) or as_dim(value) is not None:
            return value
        if value.dtype == INDEX:
            var = Var(INDEX, value.lanes, name, *_brief_limits(value))
        else:
            var = Var(value.dtype, value.lanes, name)
        self._body.append(Let(var, value))
        return var

    def let_within(self, index: Expr, extent: Dim, name: str = "t") -> Expr:
        """Like `let`, for an index that is sure to lie in `range(extent)`. Dividing it is then cheaper."""
        var = variable(name, extent)
        self._body.append(Let(var, index))
        return var

    def pin(self, pointer: Pointer, name: str = "p") -> Pointer:
        """Compute an address at this place in the code, so that the loops that use it need not.

        The constant part of the offset is left out, so `x + i` and `x + i + 8` share one register.
        """
        varying, displacement = split_offset(pointer.offset)
        address = Pointer(pointer.base, pointer.dtype, varying).address
        return Pointer(self.let(address, name), pointer.dtype, constant(displacement))

    def lookup(self, values: Sequence[int], position: Index, name: str) -> Expr:
        """Return `values[position]`, for a position that is known only at run time."""
        if len(set(values)) == 1:
            return constant(values[0])
        var = Var(INDEX, 1, name, min(values), max(values))
        table = Pointer(Table(POINTER, 1, INDEX, tuple(values)), INDEX)
        self._body.append(Let(var, (table + position).load()))
        return var

    def register(self, initial: Expr, name: str = "acc") -> Register:
        """Return a new value that `assign` can change, such as a running sum."""
        register = Register(initial.dtype, initial.lanes, name)
        self.assign(register, initial)
        return register

    def assign(self, register: Register, value: Expr) -> None:
        self._body.append(Assign(register, value))

    # Memory

    def store(self, pointer: Pointer, value: Expr, stride: Dim = 1, active: Index | None = None) -> None:
        """Write lane `i` of `value` at `pointer + i * stride`. Given `active`, write only that many lanes."""
        self._body.append(Store(pointer, value, stride, mask_length(active, value.lanes)))

    def prefetch(self, pointer: Pointer, soon: bool = False) -> None:
        """Ask the processor to fetch a cache line that will be read later. Any address is harmless.

        The line goes into the second-level cache. With `soon`, it goes into the first-level cache.
        """
        self._body.append(Prefetch(pointer, soon))

    def zeros(self, size: int, dtype: DTypeLike = FLOAT32) -> Pointer:
        """Return read-only memory that holds `size` zeros."""
        dtype = DType.of(dtype)
        return Pointer(Table(POINTER, 1, dtype, (0.0,) * size), dtype)

    # Loops and branches

    def loop(self, stop: Index, start: Index = 0, name: str = "i", may_be_long: bool = False) -> Iterator[Expr]:
        """Loop from `start` up to `stop`, as in `for i in k.loop(n):`.

        If the loop is known to have one turn, only its body is written. If it is known to have none, nothing is
        written.

        Set `may_be_long` if the data can make the loop take seconds. A run can then be stopped inside it.
        """
        start = constant(start)
        stop = constant(stop)
        count = stop - start
        if static(count) == 1:
            yield start
            return
        _, most_turns = bounds(count)
        if most_turns <= 0:
            return
        lowest_start, _ = limits(start)
        _, highest_stop = limits(stop)
        loop = Loop(Var(INDEX, 1, name, lowest_start, highest_stop - 1), start, stop, [], may_be_long)
        self._body.append(loop)
        with self._inside(loop.body):
            yield loop.var

    def grid(self, extents: Sequence[Index], name: str = "i") -> Iterator[tuple[Expr, ...]]:
        """Nest one loop for each extent, with the first outermost."""
        if not extents:
            yield ()
            return
        for outer in self.loop(extents[0], name=name):
            for inner in self.grid(extents[1:], name):
                yield (outer, *inner)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """Run the block only if `condition` holds. A condition that is already known leaves no branch."""
        body: list[Statement]
        if isinstance(condition, Const):
            body = self._body if condition.value else []
        else:
            body = []
            self._body.append(If(condition, body))
        with self._inside(body):
            yield
