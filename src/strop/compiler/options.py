"""How a model is to be read and compiled, and for which device. Every command makes these of its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from strop.codegen.back_ends import back_end_of
from strop.compiler.expected import SizeHints
from strop.compiler.samples import Feeds, Inputs, read_inputs, shape_of_input
from strop.compiler.tolerance import Tolerance
from strop.errors import InputError
from strop.frontends.binding import Binding
from strop.frontends.custom.tracing import Tracer
from strop.graph.catalog import ModelTraits
from strop.graph.kernel_sizes import open_elements, representatives
from strop.graph.kernels import KernelGraph
from strop.graph.pipeline import PASSES, ResolvedPipeline
from strop.graph.task import Task, Variant
from strop.records import Timing
from strop.targets import Device, Target, default_threads, host_device, resolve_target
from strop.targets.host import checked_threads
from strop.templates import Workload
from strop.templates.template import Scope

Shapes = Mapping[str, Sequence[int]]
Dims = Mapping[str, int | tuple[int, int]]  # a size binds a dimension, and a range leaves it open
Names = str | Sequence[str]


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int
    binding: Binding = field(default_factory=Binding)
    exact: bool = False
    pipeline: ResolvedPipeline = field(default_factory=ResolvedPipeline)
    shapes_are_shared: bool = False  # with other models, so that each takes only those that it has open
    scope: Scope = field(default_factory=Scope)
    operators: Mapping[str, Tracer] = field(default_factory=dict)  # the user's own, by `domain.Type`
    other_device: Device | None = None  # whose records count, if not this machine's
    hints: SizeHints = field(default_factory=SizeHints)
    feeds: Feeds | None = None  # the one request that the user gave, which has bound the shapes
    tolerance: Tolerance | None = None  # with none, the default budget holds and no precision is chosen

    @classmethod
    def of(
        cls,
        shapes: Shapes | None = None,
        target: str | None = None,
        threads: int | None = None,
        exact: bool = False,
        dims: Dims | None = None,
        outputs: Names | None = None,
        inputs: Inputs = None,
    ) -> "Options":
        """From a caller's arguments, which are checked and copied."""
        if not isinstance(shapes or {}, Mapping) or not isinstance(dims or {}, Mapping):
            raise InputError('shapes and dims go by name. Write shapes={"x": (1, 3, 224, 224)} or dims={"batch": 1}.')
        names = (outputs,) if isinstance(outputs, str) else tuple(outputs or ())
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"outputs must be the names of tensors, not {outputs!r}. Give a list of strings.")
        ranges = {name: ends for name, ends in (dims or {}).items() if isinstance(ends, tuple | list)}
        sizes = {name: size for name, size in (dims or {}).items() if not isinstance(size, tuple | list)}
        given = read_inputs(inputs)
        feeds = given if isinstance(given, Mapping) else None
        fed_shapes = {name: shape_of_input(name, array) for name, array in (feeds or {}).items()}
        binding = Binding({**fed_shapes, **(shapes or {})}, names, dims=sizes)
        hints = SizeHints.of(ranges, () if isinstance(given, Mapping) else given)
        threads = checked_threads(threads, default_threads())
        return cls(resolve_target(target), threads, binding, exact, hints=hints, feeds=feeds)

    def for_one_of_many(self, model: str) -> "Options":
        return replace(self, shapes_are_shared=True, pipeline=self.pipeline.for_one_of_many(model))

    def on(self, target: Target, device: Device) -> "Options":
        """For that device, with its threads and its records."""
        return replace(self, target=target, threads=device.threads, other_device=device)

    @property
    def has_inputs(self) -> bool:
        """Whether the user has given real data to run models on."""
        return bool(self.feeds or self.hints.samples)

    @property
    def fixed_shape_reason(self) -> str | None:
        """Why these options cannot give one program for every size, or None if they can."""
        back_end = back_end_of(self.target)
        if not back_end.handles_open_sizes:
            return f"code for {self.target.name} needs fixed shapes"
        for graph_pass in self.pipeline.passes:
            if not graph_pass.handles_open_sizes and graph_pass not in PASSES:
                return f"the pass {graph_pass.name!r} does not declare handles_open_sizes"
        for template in filter(back_end.accepts, self.scope.templates):
            if not template.handles_open_sizes:
                return f"the template {template.template!r} does not declare handles_open_sizes"
        return None

    @cached_property
    def device(self) -> Device:
        return self.other_device or host_device(self.target, self.threads)

    def device_for(self, *tasks: Task) -> Device:
        """Return the device whose records count for a task, or for a model of these tasks.

        Products of narrow numbers are other code with each set of extensions, so their records are kept apart.
        """
        if any(task.precision for task in tasks):
            return msgspec.structs.replace(self.device, target=self.target.full_name)
        if any(task.multiplies_integers for task in tasks):
            return msgspec.structs.replace(self.device, target=self.target.integer_name)
        return self.device

    def workload(self, variant: Variant, traits: ModelTraits) -> Workload:
        workload = workload_of(variant, traits, self.target, self.target.threads_used(self.threads))
        return replace(workload, scope=self.scope)

    def workloads(self, graph: KernelGraph) -> list[Workload]:
        """Return one for each distinct variant of a model."""
        traits = ModelTraits.by_variant(graph)
        return [self.workload(variant, traits[variant]) for variant in graph.variants()]


def workload_of(variant: Variant, traits: ModelTraits, target: Target, threads: int = 1) -> Workload:
    # Packing enlarges weights, and activations and other programs need their share of the last cache.
    is_cold = traits.weight_bytes > target.l3_bytes / 4
    expected = representatives(traits.expected, open_elements(variant)) if traits.expected else ()
    return Workload(variant, target, threads, is_cold, Scope(), traits.batched, expected, traits.checked)


def timing_of(workload: Workload) -> Timing:
    return "cold" if workload.cold else "warm"
