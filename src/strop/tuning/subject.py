"""One source of a tuning run: its schedules before the run, and its result."""

from collections.abc import Mapping

from strop.compiler.link import Plan
from strop.compiler.plan import Choice, choose, choose_joints
from strop.compiler.prepare import Options, Prepared
from strop.compiler.survey import Member
from strop.graph.catalog import Catalog, Use
from strop.graph.kernels import KernelGraph
from strop.graph.task import Task, Variant
from strop.records import Store
from strop.schedules import Schedule
from strop.schedules.cost import CYCLES_PER_SECOND
from strop.tuning.campaign import Campaign
from strop.tuning.check import Checked
from strop.tuning.results import KernelResult, ModelResult


class Subject:
    def __init__(self, member: Member, model: Prepared | None, options: Options, store: Store) -> None:
        self.member, self.options, self.store = member, options, store
        self.workloads = {entry.variant: options.workload(entry.variant, entry.model_bytes) for entry in member.catalog}
        self.stored = store.plan(model.key, options.exact, options.device) if model else None
        self.choices = {variant: self.choice(variant) for variant in self.workloads}
        self.before = {variant: choice.schedule for variant, choice in self.choices.items()}
        self.joints = choose_joints(model, self.choices, options, store, self.stored) if model else {}
        self.joint_catalog, self.members = Catalog(), dict[Variant, list[Variant]]()
        if model:
            self._list_joints(model.graph)

    def _list_joints(self, graph: KernelGraph) -> None:
        model_bytes = graph.constant_bytes
        for joint in graph.joints:
            kernel = joint.kernel
            nodes = kernel.nodes if kernel.variant in self.joints else ()  # a node means the kernel that it runs in
            self.joint_catalog.add(kernel.variant, [Use(self.member.name, kernel.name, nodes)], model_bytes)
            self.members.setdefault(kernel.variant, []).extend(k.variant for k in graph.kernels[joint.members])

    def missed(self) -> set[Task]:
        """The tasks that have no usable trial."""
        joints = (self.options.workload(entry.variant, entry.model_bytes) for entry in self.joint_catalog)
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
            return variant in campaigns and campaigns[variant].has_failed(schedule)

        members = {v: self.choice(v).schedule if has_failed(v, old) else old for v, old in self.before.items()}
        return members | {v: c.schedule for v, c in self.joints.items() if not has_failed(v, c.schedule)}

    def _all_uses(self, variant: Variant, schedule: Schedule, measured: float | None) -> float:
        seconds = measured or schedule.estimate(self.workloads[variant]) / CYCLES_PER_SECOND
        return self.member.catalog.entries[variant].weight * seconds

    def times(self) -> dict[Variant, float]:
        """Spent in each variant before the run, by the records or else by estimate."""
        return {v: self._all_uses(v, choice.schedule, choice.seconds) for v, choice in self.choices.items()}

    def check_seconds(self, share: float, in_memory: bool) -> tuple[float, float]:
        """What a whole-model check needs at least, and what it can use, given a `share` of seconds for timing."""
        latency = sum(self.times().values())
        load = 0.02 + latency + 4e-9 * max((entry.model_bytes for entry in self.member.catalog), default=0)
        least = self.member.read_seconds * (not in_memory) + 0.015 * len(self.before) + 3 * load + 4 * latency
        more_loads = 5 if self.joint_catalog.entries else 2
        return least, least + more_loads * load + 8 * latency + min(share, 0.3 + 200 * latency, 6)

    def checked_result(self, checked: Checked, campaigns: Mapping[Variant, Campaign]) -> ModelResult:
        kernels = tuple(self._kernel(variant, campaigns, *result) for variant, result in checked.kernels.items())
        return ModelResult(
            self.member.name, checked.before_s, checked.after_s, True, checked.error, checked.backed_off, kernels
        )

    def summed_result(self, campaigns: Mapping[Variant, Campaign]) -> ModelResult:
        kernels = []
        for variant, old in self.choices.items():
            new, standings = old, {}
            if variant in campaigns:
                new, standings = self.choice(variant), campaigns[variant].standings
            times = (
                self._all_uses(
                    variant, c.schedule, standings[c.schedule].seconds if c.schedule in standings else c.seconds
                )
                for c in (old, new)
            )
            kernels.append(self._kernel(variant, campaigns, new.schedule, *times))
        before, after = sum(k.before_s for k in kernels), sum(k.after_s for k in kernels)
        return ModelResult(self.member.name, before, after, False, None, False, tuple(kernels))

    def _kernel(
        self, variant: Variant, campaigns: Mapping[Variant, Campaign], schedule: Schedule, *times: float
    ) -> KernelResult:
        entry, task = self.member.catalog.entries[variant], variant.task
        name = next((use.kernel for use in entry.uses), str(task))
        trials = campaigns[variant].new_trials if variant in campaigns else 0
        return KernelResult(name, entry.weight, task.id, str(task), str(schedule), trials, *times)
