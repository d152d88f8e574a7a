"""From a model to kernels. Every command goes through here, so they cannot disagree."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from strop.frontend import Binding, Source, load_proto, read_model, source_name
from strop.frontend.inputs import open_inputs
from strop.graph.kernels import KernelGraph, Storage
from strop.graph.pipeline import to_kernels
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.records import Timing
from strop.schedules import Workload
from strop.targets import Device, Target, default_threads, host_device, resolve_target
from strop.targets.host import checked_threads

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int
    binding: Binding = field(default_factory=Binding)
    exact: bool = False
    opt_level: int = 3
    shapes_are_shared: bool = False  # with other models, so that each takes only those that it has open

    @classmethod
    def of(cls, shapes: Shapes | None, target: str | None, threads: int | None, exact: bool = False) -> "Options":
        return cls(resolve_target(target), checked_threads(threads, default_threads()), Binding(shapes or {}), exact)

    @cached_property
    def device(self) -> Device:
        return host_device(self.target, self.threads)

    def workload(self, variant: Variant, model_bytes: int) -> Workload:
        # Packing enlarges weights, and activations and other programs need their share of the last cache.
        return Workload(variant, self.target, self.threads, cold=model_bytes > self.target.l3_bytes / 4)


def with_shapes_of(inputs: Mapping[str, Array] | None, shapes: Shapes | None) -> Shapes:
    """The arrays to be fed bind whatever open dimensions `shapes` leaves."""
    return {**{name: np.shape(array) for name, array in (inputs or {}).items()}, **(shapes or {})}


def timing_of(workload: Workload) -> Timing:
    return "cold" if workload.cold else "warm"


@dataclass(frozen=True)
class Prepared:
    name: str
    graph: KernelGraph
    nodes: int  # in the user's model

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
        return digest.hexdigest()[:32]

    def workloads(self, options: Options) -> list[Workload]:
        model_bytes = self.graph.constant_bytes
        return [options.workload(variant, model_bytes) for variant in self.graph.variants()]


def prepare(source: Source, options: Options) -> Prepared:
    proto, shapes = load_proto(source), options.binding.shapes
    if options.shapes_are_shared:
        shapes = {name: shapes[name] for name in open_inputs(proto.graph) if name in shapes}
    graph, nodes = read_model(proto, replace(options.binding, shapes=shapes)), len(proto.graph.node)
    del proto  # the graph has its own copy of the weights
    return Prepared(source_name(source), to_kernels(graph, options.opt_level), nodes)
