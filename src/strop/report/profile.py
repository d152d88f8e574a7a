"""Where a model's time goes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import Struct

from strop.compiler.driver import compile_plan
from strop.compiler.expected import OpenDim
from strop.compiler.limits import Peaks, limit
from strop.compiler.plan import Plan
from strop.compiler.prepare import Options, Prepared
from strop.graph.describe import describe_task
from strop.graph.kernels import Kernel
from strop.graph.open_sizes import SymbolValues
from strop.ir.sizes import value_of
from strop.measure.labs.devices import on_device
from strop.measure.process import Worker
from strop.measure.work.models import profile_program
from strop.measure.work.peaks import measure_peaks
from strop.targets import Device
from strop.templates import Schedule, Workload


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


class RequestTime(Struct, frozen=True):
    sizes: dict[str, int]  # of the open dimensions, by their names
    seconds: float


class Profile(Struct, frozen=True):
    """With open sizes, every time is the mean over the `requests`."""

    model: str
    device: Device
    total_s: float  # of a whole call to `run`, timed with no clock between its kernels
    sum_s: float  # of the kernels
    peaks: Peaks
    kernels: tuple[KernelProfile, ...]  # the slowest first
    open_dims: tuple[OpenDim, ...] = ()
    requests: tuple[RequestTime, ...] = ()  # if there are open dimensions; the smallest first


def profile_model(
    model: Prepared, plan: Plan, options: Options, seconds: float, seed: int, worker: Worker | None = None
) -> Profile:
    """Run the model on the user's inputs, or else on seeded noise at each of its expected sizes."""
    program = compile_plan(model, plan, options)
    expected = model.expected
    feeds = expected.feeds(seed) if options.feeds is None else [options.feeds]
    parts, totals = on_device(worker, profile_program, program, options.threads, feeds, seconds)
    times = np.maximum(parts.mean(axis=0), 1e-9).tolist()
    peaks = on_device(worker, measure_peaks, options.target, options.threads)

    of_variants = {workload.variant: workload for workload in options.workloads(plan.joined)}
    total = sum(times)
    kernels = []
    for kernel, spent in zip(plan.joined.kernels, times):
        task = kernel.variant.task
        choice = plan.choices[kernel.variant]
        workload = _at_requests(of_variants[kernel.variant], kernel, expected.requests)
        least = limit(choice.schedule, workload, peaks)
        flops, executed_flops = mean_flops(choice.schedule, workload)
        kernels.append(
            KernelProfile(
                name=kernel.name,
                task=task.id,
                description=describe_task(task, workload.expected),
                nodes=kernel.nodes,
                seconds=spent,
                share=spent / total,
                gflops=flops / spent / 1e9,
                limit_s=least.seconds,
                bound=least.bound,
                tunable=choice.is_tunable,
                tuned=choice.is_tuned,
                schedule=str(choice.schedule),
                executed_gflops=executed_flops / spent / 1e9,
            )
        )
    kernels.sort(key=lambda kernel: -kernel.seconds)

    by_size = sorted(zip(expected.requests, totals.tolist()), key=lambda entry: expected.volume(entry[0]))
    requests = tuple(RequestTime(expected.named(request), spent) for request, spent in by_size if request)
    mean_s = float(totals.mean())
    return Profile(model.name, options.device, mean_s, total, peaks, tuple(kernels), expected.open_dims, requests)


def mean_flops(schedule: Schedule, workload: Workload) -> tuple[float, float]:
    """Return the operations in a call: those of the plain algorithm, and those of the schedule's own."""
    return workload.mean(lambda point: point.task.flops), workload.mean(lambda point: schedule.work(point)[0])


def _at_requests(workload: Workload, kernel: Kernel, requests: Sequence[SymbolValues]) -> Workload:
    """Return a variant's workload with the very sizes that one of its kernels had, and not those of all of them."""
    if not kernel.symbols:
        return workload
    calls = Counter(map(kernel.symbol_values, requests))
    tensors = (*workload.task.inputs, workload.task.output)
    busy = [values for values in calls if all(value_of(tensor.size, values) for tensor in tensors)]
    expected = tuple((values, calls[values] / len(requests)) for values in busy)
    never_called = tuple((values, 0.0) for values, _ in workload.expected[:1])
    return replace(workload, expected=expected or never_called)
