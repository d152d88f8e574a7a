"""Records as JSON lines: one trial a line, each complete in itself."""

from collections.abc import Iterator
from functools import lru_cache

import msgspec

from strop.graph.task import Json
from strop.records.store import Store

VERSION = 1


def export_lines(store: Store) -> Iterator[Json]:
    """A plan travels in the line of one of its trials."""
    plans, definitions = store.plans(), lru_cache(maxsize=256)(store.definitions)
    for trial in store.trials():
        line = {"version": VERSION, **msgspec.to_builtins(trial), "seconds": trial.seconds}
        line["task_definition"], line["variant_definition"] = definitions(trial.variant)
        if carried := [
            plan for plan in plans if plan.device == trial.device and trial.variant in plan.kernels
        ]:
            line["plans"] = msgspec.to_builtins(carried)
            plans = [plan for plan in plans if plan not in carried]
        yield line
