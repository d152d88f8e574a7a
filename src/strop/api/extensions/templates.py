"""The checks that a user's template has to pass before anything is tuned or stored."""

import inspect
import re
import sys
from collections.abc import Hashable, Sequence
from dataclasses import Field
from typing import Any, get_type_hints

import cloudpickle
import msgspec
from msgspec import inspect as kinds

from strop.errors import PluginError, blaming
from strop.measure.pickling import pickled
from strop.templates.template import Template, knob_fields

_PLAIN = (kinds.IntType, kinds.FloatType, kinds.BoolType, kinds.StrType, kinds.NoneType, kinds.LiteralType)
_TYPES = "int, float, bool, str, None, or a tuple or NamedTuple of those"

# The built-in names of version 0.1, and "generic" of older records. Never add one: a user's template may have it
# already. Any other built-in template gives way to a user's of its name.
_RESERVED_NAMES = (
    *("attention", "auto", "depthwise", "direct", "generic", "matmul", "pooling", "rows", "strassen", "strips"),
    *("winograd", "gpu_attention", "gpu_auto", "gpu_conv", "gpu_depthwise", "gpu_matmul", "gpu_rows"),
)


def check_templates(templates: Sequence[type[Template]]) -> None:
    taken = {*_RESERVED_NAMES}
    for template in templates:
        name = vars(template).get("template")
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise PluginError(f'the template {template.__name__} needs a name of its own. Add template = "my_name".')
        if name in taken:
            raise PluginError(f"two templates are called {name!r}. Give {template.__name__} another name.")
        taken.add(name)
        with blaming(f"the template {name!r}"):
            _check(template)
            _check_picklable(template)


def _check(template: type[Template]) -> None:
    if inspect.isabstract(template):
        raise PluginError(f"it lacks {' and '.join(sorted(template.__abstractmethods__))}. Define each.")
    if any(isinstance(value, Field) for value in vars(template).values()):
        raise PluginError("it has knobs, but is no dataclass. Put @dataclass(frozen=True) above it.")
    for knob in knob_fields(template):
        if "choices" not in knob.metadata:
            raise PluginError(f"its field {knob.name!r} is no knob. Declare it with knob(...), or as a ClassVar.")
        if not _survives_json(kinds.type_info(get_type_hints(template)[knob.name])):
            raise PluginError(f"its knob {knob.name!r} has a type that records cannot hold. Use {_TYPES}.")
        choices = knob.metadata["choices"]
        if not callable(choices):
            if not isinstance(choices, Sequence) or not choices:
                raise PluginError(f"its knob {knob.name!r} has no choices. Give a list, or a function that makes one.")
            for value in choices:
                if as_stored(template, knob.name, value) != value:
                    raise PluginError(f"{value!r} is not of the type of its knob {knob.name!r}. Change one of them.")


def _survives_json(kind: kinds.Type) -> bool:
    match kind:
        case kinds.TupleType():
            return all(map(_survives_json, kind.item_types))
        case kinds.VarTupleType():
            return _survives_json(kind.item_type)
        case kinds.NamedTupleType():
            return all(_survives_json(field.type) for field in kind.fields)
        case kinds.UnionType():
            return all(map(_survives_json, kind.types))
    return isinstance(kind, _PLAIN)


def as_stored(template: type[Template], knob: str, value: Any) -> Hashable:
    """Return a knob's value as it comes back from a record."""
    kind = get_type_hints(template)[knob]
    try:
        stored: Hashable = msgspec.json.decode(msgspec.json.encode(value, enc_hook=lambda x: x.tolist()), type=kind)
    except (msgspec.ValidationError, AttributeError, TypeError) as error:
        raise PluginError(f"{value!r} is not a value for the knob {knob!r} ({error}). Correct it.") from None
    return stored


def _check_picklable(template: type[Template]) -> None:
    """Workers are sent the whole class, since its file may have changed or lie where they cannot import it."""
    module = sys.modules.get(template.__module__)
    if module and module.__name__ != "__main__":
        cloudpickle.register_pickle_by_value(module)
    try:
        pickled(template)
    except Exception as error:
        raise PluginError(f"it cannot be sent to a worker ({error}). Make such objects inside emit.") from None
