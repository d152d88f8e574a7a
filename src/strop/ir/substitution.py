"""Find and replace the open sizes anywhere inside a value, such as an operator, a shape or a variant."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from strop.ir.sizes import Dim, Size, value_of

T = TypeVar("T")


def open_sizes_in(value: object) -> Iterator[Size]:
    """Yield each `Size` in some nested tuples, dataclasses and structs, in the order of their fields."""
    if isinstance(value, Size):
        yield value
    else:
        for part in _parts(value).values():
            yield from open_sizes_in(part)


def has_open_sizes(value: object) -> bool:
    return next(open_sizes_in(value), None) is not None


def with_sizes(value: T, function: Callable[[Size], Dim]) -> T:
    """Return a value with `function` applied to each `Size` inside it. Parts that have none are shared."""
    result: Any = value
    if isinstance(value, Size):
        result = function(value)
    else:
        parts = _parts(value)
        changed = {key: new for key, part in parts.items() if (new := with_sizes(part, function)) is not part}
        if changed:
            result = _replaced(value, parts, changed)
    typed: T = result
    return typed


def at_sizes(value: T, values: Sequence[int]) -> T:
    """Return a value with a number in the place of each `Size`, given the value of each symbol."""
    return with_sizes(value, lambda size: value_of(size, values))


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, int | str | float):
        return {}
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _replaced(value: Any, parts: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        items = (parts | changed).values()
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.replace(value, **changed)
    return dataclasses.replace(value, **changed)
