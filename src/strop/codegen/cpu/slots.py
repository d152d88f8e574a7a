"""Where a run's arrays go among the `buffers` and the `dims` of a host function."""

import ctypes
import math
import struct
from collections.abc import Callable, Collection, Mapping
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.cpu import dims
from strop.codegen.feeds import checked_array, checked_feeds, checked_open_array, contiguous, open_feeds
from strop.codegen.program import Manifest
from strop.ir.dtypes import INDEX
from strop.ir.loops import ALIGNMENT, Array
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
        formats = (
            f"{len(tensor.shape)}q" if name in self.types else f"{INDEX.nbytes(len(tensor.shape))}x"
            for name, tensor in manifest.inputs
        )
        self.input_words = struct.Struct("".join(formats))  # of their shapes, in the dims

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
        self._places, numbers, self._shape_words, self._dtypes = zip(*slots)
        self._numbers = np.array(numbers)
        self._memory = RecycledArrays(may_grow=True)
        self._are_in_a_row = self._places[-1] - self._places[0] == len(slots) - 1
        ranks = {words.stop - words.start for words in self._shape_words}
        self._all_words = np.concatenate([np.arange(words.start, words.stop) for words in self._shape_words])
        self._are_of_one_kind = len(ranks) == len(set(self._dtypes)) == 1

    def add_to(self, outputs: list[Array], addresses: Array, words: Array) -> None:
        """Make arrays in the shapes that `words` hold. Put them among `outputs`, and their starts in `addresses`."""
        count = len(self._places)
        sizes = words[self._all_words].tolist()
        shape = sizes[: len(sizes) // count]
        if self._are_of_one_kind and sizes == shape * count:  # as nearly always; this way takes half the time
            stack = self._memory.empty((count, *shape), self._dtypes[0])
            arrays = list(stack)
            offsets = np.arange(count) * (stack.nbytes // count)
        else:
            shapes = [words[own].tolist() for own in self._shape_words]
            lines = [-(-math.prod(own) * dtype.itemsize // ALIGNMENT) for own, dtype in zip(shapes, self._dtypes)]
            ends = np.cumsum([0, *lines]) * ALIGNMENT
            offsets = ends[:-1]
            stack = self._memory.empty((int(ends[-1]),), _BYTE)
            arrays = list(map(np.ndarray, shapes, self._dtypes, repeat(stack), offsets.tolist()))
        addresses[self._numbers] = offsets + ctypes.addressof(borrow(stack))
        if self._are_in_a_row:
            outputs[self._places[0] : self._places[0]] = arrays
        else:
            for place, array in zip(self._places, arrays):
                outputs.insert(place, array)
