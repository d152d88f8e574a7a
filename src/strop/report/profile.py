"""Where a model's time goes."""

import time
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from strop.compiler.driver import compile_plan
from strop.compiler.limits import Peaks, limit
from strop.compiler.plan import Choice
from strop.compiler.prepare import Options, Prepared
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure.peaks import measure_peaks
from strop.runtime.model import Model, time_kernels
from strop.targets import Device

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 5000


class KernelProfile(Struct, frozen=True):
    name: str
    task: str  # its id
    description: str
    nodes: tuple[str, ...]
    seconds: float
    share: float
    gflops: float  # counting the plain algorithm's operations, so Winograd can pass the peak
    limit_s: float  # of the algorithm in use
    bound: str  # what sets that limit: compute or memory
    tunable: bool
    tuned: bool
    schedule: str


class Profile(Struct, frozen=True):
    model: str
    device: Device
    total_s: float  # of a whole call to `run`, timed with no clock between its kernels
    sum_s: float  # of the kernels
    peaks: Peaks
    kernels: tuple[KernelProfile, ...]  # the slowest first


def profile_model(
    model: Prepared, choices: Mapping[Variant, Choice], options: Options, feeds: Mapping[str, Array], seconds: float
) -> Profile:
    compiled = Model(compile_plan(model, choices, options), options.threads)
    compiled.run(None, feeds)
    totals: list[float] = []
    parts = []
    deadline = time.monotonic() + seconds
    while len(totals) < _LEAST_ROUNDS or (len(totals) < _MOST_ROUNDS and time.monotonic() < deadline):
        parts.append(time_kernels(compiled, feeds))
        start = time.perf_counter()
        compiled.run(None, feeds)
        totals.append(time.perf_counter() - start)

    times = np.maximum(np.median(parts, axis=0), 1e-9).tolist()
    peaks = measure_peaks(options.target, options.threads)
    workloads = {workload.variant: workload for workload in model.workloads(options)}
    kernels, total = [], sum(times)
    for kernel, spent in zip(model.graph.kernels, times):
        task, choice = kernel.variant.task, choices[kernel.variant]
        least, tunable = limit(choice.schedule, workloads[kernel.variant], peaks), choice.basis != "not_tunable"
        kernels.append(
            KernelProfile(
                name=kernel.name,
                task=task.id,
                description=str(task),
                nodes=kernel.nodes,
                seconds=spent,
                share=spent / total,
                gflops=task.flops / spent / 1e9,
                limit_s=least.seconds,
                bound=least.bound,
                tunable=tunable,
                tuned=tunable and not choice.is_miss,
                schedule=str(choice.schedule),
            )
        )
    kernels.sort(key=lambda kernel: -kernel.seconds)
    return Profile(model.name, options.device, float(np.median(totals)), total, peaks, tuple(kernels))
