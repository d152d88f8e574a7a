"""From a model to kernels. Every command goes through here, so they cannot disagree."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import Signature
from strop.compiler.expected import ExpectedSizes, SizeHints
from strop.compiler.expecting import expected_sizes
from strop.compiler.offers import Offers, forced_precisions, has_narrow_kernels, offers_of
from strop.compiler.options import Options
from strop.compiler.usual_sizes import Bounds
from strop.errors import OpenSizeError, ShapeError
from strop.frontends.binding import Binding
from strop.graph.courses import Course, guessed_course
from strop.graph.dump import Dump
from strop.graph.fused import FusedGraph, run_passes
from strop.graph.fusion import Group
from strop.graph.graph import Graph, Node
from strop.graph.kernels import KernelGraph, Storage
from strop.graph.layout.sites import Layout
from strop.graph.precision.calibration import Calibration
from strop.graph.precision.samples import convolutions_of_stacked_samples
from strop.graph.precision.sites import Narrowing, declared_half, precision_sites
from strop.graph.quantized import rounds_activations, with_float_activations
from strop.graph.straighten import straightened
from strop.graph.subgraphs import all_nodes
from strop.graph.task import Task
from strop.ir.dtypes import DType
from strop.ir.sizes import is_open
from strop.ops.precision import FULL_PRECISION, PrecisionName
from strop.targets import Target

if TYPE_CHECKING:
    from strop.frontends.onnx.source import Loaded, Source


@dataclass(frozen=True)
class Prepared:
    """A model after its passes. Nothing in it depends on the records: what they decide is a `Plan`."""

    name: str
    graph: KernelGraph  # in the usual layouts
    nodes: int  # in the user's model
    binding: Binding  # as far as it concerns this model
    signature: Signature
    structure: str  # see `structure_of`
    open_sites: dict[str, Group]  # the kernels whose layout tuning may change
    closed_sites: tuple[str, ...]  # those whose layout the user has fixed
    fused: FusedGraph  # what other layouts are made from
    hints: SizeHints  # as far as they concern this model
    expected: ExpectedSizes
    wide: FusedGraph  # with every product in float32; other precisions are made from it
    forced_precisions: Mapping[str, PrecisionName | None] = field(default_factory=dict)  # by the user; None is float32
    narrowing: Narrowing = field(default_factory=lambda: Narrowing({}))  # what `narrowed` was given
    declared: DType | None = None  # the float of 16 bits that it declares, if a tolerance could then make it faster
    unnarrowed: "Prepared | None" = None  # the model that `narrowed` made this one from

    @cached_property
    def key(self) -> str:
        """A hash of the kernels, their wiring and their weights. The model's plan is stored under it.

        Narrowing does not change it, since a plan's precisions are found through it.
        """
        if self.unnarrowed:
            return self.unnarrowed.key
        digest = hashlib.sha256()
        numbers: dict[Storage, int] = {}
        for kernel in self.graph.kernels:
            digest.update(kernel.variant.id.encode())
            for place in (*kernel.inputs, kernel.output):
                if place.storage not in numbers:
                    numbers[place.storage] = len(numbers)
                    if place.storage.constant is not None:
                        with place.storage.contents() as contents:
                            digest.update(contents.view(np.uint8).data)
                digest.update(f"{numbers[place.storage]}+{place.offset};".encode())
            if kernel.symbols:
                digest.update(f"{kernel.symbols};".encode())
        digest.update("".join(variant.id for variant in self.graph.joint_variants()).encode())
        digest.update("".join(self.closed_sites).encode(errors="backslashreplace"))
        for number, site in enumerate(self.all_precision_sites if self.forced_precisions else ()):
            if site in self.forced_precisions:
                digest.update(f"{number}={self.forced_precisions[site] or FULL_PRECISION};".encode())
        return digest.hexdigest()[:32]

    @property
    def tasks(self) -> list[Task]:
        return [variant.task for variant in self.graph.variants()]

    def taking(self, courses: Sequence[Course]) -> "Prepared":
        """Return the model with the courses that its requests were seen to take. They may be fewer than before."""
        axes = len(self.graph.sizes.axes)
        requests = tuple(course.values[:axes] for course in courses)
        expected = replace(self.expected, requests=requests)
        weighted = expected.weighted(courses)
        return replace(self, graph=replace(self.graph, expected=weighted), expected=replace(expected, courses=weighted))

    def laid_out(self, layouts: Mapping[str, Layout]) -> KernelGraph:
        """Return the kernels with these layouts at some open sites, and the usual ones elsewhere."""
        if not self.open_sites or not layouts:
            return self.graph
        return replace(self.fused.kernels(layouts), expected=self.graph.expected)

    @cached_property
    def all_precision_sites(self) -> dict[str, Node]:
        """Its products of float32, as nodes of `wide`."""
        return precision_sites(self.wide.graph)

    @cached_property
    def precision_sites(self) -> dict[str, Node]:
        """Those whose precision may be chosen, since the user has not forced it."""
        return {site: node for site, node in self.all_precision_sites.items() if site not in self.forced_precisions}

    @property
    def precisions(self) -> dict[str, str]:
        """Each site that is not in float32, whether it was forced or chosen."""
        given = {**self.narrowing.precisions, **self.forced_precisions}
        return {site: name for site in self.all_precision_sites if (name := given.get(site))}

    @cached_property
    def _stacked_convolutions(self) -> set[Node]:
        return convolutions_of_stacked_samples(self.wide.graph)

    def offers(self, target: Target) -> Offers:
        """Return the precisions that each of those sites can have. A site that can have none is left out."""
        if self.unnarrowed:
            return self.unnarrowed.offers(target)
        offers = offers_of(self.all_precision_sites, self.graph, target, self._stacked_convolutions)
        return {site: offered for site, offered in offers.items() if site in self.precision_sites}

    def narrowed(self, precisions: Mapping[str, PrecisionName], calibration: Calibration | None = None) -> "Prepared":
        """Return the model with these precisions at some sites, and at the others what it had when it was prepared."""
        model = self.unnarrowed or self
        if not precisions:
            return model
        narrowing = Narrowing.of(precisions, calibration)
        return replace(model._with_kernels_of(narrowing), narrowing=narrowing, unnarrowed=model)

    def _with_kernels_of(self, narrowing: Narrowing) -> "Prepared":
        forced = {site: precision for site, precision in self.forced_precisions.items() if precision}
        fused = self.wide.narrowed(replace(narrowing, precisions={**narrowing.precisions, **forced}))
        graph = replace(fused.kernels(), expected=self.graph.expected)
        return replace(self, graph=graph, fused=fused, open_sites=fused.open_sites())


class _Imported(NamedTuple):
    """A graph as its front end made it. Most other fields are those of `Prepared`."""

    graph: Graph
    name: str
    nodes: int
    binding: Binding
    signature: Signature
    ranges: Mapping[str, Bounds]  # of open sizes, as the source declares them


def _import_model(source: "Source | Graph", options: Options) -> _Imported:
    if isinstance(source, Graph):
        nodes = {name for node in all_nodes(source) for name in node.origins}
        return _Imported(_runnable(source, options), "model", len(nodes), Binding(), Signature(), {})
    return _import_onnx(source, options)


def _runnable(graph: Graph, options: Options) -> Graph:
    """Where sizes cannot stay open, no run can decide one either. Branches and loops then become a straight line."""
    reason = options.fixed_shape_reason
    return straightened(graph, reason) if reason and graph.sizes.decided else graph


def _import_onnx(source: "Source", options: Options) -> _Imported:
    # A front end is imported only for a model of its format.
    from strop.frontends.onnx.inputs import UNNAMED, share_of
    from strop.frontends.onnx.interface import open_inputs, open_outputs
    from strop.frontends.onnx.reader import read_model
    from strop.frontends.sources import load_model

    loaded = load_model(source)
    binding = share_of(loaded.proto.graph, options.binding) if options.shapes_are_shared else options.binding
    graph = _runnable(read_model(loaded, binding, options.operators), options)
    signature = signature_of(loaded, binding, [value.name for value in graph.inputs], graph)
    if graph.sizes.count:
        declared = open_outputs(loaded, binding, open_inputs(loaded, binding))
        shapes = tuple((x.name, tuple(None if dim == UNNAMED else dim for dim in x.dims)) for x in declared if x.dims)
        signature = msgspec.structs.replace(signature, output_shapes=shapes)
    return _Imported(graph, loaded.name, len(loaded.proto.graph.node), binding, signature, loaded.limits.ranges)


def prepare(source: "Source | Graph", options: Options) -> Prepared:
    """Turn an ONNX model, or a graph from a `GraphBuilder`, into kernels.

    Sizes that the options do not bind stay open. If one program cannot serve them all, a `ShapeError` asks for them.
    """
    if isinstance(source, Graph):
        return _prepare(source, options)
    reason = options.fixed_shape_reason
    if not reason:
        try:
            return prepare_open(source, options)
        except OpenSizeError as error:
            reason = str(error).rstrip(".")
    return _prepare_bound(source, options, reason)


def prepare_open(source: "Source", options: Options) -> Prepared:
    """Prepare one program for every size. Raise `OpenSizeError` if the model needs a size as a number."""
    return _prepare(source, replace(options, binding=replace(options.binding, is_open=True)))


def _prepare_bound(source: "Source", options: Options, reason: str) -> Prepared:
    from strop.frontends.onnx.inputs import share_of
    from strop.frontends.onnx.interface import open_inputs
    from strop.frontends.sources import load_model

    loaded = load_model(source)
    try:
        return _prepare(loaded, options)
    except ShapeError as error:
        binding = share_of(loaded.proto.graph, options.binding) if options.shapes_are_shared else options.binding
        if not any(entry.is_open for entry in open_inputs(loaded, binding)):
            raise
        raise ShapeError(f"{error}. Sizes cannot stay open here: {reason}.").quoting(error) from None


def _prepare(source: "Source | Graph", options: Options) -> Prepared:
    graph, name, nodes, binding, signature, ranges = _import_model(source, options)
    structure = structure_of(graph)
    if options.exact:
        graph = with_float_activations(graph)
    signature = msgspec.structs.replace(signature, is_quantized=rounds_activations(graph))
    can_narrow = has_narrow_kernels(options.target) and not signature.is_quantized
    declared = declared_half(graph) if can_narrow else None
    dump = Dump(options.pipeline.dump)
    pipeline = options.pipeline.without(back_end_of(options.target).skipped_passes)
    fused = run_passes(graph, pipeline, dump, is_only_model=not options.shapes_are_shared)
    del graph  # with the weights that passes have replaced
    hints = options.hints.share_of(fused.graph) if options.shapes_are_shared else options.hints
    expected = expected_sizes(fused.graph, hints, fused.caches.caches, ranges)
    sizes = fused.graph.sizes
    kernels = fused.kernels()
    if sizes.count:
        courses = [guessed_course(kernels.flow, sizes, request) for request in expected.requests]
        kernels = replace(kernels, expected=expected.weighted(courses))
    model = Prepared(
        name=name,
        graph=kernels,
        nodes=nodes,
        binding=binding,
        signature=signature,
        structure=structure,
        open_sites=fused.open_sites(),
        closed_sites=fused.closed_sites(),
        fused=fused,
        hints=hints,
        expected=expected,
        wide=fused,
        declared=declared,
    )
    if pipeline.precisions:
        offers = model.offers(options.target)
        forced = forced_precisions(pipeline.precisions, model.precision_sites, offers, not options.shapes_are_shared)
        model = replace(model, forced_precisions=forced)._with_kernels_of(Narrowing({}))
    dump.kernels(model.graph)
    return model


def structure_of(graph: Graph) -> str:
    """A hash of a model's operators and their shapes, as it was read. No pass, name or weight changes it."""
    digest = hashlib.sha256()
    for node in all_nodes(graph):
        shapes = [[dim if is_open(dim) else int(dim) for dim in value.shape] for value in (*node.inputs, node)]
        digest.update(f"{node.op.kind} {node.dtype} {shapes};".encode())
    return digest.hexdigest()[:32]


def signature_of(loaded: "Loaded", binding: Binding, inputs: Sequence[str], graph: Graph | None = None) -> Signature:
    """Return how an ONNX model's inputs and outputs differ from those of its graph, whose `inputs` are given.

    Without that `graph`, the outputs are taken to be as the model declares them.
    """
    from strop.frontends.onnx.inputs import stored_inputs
    from strop.frontends.onnx.reader import output_names
    from strop.frontends.onnx.structured import declared_outputs, structured_inputs, structured_outputs

    proto = loaded.proto.graph
    stored = stored_inputs(proto)
    given = structured_inputs(proto, inputs)
    taken = {*inputs, *stored, *(entry.name for entry in given)}
    spare = tuple(info.name for info in proto.input if info.name not in taken)
    outputs = output_names(proto, binding.outputs)
    returned = structured_outputs(outputs, graph, proto) if graph else declared_outputs(outputs, proto)
    listed = outputs if given or returned or len(set(outputs)) < len(outputs) else []
    return Signature(tuple(stored), spare, tuple(listed), (), tuple(given), tuple(returned))
