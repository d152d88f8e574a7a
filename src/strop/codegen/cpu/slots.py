"""Where a run's arrays go among the `buffers` and the `dims` of a host function."""

import ctypes
import math
import struct
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.cpu import dims
from strop.codegen.feeds import checked_array, checked_feeds, checked_open_array, contiguous, open_feeds
from strop.codegen.program import Manifest
from strop.ir.loops import ALIGNMENT, Array, round_up
from strop.ir.sizes import maybe
from strop.ir.tensor import Shape, TensorType
from strop.system.memory import LEAST_RECYCLED_BYTES, RecycledArrays, borrow

_BYTE = np.dtype(np.uint8)


class Slots:
    """A slot is a buffer's number, its name or allocator, its shape and its dtype. An open shape is a slice of dims."""

    def __init__(self, manifest: Manifest, recycled: Mapping[str, RecycledArrays], left_out: Collection[str] = ()):
        """`left_out` are inputs and outputs whose buffers and shapes someone else sets."""
        self._manifest = manifest
        self._recycled = recycled
        self._is_open = manifest.is_open
        self.types = {name: tensor for name, tensor in manifest.inputs if name not in left_out}
        self._declared = {name: shape for name, shape in manifest.input_shapes().items() if name in self.types}
        self.ranks = [len(tensor.shape) for tensor in self.types.values()]
        self.input_words = struct.Struct(f"{sum(self.ranks)}q")  # of their shapes in the dims, if none is left out

        names, tensors = zip(*manifest.inputs, *manifest.outputs)
        shapes: list[Any] = dims.shape_slices(tensors) if self._is_open else [tensor.shape for tensor in tensors]
        slots = list(zip(range(len(tensors)), names, shapes, (tensor.dtype.numpy for tensor in tensors)))
        first_output = len(manifest.inputs)
        self.inputs = [slot for slot in slots[:first_output] if slot[1] not in left_out]

        late = {first_output + number for number in manifest.late_outputs}
        presents = {cache.present for cache in manifest.caches}
        self.outputs = []
        self.late_outputs = []  # each with its place among the results
        grown = []
        results = (slot for slot in slots[first_output:] if slot[1] not in left_out)
        for place, (number, name, shape, dtype) in enumerate(results):
            slot = (number, self._allocator(name, tensors[number]), shape, dtype)
            if number in late:
                self.late_outputs.append((place, slot))
            elif name in presents:
                grown.append((place - len(self.late_outputs), number, shape, dtype))
            else:
                self.outputs.append(slot)
        self.presents = Presents(grown) if grown else None

    def _allocator(self, name: str, output: TensorType) -> Callable[..., Array]:
        """Return the function that makes an output's array, given its shape and dtype."""
        if maybe(output.nbytes >= LEAST_RECYCLED_BYTES):
            return self._recycled[name].empty
        return np.empty

    def checked(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Return the inputs as arrays of the right types and ranks, or raise an error that says what is wrong."""
        if self._is_open:
            return open_feeds(feeds, self._manifest, self._declared)
        return dict(zip(self.types, checked_feeds(feeds, self.types, self._manifest.signature)))

    def as_kernels_read(self, name: str, held: Mapping[str, Any]) -> Array:
        if held.get(name) is None:
            self.checked(held)  # raises, and names what is missing
        if self._is_open:
            return contiguous(checked_open_array(name, held[name], self.types[name].dtype, self._declared[name]))
        return checked_array(name, held[name], self.types[name])

    def checked_shapes(self, held: dict[str, Any]) -> list[Shape]:
        """Turn the inputs into arrays of the right ranks, and return their shapes."""
        for name, tensor in self.types.items():
            if held.get(name) is None:
                self.checked(held)  # raises, and names what is missing
            held[name] = checked_open_array(name, held[name], tensor.dtype, self._declared[name])
        return [held[name].shape for name in self.types]


class Presents:
    """Makes the arrays of the caches that a plain run returns. They are dozens, and larger in each run.

    From `malloc`, each would get fresh pages every time. So they share one block, which has room to grow, and which
    serves a later run once the caller has let go of them all.
    """

    def __init__(self, slots: list[tuple[int, int, slice, np.dtype[Any]]]) -> None:
        """Each slot starts with its place among the outputs that are not late."""
        self._slots = slots
        self._memory = RecycledArrays(may_grow=True)
        places, numbers, shapes, dtypes = zip(*slots)
        self._dtype = dtypes[0]
        self._places = slice(places[0], places[0])
        self._numbers = slice(numbers[0], numbers[-1] + 1)
        self._shape_words = slice(shapes[0].start, shapes[-1].stop)
        ranks = {words.stop - words.start for words in shapes}
        self._may_stack = numbers[-1] - numbers[0] + 1 == len(slots) and len(ranks) == len(set(dtypes)) == 1

    def add_to(self, outputs: list[Array], buffers: Any, sizes: Any) -> None:
        """Make arrays in the shapes that the dims `sizes` hold, and put them among `outputs` and `buffers`."""
        count = len(self._slots)
        all_sizes = sizes[self._shape_words]
        shape = all_sizes[: len(all_sizes) // count]
        if self._may_stack and all(shape) and all_sizes == shape * count:  # as nearly always, and far quicker
            stack = self._memory.empty((count, *shape), self._dtype)
            start = ctypes.addressof(borrow(stack.view(_BYTE)))
            buffers[self._numbers] = range(start, start + stack.nbytes, stack.nbytes // count)
            outputs[self._places] = stack
            return
        nbytes = (round_up(math.prod(sizes[words]) * dtype.itemsize, ALIGNMENT) for _, _, words, dtype in self._slots)
        *offsets, end = accumulate(nbytes, initial=0)
        block = self._memory.empty((end,), _BYTE)
        start = ctypes.addressof(borrow(block))
        for (place, number, words, dtype), offset in zip(self._slots, offsets):
            outputs.insert(place, np.ndarray(sizes[words], dtype, block, offset))
            buffers[number] = start + offset
