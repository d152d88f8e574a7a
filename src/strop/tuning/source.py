"""What a tuning run remembers of one model, task file or log. It holds no weights."""

import math
from collections.abc import Mapping

from strop.compiler.choice import Choice, choose
from strop.compiler.options import Options
from strop.compiler.plan import Plan, choose_plan, stored_plan
from strop.compiler.prepare import Prepared
from strop.compiler.survey import SourceInfo
from strop.graph.catalog import Catalog, ModelTraits, Use
from strop.graph.kernels import KernelGraph
from strop.graph.layout.sites import Layout
from strop.graph.precision.sites import Narrowing
from strop.graph.task import Task, Variant
from strop.records import RecordStore, StoredPlan
from strop.templates import Schedule, Workload
from strop.templates.cost import CYCLES_PER_SECOND
from strop.tuning.requests import usual_runs
from strop.tuning.variant_search import VariantSearch


class TunedSource:
    def __init__(self, info: SourceInfo, model: Prepared | None, options: Options, store: RecordStore) -> None:
        self.info = info
        self.name = info.name
        self._options = options
        self._store = store
        self._workloads: dict[Variant, Workload] = {}
        self.declared = model.declared if model else None
        self.stored: StoredPlan | None = None
        self.narrowing = Narrowing({})  # the precisions in which it is tuned
        self.error_room = math.inf  # the most error that its precisions leave for one layer's schedule
        self.runs = usual_runs(model.graph) if model else 1  # the time of all timed requests, over the mean latency
        self.layouts: Mapping[str, Layout] = {}
        self.layouts_to_try: list[dict[str, Layout]] = []
        self.catalog = info.catalog  # its kernels, in those layouts
        self.joint_catalog = Catalog()  # the joint kernels that could replace some of them
        self._joint_members: dict[Variant, list[Variant]] = {}
        # If other precisions or layouts have won: the time before this run over the time with `baseline`.
        self.earlier_gain = 1.0
        self.earlier_gains: Mapping[str, float] = {}  # the same by the name of a kernel

        self.choices: Mapping[Variant, Choice]  # what the records gave for each variant of `catalog`
        self.baseline: Mapping[Variant, Schedule]  # the schedules to beat, with the joint kernels that are in use
        if model:
            self.start_in_precisions(model, choose_plan(model, options, store))
        else:
            self.choices = {variant: self.choice_now(variant) for variant in self.catalog.entries}
            self.baseline = {variant: choice.schedule for variant, choice in self.choices.items()}

    def start_in_precisions(self, model: Prepared, plan: Plan) -> None:
        """Make a model's precisions the ones to tune it in. `plan` is for that model."""
        self.narrowing = model.narrowing
        self.stored = stored_plan(model, self._options, self._store)
        self.start_from(plan)

    def add_gains(self, graph: KernelGraph, gain: float, gains: Mapping[Variant, float]) -> None:
        """Note how much faster a stage has made the model, in all and for each variant of its new graph."""
        self.earlier_gain *= gain
        self.earlier_gains = {k.name: gains[k.variant] * self.earlier_gains.get(k.name, 1) for k in graph.kernels}

    def start_from(self, plan: Plan) -> None:
        """Make a plan's layouts the ones to tune, and its schedules the ones to beat."""
        self.layouts = plan.layouts
        self.baseline = plan.schedules
        self.catalog = Catalog.of(self.name, plan.graph)
        self.choices = {v: plan.choices.get(v) or self.choice_now(v) for v in self.catalog.entries}
        self.joint_catalog = Catalog()
        self._joint_members = {}
        traits = ModelTraits.by_variant(plan.graph, for_trials=True) if plan.graph.joints else {}
        for joint in plan.graph.joints:
            variant = joint.kernel.variant
            nodes = joint.kernel.nodes if variant in plan.schedules else ()  # a node means the kernel that it runs in
            uses = {Use(self.name, joint.kernel.name, nodes): plan.graph.calls(joint.kernel)}
            self.joint_catalog.add(variant, uses, traits[variant])
            members = self._joint_members.setdefault(variant, [])
            members += [kernel.variant for kernel in plan.graph.kernels[joint.members]]

    def workload(self, variant: Variant) -> Workload:
        if variant not in self._workloads:
            entry = self.catalog.entries.get(variant) or self.joint_catalog.entries[variant]
            self._workloads[variant] = self._options.workload(variant, entry.traits)
        return self._workloads[variant]

    def choice_now(self, variant: Variant) -> Choice:
        """Return what compiling would use, with the trials so far."""
        return choose(self.workload(variant), self._options, self._store, self.stored)

    def baseline_plan(self, model: Prepared, searches: Mapping[Variant, VariantSearch]) -> Plan:
        """Return the plan to beat. A schedule that has failed in this run is replaced, and such a joint is left out."""
        schedules = {}
        for variant, schedule in self.baseline.items():
            if variant not in searches or schedule not in searches[variant].failed:
                schedules[variant] = schedule
            elif variant in self.catalog.entries:
                schedules[variant] = self.choice_now(variant).schedule
        return Plan(self.layouts, model.laid_out(self.layouts), schedules)

    def untuned_tasks(self) -> set[Task]:
        """Return the tasks that have no usable trial."""
        joints = {v: choose(self.workload(v), self._options, self._store) for v in self.joint_catalog.entries}
        return {variant.task for variant, choice in {**self.choices, **joints}.items() if choice.miss}

    def seconds_in(self, variant: Variant, schedule: Schedule, measured: float | None) -> float:
        """Return the time of all the source's uses of a variant: by one measured use, or else by estimate."""
        seconds = measured or schedule.expected_cycles(self.workload(variant)) / CYCLES_PER_SECOND
        return self.catalog.entries[variant].calls * seconds

    def times(self) -> dict[Variant, float]:
        """Return the time in each variant before the run, by the records or else by estimate."""
        return {v: self.seconds_in(v, choice.schedule, choice.seconds) for v, choice in self.choices.items()}

    def with_joints(self, times: Mapping[Variant, float]) -> dict[Variant, float]:
        """Move the time of the kernels that a joint kernel has replaced to that joint kernel."""
        moved = dict(times)
        for joint, members in self._joint_members.items():
            if joint in self.baseline:
                for member in members:
                    one_use = times[member] / self.catalog.entries[member].weight
                    moved[member] -= one_use
                    moved[joint] = moved.get(joint, 0) + one_use
        return moved

    def latency(self, searches: Mapping[Variant, VariantSearch]) -> float:
        """Guess the time of a run. Estimates are taken to be as far off as those of the variants that were timed."""
        fresh = {v: searches[v].baseline_seconds for v in self.choices if v in searches and searches[v].leader_seconds}
        if not fresh:
            return sum(self.times().values())
        timed = {variant: choice.seconds for variant, choice in self.choices.items() if choice.seconds} | fresh
        measured = sum(self.seconds_in(variant, self.baseline[variant], seconds) for variant, seconds in timed.items())
        estimates = {variant: self.seconds_in(variant, self.baseline[variant], None) for variant in self.choices}
        return sum(estimates.values()) * measured / sum(estimates[variant] for variant in timed)
