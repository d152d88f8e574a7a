"""Templates: each turns a task and a setting of its knobs into loop IR."""

from strop.schedules.space import Space, default_schedule, is_tunable, schedule_from_json
from strop.schedules.template import Schedule, Workload

__all__ = ["Schedule", "Space", "Workload", "default_schedule", "is_tunable", "schedule_from_json"]
