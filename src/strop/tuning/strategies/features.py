"""A schedule in its setting, as numbers for the cost model."""

import math
from functools import lru_cache

from strop.graph.task import Task
from strop.templates import Schedule, Workload


@lru_cache(maxsize=4096)
def shape_features(task: Task) -> dict[str, float]:
    """Logarithms, so that the distance between two tasks is a sum of ratios."""
    output = task.output
    x = task.inputs[0] if task.inputs else output
    axis = 1 if task.op.prefers_channels_last else -1
    channels = output.shape[axis] if output.shape else 1
    amounts = {
        "channels_in": (x.shape[axis] if x.shape else 1) / getattr(task.op, "groups", 1),
        "channels_out": channels,
        "rows": output.size / max(channels, 1),
        "depth": task.flops / max(output.size, 1),
        "window": math.prod(task.inputs[-1].shape[2:]) if len(task.inputs) > 1 and axis == 1 else 1,
        "stride": math.prod(getattr(task.op, "strides", ())),
    }
    return {name: math.log2(max(amount, 1)) for name, amount in amounts.items()}


def features(workload: Workload, schedule: Schedule, estimate: float) -> dict[str, float]:
    variant = workload.variant
    target = workload.target
    row = {
        **shape_features(workload.task),
        f"is_{schedule.template}": 1.0,
        "steps": len(variant.steps),
        "threads": workload.threads,
        "cold": workload.cold,
        "lanes": target.lanes,
        "registers": target.registers,
        "estimated_rate": math.log2(max(workload.task.flops, 1) / estimate / workload.threads),
    }
    row |= {name: math.log2(max(amount, 1e-6)) for name, amount in schedule.traits(workload).items()}
    for name, value in schedule.knobs.items():
        for position, part in enumerate(value[::-1] if isinstance(value, tuple) else (value,)):
            if isinstance(part, str):
                row[f"{name}={part}"] = 1.0
            else:
                row[f"{name}{position}"] = part
    return row


def distance(one: Workload, other: Workload) -> float:
    """How unlike two workloads are; infinite for different operators."""
    if len({(type(op), getattr(op, "name", None)) for op in (one.task.op, other.task.op)}) > 1:
        return math.inf
    a, b = shape_features(one.task), shape_features(other.task)
    apart = sum(abs(a[name] - b[name]) * (2 if name in ("window", "stride") else 0.5) for name in a)
    apart += abs(math.log2(one.threads / other.threads))
    if one.cold != other.cold:
        apart += 0.5
    if one.target.name != other.target.name or (
        one.task.multiplies_integers and one.target.extensions != other.target.extensions
    ):
        apart += 2
    return apart
