"""The requests that are expected of a model, and inputs for them. `expecting.py` decides which they are.

They decide which schedules are chosen and timed. A program gives right answers at any other size too.
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
from msgspec import Struct

from strop.codegen.feeds import as_array
from strop.compiler.accuracy import seeded_inputs
from strop.compiler.decoders import Decoder, Phase, PhaseSpeed, phase_speeds
from strop.compiler.generation import USUAL_COUNTS
from strop.compiler.lifelike import lifelike
from strop.compiler.samples import Feeds, Sample
from strop.compiler.size_ranges import RangeSource, SizeRange, draw_requests
from strop.compiler.usual_sizes import Bounds
from strop.errors import InputError, ShapeError
from strop.graph.courses import Course
from strop.graph.graph import Graph
from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.ir.formulas import replace_atoms
from strop.ir.sizes import LARGEST_SYMBOL, Dim, symbol, symbol_atom
from strop.ir.substitution import at_sizes
from strop.ir.tensor import TensorType

DRAWN_REQUESTS = 16
_SOURCES_IN_WORDS: dict[RangeSource, str] = {
    "given": "as given",
    "samples": "as in the sample requests",
    "compiled": "as it was compiled for",
    "picked": "picked by Strop; --dim NAME=LOW:HIGH or --inputs FOLDER says what to expect",
}


class OpenDim(Struct, frozen=True):
    """A dimension that a model leaves open, and the sizes that are expected of it."""

    name: str  # as `--dim` takes it
    low: int
    high: int
    source: RangeSource

    def __str__(self) -> str:
        return f"{self.name} {self.low}" if self.low == self.high else f"{self.name} {self.low} to {self.high}"


def open_dims_in_words(dims: Sequence[OpenDim]) -> str:
    """Return a line such as "batch 1 to 8, seq 8 to 512 (as given)"."""
    by_source = {source: [str(dim) for dim in dims if dim.source == source] for source in _SOURCES_IN_WORDS}
    return "; ".join(f"{', '.join(own)} ({_SOURCES_IN_WORDS[source]})" for source, own in by_source.items() if own)


@dataclass(frozen=True)
class SizeHints:
    """What the user says about the sizes to come: ranges or sample requests. Either leaves the sizes open."""

    ranges: Mapping[str, Bounds] = field(default_factory=dict)  # by a dimension's name, or by an axis's place
    samples: tuple[Sample, ...] = ()

    @classmethod
    def of(cls, ranges: Mapping[str, Sequence[int]], samples: tuple[Sample, ...]) -> "SizeHints":
        """From a caller's arguments, which are checked."""
        if ranges and samples:
            raise InputError("ranges and sample requests both say which sizes to expect. Give one or the other.")
        for name, ends in ranges.items():
            is_pair = len(ends) == 2 and all(isinstance(end, Integral) for end in ends)
            if not is_pair or not 0 <= ends[0] <= ends[1] <= LARGEST_SYMBOL:
                raise ShapeError(
                    f"{':'.join(map(str, ends))} is not a range for dimension {name!r}. "
                    "Give its least and then its greatest size, as in --dim seq=8:512 or dims={'seq': (8, 512)}."
                )
        return cls({name: (int(low), int(high)) for name, (low, high) in ranges.items()}, samples)

    def share_of(self, graph: Graph) -> "SizeHints":
        """Return the part of the hints for several models that concerns this one."""
        names = {name for axis in graph.sizes.axes for name in (axis.name, *axis.places)}
        inputs = {value.name for value in graph.inputs}
        return SizeHints(
            {name: bounds for name, bounds in self.ranges.items() if name in names},
            tuple(sample for sample in self.samples if inputs.issubset(sample.outlines)),
        )


@dataclass(frozen=True)
class ExpectedSizes:
    """The requests that are expected of one model. With fixed shapes, each has no sizes: it is `()`."""

    inputs: Mapping[str, TensorType]
    sizes: OpenSizes
    ranges: tuple[SizeRange, ...] = ()
    requests: tuple[SymbolValues, ...] = ((),)  # equally likely, unless they are of different phases
    samples: tuple[Sample, ...] = ()  # if the user gave any, the one for each of the requests
    courses: tuple[Course, ...] = ()  # likewise, if they have been run to see what their data decides
    decoder: Decoder | None = None
    phase_counts: Mapping[Phase, float] = field(default_factory=USUAL_COUNTS.copy)  # how often each of its phases comes
    table_rows: Mapping[str, int] = field(default_factory=dict)  # that each input of tokens picks from

    @property
    def weights(self) -> list[float]:
        """How often each of the requests comes. The mean is 1."""
        if not self.decoder:
            return [1.0] * len(self.requests)
        phases = [self.decoder.lengths(request).phase for request in self.requests]
        members = Counter(phases)
        scale = len(phases) / sum(self.phase_counts[phase] for phase in members)
        return [scale * self.phase_counts[phase] / members[phase] for phase in phases]

    def weighted(self, courses: Sequence[Course]) -> tuple[Course, ...]:
        """Return the course of each of the requests, with its weight and its phase."""
        decoder = self.decoder
        return tuple(
            course._replace(weight=weight, phase=decoder.lengths(course.values).phase) if decoder else course
            for course, weight in zip(courses, self.weights, strict=True)
        )

    def speeds(self, timed: Iterable[tuple[SymbolValues, float, float]]) -> tuple[PhaseSpeed, ...]:
        """Return a decoder's speed in each phase, from requests with their seconds and their weights."""
        decoder = self.decoder
        if not decoder:
            return ()
        return phase_speeds((decoder.lengths(request), seconds, weight) for request, seconds, weight in timed)

    def request_of(self, feeds: Feeds) -> SymbolValues:
        return tuple(feeds[axis.input].shape[axis.axis] for axis in self.sizes.axes)

    @property
    def open_dims(self) -> tuple[OpenDim, ...]:
        return tuple(OpenDim(entry.name, entry.low, entry.high, entry.source) for entry in self.ranges)

    def volume(self, request: SymbolValues) -> int:
        """Return the product of those of a request's sizes that vary, such as its batch times its length."""
        return math.prod(max(request[entry.symbols[0]], 1) for entry in self.ranges if entry.low < entry.high)

    def named(self, request: SymbolValues) -> dict[str, int]:
        """Return a request's sizes by the names of the `open_dims`."""
        return {entry.name: request[entry.symbols[0]] for entry in self.ranges}

    def in_words(self, dim: Dim) -> str:
        """Return a formula in the names of the `open_dims`, as it is while the axes of each have one size."""
        firsts = {number: symbol(entry.symbols[0]) for entry in self.ranges for number in entry.symbols}
        atoms = {symbol_atom(number): first for number, first in firsts.items()}
        return self.sizes.in_words(str(replace_atoms(self.sizes.in_plain_run(dim), atoms)))

    def feeds(self, seed: int) -> list[Feeds]:
        """Return inputs for each of the requests: the user's own, or else seeded noise."""
        if self.samples:
            return list(map(self.arrays_of, self.samples))
        return [self.noise(request, seed) for request in self.requests]

    def arrays_of(self, sample: Sample) -> Feeds:
        """Return a sample's inputs, without whatever else was saved beside them."""
        arrays = sample.arrays()
        return {name: as_array(name, arrays[name], tensor.dtype) for name, tensor in self.inputs.items()}

    def noise(self, request: SymbolValues, seed: int) -> Feeds:
        noise = seeded_inputs({name: at_sizes(tensor, request) for name, tensor in self.inputs.items()}, seed)
        return self.decoder.made_valid(noise, request, seed) if self.decoder else noise

    @property
    def lifelike_requests(self) -> tuple[SymbolValues, ...]:
        """Those of the requests at which noise tells the error of narrow precisions.

        With noise in its caches, a trained decoder can have forty times the error that it has after a real prompt. So
        prompts with no past stand in for the rest, unless the model may take another branch for those.
        """
        decoder = self.decoder
        if not decoder or decoder.switches:
            return self.requests
        return tuple(request for request in self.requests if not decoder.lengths(request).past) or self.requests

    def lifelike(self, noise: Feeds, seed: int) -> Feeds:
        """Return noise on which precisions can be judged. A decoder's is like its real inputs already."""
        return noise if self.decoder else lifelike(noise, self.table_rows, seed)

    def lifelike_noise(self, count: int, first_seed: int = 0) -> list[Feeds]:
        """Return that many different requests on which to judge precisions, from the smallest to the largest."""
        by_size = sorted(self.lifelike_requests, key=self.volume)
        places = (round(place) for place in np.linspace(0, len(by_size) - 1, count))
        return [self.lifelike(self.noise(by_size[at], seed), seed) for seed, at in enumerate(places, first_seed)]

    def middling_noise(self, seed: int) -> Feeds:
        return self.noise(sorted(self.requests, key=self.volume)[len(self.requests) // 2], seed)

    def noise_stream(self, seed: int) -> Iterator[Feeds]:
        """Yield requests from the same ranges without end, at other sizes than those that were tuned for."""
        offsets = random.Random(seed)
        # Only the expected sizes are known to suit a model's branches, or a decoder's mask.
        has_paths = any(max(x.symbols) < len(self.sizes.axes) for x in self.sizes.later)
        can_draw = not has_paths and not self.decoder
        while True:
            drawn = draw_requests(self.sizes, self.ranges, DRAWN_REQUESTS, offsets.random()) if can_draw else []
            for request in drawn or self.requests:
                yield self.noise(request, seed)
