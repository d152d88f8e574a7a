"""The tuned variants that are most like one that has no trials, such as the same layer at another input size."""

import math
from collections import defaultdict
from weakref import WeakKeyDictionary

from strop.graph.task import Json, Variant, canonical_json
from strop.records import Store
from strop.targets import Device


class _Index:
    """One device's tuned variants, by operator and attributes. It reads no trial, and each variant only on demand."""

    def __init__(self, store: Store, device: Device) -> None:
        self.by_operator: dict[str, list[str]] = defaultdict(list)
        self.variants: dict[str, Variant | None] = {}
        operators: dict[str, str] = {}
        for task, variant, measured_on, _ in store.series():
            if measured_on == device:
                if task not in operators:
                    operators[task] = _operator(store.definitions(variant)[0])
                self.by_operator[operators[task]].append(variant)


# Made once for each open store, so a tuner's choices for untried tasks stay the same throughout its run.
_indexes: WeakKeyDictionary[Store, dict[Device, _Index]] = WeakKeyDictionary()


def neighbours(variant: Variant, store: Store, device: Device) -> list[Variant]:
    """Of the same operator, attributes and constant operand shapes; the nearest in size first."""
    indexes = _indexes.setdefault(store, {})
    if device not in indexes:
        indexes[device] = _Index(store, device)
    index, found = indexes[device], []
    for name in index.by_operator.get(_operator(variant.task.to_json()), ()):
        if name not in index.variants:
            index.variants[name] = store.variant(name)
        if (other := index.variants[name]) and _operands(other) == _operands(variant):
            found.append(other)
    return sorted(found, key=lambda other: (_distance(variant, other), other.steps != variant.steps, other.id))


def _operator(task: Json) -> str:
    return canonical_json([task.get("op"), task.get("attributes")])


def _operands(variant: Variant) -> list[object]:
    return [(x.dtype, x.shape if x.constant else len(x.shape)) for x in variant.inputs[: len(variant.task.inputs)]]


def _distance(one: Variant, other: Variant) -> float:
    sizes = (pair for x, y in zip(one.task.inputs, other.task.inputs) for pair in zip(x.shape, y.shape))
    return sum(abs(math.log(max(a, 1) / max(b, 1))) for a, b in sizes)
