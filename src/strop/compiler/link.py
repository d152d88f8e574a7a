"""Join built kernels, packed weights and an arena into a program.

This decides where each argument of each kernel lies. The back end then turns that list of calls into what it runs: on
a processor, the host function.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from math import prod
from typing import TypeAlias

import msgspec

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, HostPlan, KernelCall, Manifest, Program, variable_region
from strop.compiler.build import BuiltKernel
from strop.compiler.memory import MemoryPlan
from strop.compiler.options import workload_of
from strop.compiler.siblings import first_siblings, with_sibling_scratch
from strop.compiler.weights import PackedWeights, SharedWeights, Weight, pack
from strop.graph.catalog import ModelTraits
from strop.graph.flow import Flow, all_segments, with_requirements
from strop.graph.kernels import KernelGraph, Placement
from strop.graph.limits import check_bytes
from strop.graph.open_sizes import OpenSizes, Requirement
from strop.graph.task import Variant, header_elements
from strop.ir.formulas import symbols_in
from strop.ir.host import CallCycles
from strop.ir.loops import Packing
from strop.ir.sizes import Condition, Dim, is_open
from strop.ir.substitution import with_sizes
from strop.system.memory import address, allocate
from strop.targets import Target
from strop.targets.host import MOST_THREADS
from strop.templates import Schedule
from strop.templates.cost import FEW_THREADS
from strop.templates.threads import call_cycles

Schedules: TypeAlias = Mapping[Variant, Schedule]


def link(
    graph: KernelGraph,
    schedules: Schedules,
    built: Mapping[Variant, BuiltKernel],
    target: Target,
    threads: int,
    shared: SharedWeights | None = None,
    packed: PackedWeights | None = None,
) -> Program:
    """With `shared`, a program with fixed shapes borrows its weights from there, and has no block of its own."""
    back_end = back_end_of(target)
    codes = [built[kernel.variant] for kernel in graph.kernels]
    launches = list(range(len(codes)))
    if back_end.launches_on_threads and threads > FEW_THREADS:
        launches = first_siblings(graph.kernels, codes)
        codes = with_sibling_scratch(codes, launches)
    memory = MemoryPlan(graph, codes, launches, back_end)
    weights = _weights(graph, built)
    distinct = list(dict.fromkeys(weights.values()))
    first_segment = memory.segments[0]
    weight_bytes = sum(weight.nbytes for weight in distinct)
    output_bytes = sum(output.nbytes for output in graph.outputs.values())
    check_bytes(first_segment.arena_bytes + weight_bytes + output_bytes, "the model's weights and activations")
    is_open_program = graph.sizes.count > 0
    if shared and not is_open_program:
        block = allocate(0)  # only an address, from which the borrowed weights' offsets count
        parts = borrowed = shared.borrow(distinct)
    else:
        block, parts = pack(distinct, packed)
        borrowed = []
    # NumPy gives an empty slice no meaningful address.
    starts = {weight: address(part) - address(block) if part.size else 0 for weight, part in zip(distinct, parts)}

    def locate(place: Placement, packing: Packing | None = None) -> tuple[int, Dim]:
        """Return an argument's region and its byte offset there."""
        storage = place.storage
        offset = place.offset * place.operand.dtype.bytes
        match storage.role:
            case "input":
                return FIRST_INPUT + storage.number, offset
            case "output":
                return FIRST_INPUT + len(graph.inputs) + storage.number, offset
            case "variable":
                return variable_region(storage.number), offset
            case "activation":
                region, start = memory.places.get(storage, (ARENA, 0))  # no kernel may touch an empty one
                return region, start + offset
        start = starts[weights[Weight(place, packing).identity]]
        return WEIGHTS, start if packing else start + offset  # a packed weight holds only the view that is used

    cycles = _call_cycles(graph, schedules, target) if back_end.launches_on_threads else {}
    calls = []
    for number, (kernel, code) in enumerate(zip(graph.kernels, memory.codes)):
        places = (*kernel.inputs, kernel.output)
        operands = [locate(place, code.packings.get(position)) for position, place in enumerate(places)]
        shared_scratch = memory.places[number]
        call = KernelCall(
            name=kernel.name,
            nodes=kernel.nodes,
            task=kernel.variant.task.id,
            schedule=str(schedules[kernel.variant]),
            stages=code.stages,
            rounds=code.rounds,
            # A count that was all the threads there were stays all of them, if the program is loaded with more.
            threads=tuple((stage, MOST_THREADS if count >= threads else count) for stage, count in code.threads),
            cycles=cycles.get(kernel.variant, CallCycles()),
            private_bytes=code.private_bytes,
            joins_previous=launches[number] < number,
            arguments=(*operands, shared_scratch),
            symbols=code.symbol_values,
            elements=tuple(map(_elements, places)) if kernel.symbols else (),
            segment=kernel.segment,
        )
        calls.append(call)

    sizes, flow = _with_no_negative_size(graph)
    manifest = Manifest(
        target=target.name,
        system=target.system,
        threads=threads,
        inputs=tuple(graph.inputs.items()),
        outputs=tuple(with_sizes(output, sizes.in_plain_run) for output in graph.outputs.items()),
        calls=tuple(calls),
        arena_bytes=0 if is_open_program else first_segment.arena_bytes,
        private_bytes=0 if is_open_program else first_segment.private_bytes,
        checks=graph.checks,
        sizes=sizes,
        expected=tuple(course.values[: len(sizes.axes)] for course in graph.expected),
        segments=len(memory.segments),
        extensions=tuple(sorted({name for code in memory.codes for name in code.extensions})),
        caches=graph.caches,
        cut_outputs=_cut_outputs(graph),
    )
    objects = tuple(dict.fromkeys(code.code for code in memory.codes))
    host_plan = HostPlan(memory.segments, flow, tuple(map(locate, graph.held)), tuple(graph.outputs.values()))
    weight_sizes = () if borrowed else tuple(part.size for part in parts)
    return back_end.complete(Program(manifest, objects, block, tuple(borrowed), host_plan, weight_sizes))


def _call_cycles(graph: KernelGraph, schedules: Schedules, target: Target) -> dict[Variant, CallCycles]:
    traits = ModelTraits.by_variant(graph)
    workloads = (workload_of(variant, traits[variant], target) for variant in graph.variants())
    return {workload.variant: call_cycles(workload, schedules[workload.variant]) for workload in workloads}


def _cut_outputs(graph: KernelGraph) -> tuple[str, ...]:
    last_rows = symbols_in(graph.sizes.setting("last_rows"))
    return tuple(name for name, output in graph.outputs.items() if last_rows & symbols_in(output.size))


def _elements(place: Placement) -> Dim:
    """A header counts too, so that the kernel which fills it is run even if the tensor is empty."""
    return prod(place.operand.shape) + (header_elements(place.operand.type) if place.operand.header else 0)


def _with_no_negative_size(graph: KernelGraph) -> tuple[OpenSizes, Flow]:
    """Require that no axis is negative. Operators should have seen to that, but memory is safe only if all have.

    Return the program's sizes, whose `later` requirements are those of all the segments, and its flow.
    """
    origins: dict[int, dict[Dim, str]] = defaultdict(dict)  # by segment
    for kernel in graph.kernels:
        for place in (*kernel.inputs, kernel.output):
            for dim in filter(is_open, place.operand.shape):
                origins[kernel.segment].setdefault(dim, f"node {(*kernel.nodes, kernel.name)[0]!r}")
    late = graph.sizes.decided_among(graph.outputs.values())
    last_segment = all_segments(graph.flow)[-1].number
    for number, (name, tensor) in enumerate(graph.outputs.items()):
        for dim in filter(is_open, tensor.shape):
            origins[last_segment if number in late else 0].setdefault(dim, f"output {name!r}")

    added: dict[int, list[Requirement]] = {}
    for segment, own in origins.items():
        conditions: dict[object, str] = {graph.sizes.in_plain_run(dim) >= 0: x for dim, x in own.items()}
        added[segment] = [Requirement(x, origin) for x, origin in conditions.items() if isinstance(x, Condition)]
    sizes = graph.sizes.requiring(added.pop(0, ()))
    flow = with_requirements(graph.flow, added)
    later = dict.fromkeys(requirement for segment in all_segments(flow) for requirement in segment.requirements)
    return msgspec.structs.replace(sizes, later=tuple(later)), flow


def _weights(graph: KernelGraph, built: Mapping[Variant, BuiltKernel]) -> dict[Hashable, Weight]:
    """Return the weight that is stored for each identity, in the order of their first use.

    Branches often hold the same weights under other names, so those of different segments are compared by content.
    """
    uses = [
        (Weight(place, built[kernel.variant].packings.get(at)), kernel.segment)
        for kernel in graph.kernels
        for at, place in enumerate(kernel.inputs)
    ]
    uses += [(Weight(place, None), 0) for place in graph.held]
    uses = [(weight, segment) for weight, segment in uses if weight.place.storage.role == "constant"]
    segments_by_size: dict[int, set[int]] = defaultdict(set)
    for weight, segment in uses:
        segments_by_size[weight.nbytes].add(segment)

    stored: dict[Hashable, Weight] = {}
    by_content: dict[Hashable, Weight] = {}
    for weight, _ in uses:
        if weight.identity not in stored:
            may_have_twin = len(segments_by_size[weight.nbytes]) > 1
            stored[weight.identity] = by_content.setdefault(weight.fingerprint, weight) if may_have_twin else weight
    return stored
