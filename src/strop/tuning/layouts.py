"""The middle stage of tuning: try a model in each promising layout, and choose for the whole graph.

Layouts are compared inside the running model, in turns, so conversions and the cache are part of every figure.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from strop.compiler.link import Plan
from strop.compiler.prepare import Options, Prepared
from strop.graph.catalog import ModelTraits
from strop.graph.layout.sites import Layout
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.ops import Conv, ConvTranspose, Pool
from strop.templates import Schedule, default_schedule
from strop.templates.cost import CYCLES_PER_SECOND, fetch
from strop.tuning.campaign import Campaign
from strop.tuning.rehearsal import Rehearsal
from strop.tuning.search.layouts import Sample, by_site, combined

# A planar kernel's time over its estimate, for deciding whether to measure it. With few filters, the
# estimates of the usual layout are the less certain ones.
_HOPE, _HIGH_HOPE = 0.85, 0.4
_SLIDING_SHARE = 0.08  # of a model's time in depthwise layers and pools, from which blocks are promising
_LEAST_PROMISE = 0.03  # of a model's time
_CLEAR_GAIN = 0.985
_JOINT_GAIN = 0.97


@dataclass(frozen=True)
class Relaid:
    model: Prepared
    plan: Plan
    slowness: float  # of the model before this run, over that in these layouts
    kernel_slowness: dict[Variant, float]  # likewise


class Prospects:
    """The layouts of a model that estimates and experience say are worth measuring."""

    def __init__(self, model: Prepared, options: Options) -> None:
        self.model, self.options, self.sites = model, options, list(model.open_sites)
        self._traits = ModelTraits.of(model.graph)

    def _estimates(self, model: Prepared) -> Array:
        workloads = (self.options.workload(kernel.variant, self._traits) for kernel in model.graph.kernels)
        cycles = [default_schedule(workload, self.options.exact).estimate(workload) for workload in workloads]
        return by_site(model.graph, cycles, self.sites) / CYCLES_PER_SECOND

    @cached_property
    def conversions(self) -> dict[str, float]:
        sizes = {
            site: group[0].inputs[0].type.size if group[0].inputs else 0
            for site, group in self.model.open_sites.items()
        }
        workload = self.options.workload(self.model.graph.kernels[0].variant, ModelTraits())
        cycles = {site: size + fetch(workload, 2 * size, 2 * size) for site, size in sizes.items()}
        return {site: count / self.options.threads / CYCLES_PER_SECOND for site, count in cycles.items()}

    @cached_property
    def worth_trying(self) -> list[dict[str, Layout]]:
        if not self.sites:
            return []
        usual = self._estimates(self.model.relaid({}, joints=False) if self.model.layouts else self.model)
        own = [site for site, group in self.model.open_sites.items() if group[0].op.kind == "custom"]
        trials: list[dict[str, Layout]] = [
            {},
            dict.fromkeys(own, "channels_last"),
            self._planar(usual, own),
            self._blocked(usual),
        ]
        return [trial for at, trial in enumerate(trials) if trial not in (self.model.layouts, *trials[:at])]

    def _planar(self, usual: Array, own: Sequence[str]) -> dict[str, Layout]:
        """Vectors along the rows suit layers with too few channels to fill one."""
        is_wide, lanes = self.options.scope.wide, self.options.target.lanes
        mains = {site: group[0] for site, group in self.model.open_sites.items()}
        hopes = {
            site: _HOPE for site, main in mains.items() if is_wide or site in own or main.inputs[0].shape[1] < lanes
        }
        hopes |= {site: _HIGH_HOPE for site, main in mains.items() if main.shape[1] <= lanes}
        narrow: dict[str, Layout] = dict.fromkeys(hopes, "planar")
        if sum(seconds for site, seconds in zip(self.sites, usual) if site in narrow) < _LEAST_PROMISE * usual.sum():
            return {}
        hoped = np.array([hopes.get(site, 1) for site in self.sites]) * self._estimates(
            self.model.relaid(narrow, joints=False)
        )
        chosen = combined([Sample({}, usual), Sample(narrow, hoped)], self.conversions, tied=())
        gain = sum(old - new for site, old, new in zip(self.sites, usual, hoped) if site in chosen)
        return chosen if gain > _LEAST_PROMISE * usual.sum() else {}

    def _blocked(self, usual: Array) -> dict[str, Layout]:
        """A block's rows are contiguous, which suits windows that slide over each channel on its own."""
        mains = [group[0] for group in self.model.open_sites.values()]
        slides = [
            isinstance(main.op, Pool) or (isinstance(main.op, Conv | ConvTranspose) and main.op.groups > 1)
            for main in mains
        ]
        if not self.options.scope.wide and usual[slides].sum() < _SLIDING_SHARE * usual.sum():
            return {}
        trial: dict[str, Layout] = dict.fromkeys(self.sites, "blocked")
        return trial if any(k.variant.has_blocks for k in self.model.relaid(trial, joints=False).graph.kernels) else {}


class LayoutSearch:
    def __init__(self, prospects: Prospects, rehearsal: Rehearsal, campaigns: Mapping[Variant, Campaign]) -> None:
        self.prospects, self.rehearsal, self.campaigns = prospects, rehearsal, campaigns
        self.model, self.options = prospects.model, prospects.options

    def _leader(self, variant: Variant) -> tuple[Schedule, float] | None:
        standings = self.campaigns[variant].standings if variant in self.campaigns else {}
        return next(((schedule, standing.seconds) for schedule, standing in standings.items()), None)

    def _plan(self, model: Prepared, before: Plan) -> Plan:
        """Each variant's leader; failing that, the leader of the same kernel in today's layout, if it serves."""
        today = {kernel.name: kernel.variant for kernel in self.model.graph.kernels}
        plan: dict[Variant, Schedule] = {}
        for workload, (kernel, *_) in zip(model.workloads(self.options), model.graph.variants().values()):
            variant, twin = workload.variant, today.get(kernel.name)
            own, borrowed = self._leader(variant), twin and twin.task == variant.task and self._leader(twin)
            is_planar = model.layouts.get(kernel.name) == "planar"
            if own or variant in before:
                plan[variant] = own[0] if own else before[variant]
            elif borrowed and borrowed[0].has_good_estimates() and borrowed[0].applies(variant) and not is_planar:
                plan[variant] = borrowed[0]
            else:
                plan[variant] = default_schedule(workload, self.options.exact)
        for variant, (joint, *_) in model.graph.joint_variants().items():
            members = [self._leader(kernel.variant) for kernel in model.graph.kernels[joint.members]]
            apart = sum(member[1] for member in members if member)
            if (leader := self._leader(variant)) and (variant in before or leader[1] < _JOINT_GAIN * apart):
                plan[variant] = leader[0]
        return plan

    def _timed(self, models: Sequence[Prepared], plans: Sequence[Plan], seconds: float) -> list[Array]:
        """Each kernel's time, with every round scaled to the usual speed of the first model."""
        names: list[str] = []
        with self.rehearsal.of(*models):
            for number, plan in enumerate(plans):
                names.append(self.rehearsal.load(plan, names, number))
            times = self.rehearsal.time(names, seconds)
        first = times[0].sum(1)
        totals = [np.median(rounds.sum(1) / first) * np.median(first) for rounds in times]
        usual = [np.median(rounds, axis=0) + 1e-12 for rounds in times]
        return [kernels * total / kernels.sum() for kernels, total in zip(usual, totals)]

    def run(self, before: Plan, probe: Callable[[Sequence[Prepared], float], None], deadline: float) -> Relaid | None:
        """`before` is the plan from before this run. `probe` gives some models' new variants trials until a time."""

        def share(part: float) -> float:
            return part * (deadline - time.monotonic())

        models = [self.model, *map(self.model.relaid, self.prospects.worth_trying)]
        probe(models[1:], time.monotonic() + share(0.4))
        plans = [self._plan(model, before) for model in models]
        times, sites = self._timed(models, plans, share(0.2)), self.prospects.sites

        samples = [Sample(m.layouts, by_site(m.graph, t.tolist(), sites)) for m, t in zip(models, times)]
        joints = [joint for joint in self.model.graph.joints if joint.kernel.variant in plans[0]]
        members = ([k.name for k in self.model.graph.kernels[joint.members] if k.name in sites] for joint in joints)
        mixed = combined(samples, self.prospects.conversions, tied={name for names in members for name in names[1:]})
        fastest = min(zip(times, models), key=lambda pair: pair[0].sum())[1]
        finalists = [model for model in (fastest, self.model.relaid(mixed)) if model.layouts != self.model.layouts]
        if not finalists:
            return None
        finalists = finalists[: 1 + (finalists[0].layouts != finalists[-1].layouts)]
        final_plans = [self._plan(model, before) for model in finalists]
        today, earlier, *times = self._timed(
            [self.model, self.model, *finalists], [plans[0], before, *final_plans], share(0.5)
        )
        kernels, model, plan = min(zip(times, finalists, final_plans), key=lambda entry: entry[0].sum())
        if kernels.sum() > _CLEAR_GAIN * min(today.sum(), earlier.sum()):
            return None
        old, new = (
            dict(zip((k.name for k in m.graph.kernels), t)) for m, t in ((self.model, earlier), (model, kernels))
        )
        slowness = {
            variant: float(sum(old.get(k.name, 0) for k in uses) / sum(new[k.name] for k in uses))
            for variant, uses in model.graph.variants().items()
        }
        return Relaid(model, plan, float(earlier.sum() / kernels.sum()), slowness)
