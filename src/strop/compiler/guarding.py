"""Add the guard to the plan of a calibrated model. Only compiling does, so tuning spends no time on its kernels."""

from dataclasses import replace

from strop.codegen.space import default_schedule
from strop.compiler.options import Options
from strop.compiler.plan import Plan
from strop.compiler.prepare import Prepared
from strop.graph.flow import all_segments
from strop.graph.precision.calibrated.guard import guard_of


def with_guard(model: Prepared, plan: Plan, options: Options) -> Plan:
    """Return the plan with more kernels after its own, if the model needs them."""
    bands = model.narrowing.calibration.bands
    if not bands:
        return plan
    graph = model.fused.kernels(plan.layouts, guard_of(model.wide.graph, bands))
    visits = (1.0,) * len(all_segments(graph.flow))
    courses = (
        course._replace(values=graph.sizes.completed(course.values), visits=visits) for course in plan.graph.expected
    )
    joints = tuple(joint for joint in graph.joints if joint.first < len(plan.graph.kernels))
    graph = replace(graph, expected=tuple(courses), joints=joints)
    # Exact schedules need no check, and do not enlarge weights that are seldom read.
    added = (workload for workload in options.workloads(graph) if workload.variant not in plan.schedules)
    schedules = {workload.variant: default_schedule(workload, exact=True) for workload in added}
    return replace(plan, graph=graph, schedules={**plan.schedules, **schedules})
