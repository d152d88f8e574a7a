"""Divide the user's samples into those that precisions are chosen by, and those that verify the choice."""

import hashlib
import random
from collections.abc import Sequence
from itertools import cycle
from statistics import fmean
from typing import NamedTuple

import numpy as np

from strop.compiler.prepare import Prepared
from strop.compiler.samples import Feeds
from strop.graph.courses import Course
from strop.ir.dtypes import is_float_dtype
from strop.ir.loops import Array
from strop.ir.sizes import value_of
from strop.system.host import usable_memory
from strop.tuning.requests import has_chaotic_past

FEWEST_VERIFYING = 3  # however slow or large the model is, if there are that many
_MOST_VERIFYING = 1000
_MOST_CHOOSING = 32
_EVEN_SPLIT = 8  # up to this many samples on each side, they are halved; of more, a third choose
_NOISE_CHOOSING = 4
_NOISE_VERIFYING = 12
_LEAST_IMAGE_SIDE = 32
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
        noise = _noise(model, _NOISE_CHOOSING + min(most, _NOISE_VERIFYING), seed)
        return Samples(noise[:_NOISE_CHOOSING], noise[_NOISE_CHOOSING:], is_noise=True)

    random.Random(seed).shuffle(samples)  # neighbouring files are often alike
    count = max(len(samples) // 3, min(len(samples) // 2, _EVEN_SPLIT), 1)
    count = min(count, _MOST_CHOOSING)
    choosing = [model.expected.arrays_of(sample) for sample in samples[:count]]
    verifying = [model.expected.arrays_of(sample) for sample in samples[count : count + most]]
    return Samples(choosing, verifying or choosing, is_noise=False)


def _noise(model: Prepared, count: int, seed: int) -> list[Feeds]:
    """Return that many different requests, at the sizes that are expected."""
    expected = model.expected
    sizes = [request for request in expected.lifelike_requests if not has_chaotic_past(model, request)]
    random.Random(seed).shuffle(sizes)
    seeds = range(seed, seed + count)
    requests = [expected.lifelike(expected.noise(request, own), own) for request, own in zip(cycle(sizes), seeds)]
    if expected.decoder:  # whose caches have four axes too
        return requests
    return [{name: _like_a_photograph(array) for name, array in feeds.items()} for feeds in requests]


def _like_a_photograph(noise: Array) -> Array:
    """Give images large, smooth areas. A trained network can err twice as much on those as on white noise."""
    axes = (2, 3) if noise.ndim == 4 and noise.shape[1] <= noise.shape[3] else (1, 2)
    if noise.ndim != 4 or not noise.size or min(noise.shape[axis] for axis in axes) < _LEAST_IMAGE_SIDE:
        return noise
    is_bytes = noise.dtype == np.uint8
    if not is_bytes and not is_float_dtype(noise.dtype):
        return noise
    white = np.moveaxis(noise.astype(np.float64) - noise.mean(dtype=np.float64), axes, (2, 3))
    height, width = white.shape[2:]
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)).clip(1 / max(height, width))
    smooth = np.fft.irfft2(np.fft.rfft2(white) / frequencies**2, (height, width))
    image = np.moveaxis(smooth / smooth.std(), (2, 3), axes)
    return np.ascontiguousarray((128 + 56 * image).clip(0, 255) if is_bytes else image, noise.dtype)


def _fitting_memory(model: Prepared) -> int:
    graph = model.graph
    tensors = [*graph.inputs.values(), *graph.outputs.values()]
    courses = graph.expected or [Course(())]
    request_bytes = fmean(sum(value_of(tensor.nbytes, course.values) for tensor in tensors) for course in courses)
    return int(usable_memory() / _MEMORY_PART / max(request_bytes, 1))
