"""What a worker does for one candidate. Each function is one request."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cachetools import LRUCache, cached

from strop.codegen.back_ends import back_end_of
from strop.codegen.guarded import Guarded
from strop.compiler.build import BuiltKernel, Rendered
from strop.graph.task import Variant
from strop.ir.loops import Packing
from strop.measure.machines.loaded import machine
from strop.measure.work.oracle import Oracle, oracles_of
from strop.measure.work.stopwatch import Timer, calls_of, time_together
from strop.system.host import usable_memory
from strop.templates import Schedule, Workload

_TOLERANCE = 10  # times the error that the algorithm usually has
_LEAST_TOLERANCE = 2e-5
_ORACLE_BYTES = min(usable_memory() // 16, 2 << 30)
_PACKED_BYTES = min(usable_memory() // 32, 256 << 20)


def _cached_size(draws: list[Oracle]) -> int:
    """Oracles that are too large for the cache still have to be kept, and then fill it alone."""
    return min(sum(oracle.nbytes for oracle in draws), _ORACLE_BYTES)


_oracles: LRUCache[Variant, list[Oracle]] = LRUCache(_ORACLE_BYTES, _cached_size)


@dataclass(frozen=True)
class KernelVerdict:
    error: float
    fault: str  # empty if the output was right


@dataclass(frozen=True)
class Duplicate:
    """A schedule that was not compiled, because its code has had a trial."""

    digest: str


def build_if_new(workload: Workload, schedule: Schedule, known: Collection[str]) -> BuiltKernel | Duplicate:
    """Build a kernel, unless its digest is among `known`."""
    rendered = Rendered(schedule.lower(workload.variant, workload.target), workload.target)
    return Duplicate(rendered.digest) if rendered.digest in known else rendered.build()


def load_kernel(workload: Workload, built: BuiltKernel) -> None:
    """This and `warm_up` are requests of their own, so that a slow driver is not taken for a kernel that hangs."""
    back_end_of(workload.target).runner.load(built)


def warm_up(workload: Workload, built: BuiltKernel) -> None:
    back_end_of(workload.target).runner.warm_up(calls_of(workload, built, 1))


def consult_oracle(variant: Variant) -> None:
    """Evaluate the definition, unless that has been done. No candidate is to blame if this request fails."""
    _oracles[variant] = _oracles.get(variant) or oracles_of(variant)


def _packed_size(weights: Guarded) -> int:
    """Small weights count as larger, which bounds their number. Those too large for the cache fill it alone."""
    return min(max(weights.bytes.size, _PACKED_BYTES // 64), _PACKED_BYTES)


@cached(LRUCache(_PACKED_BYTES, _packed_size))  # Winograd's packing takes as long as a build
def _packed(variant: Variant, draw: int, position: int, packing: Packing) -> Guarded:
    return Guarded.holding(packing(_oracles[variant][draw].inputs[position].read()))


def forget_oracles() -> None:
    _oracles.clear()
    _packed.cache_clear()


def verify(workload: Workload, schedule: Schedule, built: BuiltKernel) -> KernelVerdict:
    """Return the first fault on any draw of inputs, or else the largest error."""
    error = 0.0
    for draw in range(len(_oracles[workload.variant])):
        verdict = _verify_draw(workload, schedule, built, draw)
        if verdict.fault:
            return verdict
        error = max(error, verdict.error)
    return KernelVerdict(error, "")


def _verify_draw(workload: Workload, schedule: Schedule, built: BuiltKernel, draw: int) -> KernelVerdict:
    oracle = _oracles[workload.variant][draw]
    packed = {at: _packed(workload.variant, draw, at, packing) for at, packing in built.packings.items()}
    inputs = [packed.get(at, buffer) for at, buffer in enumerate(oracle.inputs)]
    is_overrun = machine().run_guarded(workload.target, workload.threads, built, inputs, oracle.output)
    error, fault = oracle.judge(max(_TOLERANCE * schedule.error(workload), _LEAST_TOLERANCE))
    if is_overrun:
        fault = f"it wrote outside its {back_end_of(workload.target).watched_memory}"
    return KernelVerdict(error, fault)


def time_kernels(workload: Workload, kernels: Sequence[BuiltKernel], timer: Timer) -> list[float]:
    return time_together(workload, kernels, timer)
