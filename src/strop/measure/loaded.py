"""Single kernels, loaded into the worker and called through the same pool as a model's."""

from collections.abc import Iterable

from strop.codegen.pool import pool_object
from strop.compiler.build import BuiltKernel
from strop.runtime.native import CallTable, Library, Pool
from strop.runtime.program import Call
from strop.targets import Target

_MOST_ARGUMENTS = 512
_pools: dict[tuple[Target, int], tuple[Pool, int]] = {}


def pool_for(target: Target, threads: int, private_bytes: int) -> Pool:
    if _pools.get((target, threads), (None, -1))[1] < private_bytes:
        library = Library([pool_object(target)], Pool.symbols)
        _pools[target, threads] = (Pool(library, threads, 2 * private_bytes, _MOST_ARGUMENTS), 2 * private_bytes)
    return _pools[target, threads][0]


class LoadedKernel:
    def __init__(self, built: BuiltKernel) -> None:
        self.built = built
        self._library = Library([built.code], [symbol for symbol, _ in built.stages])

    def table(self, calls: Iterable[tuple[tuple[int, int], ...]]) -> CallTable:
        """A program that calls the kernel once with each list of arguments."""
        return CallTable([Call("", (), "", "", self.built.stages, arguments) for arguments in calls], self._library)
