"""The distinct tasks of any number of models, with their variants and who uses them. It holds no weights."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from strop.graph.kernel_sizes import KernelSizes, Shares
from strop.graph.kernels import KernelGraph
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Task, Variant
from strop.ir.sizes import maybe

_RARE_CALLS = 0.02  # what a kernel counts for if no expected request reaches it, since some other request may


class Use(Struct, frozen=True):
    """One kernel of one model."""

    model: str
    kernel: str
    nodes: tuple[str, ...] = ()


class ModelTraits(Struct, frozen=True):
    """What a kernel's schedule depends on, of the whole model around it."""

    weight_bytes: int = 0  # which decide whether the weights stay in the cache
    batched: bool = False  # whether a run may hold several samples, which no schedule may mix
    expected: Shares = ()  # of an open kernel: values of its symbols, and how often each occurs
    checked: tuple[SymbolValues, ...] = ()  # values at which its trials are verified

    @classmethod
    def of(cls, graph: KernelGraph) -> "ModelTraits":
        """Return the traits that all kernels share. A model is batched if an input's first axis may exceed 1."""
        batched = any(tensor.shape and maybe(tensor.shape[0] > 1) for tensor in graph.inputs.values())
        return cls(graph.constant_bytes, batched)

    @classmethod
    def by_variant(cls, graph: KernelGraph, for_trials: bool = False) -> dict[Variant, "ModelTraits"]:
        """Return the traits of each kernel and joint kernel, with their sizes. Only trials need `checked`."""
        shared = cls.of(graph)
        sizes = KernelSizes(graph)
        joints = {variant: [joint.kernel for joint in uses] for variant, uses in graph.joint_variants().items()}
        traits = {}
        for variant, kernels in (graph.variants() | joints).items():
            traits[variant] = shared
            if variant.is_open:
                checked = sizes.checked(kernels) if for_trials else ()
                traits[variant] = replace(shared, expected=sizes.expected(kernels), checked=checked)
        return traits

    @classmethod
    def guess(cls, task: Task, weight_bytes: int = 0) -> "ModelTraits":
        """Guess the traits for a task that comes without its model. They steer only the search, not compiling."""
        batched = any(len(tensor.shape) > 2 and maybe(tensor.shape[0] > 1) for tensor in task.inputs[:1])
        return cls(weight_bytes, batched)

    def merged(self, other: "ModelTraits") -> "ModelTraits":
        """Return the traits for which to tune a kernel that both models use."""
        return ModelTraits(
            weight_bytes=max(self.weight_bytes, other.weight_bytes),
            batched=self.batched or other.batched,
            expected=tuple(dict.fromkeys(self.expected + other.expected)),
            checked=self.checked or other.checked,
        )


@dataclass
class Entry:
    """One variant, and the kernels that use it."""

    variant: Variant
    uses: dict[Use, float] = field(default_factory=dict)  # each with its calls in the mean request
    traits: ModelTraits = ModelTraits()  # of all the models that use it

    @property
    def weight(self) -> int:
        """How many kernels gain when this variant gets faster."""
        return max(len(self.uses), 1)

    @property
    def calls(self) -> float:
        """How often it runs, in one request of each model. That is its `weight`, but for branches and loops."""
        return sum(max(calls, _RARE_CALLS) for calls in self.uses.values()) or 1


@dataclass
class Catalog:
    """The variants of some models, each once."""

    entries: dict[Variant, Entry] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries.values())

    def add(self, variant: Variant, uses: Iterable[Use] | Mapping[Use, float], traits: ModelTraits) -> None:
        entry = self.entries.setdefault(variant, Entry(variant))
        entry.uses.update(uses if isinstance(uses, Mapping) else dict.fromkeys(uses, 1))
        entry.traits = entry.traits.merged(traits)

    def merge(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.add(entry.variant, entry.uses, entry.traits)

    @classmethod
    def of(cls, model: str, graph: KernelGraph) -> "Catalog":
        catalog = cls()
        traits = ModelTraits.by_variant(graph, for_trials=True)
        for variant, kernels in graph.variants().items():
            uses = {Use(model, kernel.name, kernel.nodes): graph.calls(kernel) for kernel in kernels}
            catalog.add(variant, uses, traits[variant])
        return catalog

    def by_task(self) -> dict[Task, list[Entry]]:
        tasks: dict[Task, list[Entry]] = {}
        for entry in self:
            tasks.setdefault(entry.variant.task, []).append(entry)
        return tasks
