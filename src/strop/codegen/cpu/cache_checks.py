"""What a host function does for caches whose past and present share a buffer: it makes sure that they fit into it."""

from collections.abc import Sequence
from functools import reduce

from strop.codegen.cpu import dims
from strop.codegen.cpu.outline import OpenOutline
from strop.codegen.cpu.sizes import SizeWriter
from strop.ir.dtypes import INDEX
from strop.ir.expr import equal, maximum
from strop.ir.host import HostBuilder
from strop.ir.loops import Pointer
from strop.ir.sizes import Dim, greatest, least, symbol
from strop.ir.tensor import Shape, TensorType


class CacheChecks:
    """It writes nothing for a program that has no caches."""

    def __init__(self, host: HostBuilder, sizes: SizeWriter, outline: OpenOutline | None) -> None:
        self._host = host
        self._sizes = sizes
        self._outline = outline
        caches = outline.caches if outline else []
        self._by_past = {cache.past: cache for cache in caches}
        self._by_present = {cache.present: cache for cache in caches}
        self._room = symbol(outline.settings["room"]) if outline and caches else 0

    def input_bytes(self, number: int, tensor: TensorType) -> Dim:
        """Return the size of an input's buffer."""
        if number not in self._by_past:
            return tensor.nbytes
        shape = list(tensor.shape)
        axis = self._by_past[number].axis
        shape[axis] = greatest(self._room, shape[axis])
        return TensorType(tuple(shape), tensor.dtype).nbytes

    def output_bytes(self, number: int, nbytes: Dim) -> Dim:
        """Return how much of an output needs memory of its own."""
        return nbytes * (1 - least(self._room, 1)) if number in self._by_present else nbytes

    def check_first_shapes(self) -> None:
        """Check the pasts, and the presents whose shapes follow from those of the inputs."""
        outline = self._outline
        if outline:
            pasts = [(cache.present, outline.inputs[cache.past].shape) for cache in outline.caches]
            early = [number for number in self._by_present if number not in outline.late_outputs]
            self.check_presents([*pasts, *((number, outline.outputs[number].shape) for number in early)])

    def check_presents(self, presents: Sequence[tuple[int, Shape]]) -> None:
        """Refuse a run in place unless some outputs, in the shapes given with their numbers, fit into their buffers."""
        if not presents:
            return
        host = self._host
        sizes = self._sizes
        assert self._outline
        lengths: dict[Dim, None] = {}  # ordered sets, since most caches of a model have one shape
        pairs: dict[tuple[Dim, Dim], None] = {}
        for number, shape in presents:
            cache = self._by_present[number]
            lengths[shape[cache.axis]] = None
            for axis, pair in enumerate(zip(shape, self._outline.inputs[cache.past].shape)):
                if axis != cache.axis and pair[0] != pair[1]:
                    pairs[pair] = None

        room = sizes.value(self._room)
        for own, of_past in pairs:
            host.return_if((room > 0) & ~equal(sizes.value(own), sizes.value(of_past)), dims.WRONG_SHAPE)
        needed = host.let(reduce(maximum, map(sizes.value, lengths)))
        with host.when((room > 0) & (needed > room)):
            host.store(Pointer(host.dims, INDEX) + self._outline.layout.needed_room, needed)
            host.return_(dims.NO_ROOM)
