"""Templates: each turns a task and a setting of its knobs into loop IR."""

from strop.templates.space import Space, default_schedule, is_tunable, schedule_from_json
from strop.templates.template import Schedule, Template, Workload

__all__ = ["Schedule", "Space", "Template", "Workload", "default_schedule", "is_tunable", "schedule_from_json"]
