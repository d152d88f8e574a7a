"""From a model to kernels. Every command goes through here, so they cannot disagree."""

import hashlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from strop.errors import InputError
from strop.frontends.onnx import Binding, Source, read_model
from strop.frontends.onnx.converters.registry import Converter
from strop.frontends.onnx.inputs import share_of, stored_inputs
from strop.frontends.onnx.reader import output_names
from strop.frontends.onnx.source import Loaded, load_source
from strop.graph.catalog import ModelTraits
from strop.graph.dump import Dump
from strop.graph.fused import Fused, run_passes
from strop.graph.fusion import Group
from strop.graph.graph import Graph
from strop.graph.kernels import KernelGraph, Storage
from strop.graph.layout.sites import Layout
from strop.graph.pipeline import Recipe
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.records import Timing
from strop.runtime.program import Signature
from strop.targets import Device, Target, default_threads, host_device, resolve_target
from strop.targets.host import checked_threads
from strop.templates import Workload
from strop.templates.template import Scope

Shapes = Mapping[str, Sequence[int]]
Dims = Mapping[str, int]
Names = str | Sequence[str]

_CPU_STEPS = {"strips", "layout_search"}  # they suit caches and vector registers


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int
    binding: Binding = field(default_factory=Binding)
    exact: bool = False
    recipe: Recipe = field(default_factory=Recipe)
    shapes_are_shared: bool = False  # with other models, so that each takes only those that it has open
    scope: Scope = field(default_factory=Scope)
    operators: Mapping[str, Converter] = field(default_factory=dict)  # the user's own, by `domain.Type`
    other_device: Device | None = None  # whose records count, if not this machine's

    @classmethod
    def of(
        cls,
        shapes: Shapes | None = None,
        target: str | None = None,
        threads: int | None = None,
        exact: bool = False,
        dims: Dims | None = None,
        outputs: Names | None = None,
    ) -> "Options":
        """From a caller's arguments, which are checked and copied."""
        if not isinstance(shapes or {}, Mapping) or not isinstance(dims or {}, Mapping):
            raise InputError('shapes and dims go by name. Write shapes={"x": (1, 3, 224, 224)} or dims={"batch": 1}.')
        names = (outputs,) if isinstance(outputs, str) else tuple(outputs or ())
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"outputs must be the names of tensors, not {outputs!r}. Give a list of strings.")
        binding = Binding(dict(shapes or {}), names, dims=dict(dims or {}))
        return cls(resolve_target(target), checked_threads(threads, default_threads()), binding, exact)

    def for_one_of_many(self, model: str) -> "Options":
        return replace(self, shapes_are_shared=True, recipe=self.recipe.for_one_of_many(model))

    def on(self, target: Target, device: Device) -> "Options":
        """For that device, with its threads and its records."""
        return replace(self, target=target, threads=device.threads, other_device=device)

    @cached_property
    def device(self) -> Device:
        return self.other_device or host_device(self.target, self.threads)

    def workload(self, variant: Variant, traits: ModelTraits) -> Workload:
        # Packing enlarges weights, and activations and other programs need their share of the last cache.
        is_cold = traits.weight_bytes > self.target.l3_bytes / 4
        return Workload(
            variant, self.target, 1 if self.target.gpu else self.threads, is_cold, self.scope, traits.batched
        )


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
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # as searched, by site
    open_sites: dict[str, Group] = field(default_factory=dict)  # those whose layout the search may change
    closed_sites: tuple[str, ...] = ()  # those that the pipeline keeps from the search
    fused: Fused | None = None  # kept only if a site is open
    first: "Prepared | None" = None  # the model as first prepared, if this is not it
    structure: str = ""  # see `structure_of`

    @cached_property
    def key(self) -> str:
        """A hash of the kernels, their wiring and their weights, as first prepared."""
        if self.first:
            return self.first.key
        digest, numbers = hashlib.sha256(), dict[Storage, int]()
        for kernel in self.graph.kernels:
            digest.update(kernel.variant.id.encode())
            for place in (*kernel.inputs, kernel.output):
                if place.storage not in numbers:
                    numbers[place.storage] = len(numbers)
                    if place.storage.constant is not None:
                        with place.storage.contents() as contents:
                            digest.update(contents.view(np.uint8).data)
                digest.update(f"{numbers[place.storage]}+{place.offset};".encode())
        digest.update("".join(variant.id for variant in self.graph.joint_variants()).encode())
        digest.update("".join(self.closed_sites).encode(errors="backslashreplace"))
        return digest.hexdigest()[:32]

    def relaid(self, layouts: Mapping[str, Layout], joints: bool = True) -> "Prepared":
        """With these layouts in the place of any searched before. Those for sites that are not open are dropped."""
        if self.fused is None:
            return self if joints else replace(self, graph=replace(self.graph, joints=()), first=self.first or self)
        kept = {site: layout for site, layout in layouts.items() if site in self.open_sites}
        return replace(self, graph=self.fused.kernels(kept, joints), layouts=kept, first=self.first or self)

    def joined(self, chosen: Container[Variant]) -> "Prepared":
        """With the joint kernels that a plan has chosen."""
        return replace(self, graph=self.graph.joined(chosen))

    def workloads(self, options: Options) -> list[Workload]:
        traits = ModelTraits.of(self.graph)
        return [options.workload(variant, traits) for variant in self.graph.variants()]


def prepare(source: Source | Loaded, options: Options) -> Prepared:
    loaded = load_source(source)
    binding = share_of(loaded.proto.graph, options.binding) if options.shapes_are_shared else options.binding
    graph, name, nodes = read_model(loaded, binding, options.operators), loaded.name, len(loaded.proto.graph.node)
    signature = signature_of(loaded, binding, [x.name for x in graph.inputs])
    del loaded  # the graph keeps only the weights that it uses
    structure = structure_of(graph)
    dump, recipe = Dump(options.recipe.dump), options.recipe
    if options.target.gpu:
        recipe = replace(recipe, steps=recipe.steps - _CPU_STEPS)
    fused = run_passes(graph, recipe, dump, is_only_model=not options.shapes_are_shared)
    del graph  # with the weights that passes have replaced
    kernels, open_sites = fused.kernels(), fused.open_sites()
    dump.kernels(kernels)
    closed, kept = fused.closed_sites(), fused if open_sites else None
    return Prepared(name, kernels, nodes, binding, signature, {}, open_sites, closed, kept, structure=structure)


def structure_of(graph: Graph) -> str:
    """A hash of a model's operators and their shapes, as it was read. No pass, name or weight changes it."""
    digest = hashlib.sha256()
    for node in graph.nodes:
        shapes = [list(map(int, value.shape)) for value in (*node.inputs, node)]
        digest.update(f"{node.op.kind} {node.dtype} {shapes};".encode())
    return digest.hexdigest()[:32]


def signature_of(loaded: Loaded, binding: Binding, inputs: Sequence[str]) -> Signature:
    graph = loaded.proto.graph
    stored, outputs = stored_inputs(graph), output_names(graph, binding.outputs)
    taken = {*inputs, *stored}
    spare = tuple(info.name for info in graph.input if info.name not in taken)
    return Signature(tuple(stored), spare, tuple(outputs) if len(set(outputs)) < len(outputs) else ())
