"""Forwards to `strop.codegen.space`, for the modules that do not import from there yet."""

from strop.codegen.back_ends import back_end_of
from strop.codegen.space import UNCHECKED_ERROR, Space, default_schedule, is_tunable, needs_trial, schedule_from_json
from strop.targets import Target
from strop.templates.template import Template

__all__ = [
    "UNCHECKED_ERROR",
    "Space",
    "automatic",
    "default_schedule",
    "is_tunable",
    "needs_trial",
    "schedule_from_json",
]


def automatic(target: Target) -> type[Template]:
    return back_end_of(target).automatic_template
