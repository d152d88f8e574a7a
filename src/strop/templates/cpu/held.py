"""Let a thread keep what one work item has prepared in private scratch, for its later items of the same stage."""

from collections.abc import Iterator
from contextlib import contextmanager

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import INDEX
from strop.ir.expr import FALSE, TRUE, Expr, constant, equal


class Held:
    """The number of what the scratch holds, such as a block of rows or a panel."""

    def __init__(self, k: KernelBuilder) -> None:
        self._k = k
        self._number = k.scratch("held", 1, "private", INDEX)

    def begin_item(self) -> None:
        """Call this in every item if some never ask what is held. A thread's first finds whatever was left there."""
        with self._k.when(self._k.is_first_item()):
            self._k.store(self._number, constant(-1))

    @contextmanager
    def unless_it_is(self, wanted: Expr) -> Iterator[None]:
        """Enclose the code that prepares number `wanted`. It runs only if the thread holds another, or none."""
        k = self._k
        with k.when(k.is_first_item()):
            k.store(self._number, wanted - 1)
        with self.if_changed(wanted):
            yield

    @contextmanager
    def if_changed(self, wanted: Expr) -> Iterator[None]:
        """Like `unless_it_is`, for an item that asks several times. It must have called `begin_item`."""
        with self._k.when(~equal(self._number.load(), wanted)):
            self._k.store(self._number, wanted)
            yield

    def changes_to(self, wanted: Expr) -> Expr:
        """Return whether the thread has to prepare number `wanted` now."""
        is_new = self._k.register(FALSE, "is_new")
        with self.unless_it_is(wanted):
            self._k.assign(is_new, TRUE)
        return self._k.let(is_new, "is_new")
