"""What a run searches: `space=` and `knobs=`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from strop.api.extensions.templates import as_stored
from strop.codegen.back_ends import built_in_templates
from strop.compiler.options import Options
from strop.errors import InputError
from strop.graph.pipeline import one_or_many
from strop.suggestions import did_you_mean
from strop.templates.ranges import bounds_of, is_within_bounds
from strop.templates.template import Override, Template, knob_fields


@dataclass(frozen=True)
class Knobs:
    """Your own values for some knobs of one template, to give to `strop.tune` as `knobs`.

    `Knobs("direct", tasks="conv1", add={"pixel_block": [96, 160]})` adds two values for one layer. See
    docs/extending/knobs.md.

    template: The template, or its name.
    tasks: The nodes, kernels, task ids or globs that get the values. By default every task does.
    set: For each knob, the values to search instead of its own.
    add: For each knob, the values to search beside its own.
    """

    template: str | type[Template]
    tasks: str | Sequence[str] = ()
    set: Mapping[str, Iterable[Any]] = field(default_factory=dict)
    add: Mapping[str, Iterable[Any]] = field(default_factory=dict)


def with_space(options: Options, space: str, knobs: Knobs | Sequence[Knobs] = ()) -> Options:
    if space not in ("default", "wide"):
        raise InputError(f"there is no space {space!r}. Choose default or wide.")
    overrides = tuple(override for entry in one_or_many(knobs) for override in _overrides(entry, options))
    return replace(options, scope=replace(options.scope, wide=space == "wide", overrides=overrides))


def find_template(given: str | type[Template], options: Options) -> type[Template]:
    """Return the built-in or plugin template with that name or class."""
    templates = {template.template: template for template in (*built_in_templates(), *options.scope.templates)}
    name = str(getattr(given, "template", given))
    if name not in templates:
        offer = did_you_mean(name, templates)
        raise InputError(f"there is no template {name!r}.{offer} Give one of {', '.join(templates)}, or its plugin.")
    return templates[name]


def _overrides(knobs: object, options: Options) -> Iterator[Override]:
    if not isinstance(knobs, Knobs) or not isinstance(knobs.set, Mapping) or not isinstance(knobs.add, Mapping):
        raise InputError(f'{knobs!r} sets no knobs. Write extend.Knobs("direct", set={{"unroll": [1, 2]}}).')
    template = find_template(knobs.template, options)
    tasks = one_or_many(knobs.tasks)
    if not all(isinstance(task, str) for task in tasks):
        raise InputError(f"tasks must be names, not {knobs.tasks!r}. Give nodes, kernels, task ids or globs.")
    for extends, given in ((False, knobs.set), (True, knobs.add)):
        for knob, values in given.items():
            yield Override(template.template, knob, _values(template, knob, values), extends, frozenset(tasks) or None)


def _values(template: type[Template], knob: str, given: object) -> tuple[Hashable, ...]:
    declared = {entry.name: entry.metadata for entry in knob_fields(template)}
    if knob not in declared:
        offer = did_you_mean(str(knob), declared)
        raise InputError(f"{template.template} has no knob {knob!r}.{offer} It has: {', '.join(declared) or 'none'}.")
    values = tuple(dict.fromkeys(as_stored(template, knob, value) for value in one_or_many(given)))
    if not values:
        raise InputError(f"no value is given for the knob {knob!r}. List at least one.")
    choices = declared[knob]["choices"]
    own = () if callable(choices) else tuple(choices)
    least, most = bounds_of(template)[knob]
    for value in values:
        if isinstance(value, str) and own and value not in own:
            raise InputError(f"the knob {knob!r} cannot be {value!r}. Choose from {', '.join(map(str, own))}.")
        if not is_within_bounds(value, least, most):
            raise InputError(
                f"the knob {knob!r} cannot be {value!r}. Give whole numbers from {least} up, to {most:,} in all."
            )
    return values
