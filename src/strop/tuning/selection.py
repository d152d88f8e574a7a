"""Which tasks a run tunes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from strop.codegen.space import Space, is_tunable
from strop.compiler.options import Options
from strop.errors import InputError
from strop.graph.catalog import Catalog, Entry
from strop.graph.lookup import find
from strop.graph.standard import op_kind
from strop.graph.task import Task, Variant
from strop.templates.template import Override


@dataclass(frozen=True)
class Selection:
    """Each condition narrows what those above it leave."""

    only: Sequence[str] = ()
    ops: Sequence[str] = ()
    skip_tuned: bool = False
    min_share: float = 0
    top: int | None = None
    template: str | None = None  # the only one whose schedules are tried

    def __post_init__(self) -> None:
        if not 0 <= self.min_share <= 1 or (self.top is not None and self.top < 1):
            raise InputError("--top must be 1 or more, and --min-share between 0% and 100%.")
        for name in self.ops:
            op_kind(name)

    @property
    def is_everything(self) -> bool:
        return not (self.only or self.ops or self.skip_tuned or self.needs_times or self.template)

    @property
    def needs_times(self) -> bool:
        return bool(self.min_share or self.top)

    def entries(
        self, catalog: Catalog, times: Sequence[Mapping[Variant, float]], is_tuned: Callable[[Task], bool]
    ) -> list[Entry]:
        """`times` has, for each model, the seconds that it spends in each variant."""
        tasks = {entry.variant.task for entry in catalog if is_tunable(entry.variant)}
        if self.only:
            tasks = {task for name in self.only for task in _named(catalog, name)}
        if self.ops:
            tasks = {task for task in tasks if type(task.op) in map(op_kind, self.ops)}
        if self.skip_tuned:
            tasks = {task for task in tasks if not is_tuned(task)}
        by_task = [_by_task(model) for model in times]
        if self.min_share:
            tasks &= {task for model in by_task for task in model if model[task] >= self.min_share * model.total()}
        if self.top:
            tasks = set(sorted(tasks, key=lambda task: (-sum(model[task] for model in by_task), task.id))[: self.top])
        return [entry for entry in catalog if entry.variant.task in tasks and is_tunable(entry.variant)]


def served_by(template: str, catalog: Catalog, options: Options) -> Catalog:
    """Return the entries that a template applies to."""
    served = Catalog()
    for entry in catalog:
        space = Space(options.workload(entry.variant, entry.traits), options.exact)
        if space.of_template(template).choices:
            served.merge([entry])
    if not served.entries:
        exactly = " under --exact" if options.exact else ""
        raise InputError(f"the template {template!r} applies to none of these tasks{exactly}. Choose another.")
    return served


def with_task_ids(overrides: Sequence[Override], catalog: Catalog) -> tuple[Override, ...]:
    """Users name tasks as for `--only`."""
    return tuple(
        replace(x, tasks=frozenset(task.id for name in x.tasks for task in _named(catalog, name))) if x.tasks else x
        for x in overrides
    )


def _named(catalog: Catalog, name: str) -> list[Task]:
    variants = [entry.variant for entry, _ in find(catalog, name)]
    if tunable := [variant.task for variant in variants if is_tunable(variant)]:
        return tunable
    raise InputError(f"{name!r} is {variants[0].task}, which has nothing to tune. Choose another kernel.")


def _by_task(times: Mapping[Variant, float]) -> Counter[Task]:
    totals = Counter[Task]()
    for variant, seconds in times.items():
        totals.update({variant.task: seconds})
    return totals
