"""A model's plan: its layouts, its joint kernels and a schedule for each kernel. The records decide all three."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import TypeVar

import msgspec

from strop.codegen.space import default_schedule
from strop.compiler.build import BuiltKernel, generator_digest
from strop.compiler.choice import Choice, choose
from strop.compiler.options import Options
from strop.compiler.prepare import Prepared
from strop.errors import warn_while_compiling
from strop.graph.catalog import ModelTraits
from strop.graph.kernels import Kernel, KernelGraph
from strop.graph.layout.sites import LAYOUTS, Layout
from strop.graph.precision.sites import Narrowing
from strop.graph.task import Variant
from strop.ops.chain import Chain
from strop.ops.precision import PRECISIONS
from strop.records import RecordStore, StoredPlan
from strop.records.store import tolerated_key
from strop.records.types import PrecisionFindings, Tolerated
from strop.templates import Schedule, Workload
from strop.templates.cpu.strips import Strips
from strop.templates.gates import gate_operand

T = TypeVar("T")

_JOINT_GAIN = 0.95  # a joint kernel's time over its members', below which it is used although no model was checked
_LARGE_LINK = 6 << 20  # bytes for each thread; on less, quantised strips can be slower than their layers apart
_MOST_FLOPS_A_BYTE = 200  # of that link; layers with more arithmetic hide the wait for memory anyway


@dataclass(frozen=True)
class Plan:
    """Plans of one model are equal if they have the same layouts and schedules."""

    layouts: Mapping[str, Layout]  # by site, where they are not the usual ones
    graph: KernelGraph = field(compare=False)  # in those layouts, with no kernels joined
    schedules: Mapping[Variant, Schedule]  # of every kernel of `graph`, and of the joint kernels that are used
    choices: Mapping[Variant, Choice] = field(default_factory=dict, compare=False)  # if the records chose them

    @cached_property
    def joined(self) -> KernelGraph:
        """The kernels as they run: each joint kernel that is used has taken the place of its members."""
        return self.graph.joined(self.schedules)

    @property
    def joints(self) -> dict[Variant, Schedule]:
        """The joint kernels that are used."""
        return {
            variant: self.schedules[variant] for variant in self.graph.joint_variants() if variant in self.schedules
        }

    def with_schedules(self, changes: Mapping[Variant, Schedule]) -> Plan:
        return Plan(self.layouts, self.graph, {**self.schedules, **changes})

    def without_joints(self) -> Plan:
        return replace(self, schedules={variant: self.schedules[variant] for variant in self.graph.variants()})


def stored_plan(model: Prepared, options: Options, store: RecordStore) -> StoredPlan | None:
    """Return the fastest plan that the options allow, of those that have the model's precisions."""
    plans = allowed_plans(model, options, store)
    return next((stored for stored in plans if stored_narrowing(model, stored) == model.narrowing), None)


def allowed_plans(model: Prepared, options: Options, store: RecordStore) -> list[StoredPlan]:
    """Return the plans that were checked at the options' tolerance or a tighter one, the fastest first.

    If the newest is for this very tolerance, it comes first: it has beaten the others side by side.
    """
    tolerance = options.tolerance
    plans = []
    if tolerance:
        for stored in tolerated_plans(model, options, store):
            assert stored.tolerated
            if stored.tolerated.measure == tolerance.measure and stored.tolerated.limit <= tolerance.limit:
                plans.append(stored)
    device = options.device_for(*(model.unnarrowed or model).tasks)
    # With no plans, the key is not needed, which reads every weight.
    if (tolerance is None or tolerance.allows_default) and store.has_plans(device):
        plans += filter(None, [store.plan(model.key, options.exact, device)])
    newest = max(plans, key=lambda stored: stored.at, default=None)
    has_beaten_all = tolerance and newest and newest.tolerated and newest.tolerated.limit == tolerance.limit
    return sorted(plans, key=lambda stored: 0 if has_beaten_all and stored is newest else stored.seconds)


def tolerated_plans(model: Prepared, options: Options, store: RecordStore) -> list[StoredPlan]:
    """Return the model's plans for any tolerance, the oldest first."""
    # A plan lies with its kernels' trials, and those of narrow kernels are kept under a longer name of the target.
    names = dict.fromkeys([options.device.target, options.target.integer_name, options.target.full_name])
    devices = (msgspec.structs.replace(options.device, target=name) for name in names)
    plans = (store.tolerated_plans(model.key, device) for device in devices if store.has_plans(device))
    return sorted(chain.from_iterable(plans), key=lambda stored: stored.at)


def stored_narrowing(model: Prepared, stored: StoredPlan) -> Narrowing:
    """Return the precisions that `tune` chose. Like layouts, they are stored by the number of their site."""
    if not stored.tolerated or not stored.tolerated.precisions:
        return Narrowing({})
    precisions = {
        site: name
        for number, site in enumerate(model.precision_sites)
        for name in PRECISIONS
        if name == stored.tolerated.precisions.get(str(number))
    }
    calibration = stored.tolerated.calibration
    if calibration:
        names = {str(number): site for number, site in enumerate(model.precision_sites)}
        sites = {names[number]: entry for number, entry in calibration.sites.items() if number in names}
        calibration = msgspec.structs.replace(calibration, sites=sites)
    return Narrowing.of(precisions, calibration)


def numbered(model: Prepared, by_site: Mapping[str, T]) -> dict[str, T]:
    """Return what is known of some precision sites under their numbers, as a stored plan has it."""
    return {str(number): by_site[site] for number, site in enumerate(model.precision_sites) if site in by_site}


def stored_layouts(model: Prepared, stored: StoredPlan | None) -> dict[str, Layout]:
    """The layouts that `tune` chose. They are stored by the number of their site, since a model's key ignores names."""
    names = stored.layouts if stored else {}
    return {
        site: layout
        for number, site in enumerate(model.open_sites)
        for layout in LAYOUTS
        if layout == names.get(str(number))
    }


def to_stored(
    model: Prepared,
    plan: Plan,
    built: Mapping[Variant, BuiltKernel],
    options: Options,
    seconds: float,
    error_limit: float,
    *,
    error: float = 0.0,
    samples: int = 0,
    findings: PrecisionFindings | None = None,
) -> StoredPlan:
    """Return the record of a plan that has just been checked. The last three matter only with a tolerance."""
    sites = enumerate(model.open_sites)
    tolerance = options.tolerance
    tolerated = None
    if tolerance:
        precisions: dict[str, str] = dict(numbered(model, model.narrowing.precisions))
        used = model.narrowing.calibration
        calibration = msgspec.structs.replace(used, sites=numbered(model, used.sites)) if used.sites else None
        tolerated = Tolerated(tolerance.limit, tolerance.measure, error, samples, precisions, calibration, findings)
    return StoredPlan(
        model=tolerated_key(model.key, str(tolerance)) if tolerance else model.key,
        exact=options.exact,
        device=options.device_for(*model.tasks),
        at=time.time(),
        seconds=seconds,
        error_limit=min(error_limit, 1),
        kernels={v.id: (schedule.to_json(), built[v].digest) for v, schedule in plan.schedules.items()},
        generator=generator_digest(),
        layouts={str(number): plan.layouts[site] for number, site in sites if site in plan.layouts},
        structure=model.structure,
        pipeline=options.pipeline.flags,
        tolerated=tolerated,
    )


def choose_plan(model: Prepared, options: Options, store: RecordStore) -> Plan:
    stored = stored_plan(model, options, store)
    layouts = stored_layouts(model, stored)
    graph = model.laid_out(layouts)
    choices = {workload.variant: choose(workload, options, store, stored) for workload in options.workloads(graph)}
    choices |= choose_joints(graph, choices, options, store, stored)
    schedules = {variant: choice.schedule for variant, choice in choices.items()}
    return Plan(layouts, graph, schedules, choices)


def choose_joints(
    graph: KernelGraph,
    members: Mapping[Variant, Choice],
    options: Options,
    store: RecordStore,
    stored: StoredPlan | None,
) -> dict[Variant, Choice]:
    """Return the joint kernels that beat their members: inside the model or, if it was never checked, alone.

    If none of its members has been tuned, a joint kernel is used where it is known to gain.
    """
    chosen = {}
    traits = ModelTraits.by_variant(graph) if graph.joints else {}
    for variant, joints in graph.joint_variants().items():
        own_members = [members[kernel.variant] for kernel in graph.kernels[joints[0].members]]
        member_seconds = [member.seconds or 0 for member in own_members]
        has_evidence = variant.id in stored.kernels if stored else all(member_seconds)
        workload = options.workload(variant, traits[variant])
        needs_no_trial = has_evidence if stored else not any(member.is_tuned for member in own_members)
        is_default = needs_no_trial and (
            _gains_untuned(workload) or _saves_a_gate(workload, graph.kernels[joints[0].members], options, traits)
        )
        if not has_evidence and not is_default:
            continue
        choice = choose(workload, options, store, stored)
        is_faster_alone = (choice.seconds or math.inf) < _JOINT_GAIN * sum(member_seconds)
        if is_default or (choice.is_tuned and (stored or is_faster_alone)):
            chosen[variant] = choice
    return chosen


def _gains_untuned(joint: Workload) -> bool:
    """Whether its layers, if apart, would spend much time waiting for memory at each expected size."""
    if joint.task.precision:  # that has not been measured
        return False
    op = joint.task.op
    assert isinstance(op, Chain)
    least = _LARGE_LINK * joint.threads
    if not joint.task.multiplies_integers:  # floats gain as soon as a link clearly outgrows the threads' own caches
        least = joint.target.l2_bytes * (joint.threads + 1)
    tasks = (point.task for point, _ in joint.points)
    return all(op.largest_link(*task.inputs) > max(least, task.flops / _MOST_FLOPS_A_BYTE) for task in tasks)


def _saves_a_gate(
    joint: Workload, members: Sequence[Kernel], options: Options, traits: Mapping[Variant, ModelTraits]
) -> bool:
    """Whether it is a gate and its convolution, and as one product has a lower estimate than the two have apart."""

    def cycles(workload: Workload) -> float:
        return default_schedule(workload, options.exact).expected_cycles(workload)

    if joint.task.precision or gate_operand(joint.variant) is None:
        return False
    if isinstance(default_schedule(joint, options.exact), Strips):
        return False
    return cycles(joint) < sum(cycles(options.workload(x.variant, traits[x.variant])) for x in members)


def warn_of_other_pipeline(model: Prepared, options: Options, store: RecordStore) -> None:
    """Warn if the model was tuned only with other passes or layouts, which gave it other kernels."""
    if stored_plan(model, options, store):  # the usual case, which then needs no search of all the plans
        return
    plans = store.plans_like(model.structure, options.device_for(*model.tasks))
    flags = options.pipeline.flags
    if not plans or any(stored.pipeline == flags or stored.model == model.key for stored in plans):
        return
    tuned_with = " ".join(plans[-1].pipeline) or "the default pipeline"
    given = " ".join(flags) or "the default pipeline"
    warn_while_compiling(
        f"{model.name} was tuned with {tuned_with}, but is now read with {given}, which gives other kernels. "
        "Use the same passes, plugins and layouts as for tuning, or tune again with these."
    )
