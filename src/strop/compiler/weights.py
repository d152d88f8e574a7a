"""Pack a program's constants into memory, on their own or shared with other programs."""

import hashlib
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from cachetools import LRUCache

from strop.graph.kernels import Placement
from strop.ir.loops import ALIGNMENT, Array, Packing, round_up
from strop.system.memory import allocate, release_with


@dataclass(frozen=True)
class Weight:
    """A constant as a kernel wants it: a packed view, or a whole storage as it is."""

    place: Placement
    packing: Packing | None

    @property
    def identity(self) -> Hashable:
        """Equal within one graph for weights that need only one copy."""
        return self if self.packing else self.place.storage

    @property
    def nbytes(self) -> int:
        return round_up((self.packing or self.place.storage.type).nbytes, ALIGNMENT)

    @property
    def fingerprint(self) -> Hashable:
        """Equal in any graph for weights that give the same bytes."""
        with self.place.storage.contents() as contents:
            digest = hashlib.sha256(_bytes(contents).data).digest()
        return (digest, self.place.operand, self.place.offset, self.packing) if self.packing else digest

    def write(self, memory: Array) -> None:
        with self.place.storage.contents() as contents:
            data = _bytes(self.packing(self.place.view(contents)) if self.packing else contents)
            memory[: data.size] = data


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


class PackedWeights:
    """Remembers packed weights, for those who link many plans of one model. Packing takes far longer than copying."""

    def __init__(self, most_bytes: int) -> None:
        self._packed: LRUCache[Hashable, Array] = LRUCache(most_bytes, lambda packed: packed.size)

    def write(self, weight: Weight, memory: Array) -> None:
        place = weight.place
        key = (place.storage.constant, place.operand, place.offset, weight.packing)
        if key in self._packed:
            memory[:] = self._packed[key]
            return
        weight.write(memory)
        if weight.packing and memory.size <= self._packed.maxsize:
            self._packed[key] = memory.copy()


def pack(weights: Sequence[Weight], packed: PackedWeights | None = None) -> tuple[Array, list[Array]]:
    """One block, and each weight's part of it. They keep their order, so that a run streams through them."""
    edges = list(accumulate((weight.nbytes for weight in weights), initial=0))
    block = allocate(edges[-1])
    parts = [block[start:end] for start, end in pairwise(edges)]
    # Packing a weight takes a few temporary copies of it, and the block takes memory only as it is filled.
    # So the largest go first, while there is most room.
    for weight, part in sorted(zip(weights, parts), key=lambda pair: pair[1].size, reverse=True):
        if packed:
            packed.write(weight, part)
        else:
            weight.write(part)
    return block, parts


class SharedWeights:
    """Holds each distinct weight once, for as long as some program uses it. It serves one thread at a time."""

    def __init__(self) -> None:
        self._parts: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def borrow(self, weights: Sequence[Weight]) -> list[Array]:
        keys = [weight.fingerprint for weight in weights]
        parts = {key: part for key in keys if (part := self._parts.get(key)) is not None}
        missing = {key: weight for key, weight in zip(keys, weights) if key not in parts}
        # One block keeps the huge pages. Its parts may end at different times, so each returns its own pages.
        for key, part in zip(missing, pack(list(missing.values()))[1]):
            parts[key] = self._parts[key] = part
            release_with(part)
        return [parts[key] for key in keys]
