"""Notice that weights have changed, without reading them all in each call.

There are three signs, since none sees every write:
- A tensor's version counts PyTorch's own writes, but not those through `.data`, and inference tensors have none.
- A *trap* is a storage that is marked as copy-on-write and shared with nothing. PyTorch clears the mark, with no copy,
  whenever it hands out a pointer for writing. Mapped, shared and borrowed memory cannot be marked,
  so `unmap_parameters` first moves what it safely can.
- Bytes are compared where there is no trap, or where NumPy may hold a pointer already.

A sign only raises suspicion. A digest of the weight then decides.
"""

import hashlib
import threading
import weakref
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from strop.api.torch.tensors import address_of, as_array, unowned_bytes
from strop.ir.loops import Array
from strop.system.memory import private_file_maps

_COMPARED_BYTES = 1 << 20  # in each call; the smallest weights come first, and the others are sampled
_SAMPLED_RUNS = 8  # each misses the caches
_RUN_LENGTH = 8  # elements
_SOLE_USERS = 2  # of a storage: one tensor, and the storage's own Python object

_is_trapped = torch._C._is_cow_tensor
_version_of = attrgetter("_version")
_watches: WeakIdKeyDictionary = WeakIdKeyDictionary()  # those that rely on the trap of each storage
_old_memory: WeakIdKeyDictionary = WeakIdKeyDictionary()  # of each moved storage, which a thread may still be reading
_trap_lock = threading.Lock()


def digest_of(weight: torch.Tensor) -> bytes:
    return hashlib.sha256(as_array(weight).reshape(-1).view(np.uint8).data).digest()


def unmap_parameters(weights: Sequence[torch.Tensor]) -> None:
    """Move parameters from a checkpoint's private map into ordinary memory, where they can have a trap.

    One stays if another tensor has its storage, since an array or a capsule may then hold its address.
    """
    borrowed = [x for x in weights if isinstance(x, torch.nn.Parameter) and not x.untyped_storage().resizable()]
    maps = private_file_maps() if borrowed else []
    with _trap_lock:
        for weight in borrowed:
            storage = weight.untyped_storage()
            address = address_of(weight)
            if torch._C._storage_Use_Count(storage._cdata) == _SOLE_USERS and any(address in span for span in maps):
                other = _old_memory[storage] = storage.clone()
                storage._swap_data_ptr_(other)


class Snapshot:
    """The values that some weights had. Its methods must be given tensors at the addresses of those."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._watch = _Watch(weights)
        self._digests = list(map(digest_of, weights))

    def looks_current(self, weights: Sequence[torch.Tensor]) -> bool:
        """Return quickly whether there is no sign of a write."""
        return self._watch.is_quiet(weights)

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """Return the positions of the weights that differ. If none does, the signs are forgotten."""
        watch = _Watch(weights)  # first, so that no write falls between the two
        changed = {at for at in self._watch.suspects(weights) if digest_of(weights[at]) != self._digests[at]}
        if not changed:
            self._watch = watch
        return changed


class _Watch:
    """The signs of writes since one moment."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._sprung: set[int] = set()  # the ids of storages whose traps another watch has set again
        self._has_trap = [self._set_trap(weight) for weight in weights]
        self._has_version = [not weight.is_inference() for weight in weights]
        self._versions = list(map(_version_of, compress(weights, self._has_version)))
        # `Tensor.numpy` is one of the things that make a storage's size final.
        is_compared = (not trap or not x.untyped_storage().resizable() for x, trap in zip(weights, self._has_trap))
        self._views = _views_to_compare({at: weights[at] for at in compress(range(len(weights)), is_compared)})
        self._bytes = list(map(np.ndarray.tobytes, self._views.values()))

    def is_quiet(self, weights: Sequence[torch.Tensor]) -> bool:
        return (
            all(map(_is_trapped, compress(weights, self._has_trap)))
            and not self._sprung
            and list(map(_version_of, compress(weights, self._has_version))) == self._versions
            and list(map(np.ndarray.tobytes, self._views.values())) == self._bytes
        )

    def suspects(self, weights: Sequence[torch.Tensor]) -> set[int]:
        positions = range(len(weights))
        trapped = [(at, weights[at]) for at in compress(positions, self._has_trap)]
        versions = zip(compress(positions, self._has_version), self._versions)
        return {
            *(at for at, weight in trapped if not _is_trapped(weight) or id(weight.untyped_storage()) in self._sprung),
            *(at for at, version in versions if weights[at]._version != version),
            *(at for (at, view), before in zip(self._views.items(), self._bytes) if view.tobytes() != before),
        }

    def _set_trap(self, weight: torch.Tensor) -> bool:
        """Return whether the weight can have one."""
        storage = weight.untyped_storage()
        if storage.resizable() and not isinstance(weight, torch.nn.Parameter):
            return False  # PyTorch fails if a marked storage grows, and modules do resize their buffers
        with _trap_lock:
            watches = _watches.setdefault(storage, weakref.WeakSet())
            if not _is_trapped(weight):
                for watch in watches:
                    watch._sprung.add(id(storage))
                try:
                    torch._lazy_clone(weight)
                except RuntimeError:
                    return False
            watches.add(self)
        return True


def _views_to_compare(weights: dict[int, torch.Tensor]) -> dict[int, Array]:
    views = {}
    total = 0
    for at, view in sorted(zip(weights, map(unowned_bytes, weights.values())), key=lambda pair: pair[1].nbytes):
        total += view.nbytes
        views[at] = view if total <= _COMPARED_BYTES else _sampled(view)
    return views


def _sampled(elements: Array) -> Array:
    step = len(elements) // _SAMPLED_RUNS - 1  # so that the runs lie in different columns of a matrix
    if step < _RUN_LENGTH:
        return elements
    return elements[: _SAMPLED_RUNS * step].reshape(_SAMPLED_RUNS, step, -1)[:, -_RUN_LENGTH:]
