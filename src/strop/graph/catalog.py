"""The distinct tasks of any number of models, with their variants and who uses them. It holds no weights."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from strop.graph.kernels import KernelGraph
from strop.graph.task import Task, Variant


class Use(Struct, frozen=True):
    """One kernel of one model."""

    model: str
    kernel: str
    nodes: tuple[str, ...] = ()


@dataclass
class Entry:
    variant: Variant
    uses: dict[Use, None] = field(default_factory=dict)  # an ordered set
    model_bytes: int = 0  # the weights of the largest model that uses it, which decide if they stay in cache

    @property
    def weight(self) -> int:
        return max(len(self.uses), 1)


@dataclass
class Catalog:
    entries: dict[Variant, Entry] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries.values())

    def add(self, variant: Variant, uses: list[Use], model_bytes: int) -> None:
        entry = self.entries.setdefault(variant, Entry(variant))
        entry.uses.update(dict.fromkeys(uses))
        entry.model_bytes = max(entry.model_bytes, model_bytes)

    def merge(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.add(entry.variant, list(entry.uses), entry.model_bytes)

    @classmethod
    def of(cls, model: str, graph: KernelGraph) -> "Catalog":
        catalog, model_bytes = cls(), graph.constant_bytes
        for variant, kernels in graph.variants().items():
            catalog.add(variant, [Use(model, kernel.name, kernel.nodes) for kernel in kernels], model_bytes)
        return catalog

    def by_task(self) -> dict[Task, list[Entry]]:
        tasks: dict[Task, list[Entry]] = {}
        for entry in self:
            tasks.setdefault(entry.variant.task, []).append(entry)
        return tasks
