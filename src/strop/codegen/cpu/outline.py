"""All that decides a host function's code. It is the same in every process, so it can name that code in the cache."""

from bisect import bisect
from typing import Literal, NamedTuple

from strop.codegen.cpu import dims
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, HostPlan, Manifest, Program, SegmentMemory, variable_of
from strop.graph.flow import Flow
from strop.graph.open_sizes import Requirement, Setting
from strop.ir.host import CallCycles
from strop.ir.sizes import Condition, Dim, is_open
from strop.ir.tensor import TensorType
from strop.system.memory import address


class Location(NamedTuple):
    """Some bytes after the start of the arena or of the checks, or after the address in a buffer or a variable."""

    base: Literal["arena", "checks", "buffer", "variable"]
    number: int  # of the buffer or the variable
    offset: Dim


class CallOutline(NamedTuple):
    """The parts of a `KernelCall` that become code."""

    kernel: int
    stages: tuple[tuple[str, Dim], ...]
    arguments: list[Location]
    symbols: tuple[Dim, ...]
    elements: tuple[Dim, ...]
    rounds: tuple[tuple[str, Dim], ...]
    threads: tuple[tuple[str, int], ...]
    cycles: CallCycles
    private_bytes: Dim
    siblings: list[list[Location]]  # the arguments of the later kernels that run in the same launch


class CacheSlots(NamedTuple):
    past: int  # among the inputs
    present: int  # among the outputs
    axis: int


class OpenOutline(NamedTuple):
    inputs: list[TensorType]
    outputs: list[TensorType]
    late_outputs: tuple[int, ...]
    axis_words: list[int]  # where each axis's symbol lies in `dims`
    conditions: list[Condition]  # on the axes
    later: tuple[Requirement, ...]  # those of the segments. Their numbers follow
    layout: dims.DimsLayout
    caches: list[CacheSlots]
    settings: dict[Setting, int]  # the symbol of each


class Outline(NamedTuple):
    checks: int
    calls: list[list[CallOutline]]  # by segment
    memory: tuple[SegmentMemory, ...]
    flow: Flow
    held: list[Location]
    open_sizes: OpenOutline | None


def outline_of(program: Program) -> Outline:
    manifest = program.manifest
    # A file of format 1 has no plan: it is one segment.
    plan = program.host_plan or HostPlan((SegmentMemory(manifest.arena_bytes, manifest.private_bytes),))
    tensor_count = len(manifest.inputs) + len(manifest.outputs)
    # Borrowed weights lie apart, and elsewhere in each process, so each of them is a buffer of its own.
    origin = address(program.weights)
    blocks = enumerate(program.weight_blocks, tensor_count)
    buffer_by_start = {address(block) - origin: number for number, block in blocks if block.size}
    starts = sorted(buffer_by_start)

    def locate(region: int, offset: Dim) -> Location:
        if region < 0:
            return Location("variable", variable_of(region), offset)
        if region == ARENA:
            return Location("arena", 0, offset)
        if region == WEIGHTS and is_open(offset):  # such a program borrows no weights, so it has one block
            return Location("buffer", tensor_count, offset)
        if region == WEIGHTS:
            starts_before = bisect(starts, offset)
            if not starts_before:  # an empty weight, which is never read
                return Location("arena", 0, 0)
            start = starts[starts_before - 1]
            return Location("buffer", buffer_by_start[start], offset - start)
        tensor = region - FIRST_INPUT
        if tensor < tensor_count:
            return Location("buffer", tensor, offset)
        return Location("checks", 0, tensor - tensor_count)

    calls: list[list[CallOutline]] = [[] for _ in plan.memory]
    for kernel, call in enumerate(manifest.calls):
        arguments = [locate(region, offset) for region, offset in call.arguments]
        if call.joins_previous:
            calls[call.segment][-1].siblings.append(arguments)
            continue
        own = CallOutline(
            kernel=kernel,
            stages=call.stages,
            arguments=arguments,
            symbols=call.symbols,
            elements=call.elements,
            rounds=call.rounds,
            threads=call.threads,
            cycles=call.cycles,
            private_bytes=call.private_bytes if program.host_plan else manifest.private_bytes,
            siblings=[],
        )
        calls[call.segment].append(own)
    held = [locate(region, offset) for region, offset in plan.held]
    open_sizes = _open_outline(manifest, plan) if manifest.is_open else None
    return Outline(len(manifest.checks), calls, plan.memory, plan.flow, held, open_sizes)


def _open_outline(manifest: Manifest, plan: HostPlan) -> OpenOutline:
    inputs = dict(manifest.inputs)
    slices = dict(zip(inputs, dims.shape_slices(inputs.values())))
    input_numbers = {name: number for number, name in enumerate(inputs)}
    output_numbers = {name: number for number, (name, _) in enumerate(manifest.outputs)}
    return OpenOutline(
        inputs=list(inputs.values()),
        outputs=list(plan.outputs),
        late_outputs=manifest.late_outputs,
        axis_words=[slices[axis.input].start + axis.axis for axis in manifest.sizes.axes],
        conditions=[requirement.condition for requirement in manifest.sizes.requirements],
        later=manifest.sizes.later,
        layout=dims.layout_of(manifest),
        caches=[CacheSlots(input_numbers[x.past], output_numbers[x.present], x.axis) for x in manifest.caches],
        settings={name: number for number, name in enumerate(manifest.sizes.settings, manifest.sizes.first_setting)},
    )
