"""Divide the user's samples into those that precisions are chosen by, and those that verify the choice."""

import hashlib
import random
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from strop.compiler.lifelike import KINDS_OF_NOISE
from strop.compiler.prepare import Prepared
from strop.compiler.samples import Feeds
from strop.ir.sizes import value_of
from strop.system.host import usable_memory

FEWEST_VERIFYING = 3  # however slow or large the model is, if there are that many
_MOST_VERIFYING = 1000
_MOST_CHOOSING = 32
_EVEN_SPLIT = 8  # up to this many samples on each side, they are halved; of more, a third choose
_NOISE_VERIFYING = 16
_MEMORY_PART = 48  # one copy of the verifying requests' inputs and outputs takes at most this part of the memory


class Samples(NamedTuple):
    choosing: Sequence[Feeds]
    verifying: Sequence[Feeds]  # others than those, unless the user has given only one
    is_noise: bool

    @property
    def digest(self) -> str:
        """A hash of the requests that choose, or "" for noise."""
        if self.is_noise:
            return ""
        digest = hashlib.sha256()
        for feeds in self.choosing:
            for array in feeds.values():
                digest.update(np.ascontiguousarray(array).tobytes())
        return digest.hexdigest()[:16]


def divided(model: Prepared, feeds: Feeds | None, seed: int, affordable: int) -> Samples:
    """`feeds` is the user's one request, if there is one. There is time to verify a plan on `affordable` requests."""
    most = max(min(affordable, _MOST_VERIFYING, _fitting_memory(model)), FEWEST_VERIFYING)
    if feeds is not None:
        only = [{name: feeds[name] for name in model.expected.inputs}]
        return Samples(only, only, is_noise=False)
    samples = list(model.hints.samples)
    if not samples:
        as_untuned = model.expected.lifelike_noise(KINDS_OF_NOISE)
        other_noise = model.expected.lifelike_noise(min(most, _NOISE_VERIFYING), KINDS_OF_NOISE + seed)
        return Samples(as_untuned, other_noise, is_noise=True)

    random.Random(seed).shuffle(samples)  # neighbouring files are often alike
    count = max(len(samples) // 3, min(len(samples) // 2, _EVEN_SPLIT), 1)
    count = min(count, _MOST_CHOOSING)
    choosing = [model.expected.arrays_of(sample) for sample in samples[:count]]
    verifying = [model.expected.arrays_of(sample) for sample in samples[count : count + most]]
    return Samples(choosing, verifying or choosing, is_noise=False)


def _fitting_memory(model: Prepared) -> int:
    graph = model.graph
    tensors = [*graph.inputs.values(), *graph.outputs.values()]
    request_bytes = fmean(sum(value_of(tensor.nbytes, course.values) for tensor in tensors) for course in graph.courses)
    return int(usable_memory() / _MEMORY_PART / max(request_bytes, 1))
