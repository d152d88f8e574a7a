"""Time kernels as a model will meet them: activations in the cache, weights not."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.errors import InputError
from strop.ir.loops import ALIGNMENT, Array, round_up
from strop.measure.guarded import extent_in_memory
from strop.measure.loaded import LoadedKernel, pool_for
from strop.runtime.memory import address, allocate
from strop.schedules import Workload
from strop.targets import Target

_HOPELESS = (2.0, 2.0, 1.3)  # how much slower than the best a candidate may seem and still get each next turn
_WARM_UP_BELOW = 0.01  # seconds; a longer call warms the caches by itself
_MOST_CALLS = 2000
_LARGEST_RING = 256 << 20


@dataclass(frozen=True)
class Timer:
    """How long to time. A sample is the median of its calls, and a measurement the median of its samples."""

    number: int = 1  # calls in a sample, at least
    repeat: int = 3  # samples, taken in turns with the other candidates
    min_repeat_ms: float = 1.0  # a sample lasts at least this long
    timeout: float = 10  # seconds that a candidate may take, beyond what its size explains

    def __post_init__(self) -> None:
        if min(self.number, self.repeat) < 1 or not 0 <= self.min_repeat_ms < math.inf or not self.timeout > 0:
            raise InputError("--number, --repeat and --timeout must be positive, and --min-repeat-ms 0 or more.")


class _Block:
    """Memory that grows on demand. As noise it stands in for any input: times do not depend on values."""

    def __init__(self) -> None:
        self.memory, self.position = allocate(0), 0

    def reserve(self, nbytes: int) -> int:
        if self.memory.size < nbytes:
            noise = np.random.default_rng(0).uniform(-0.1, 0.1, 1024).astype(np.float32)
            self.memory = allocate(round_up(nbytes, 1 << 22))
            self.memory.view(np.float32).reshape(-1, noise.size)[:] = noise
        return address(self.memory)


_inputs, _weights, _outputs = _Block(), _Block(), _Block()


def noise(nbytes: int) -> int:
    """The address of at least that much memory to read."""
    return _weights.reserve(nbytes)


def cold_bytes(target: Target) -> int:
    """Reading this much leaves nothing of what was read before in the cache."""
    return min(max(3 * target.l3_bytes, 16 << 20), _LARGEST_RING)


def _offsets(sizes: Sequence[int]) -> tuple[list[int], int]:
    ends = np.cumsum([0, *(round_up(size, ALIGNMENT) for size in sizes)]).tolist()
    return ends[:-1], ends[-1]


def _sample(workload: Workload, kernel: LoadedKernel, calls: int) -> Array:
    """Seconds for each of several calls, each of which finds its weights somewhere new in a ring."""
    target, operands = workload.target, (*workload.variant.inputs, workload.variant.output)
    extents = [[n * np.dtype(x.dtype).itemsize for n in extent_in_memory(x)] for x in operands]
    packings = kernel.built.packings
    sizes = [packings[at].nbytes if at in packings else span for at, (_, span) in enumerate(extents)]
    befores = [0 if at in packings else before for at, (before, _) in enumerate(extents)]
    weight_offsets, weight_bytes = _offsets([size * x.constant for size, x in zip(sizes, operands[:-1])])
    input_offsets, input_bytes = _offsets([size * (not x.constant) for size, x in zip(sizes, operands[:-1])])
    output_offsets, output_bytes = _offsets([sizes[-1], kernel.built.shared_bytes])
    ring = max(cold_bytes(target) if workload.cold else target.l3_bytes // 2, 2 * weight_bytes)
    regions = (ctypes.c_void_p * 3)(
        _weights.reserve(ring), _inputs.reserve(input_bytes), _outputs.reserve(output_bytes)
    )

    arguments = []
    for _ in range(calls):
        start = _weights.position if _weights.position + weight_bytes <= ring else 0
        _weights.position = start + weight_bytes
        places = [
            (0, start + weight_offsets[at] + befores[at]) if x.constant else (1, input_offsets[at] + befores[at])
            for at, x in enumerate(operands[:-1])
        ]
        arguments.append((*places, (2, befores[-1]), (2, output_offsets[1])))
    table = kernel.table(arguments)
    clock = np.zeros(table.stages + 1, np.int64)
    pool_for(target, workload.threads, kernel.built.private_bytes).run(table, regions, clock)
    return np.maximum(np.diff(clock[:: len(kernel.built.stages)]), 1) * 1e-9


def time_together(workload: Workload, kernels: Sequence[LoadedKernel], timer: Timer) -> list[float]:
    """Seconds a call, for each kernel. They take turns, so that a slow spell meets them all."""
    seconds = np.array([_sample(workload, kernel, 1)[0] for kernel in kernels])
    samples = np.full((timer.repeat, len(kernels)), np.nan)
    for turn in range(timer.repeat):
        for at, kernel in enumerate(kernels):
            warm_up = int(seconds[at] < _WARM_UP_BELOW)
            if (turn or not warm_up) and seconds[at] > _HOPELESS[min(turn, 2)] * seconds.min():
                samples[0, at] = samples[0, at] if turn else seconds[at]
                continue
            calls = max(timer.number, min(math.ceil(timer.min_repeat_ms * 1e-3 / seconds[at]), _MOST_CALLS))
            samples[turn, at] = np.median(_sample(workload, kernel, warm_up + calls)[warm_up:])
        seconds = _polished(samples[: turn + 1])
    return list(seconds.tolist())


def _polished(samples: Array) -> Array:
    """Each kernel's median over the turns, once every turn is scaled to the speed of the quickest."""
    samples = samples[~np.isnan(samples).all(axis=1)]
    slowness = np.nanmedian(samples / np.nanmedian(samples, axis=0), axis=1, keepdims=True)
    return np.asarray(np.nanmedian(samples / slowness, axis=0) * slowness.min())
