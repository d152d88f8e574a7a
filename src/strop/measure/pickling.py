"""What crosses the pipe to a worker. Classes and functions that the other side could not import go by value."""

import io
from collections.abc import Callable
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) > 2:
            # msgspec leaves this on each class that it has read from a record, and it cannot be pickled.
            attributes, _ = reduced[2]
            attributes.pop("__msgspec_cache__", None)
        return reduced


class _ReferringPickler(_Pickler):
    def __init__(self, file: io.BytesIO, reference: Callable[[object], object]) -> None:
        self._reference = reference
        super().__init__(file)

    def persistent_id(self, obj: object) -> object:
        return self._reference(obj)


def pickled(value: object, reference: Callable[[object], object] | None = None) -> bytes:
    """`reference` returns what stands for an object that the reader already has, and None for any other."""
    with io.BytesIO() as file:
        pickler = _ReferringPickler(file, reference) if reference else _Pickler(file)
        pickler.dump(value)
        return file.getvalue()
