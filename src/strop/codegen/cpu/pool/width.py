"""How many threads take part in a stage.

The pool decides that at each launch, since only then are both the run's sizes and the number of threads known.
"""

from strop.codegen.cpu.systems import SystemBuilder
from strop.ir.dtypes import INDEX
from strop.ir.expr import Expr, equal, minimum, where
from strop.ir.functions import routine
from strop.ir.host import BY_CYCLES, UNKNOWN_CYCLES
from strop.templates import fitted
from strop.templates.cost import FEW_THREADS

# The pool's code depends on these, though they lie outside its source.
BARRIER_CYCLES = int(fitted.BARRIER), int(fitted.WIDE_BARRIER), int(fitted.BARRIER_THREAD)


@routine(INDEX, INDEX, INDEX, returns=INDEX)
def allowed_threads(f: SystemBuilder, pool_threads: Expr, cycles: Expr, threads: Expr) -> None:
    """Return how many of the pool's threads a launch may use. Where its cycles decide, this is `cost.best_threads`."""
    few_cycles, wide_cycles, thread_cycles = BARRIER_CYCLES
    f.return_if(~equal(threads, BY_CYCLES), minimum(threads, pool_threads))
    f.return_if(equal(cycles, UNKNOWN_CYCLES), pool_threads)
    best = f.register(pool_threads)
    with f.forever():
        f.break_if((best <= FEW_THREADS) | (2 * cycles >= thread_cycles * best * best))
        f.assign(best, (best + 1) / 2)
    barrier = where(pool_threads <= FEW_THREADS, few_cycles, wide_cycles + best * thread_cycles)
    f.return_(where(cycles * (best - 1) > barrier * best, best, 1))
