"""Lists of arrays and None, as Python gives and gets sequences and optionals. A program knows only their tensors."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from strop.codegen.feeds import as_array, checked_open_array
from strop.codegen.program import DeclaredShape
from strop.errors import InputError, ShapeError
from strop.graph.limits import HIGHEST_RANK
from strop.graph.structured import FIRST_SIZE_COLUMN, TABLE_COLUMNS, Structured, table_row
from strop.ir.dtypes import INT8, INT64, UINT8
from strop.ir.loops import Array


def as_tensors(
    feeds: Mapping[str, Any], entries: Iterable[Structured], shapes: Mapping[str, DeclaredShape]
) -> Mapping[str, Any]:
    """Return the feeds with each sequence and optional as its tensors. `shapes` are those of all tensors.

    A caller may also give those tensors itself, as an .npz file must.
    """
    if not isinstance(feeds, Mapping):
        return feeds  # and the program says what is wrong
    tensors = dict(feeds)
    for entry in entries:
        if entry.is_in_bytes:
            if getattr(feeds.get(entry.name), "dtype", None) == entry.dtype.numpy:
                tensors[entry.name] = feeds[entry.name].astype(INT8 if entry.dtype.is_signed else UINT8)
            continue
        if entry.tensors[-1] in feeds:
            continue
        if not entry.is_optional and entry.name not in feeds:
            raise InputError(f"input {entry.name!r} is missing. Give a list of {entry.dtype} arrays.")
        value = tensors.pop(entry.name, None)
        if entry.is_optional:
            tensors[entry.present] = np.array(value is not None)
        if entry.is_sequence:
            parts = [] if value is None and entry.is_optional else value
            tensors[entry.elements], tensors[entry.shapes] = _packed(entry, parts)
        elif value is None:
            shape = [size if isinstance(size, int) else 0 for size in shapes[entry.name]]
            tensors[entry.name] = np.zeros(shape, entry.dtype)
        else:
            tensors[entry.name] = value
    return tensors


def _packed(entry: Structured, parts: object) -> tuple[Array, Array]:
    if not isinstance(parts, list | tuple):
        raise InputError(f"input {entry.name!r} is a sequence. Give a list of {entry.dtype} arrays.")
    elements = [np.empty(0, entry.dtype)]
    table = np.empty((len(parts), TABLE_COLUMNS), INT64)
    start = 0
    for number, part in enumerate(parts):
        name = f"{entry.name}[{number}]"
        if entry.shape is None:
            array = as_array(name, part, entry.dtype)
        else:
            array = checked_open_array(name, part, entry.dtype, entry.shape)
        if array.ndim > HIGHEST_RANK:
            raise ShapeError(f"input {name!r} has {array.ndim} axes, and {HIGHEST_RANK} are the most. Merge some.")
        elements.append(array.ravel())
        table[number] = table_row(start, array.shape)
        start += array.size
    return np.concatenate(elements), table


def from_tensors(tensors: Mapping[str, Array], entries: Iterable[Structured]) -> dict[str, Any]:
    """Return a program's outputs by name, with a list for each sequence and None for each empty optional."""
    outputs: dict[str, Any] = dict(tensors)
    for entry in entries:
        if entry.is_optional and not tensors[entry.present]:
            outputs[entry.name] = None
        elif entry.is_sequence:
            outputs[entry.name] = [_part(tensors[entry.elements], row) for row in tensors[entry.shapes].tolist()]
        elif entry.rank_varies:
            padded = tensors[entry.name]
            outputs[entry.name] = padded.reshape(padded.shape[: tensors[entry.rank].item()])
        if entry.is_in_bytes:
            outputs[entry.name] = outputs[entry.name].astype(entry.dtype.numpy)
    return outputs


def _part(elements: Array, row: Sequence[int]) -> Array:
    start, rank = row[:FIRST_SIZE_COLUMN]
    shape = row[FIRST_SIZE_COLUMN : FIRST_SIZE_COLUMN + rank]
    return elements[start : start + prod(shape)].reshape(shape)
