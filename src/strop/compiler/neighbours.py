"""The tuned variants that are most like one that has no trials, such as the same layer at another input size.

Open and fixed variants are neighbours of each other.
"""

import json
import math
from collections import defaultdict
from contextlib import suppress
from weakref import WeakKeyDictionary

from strop.graph.task import Json, Variant, canonical_json
from strop.ir.sizes import is_open
from strop.records import RecordStore
from strop.targets import Device
from strop.templates import Workload

_OPEN_DISTANCE = math.log(1.5)

# Each device's tuned variants, by family. They are listed once for each open store, so a tuner's choices for
# untried tasks stay the same throughout its run.
_families: WeakKeyDictionary[RecordStore, dict[Device, dict[str, list[str]]]] = WeakKeyDictionary()


def neighbours(workload: Workload, store: RecordStore, device: Device) -> list[Variant]:
    """Of the same operator, attributes and constant operand shapes; the nearest in size first."""
    by_device = _families.setdefault(store, {})
    if device not in by_device:
        by_device[device] = _list_families(store, device)
    if not by_device[device]:
        return []
    variant = workload.usual.variant
    definitions = json.loads(canonical_json([(v.task.to_json(), v.to_json()) for v in {variant, workload.variant}]))
    families = {_family(*definition) for definition in definitions}  # they differ if an attribute is open
    found = filter(None, (store.variant(name) for family in families for name in by_device[device].get(family, ())))
    return sorted(found, key=lambda other: (_distance(variant, other), other.steps != variant.steps, other.id))


def _list_families(store: RecordStore, device: Device) -> dict[str, list[str]]:
    """It reads no trial and builds no variant, which keeps it cheap for a large database."""
    families = defaultdict(list)
    for variant in store.tuned_variants(device):
        with suppress(AttributeError, LookupError, TypeError):  # defined by another version
            families[_family(*store.definitions(variant))].append(variant)
    return families


def _family(task: Json, variant: Json) -> str:
    """From definitions as they are stored, with sorted keys."""
    operands = variant["inputs"][: len(task["inputs"])]
    shapes = [(x["dtype"], x["shape"] if x.get("constant") else len(x["shape"])) for x in operands]
    return repr((task["op"], task["attributes"], shapes))


def _distance(one: Variant, other: Variant) -> float:
    """`one` has fixed shapes. An open size of the other counts as a little off, whatever it is compared with."""
    sizes = (pair for x, y in zip(one.task.inputs, other.task.inputs) for pair in zip(x.shape, y.shape))
    return sum(_OPEN_DISTANCE if is_open(b) else abs(math.log(max(a, 1) / max(b, 1))) for a, b in sizes)
