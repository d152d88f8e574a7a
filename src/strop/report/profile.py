"""Where a model's time goes."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from strop.compiler.driver import compile_plan
from strop.compiler.limits import Peaks, limit
from strop.compiler.plan import Plan
from strop.compiler.prepare import Options, Prepared
from strop.ir.loops import Array
from strop.measure.labs.devices import on_device
from strop.measure.process import Worker
from strop.measure.work.models import profile_program
from strop.measure.work.peaks import measure_peaks
from strop.targets import Device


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
    executed_gflops: float = 0  # counting the operations of the algorithm in use, which the peak does limit


class Profile(Struct, frozen=True):
    model: str
    device: Device
    total_s: float  # of a whole call to `run`, timed with no clock between its kernels
    sum_s: float  # of the kernels
    peaks: Peaks
    kernels: tuple[KernelProfile, ...]  # the slowest first


def profile_model(
    model: Prepared,
    plan: Plan,
    options: Options,
    feeds: Mapping[str, Array],
    seconds: float,
    worker: Worker | None = None,
) -> Profile:
    program = compile_plan(model, plan, options)
    parts, totals = on_device(worker, profile_program, program, options.threads, feeds, seconds)
    times = np.maximum(np.median(parts, axis=0), 1e-9).tolist()
    peaks = on_device(worker, measure_peaks, options.target, options.threads)
    workloads = {workload.variant: workload for workload in options.workloads(plan.joined)}
    total = sum(times)
    kernels = []
    for kernel, spent in zip(plan.joined.kernels, times):
        task = kernel.variant.task
        choice = plan.choices[kernel.variant]
        least = limit(choice.schedule, workloads[kernel.variant], peaks)
        executed_flops, _ = choice.schedule.work(workloads[kernel.variant])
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
                tunable=choice.is_tunable,
                tuned=choice.is_tuned,
                schedule=str(choice.schedule),
                executed_gflops=executed_flops / spent / 1e9,
            )
        )
    kernels.sort(key=lambda kernel: -kernel.seconds)
    return Profile(model.name, options.device, float(np.median(totals)), total, peaks, tuple(kernels))
