"""Templates: each turns a task and a setting of its knobs into loop IR."""

from importlib import import_module
from typing import TYPE_CHECKING

from strop.templates.template import Schedule, Template, Workload

if TYPE_CHECKING:
    from strop.templates.space import Space, default_schedule, is_tunable, schedule_from_json
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(name)
        return getattr(import_module("strop.templates.space"), name)


__all__ = ["Schedule", "Space", "Template", "Workload", "default_schedule", "is_tunable", "schedule_from_json"]
