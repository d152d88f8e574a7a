"""The time of every kernel of the sources. Each model is read and timed once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from strop.compiler.choice import Choice, choose
from strop.compiler.limits import Peaks, limit
from strop.compiler.options import Options
from strop.compiler.plan import choose_plan
from strop.compiler.prepare import Prepared
from strop.compiler.survey import SourceInfo, Survey, TaskSource, survey
from strop.graph.catalog import ModelTraits, Use
from strop.graph.describe import describe_task
from strop.graph.kernel_sizes import Shares
from strop.graph.task import Task, Variant
from strop.measure.process import Worker
from strop.records import RecordStore
from strop.report.forecast import profile_seconds, times_alone, times_in_model
from strop.report.precisions import TradeOff, trade_off
from strop.report.profile import Profile, mean_flops, peaks_for, profile_model, traced_on
from strop.templates import Workload
from strop.templates.cost import CYCLES_PER_SECOND


@dataclass(frozen=True)
class KernelTime:
    use: Use
    variant: Variant
    seconds: float
    limit_s: float
    how: Literal["model", "alone", "estimate"]
    flops: int  # in a call; with open sizes, the mean
    executed_flops: int


@dataclass
class Timings:
    options: Options
    store: RecordStore
    worker: Worker | None
    peaks: Peaks = field(init=False)  # once the sources have been read
    kernels: list[KernelTime] = field(default_factory=list)
    choices: dict[Variant, tuple[Workload, Choice]] = field(default_factory=dict)  # in the first source to have each
    joints: dict[Variant, list[Variant]] = field(default_factory=dict)  # with their members, whether chosen or not
    joint_sizes: dict[Task, Shares] = field(default_factory=dict)  # that are expected of them
    by_variant: Counter[Variant] = field(default_factory=Counter)  # seconds, as the forecast counts them
    open_profiles: dict[str, Profile] = field(default_factory=dict)  # of the models with open sizes
    trade_offs: list[TradeOff] = field(default_factory=list)  # of those that a tolerance could make faster

    def read(self, sources: Sequence[TaskSource], seconds: float | None, seed: int) -> Survey:
        def visit(info: SourceInfo, model: Prepared | None) -> None:
            if model:
                self._profile(info.name, model, seconds or profile_seconds(info), seed)
            else:
                self.by_variant.update(times_alone(info, self.options, self.store))

        found = survey(sources, self.options, self.store, visit, partial(traced_on, self.worker, self.store, seed))
        self.peaks = peaks_for((entry.variant for entry in found.catalog), self.options, self.worker)
        self.kernels += self._without_models(found)
        return found

    def _profile(self, name: str, model: Prepared, seconds: float, seed: int) -> None:
        plan = choose_plan(model, self.options, self.store)
        profile = profile_model(model, plan, self.options, seconds, seed, self.worker)
        self.by_variant.update(times_in_model(plan, profile))
        if profile.requests:
            self.open_profiles[name] = profile
        if trade := trade_off(name, model, profile.total_s, self.options, self.store):
            self.trade_offs.append(trade)
        variants = {kernel.name: kernel.variant for kernel in plan.joined.kernels}
        for kernel in profile.kernels:
            use = Use(name, kernel.name, kernel.nodes)
            # As shares of a whole run, since the clock between kernels costs time too.
            spent = kernel.share * profile.total_s
            flops, executed = (round(rate * 1e9 * kernel.seconds) for rate in (kernel.gflops, kernel.executed_gflops))
            self.kernels.append(KernelTime(use, variants[kernel.name], spent, kernel.limit_s, "model", flops, executed))
        traits = ModelTraits.by_variant(plan.graph)
        for variant, choice in plan.choices.items():
            self.choices.setdefault(variant, (self.options.workload(variant, traits[variant]), choice))
        for variant, (joint, *_) in plan.graph.joint_variants().items():
            self.joints[variant] = [kernel.variant for kernel in plan.graph.kernels[joint.members]]
            self.joint_sizes[variant.task] = traits[variant].expected

    def _without_models(self, found: Survey) -> Iterator[KernelTime]:
        """Yield the kernels of task files and logs, unless another source has given them."""
        profiled = (entry for info in found.sources if info.model is not None for entry in info.catalog)
        seen = {(entry.variant.task, use) for entry in profiled for use in entry.uses}
        for info in found.sources:
            if info.model is not None:
                continue
            for entry in info.catalog:
                variant = entry.variant
                task = variant.task
                is_nameless = not found.catalog.entries[variant].uses and variant not in self.choices
                uses = [use for use in entry.uses if (task, use) not in seen]
                seen.update((task, use) for use in uses)
                if not uses and not is_nameless:
                    continue
                workload = self.options.workload(variant, entry.traits)
                if variant not in self.choices:
                    self.choices[variant] = workload, choose(workload, self.options, self.store)
                choice = self.choices[variant][1]
                seconds = choice.seconds or max(choice.schedule.expected_cycles(workload) / CYCLES_PER_SECOND, 1e-9)
                least = limit(choice.schedule, workload, self.peaks).seconds
                flops, executed = map(round, mean_flops(choice.schedule, workload))
                for use in uses or [Use(info.name, describe_task(task, workload.expected))]:
                    yield KernelTime(
                        use, variant, seconds, least, "alone" if choice.seconds else "estimate", flops, executed
                    )
