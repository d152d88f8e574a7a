"""Templates: each turns a task and a setting of its knobs into loop IR."""

from strop.templates.template import Schedule, Template, Workload

__all__ = ["Schedule", "Template", "Workload"]
