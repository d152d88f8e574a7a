"""The stage that runs the work items of several sibling kernels, one kernel after the other.

Siblings have the same code and the same number of items. They differ only in their arguments.
"""

from collections.abc import Sequence

from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import Expr, constant, equal, maximum, minimum, where
from strop.ir.functions import Field, FunctionBuilder, Structure, moved, routine
from strop.ir.host import SIBLING_SCRATCH_BYTES
from strop.ir.loops import Pointer


class _Arguments(Structure):
    stage = Field(POINTER)
    items = Field(INDEX)  # of one sibling
    length = Field(INDEX)  # of one sibling's list of arguments
    lists = Field(POINTER, 0)


def sibling_arguments(stage: Expr, items: Expr, lists: Sequence[Sequence[Expr]]) -> list[Expr]:
    """Return the arguments of `run_siblings`, given those of each sibling."""
    return [stage, items, constant(len(lists[0])), *(argument for own in lists for argument in own)]


@routine(POINTER, POINTER, INDEX, INDEX, POINTER, POINTER, INDEX)
def run_siblings(
    f: FunctionBuilder, address: Expr, scratch: Expr, first: Expr, end: Expr, question: Expr, pool: Expr, is_first: Expr
) -> None:
    """A thread that comes to another sibling starts afresh, since its scratch holds what the last one prepared."""
    arguments = _Arguments(address)
    items = f.let(arguments.items.load())
    last_sibling = Pointer(scratch, INDEX)
    with f.when(~equal(is_first, 0)):
        f.store(last_sibling, constant(-1))
    for sibling in f.loop(f.let((end - 1) / items + 1), f.let(first / items)):
        is_new = f.let(where(equal(last_sibling.load(), sibling), 0, 1))
        f.store(last_sibling, sibling)
        own_arguments = arguments.lists + sibling * arguments.length.load()
        own_scratch = moved(scratch, SIBLING_SCRATCH_BYTES)
        own_first = maximum(first - sibling * items, 0)
        own_end = minimum(end - sibling * items, items)
        stage = arguments.stage.load()
        f.call_address(stage, None, own_arguments, own_scratch, own_first, own_end, question, pool, is_new)
