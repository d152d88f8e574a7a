"""The simulated time of each kernel on many threads, and why it is more than a perfect share of its time on one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from many_cores_pool import simulate
from many_cores_programs import Traffic
from msgspec.structs import astuple

MEMORY_RATE = 100  # bytes a nanosecond, for all threads together
_CACHE_SHARE = 0.5  # of the cores' own caches that counts, since several cores hold copies of the same data

CAUSES = {
    "extra work": "the items take longer in all than on one thread, from another schedule or from colder caches",
    "serial": "a stage runs on one thread",
    "few items": "a stage has items for only some of the threads, or is too short to be given to all",
    "uneven": "threads wait for the busiest one",
    "barriers": "starting and ending stages, with claiming and stealing items",
    "memory": "the threads together need more than memory delivers",
}


class Stage(NamedTuple):
    kernel: int
    threads: int  # that it may use
    item_times: Sequence[float]
    cycles: int = 0  # as its launch estimates them
    siblings: int = 0  # the later kernels that it runs too


@dataclass
class KernelTime:
    """In nanoseconds."""

    ideal: float = 0  # its time on one thread, over the thread count
    work: float = 0  # of all its items
    lost: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))
    more_memory: float = 0  # that would also be lost if every byte of every activation went through memory
    stages: list[Stage] = field(default_factory=list)

    @property
    def time(self) -> float:
        return self.ideal + sum(self.lost.values())

    def share(self, kernels: int) -> "KernelTime":
        """Return the part of each of so many kernels that have run in one launch."""
        lost = {cause: time / kernels for cause, time in self.lost.items()}
        return KernelTime(self.ideal / kernels, self.work / kernels, lost, self.more_memory / kernels, self.stages)


def kernel_times(
    stages: Sequence[Stage], traffic: Sequence[Traffic], threads: int, own_cache_bytes: int
) -> list[KernelTime]:
    """Simulate a run. Each kernel's `ideal` is a share of its own work, until `compare` is called."""
    kernels = [KernelTime() for _ in traffic]
    for stage in stages:
        kernels[stage.kernel].stages.append(stage)

    cache_bytes = _CACHE_SHARE * threads * own_cache_bytes
    model_bytes = sum(x.weights for x in traffic) + max(x.footprint for x in traffic)
    for number, kernel in enumerate(list(kernels)):
        times = [_add_stage(kernel, stage, threads) for stage in kernel.stages]
        if not times:
            continue
        launched = range(number, number + 1 + kernel.stages[0].siblings)
        own = Traffic(*map(sum, zip(*(astuple(traffic[member]) for member in launched))))
        weights = own.weights if model_bytes > cache_bytes else 0
        activations = own.moved if own.footprint > cache_bytes else 0
        kernel.lost["memory"] = _memory_wait(times, weights, activations)
        kernel.more_memory = _memory_wait(times, own.weights, own.moved) - kernel.lost["memory"]
        for member in launched:
            kernels[member] = kernel.share(len(launched))
    return kernels


def _add_stage(kernel: KernelTime, stage: Stage, threads: int) -> float:
    """Add a stage's work and losses to its kernel, and return the time in which its threads may read memory."""
    outcome = simulate(stage.item_times, stage.threads, stage.cycles)
    work = sum(stage.item_times)
    used = min(stage.threads, len(stage.item_times))
    kernel.work += work
    kernel.ideal += work / threads
    kernel.lost["serial" if used == 1 else "few items"] += work / used - work / threads
    kernel.lost["uneven"] += outcome.busiest - work / used
    kernel.lost["barriers"] += outcome.time - outcome.busiest
    return outcome.busiest


def _memory_wait(stage_times: Sequence[float], weights: int, activations: int) -> float:
    """Return what memory adds to a kernel. Its longest stage has to read all the weights."""
    return max(weights / MEMORY_RATE - max(stage_times), (weights + activations) / MEMORY_RATE - sum(stage_times), 0)


def compare(kernels: dict[object, KernelTime], one_thread: dict[object, float], threads: int) -> None:
    """Set the kernels' `ideal` times from those of the one-thread program, and count the difference as extra work.

    The two programs may join other kernels. Those that have no twin share the rest of the time by their work.
    """
    left_over = sum(time for key, time in one_thread.items() if key not in kernels)
    twinless_work = sum(kernel.work for key, kernel in kernels.items() if key not in one_thread)
    for key, kernel in kernels.items():
        alone = one_thread[key] if key in one_thread else left_over * kernel.work / max(twinless_work, 1)
        kernel.lost["extra work"] = (kernel.work - alone) / threads
        kernel.ideal = alone / threads


def total_losses(kernels: Sequence[KernelTime]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        for cause, lost in kernel.lost.items():
            totals[cause] += lost
    return totals
