"""A program's host function: writing it, and understanding what it returns.

Its `buffers` are the model's inputs, its outputs, and then `Program.weight_blocks`. With no `buffers` it only
allocates. Its error number n means that check n has failed. `dims.py` describes the `dims` of a program with open
sizes. One with fixed shapes reads none, and all its sizes and offsets are numbers in its code.
"""

from bisect import bisect
from dataclasses import replace
from typing import NamedTuple

import msgspec

from strop.codegen.cpu import dims
from strop.codegen.cpu.cache import cached_function
from strop.codegen.cpu.host import host_object, pool_object
from strop.codegen.cpu.pool import MOST_ITEMS
from strop.codegen.cpu.sizes import SizeWriter
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, KernelCall, Manifest, Program
from strop.errors import InputError
from strop.ir.dtypes import INDEX, UINT8
from strop.ir.expr import Expr, constant, equal, maximum, minimum, where
from strop.ir.functions import is_null, moved, symbol
from strop.ir.host import FIRST_ERROR, OK, OUT_OF_MEMORY, HostBuilder, HostFunction
from strop.ir.loops import Pointer
from strop.ir.sizes import LARGEST_SYMBOL, Condition, Dim, is_open
from strop.ir.tensor import TensorType
from strop.system.memory import address
from strop.targets import Target

_PAGE = 4096  # each thread's scratch starts on one
_MOST_TOUCHED_BYTES = 32 << 20


class _Call(NamedTuple):
    """The parts of a `KernelCall` that become code."""

    stages: tuple[tuple[str, Dim], ...]
    places: list[tuple[int | None, Dim]]  # of each argument: the buffer, or None for the arena, and the offset
    symbols: tuple[Dim, ...]
    elements: tuple[Dim, ...]


class _Launch(NamedTuple):
    """A `_Call` whose sizes have been computed."""

    stages: list[tuple[str, Expr]]
    places: list[tuple[int | None, Expr]]
    symbols: list[Expr]


class _OpenOutline(NamedTuple):
    inputs: list[TensorType]
    outputs: list[TensorType]
    axis_words: list[int]  # where each of the model's symbols lies in `dims`
    conditions: list[Condition]
    maxima: tuple[tuple[Dim, ...], ...]


class _Outline(NamedTuple):
    """All that decides a host function's code. It is the same in every process, so it can name that in the cache."""

    arena_bytes: Dim
    private_bytes: Dim
    checks: int
    calls: list[_Call]
    open_sizes: _OpenOutline | None


def with_host_function(program: Program, target: Target) -> Program:
    """Turn a program's list of calls into code, and add the thread pool."""
    outline = _outline(program)
    main = cached_function(repr(outline), target, lambda: host_object(_host_function(outline), target))
    calls = tuple(KernelCall(call.name, call.nodes, call.task, call.schedule) for call in program.manifest.calls)
    manifest = msgspec.structs.replace(program.manifest, calls=calls)
    if manifest.is_open:
        manifest = msgspec.structs.replace(manifest, arena_bytes=0, private_bytes=0, maxima=())
    return replace(program, manifest=manifest, objects=(pool_object(target), main, *program.objects))


def pool_of(program: Program) -> bytes:
    return program.objects[0]


def code_of(program: Program) -> tuple[bytes, ...]:
    """Return the objects of the host function and its kernels, which run on any pool."""
    return program.objects[1:]


def _host_function(outline: _Outline) -> HostFunction:
    host = HostBuilder()
    sizes = SizeWriter(host)
    if outline.open_sizes:
        _read_sizes(host, sizes, outline.open_sizes)
    # Computing a size may refuse the run, so all of them are computed before anything is allocated.
    launches = [_launch_of(call, sizes) for call in outline.calls]

    # One block holds the arena, the checks' bytes and each thread's scratch, so that they share huge pages.
    arena_bytes = sizes.value(outline.arena_bytes)
    scratch_offset = host.let(_in_pages(arena_bytes + outline.checks))
    scratch_stride = host.let(_in_pages(sizes.value(outline.private_bytes)))
    if outline.open_sizes:
        block_bytes = _report_sizes(host, sizes, outline.open_sizes, scratch_offset, scratch_stride)
    else:
        block_bytes = scratch_offset + host.threads * scratch_stride
    arena = host.allocate(0, block_bytes)
    host.use_scratch(moved(arena, scratch_offset), scratch_stride)
    if outline.open_sizes:
        # A caller that allocates ahead of its runs wants to spare them the page faults too.
        touched_bytes = where(is_null(host.buffers), minimum(block_bytes, _MOST_TOUCHED_BYTES), 0)
        for page in host.loop(host.let(touched_bytes // _PAGE)):
            host.store(Pointer(arena, UINT8) + page * _PAGE, constant(0, UINT8))
    host.return_if(is_null(host.buffers), OK)

    checks = Pointer(arena, UINT8) + arena_bytes
    if outline.open_sizes:
        for check in host.loop(outline.checks):
            host.store(checks + check, constant(0, UINT8))  # so that it passes if its kernel is skipped

    for kernel, launch in enumerate(launches):
        addresses = [moved(arena if buffer is None else host.buffer(buffer), at) for buffer, at in launch.places]
        arguments = host.argument_list([*addresses, *launch.symbols])
        for stage, items in launch.stages:
            host.launch(kernel, symbol(stage), items, arguments)

    for check in host.loop(outline.checks):
        host.return_if((checks + check).load() > 0, FIRST_ERROR + check)
    return host.finish()


def _in_pages(nbytes: Expr) -> Expr:
    return (nbytes + (_PAGE - 1)) // _PAGE * _PAGE


def _read_sizes(host: HostBuilder, sizes: SizeWriter, outline: _OpenOutline) -> None:
    """Check the inputs' shapes and the requirements, and give every symbol its value."""
    open_words = set(outline.axis_words)
    declared = (dim for tensor in outline.inputs for dim in tensor.shape)
    for word, dim in enumerate(declared, dims.FIRST_SIZE):
        given = host.dim(word)
        host.return_if(given < 0 if word in open_words else ~equal(given, dim), dims.WRONG_SHAPE)
    for word in outline.axis_words:
        sizes.bind_axis(host.dim(word))
    for number, condition in enumerate(outline.conditions):
        host.return_if(~sizes.holds(condition), dims.FIRST_UNMET - number)
    for entry in outline.maxima:
        sizes.bind_greatest(entry)


def _launch_of(call: _Call, sizes: SizeWriter) -> _Launch:
    """Compute what a call needs, and refuse sizes that its kernel or the pool cannot take."""
    places = [(buffer, sizes.value(offset)) for buffer, offset in call.places]
    symbols = list(map(sizes.value, call.symbols))
    stages = [(stage, sizes.value(items)) for stage, items in call.stages]
    if call.elements:
        for elements in call.elements:
            sizes.bound(elements)
        has_output = sizes.value(call.elements[-1]) > 0
        stages = [(stage, where(has_output, items, 0)) for stage, items in stages]
        for value in symbols:
            sizes.refuse_above(where(has_output, value, 0), LARGEST_SYMBOL)
        for _, items in stages:
            sizes.refuse_above(items, MOST_ITEMS)
    return _Launch(stages, places, symbols)


def _report_sizes(
    host: HostBuilder, sizes: SizeWriter, outline: _OpenOutline, scratch_offset: Expr, scratch_stride: Expr
) -> Expr:
    """Tell the caller the outputs' sizes and the memory, and refuse too much. Return the bytes to allocate."""
    words = Pointer(host.dims, INDEX)
    first_output = dims.FIRST_SIZE + sum(len(tensor.shape) for tensor in outline.inputs)
    output_dims = (dim for tensor in outline.outputs for dim in tensor.shape)
    for word, dim in enumerate(output_dims, first_output):
        host.store(words + word, sizes.value(dim))

    sizes.refuse_above(scratch_stride, dims.BYTES_CEILING / host.threads)
    working_bytes = host.let(scratch_offset + host.threads * scratch_stride)
    needed_bytes = working_bytes
    for tensor in (*outline.inputs, *outline.outputs):
        needed_bytes = host.let(minimum(needed_bytes + sizes.value(tensor.nbytes), dims.BYTES_CEILING))
    host.store(words + dims.WORKING_BYTES, working_bytes)
    host.store(words + dims.NEEDED_BYTES, needed_bytes)
    host.return_if(needed_bytes >= dims.BYTES_CEILING, dims.TOO_LARGE)
    host.return_if(needed_bytes > host.dim(dims.ALLOWED_BYTES), dims.OVER_LIMIT)
    host.return_if(~equal(host.dim(dims.ONLY_SIZES), 0), OK)
    return maximum(working_bytes, host.dim(dims.KEPT_BYTES))


def _outline(program: Program) -> _Outline:
    manifest = program.manifest
    tensor_count = len(manifest.inputs) + len(manifest.outputs)
    # Borrowed weights lie apart, and elsewhere in each process, so each of them is a buffer of its own.
    origin = address(program.weights)
    blocks = enumerate(program.weight_blocks, tensor_count)
    buffer_by_start = {address(block) - origin: number for number, block in blocks if block.size}
    starts = sorted(buffer_by_start)

    def locate(region: int, offset: Dim) -> tuple[int | None, Dim]:
        if region == ARENA:
            return None, offset
        if region == WEIGHTS and is_open(offset):  # open programs borrow no weights, so they have one block
            return tensor_count, offset
        if region == WEIGHTS:
            starts_before = bisect(starts, offset)
            if not starts_before:  # an empty weight, which is never read
                return None, 0
            start = starts[starts_before - 1]
            return buffer_by_start[start], offset - start
        tensor = region - FIRST_INPUT
        if tensor < tensor_count:
            return tensor, offset
        check = tensor - tensor_count
        return None, manifest.arena_bytes + check

    calls = [
        _Call(call.stages, [locate(region, offset) for region, offset in call.arguments], call.symbols, call.elements)
        for call in manifest.calls
    ]
    open_sizes = _open_outline(manifest) if manifest.is_open else None
    return _Outline(manifest.arena_bytes, manifest.private_bytes, len(manifest.checks), calls, open_sizes)


def _open_outline(manifest: Manifest) -> _OpenOutline:
    inputs = dict(manifest.inputs)
    outputs = [tensor for _, tensor in manifest.outputs]
    slices = dict(zip(inputs, dims.shape_slices(inputs.values())))
    axis_words = [slices[axis.input].start + axis.axis for axis in manifest.sizes.axes]
    conditions = [requirement.condition for requirement in manifest.sizes.requirements]
    return _OpenOutline(list(inputs.values()), outputs, axis_words, conditions, manifest.maxima)


def raise_for_status(status: int, manifest: Manifest, is_checked: bool) -> None:
    """The outputs are complete even if a check has failed, so that is an error only if `is_checked`."""
    if status == OUT_OF_MEMORY:
        raise MemoryError(f"cannot allocate {manifest.arena_bytes:,} bytes")
    if status >= FIRST_ERROR and is_checked:
        raise InputError(f"{manifest.checks[status - FIRST_ERROR]}.")
