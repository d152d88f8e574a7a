"""From a model to kernels. Every command goes through here, so they cannot disagree."""

import hashlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from strop.errors import InputError
from strop.frontend import Binding, Source, read_model
from strop.frontend.inputs import share_of, stored_inputs
from strop.frontend.reader import output_names
from strop.frontend.source import Loaded, load_source
from strop.graph.kernels import KernelGraph, Storage
from strop.graph.pipeline import to_kernels
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.records import Timing
from strop.runtime.program import Signature
from strop.schedules import Workload
from strop.targets import Device, Target, default_threads, host_device, resolve_target
from strop.targets.host import checked_threads

Shapes = Mapping[str, Sequence[int]]
Dims = Mapping[str, int]
Names = str | Sequence[str]


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int
    binding: Binding = field(default_factory=Binding)
    exact: bool = False
    opt_level: int = 3
    shapes_are_shared: bool = False  # with other models, so that each takes only those that it has open

    @classmethod
    def of(
        cls,
        shapes: Shapes | None = None,
        target: str | None = None,
        threads: int | None = None,
        exact: bool = False,
        dims: Dims | None = None,
        outputs: Names | None = None,
        opt_level: int = 3,
    ) -> "Options":
        """From a caller's arguments, which are checked and copied."""
        if opt_level not in range(4):
            raise InputError(f"there is no optimisation level {opt_level!r}. Give 0, 1, 2 or 3.")
        if not isinstance(shapes or {}, Mapping) or not isinstance(dims or {}, Mapping):
            raise InputError('shapes and dims go by name. Write shapes={"x": (1, 3, 224, 224)} or dims={"batch": 1}.')
        names = (outputs,) if isinstance(outputs, str) else tuple(outputs or ())
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"outputs must be the names of tensors, not {outputs!r}. Give a list of strings.")
        binding = Binding(dict(shapes or {}), names, dims=dict(dims or {}))
        return cls(resolve_target(target), checked_threads(threads, default_threads()), binding, exact, opt_level)

    @cached_property
    def device(self) -> Device:
        return host_device(self.target, self.threads)

    def workload(self, variant: Variant, model_bytes: int) -> Workload:
        # Packing enlarges weights, and activations and other programs need their share of the last cache.
        return Workload(variant, self.target, self.threads, cold=model_bytes > self.target.l3_bytes / 4)


def with_shapes_of(inputs: Mapping[str, Array] | None, shapes: Shapes | None) -> Shapes:
    """The arrays to be fed bind whatever open dimensions `shapes` leaves."""
    if not inputs:
        return shapes or {}
    return {**{name: np.shape(array) for name, array in inputs.items()}, **(shapes or {})}


def timing_of(workload: Workload) -> Timing:
    return "cold" if workload.cold else "warm"


@dataclass(frozen=True)
class Prepared:
    name: str
    graph: KernelGraph
    nodes: int  # in the user's model
    binding: Binding = field(default_factory=Binding)  # as far as it concerns this model
    signature: Signature = field(default_factory=Signature)

    @cached_property
    def key(self) -> str:
        """A hash of the kernels, their wiring and their weights."""
        digest, numbers = hashlib.sha256(), dict[Storage, int]()
        for kernel in self.graph.kernels:
            digest.update(kernel.variant.id.encode())
            for place in (*kernel.inputs, kernel.output):
                if place.storage not in numbers:
                    numbers[place.storage] = len(numbers)
                    if place.storage.array is not None:
                        digest.update(place.storage.array.reshape(-1).view(np.uint8).data)
                digest.update(f"{numbers[place.storage]}+{place.offset};".encode())
        digest.update("".join(variant.id for variant in self.graph.joint_variants()).encode())
        return digest.hexdigest()[:32]

    def joined(self, chosen: Container[Variant]) -> "Prepared":
        """With the joint kernels that a plan has chosen."""
        return replace(self, graph=self.graph.joined(chosen))

    def workloads(self, options: Options) -> list[Workload]:
        model_bytes = self.graph.constant_bytes
        return [options.workload(variant, model_bytes) for variant in self.graph.variants()]


def prepare(source: Source | Loaded, options: Options) -> Prepared:
    loaded = load_source(source)
    binding = share_of(loaded.proto.graph, options.binding) if options.shapes_are_shared else options.binding
    graph, name, nodes = read_model(loaded, binding), loaded.name, len(loaded.proto.graph.node)
    signature = signature_of(loaded, binding, [x.name for x in graph.inputs])
    del loaded  # the graph has its own copy of the weights
    return Prepared(name, to_kernels(graph, options.opt_level), nodes, binding, signature)


def signature_of(loaded: Loaded, binding: Binding, inputs: Sequence[str]) -> Signature:
    graph = loaded.proto.graph
    stored, outputs = stored_inputs(graph), output_names(graph, binding.outputs)
    taken = {*inputs, *stored}
    spare = tuple(info.name for info in graph.input if info.name not in taken)
    return Signature(tuple(stored), spare, tuple(outputs) if len(set(outputs)) < len(outputs) else ())
