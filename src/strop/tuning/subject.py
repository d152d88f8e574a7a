"""One source of a tuning run: its schedules before the run, and its result."""

from collections.abc import Container, Mapping
from dataclasses import replace

from strop.compiler.link import Plan
from strop.compiler.plan import Choice, choose, choose_joints
from strop.compiler.prepare import Options, Prepared
from strop.compiler.survey import Member
from strop.graph.catalog import Catalog, ModelTraits, Use
from strop.graph.kernels import KernelGraph
from strop.graph.task import Task, Variant
from strop.records import Store
from strop.templates import Schedule
from strop.templates.cost import CYCLES_PER_SECOND
from strop.tuning.campaign import Campaign
from strop.tuning.check import Checked
from strop.tuning.layouts import Relaid
from strop.tuning.results import KernelResult, ModelResult

_LEAST_GAIN = 1.02  # kernels that were timed alone differ by this much by chance


class Subject:
    def __init__(self, member: Member, model: Prepared | None, options: Options, store: Store) -> None:
        self.member, self.options, self.store = member, options, store
        self.workloads = {entry.variant: options.workload(entry.variant, entry.traits) for entry in member.catalog}
        self.stored = store.plan(model.key, options.exact, options.device) if model else None
        self.choices = {variant: self.choice(variant) for variant in self.workloads}
        self.before = {variant: choice.schedule for variant, choice in self.choices.items()}
        self.joints = choose_joints(model, self.choices, options, store, self.stored) if model else {}
        self.joint_catalog, self.members = Catalog(), dict[Variant, list[Variant]]()
        self.layouts = model.layouts if model else {}
        self._slowness, self._kernel_slowness = 1.0, dict[Variant, float]()  # before this run, over `before`
        if model:
            self._list_joints(model.graph)

    def relaid(self, found: Relaid) -> "Subject":
        """The same source in other layouts, starting from the plan with which they won."""
        member = replace(self.member, catalog=Catalog.of(self.member.name, found.model.graph))
        subject = Subject(member, found.model, self.options, self.store)
        subject.before = {variant: found.plan[variant] for variant in subject.workloads}
        subject.joints = {v: Choice(s, "best") for v, s in found.plan.items() if v not in subject.workloads}
        subject._slowness, subject._kernel_slowness = found.slowness, found.kernel_slowness
        return subject

    def _list_joints(self, graph: KernelGraph) -> None:
        traits = ModelTraits.of(graph)
        for joint in graph.joints:
            kernel = joint.kernel
            nodes = kernel.nodes if kernel.variant in self.joints else ()  # a node means the kernel that it runs in
            self.joint_catalog.add(kernel.variant, [Use(self.member.name, kernel.name, nodes)], traits)
            self.members.setdefault(kernel.variant, []).extend(k.variant for k in graph.kernels[joint.members])

    def missed(self) -> set[Task]:
        """The tasks that have no usable trial."""
        joints = (self.options.workload(entry.variant, entry.traits) for entry in self.joint_catalog)
        choices = self.choices | {w.variant: choose(w, self.options, self.store) for w in joints}
        return {variant.task for variant, choice in choices.items() if choice.is_miss}

    def as_run(self, times: Mapping[Variant, float]) -> dict[Variant, float]:
        """Each variant's time, with that of kernels which a joint has replaced given to the joint."""
        moved = dict(times)
        for joint in self.joints:
            for member in self.members[joint]:
                share = times[member] / self.member.catalog.entries[member].weight
                moved[member], moved[joint] = moved[member] - share, moved.get(joint, 0) + share
        return moved

    def choice(self, variant: Variant) -> Choice:
        """What compiling would use now."""
        return choose(self.workloads[variant], self.options, self.store, self.stored)

    def sound_plan(self, campaigns: Mapping[Variant, Campaign]) -> Plan:
        """The plan from before the run, but for schedules that have failed in it."""

        def has_failed(variant: Variant, schedule: Schedule) -> bool:
            return variant in campaigns and schedule in campaigns[variant].summary.failed

        members = {v: self.choice(v).schedule if has_failed(v, old) else old for v, old in self.before.items()}
        return members | {v: c.schedule for v, c in self.joints.items() if not has_failed(v, c.schedule)}

    def _all_uses(self, variant: Variant, schedule: Schedule, measured: float | None) -> float:
        seconds = measured or schedule.estimate(self.workloads[variant]) / CYCLES_PER_SECOND
        return self.member.catalog.entries[variant].weight * seconds

    def times(self) -> dict[Variant, float]:
        """Spent in each variant before the run, by the records or else by estimate."""
        return {v: self._all_uses(v, choice.schedule, choice.seconds) for v, choice in self.choices.items()}

    def _latency(self, campaigns: Mapping[Variant, Campaign]) -> float:
        """The estimates are taken to be as far off as those of the variants that have been timed."""
        timed = {v: choice.seconds for v, choice in self.choices.items() if choice.seconds}
        latest = {
            v: c.summary.baseline_seconds for v, c in campaigns.items() if v in self.choices and c.summary.seconds
        }
        if not latest:
            return sum(self.times().values())
        measured = {v: self._all_uses(v, self.before[v], seconds) for v, seconds in (timed | latest).items()}
        estimated = {v: self._all_uses(v, schedule, None) for v, schedule in self.before.items()}
        return sum(estimated.values()) * sum(measured.values()) / sum(estimated[v] for v in measured)

    def _load_seconds(self, latency: float) -> float:
        return 0.02 + latency + 4e-9 * max((entry.traits.weight_bytes for entry in self.member.catalog), default=0)

    def layout_seconds(self, in_memory: bool) -> float:
        """What trying other layouts needs at least."""
        latency = sum(self.times().values())
        building = 0.08 * len(self.before)
        return self.member.read_seconds * (not in_memory) + building + 6 * self._load_seconds(latency) + 16 * latency

    def compile_seconds(self, compiled: Container[Variant] = ()) -> float:
        """What a GPU's driver takes for the kernels that it has not yet met."""
        gpu = self.options.target.gpu
        return gpu.compile_seconds * sum(variant not in compiled for variant in self.before) if gpu else 0

    def check_seconds(
        self, share: float, in_memory: bool, campaigns: Mapping[Variant, Campaign]
    ) -> tuple[float, float]:
        """What a whole-model check needs at least, and what it can use, given a `share` of seconds for timing."""
        latency = self._latency(campaigns)
        load = self._load_seconds(latency)
        least = self.member.read_seconds * (not in_memory) + 0.015 * len(self.before) + 3 * load + 4 * latency
        more_loads = 5 if self.joint_catalog.entries else 2
        return least, least + more_loads * load + 8 * latency + min(share, 0.3 + 200 * latency, 6)

    def checked_result(self, checked: Checked, campaigns: Mapping[Variant, Campaign]) -> ModelResult:
        kernels = tuple(
            self._kernel(variant, campaigns, schedule, before * self._kernel_slowness.get(variant, 1), after)
            for variant, (schedule, before, after) in checked.kernels.items()
        )
        before_s = checked.before_s * self._slowness
        return ModelResult(
            self.member.name, before_s, checked.after_s, True, checked.error, checked.backed_off, kernels
        )

    def summed_result(self, campaigns: Mapping[Variant, Campaign], why_unchecked: str) -> ModelResult:
        kernels = []
        for variant, old in self.choices.items():
            new, standings = old, {}
            if variant in campaigns:
                new, standings = self.choice(variant), campaigns[variant].standings
            was, now = (standings[c.schedule].seconds if c.schedule in standings else c.seconds for c in (old, new))
            after = self._all_uses(variant, new.schedule, now)
            was_compared = old.schedule in standings and new.schedule in standings
            is_gain = was_compared and was and now and campaigns[variant].new_trials and was > _LEAST_GAIN * now
            before = self._all_uses(variant, old.schedule, was) if is_gain else after
            kernels.append(self._kernel(variant, campaigns, new.schedule, before, after))
        before, after = sum(k.before_s for k in kernels), sum(k.after_s for k in kernels)
        return ModelResult(self.member.name, before, after, False, None, False, tuple(kernels), why_unchecked)

    def _kernel(
        self, variant: Variant, campaigns: Mapping[Variant, Campaign], schedule: Schedule, *times: float
    ) -> KernelResult:
        entry, task = self.member.catalog.entries[variant], variant.task
        name = next((use.kernel for use in entry.uses), str(task))
        trials = campaigns[variant].new_trials if variant in campaigns else 0
        return KernelResult(name, entry.weight, task.id, str(task), str(schedule), trials, *times)
