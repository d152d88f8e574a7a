"""Where a model's time goes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from msgspec import Struct

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import Program
from strop.compiler.decoders import PhaseSpeed
from strop.compiler.driver import compile_plan, narrowed_on_record
from strop.compiler.expected import OpenDim
from strop.compiler.limits import Peaks, limit, need_integer_peaks
from strop.compiler.offers import site_kernels
from strop.compiler.options import Options
from strop.compiler.plan import Plan
from strop.compiler.prepare import Prepared
from strop.compiler.samples import Feeds
from strop.errors import ShapeError
from strop.graph.courses import Course
from strop.graph.describe import describe_task
from strop.graph.kernels import Kernel
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Variant
from strop.ir.sizes import value_of
from strop.measure.labs.devices import on_device
from strop.measure.process import Worker
from strop.measure.tracing import traced
from strop.measure.work.models import profile_program, trace_program
from strop.measure.work.peaks import measure_peaks
from strop.records import RecordStore
from strop.targets import Device
from strop.templates import Schedule, Workload
from strop.templates.threads import thread_counts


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
    calls: float = 1  # in the mean request, if it lies in a branch or a loop. Its times are those of all of them
    phase_seconds: dict[str, float] = {}  # of a language model: in the mean "prompt", and in the mean "step"
    precision: str = ""  # if it is narrower than the model's own types
    threads: tuple[int, ...] = ()  # the counts that a processor may use for it in these requests, the lowest first


class RequestTime(Struct, frozen=True):
    sizes: dict[str, int]  # of the open dimensions, by their names
    seconds: float


class Profile(Struct, frozen=True):
    """What `strop.profile` measured. With open sizes, every time is the mean over the `requests`.

    total_s: The time of a whole call to `run`, measured with no clock between the kernels.
    sum_s: The sum of the kernels' times.
    peaks: The machine's peak rates.
    kernels: The time and the rate of each kernel. The slowest comes first.
    requests: With open sizes, the requests that were timed. The smallest comes first.
    phases: A language model's speed on prompts and on single steps.
    """

    model: str
    device: Device
    total_s: float
    sum_s: float
    peaks: Peaks
    kernels: tuple[KernelProfile, ...]
    open_dims: tuple[OpenDim, ...] = ()
    requests: tuple[RequestTime, ...] = ()
    phases: tuple[PhaseSpeed, ...] = ()


def profile_model(
    model: Prepared, plan: Plan, options: Options, seconds: float, seed: int, worker: Worker | None = None
) -> Profile:
    """Run the model on the user's inputs, or else on seeded noise at each of its expected sizes.

    If data decides its course, it must have been traced with the same seed.
    """
    program = compile_plan(model, plan, options)
    expected = model.expected
    feeds = expected.feeds(seed) if options.feeds is None else [options.feeds]
    parts, totals = on_device(worker, profile_program, program, options.threads, feeds, seconds)
    times = np.maximum(np.average(parts, axis=0, weights=expected.weights), 1e-9).tolist()
    peaks = peaks_for(plan.schedules, options, worker)

    of_variants = {workload.variant: workload for workload in options.workloads(plan.joined)}
    total = sum(times)
    phases = expected.speeds(zip(expected.requests, totals.tolist(), expected.weights))
    labels = np.array([course.phase for course in model.graph.expected])
    by_phase = {speed.phase: parts[labels == speed.phase].mean(axis=0).tolist() for speed in phases}
    sites = site_kernels(model.all_precision_sites, plan.graph) if model.precisions else {}
    precisions = {sites[site].name: name for site, name in model.precisions.items() if site in sites}
    kernels = []
    for number, (kernel, spent) in enumerate(zip(plan.joined.kernels, times)):
        task = kernel.variant.task
        choice = plan.choices[kernel.variant]
        workload = _at_requests(of_variants[kernel.variant], kernel, model.graph.expected)
        least = limit(choice.schedule, workload, peaks)
        calls = model.graph.calls(kernel)
        repeats = 1 if kernel.symbols else calls  # the shares of an open kernel's sizes count its calls already
        flops, executed_flops = (repeats * amount for amount in mean_flops(choice.schedule, workload))
        kernels.append(
            KernelProfile(
                name=kernel.name,
                task=task.id,
                description=describe_task(task, workload.expected),
                nodes=kernel.nodes,
                seconds=spent,
                share=spent / total,
                gflops=flops / spent / 1e9,
                limit_s=repeats * least.seconds,
                bound=least.bound,
                tunable=choice.is_tunable,
                tuned=choice.is_tuned,
                schedule=str(choice.schedule),
                executed_gflops=executed_flops / spent / 1e9,
                calls=calls,
                phase_seconds={phase: own[number] for phase, own in by_phase.items()},
                precision=precisions.get(kernel.name, ""),
                threads=_threads_of(choice.schedule, of_variants[kernel.variant], workload),
            )
        )
    kernels.sort(key=lambda kernel: -kernel.seconds)

    by_size = sorted(zip(expected.requests, totals.tolist()), key=lambda entry: expected.volume(entry[0]))
    requests = tuple(RequestTime(expected.named(request), spent) for request, spent in by_size if request)
    mean_s = float(np.average(totals, weights=expected.weights))
    device = options.device_for(*model.tasks)
    return Profile(model.name, device, mean_s, total, peaks, tuple(kernels), expected.open_dims, requests, phases)


def _threads_of(schedule: Schedule, compiled_for: Workload, timed: Workload) -> tuple[int, ...]:
    if not back_end_of(timed.target).launches_on_threads:
        return ()
    return tuple(sorted(set(thread_counts(compiled_for, schedule, timed.sizes))))


def peaks_for(variants: Iterable[Variant], options: Options, worker: Worker | None) -> Peaks:
    """Measure the peaks that limit these variants."""
    return on_device(worker, measure_peaks, options.target, options.threads, need_integer_peaks(variants))


def traced_on(
    worker: Worker | None, store: RecordStore, seed: int, model: Prepared, options: Options, plan: Plan | None = None
) -> Prepared:
    """Give a model its precisions, and trace it where `profile_model` will run it."""

    def call(program: Program, threads: int, feeds: Sequence[Feeds]) -> list[Course | ShapeError]:
        return on_device(worker, trace_program, program, threads, feeds)

    return traced(narrowed_on_record(model, options, store), options, store, call, seed, plan)


def mean_flops(schedule: Schedule, workload: Workload) -> tuple[float, float]:
    """Return the operations in a call: those of the plain algorithm, and those of the schedule's own."""
    return workload.mean(lambda point: point.task.flops), workload.mean(lambda point: schedule.work(point)[0])


def _at_requests(workload: Workload, kernel: Kernel, courses: Sequence[Course]) -> Workload:
    """Return a variant's workload with the very sizes that one of its kernels had, and not those of all of them."""
    if not kernel.symbols:
        return workload
    calls: dict[SymbolValues, float] = defaultdict(float)
    for course in courses:
        if course.visits[kernel.segment]:
            calls[kernel.symbol_values(course.values)] += course.weight * course.visits[kernel.segment]
    tensors = (*workload.task.inputs, workload.task.output)
    busy = [values for values in calls if all(value_of(tensor.size, values) for tensor in tensors)]
    expected = tuple((values, calls[values] / len(courses)) for values in busy)
    never_called = tuple((values, 0.0) for values, _ in workload.expected[:1])
    return replace(workload, expected=expected or never_called)
