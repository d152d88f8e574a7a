"""The ranges of memory that a WebGPU dispatch binds, and how they are kept from overlapping.

WebGPU forbids a dispatch in which a writable binding overlaps any other binding of the same buffer ("Encoder bind
groups alias a writable resource" in its specification). It also forbids binding one buffer both as writable and as
read-only, even in different ranges. Inputs and outputs share the arena, so every binding is declared writable, and no
two may overlap.

A kernel's arguments do overlap when it reads a tensor twice, reads slices that interleave, or reads one part of a
concatenation and writes another. Neighbours overlap too if a binding must start before its tensor, to be aligned.
In all these cases, the kernel is given a copy in a spare buffer.
"""

from typing import NamedTuple

from strop.codegen.gpu.drivers.driver import Dispatch, Driver, Memory
from strop.codegen.gpu.shader import ROW_OF_GROUPS, Reach, ShaderLaunch, joined
from strop.ir.loops import ceil_div, round_up

_UNIT = 16  # bytes: the widest element of a binding, and what one thread copies
_COPY_THREADS = 64
_COPY_SOURCE = f"""
@group(0) @binding(0) var<storage, read_write> source: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> destination: array<vec4<u32>>;
@group(0) @binding(2) var<uniform> starts: vec4<u32>;
@compute @workgroup_size({_COPY_THREADS})
fn copy(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) member: u32) {{
  let item = (group.y * {ROW_OF_GROUPS}u + group.x) * {_COPY_THREADS}u + member;
  let places = starts.xy / {_UNIT}u + item;
  if (places.x < arrayLength(&source)) {{ destination[places.y] = source[places.x]; }}
}}"""


class BufferRange(NamedTuple):
    """A range of a buffer, in bytes."""

    memory: Memory
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def overlaps(self, other: "BufferRange") -> bool:
        return self.memory is other.memory and self.start < other.end and other.start < self.end


def binding_of(dispatch: Dispatch, reach: Reach, alignment: int) -> BufferRange:
    """Return the least aligned range that holds what the dispatch reaches through one argument."""
    memory, offset = dispatch.arguments[reach.argument]
    lowest = offset - reach.before
    end = round_up(lowest + max(reach.length, 1), _UNIT)
    return BufferRange(memory, lowest // alignment * alignment, min(end, memory.size))


class Separator:
    """Rewrites the dispatches of one batch so that no bindings overlap. They share its spare buffers."""

    def __init__(self, driver: Driver, alignment: int) -> None:
        self._driver = driver
        self._alignment = alignment
        self._spares: dict[int, Memory] = {}  # by the number of the argument that last used each

    def separated(self, dispatch: Dispatch) -> list[Dispatch]:
        """Return dispatches with the same effect: copies into spare buffers, the kernel itself, and a copy back."""
        arguments = list(dispatch.arguments)
        scratch = len(arguments) - 1
        copies_in = []
        copies_back = []
        for reach in self._to_move(dispatch):
            original = binding_of(dispatch, reach, _UNIT)
            spare = self._spare(reach.argument, original.size)
            _, offset = dispatch.arguments[reach.argument]
            arguments[reach.argument] = spare.memory, offset - original.start
            if reach.length:
                copies_in.append(self._copy(original, spare))
            # Later stages read the scratch. It starts on a unit and owns its last one, so no neighbour is touched.
            if reach.length and reach.argument == scratch:
                copies_back.append(self._copy(spare, original))
        return [*copies_in, Dispatch(dispatch.stage, arguments), *copies_back]

    def _to_move(self, dispatch: Dispatch) -> list[Reach]:
        """Return the arguments that must leave their places.

        The output always stays, since other tensors may lie between its elements. Of the rest, the largest stay.
        """
        output = len(dispatch.arguments) - 2
        by_priority = sorted(dispatch.stage.launch.arguments, key=lambda x: (x.argument != output, -x.length))
        staying: list[BufferRange] = []
        moving = []
        for reach in by_priority:
            binding = binding_of(dispatch, reach, self._alignment)
            if any(binding.overlaps(other) for other in staying):
                moving.append(reach)
            else:
                staying.append(binding)
        return moving

    def _spare(self, argument: int, nbytes: int) -> BufferRange:
        if argument not in self._spares or self._spares[argument].size < nbytes:
            self._spares[argument] = self._driver.allocate(nbytes)
        return BufferRange(self._spares[argument], 0, nbytes)

    def _copy(self, source: BufferRange, destination: BufferRange) -> Dispatch:
        # The shader takes its length from its bindings, so it is compiled once for all lengths.
        (stage,) = self._driver.compiled(joined([(_copy_launch(_UNIT), _COPY_SOURCE)]))
        arguments = [(source.memory, source.start), (destination.memory, destination.start)]
        return Dispatch(stage._replace(launch=_copy_launch(source.size)), arguments)


def _copy_launch(nbytes: int) -> ShaderLaunch:
    groups = ceil_div(nbytes, _UNIT * _COPY_THREADS)
    return ShaderLaunch("copy", groups, _COPY_THREADS, (Reach(0, 0, nbytes), Reach(1, 0, nbytes)))
