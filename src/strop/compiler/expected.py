"""The sizes to expect of a model's requests: from sample requests, from ranges, or as Strop picks them.

They decide which schedules are chosen and timed. A program gives right answers at any other size too.
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice
from numbers import Integral

import msgspec
import numpy as np
from msgspec import Struct

from strop.codegen.feeds import as_array, fits_shape, shape_text
from strop.codegen.program import Manifest
from strop.compiler.accuracy import seeded_inputs
from strop.compiler.decoders import Decoder, Phase, PhaseSpeed, find_decoder, phase_speeds
from strop.compiler.generation import REQUESTS_PER_PHASE, USUAL_COUNTS, generation, most_positions, pinned_lengths
from strop.compiler.lifelike import lifelike
from strop.compiler.paths import sizes_for_all_paths, sizes_for_each_path
from strop.compiler.samples import Feeds, Sample
from strop.compiler.size_ranges import RangeSource, SizeRange, draw_requests, request_of
from strop.compiler.usual_sizes import MOST_BYTES, Bounds, largest_tensor_bytes, size_ranges, symbol_groups
from strop.errors import InputError, Listing, OpenSizeError, ShapeError
from strop.graph.caches import Cache
from strop.graph.courses import Course
from strop.graph.graph import Graph
from strop.graph.limits import check_bytes
from strop.graph.open_sizes import OpenSizes, Requirement, SymbolValues
from strop.graph.tables import table_rows
from strop.ir.formulas import replace_atoms, symbols_in
from strop.ir.sizes import LARGEST_SYMBOL, Dim, symbol, symbol_atom, value_of
from strop.ir.substitution import at_sizes
from strop.ir.tensor import TensorType
from strop.suggestions import did_you_mean

_DRAWN_REQUESTS = 16
_MOST_SAMPLES = 24  # of more, this many stand for all
_ALL_FIXED = "All its sizes are fixed, by the model or by the shapes or the one request given: leave out the range"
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
            drawn = draw_requests(self.sizes, self.ranges, _DRAWN_REQUESTS, offsets.random()) if can_draw else []
            for request in drawn or self.requests:
                yield self.noise(request, seed)


def expected_sizes(
    graph: Graph, hints: SizeHints, caches: Sequence[Cache] = (), declared: Mapping[str, Bounds] | None = None
) -> ExpectedSizes:
    """Return the sizes to choose a model's schedules for. Hints that the model cannot meet are refused.

    `declared` are the model's own ranges, by the axes' places. They count where the hints say nothing.
    """
    inputs = {value.name: value.type for value in graph.inputs}
    outputs = {name: value.type for name, value in graph.outputs.items()}
    decoder = find_decoder(inputs, outputs, graph.sizes, caches)
    model = ExpectedSizes(inputs, graph.sizes, decoder=decoder, table_rows=table_rows(graph))
    given = _bounds_by_symbol(graph.sizes, hints.ranges)
    if hints.samples:
        return _of_samples(model, hints.samples)
    if not graph.sizes.axes:
        return model
    expected = _generating(model, graph, given)
    model = replace(model, decoder=None)
    if declared and not expected:
        given = _with_declared(graph, given, declared)
    expected = expected or _on_some_paths(model, graph, given) or _within_ranges(model, size_ranges(graph, given))
    if given:
        largest = max(largest_tensor_bytes(graph, request) for request in expected.requests)
        check_bytes(largest, "within these ranges, a tensor")
    return expected


def _with_declared(graph: Graph, given: Mapping[int, Bounds], declared: Mapping[str, Bounds]) -> dict[int, Bounds]:
    """A declared range is often just a generous limit. So it is left out if it leads to requests too large to tune."""
    axes = graph.sizes.axes
    free = [group for group in symbol_groups(graph.sizes, given) if not given.keys() & group]
    own = {
        number: declared[place] for group in free for number in group if (place := axes[number].places[0]) in declared
    }
    requests = _drawn(graph.sizes, size_ranges(graph, {**own, **given}))
    is_usable = requests and all(largest_tensor_bytes(graph, request) <= MOST_BYTES for request in requests)
    return {**own, **given} if is_usable else dict(given)


def _generating(model: ExpectedSizes, graph: Graph, given: Mapping[int, Bounds]) -> ExpectedSizes | None:
    """Return a decoder's prompts and steps, which suit its branches too if they can."""
    decoder = model.decoder
    if not decoder:
        return None
    for sizes in dict.fromkeys([sizes_for_all_paths(graph), graph.sizes]):
        ranges = size_ranges(replace(graph, sizes=sizes), pinned_lengths(decoder, given))
        others = draw_requests(sizes, ranges, REQUESTS_PER_PHASE)
        requests = generation(decoder, model.inputs, sizes, others, given, most_positions(graph, decoder))
        if requests:
            return _with_requests(model, requests, given, "picked")
    return None


def _with_requests(
    model: ExpectedSizes, requests: tuple[SymbolValues, ...], given: Mapping[int, Bounds], source: RangeSource
) -> ExpectedSizes:
    return replace(model, ranges=_as_given(_ranges_around(model.sizes, requests, source), given), requests=requests)


def _as_given(ranges: Iterable[SizeRange], given: Mapping[int, Bounds]) -> tuple[SizeRange, ...]:
    """Put the user's ranges in the place of those that they concern."""
    changed = []
    for entry in ranges:
        low, high = next((given[number] for number in entry.symbols if number in given), (None, None))
        changed.append(entry if low is None else msgspec.structs.replace(entry, low=low, high=high, source="given"))
    return tuple(changed)


def _on_some_paths(model: ExpectedSizes, graph: Graph, given: Mapping[int, Bounds]) -> ExpectedSizes | None:
    """Return requests that suit the model's branches too: all of them if some can, and else a part for each side."""

    def suiting(sizes: OpenSizes) -> ExpectedSizes | None:
        ranges = size_ranges(replace(graph, sizes=sizes), given)
        requests = _drawn(sizes, ranges)
        return replace(model, ranges=ranges, requests=requests) if requests else None

    for_all = sizes_for_all_paths(graph)
    if for_all.requirements == graph.sizes.requirements:
        return None
    if expected := suiting(for_all):
        return expected
    parts = list(filter(None, map(suiting, sizes_for_each_path(graph))))
    if len(parts) < 2:
        return next(iter(parts), None)
    halves = [islice(cycle(part.requests[::2]), _DRAWN_REQUESTS // 2) for part in parts]
    requests = tuple(chain(*halves))
    return replace(model, ranges=_ranges_around(model.sizes, requests, "picked"), requests=requests)


def expected_of_program(manifest: Manifest, hints: SizeHints) -> ExpectedSizes:
    """As `expected_sizes`, for a model that is compiled already. Without hints, those that it was compiled for."""
    inputs = dict(manifest.inputs)
    decoder = find_decoder(inputs, dict(manifest.outputs), manifest.sizes, manifest.caches)
    model = ExpectedSizes(inputs, manifest.sizes, decoder=decoder)
    given = _bounds_by_symbol(manifest.sizes, hints.ranges)
    if hints.samples:
        return _of_samples(model, hints.samples)
    if not manifest.is_open:
        return model
    recorded = _with_requests(model, manifest.expected, given, "compiled")
    if not given:
        return recorded
    requests: tuple[SymbolValues, ...] = ()
    if decoder:
        others = draw_requests(
            model.sizes, _as_given(recorded.ranges, pinned_lengths(decoder, given)), REQUESTS_PER_PHASE
        )
        longest = max(sum(decoder.lengths(request)[:2]) for request in manifest.expected)
        requests = generation(decoder, inputs, model.sizes, others, given, longest)
    if requests:
        expected = _with_requests(model, requests, given, "compiled")
    else:
        expected = _within_ranges(replace(model, decoder=None), recorded.ranges)
    sizes = (value_of(tensor.nbytes, request) for tensor in model.inputs.values() for request in expected.requests)
    check_bytes(max(sizes), "within these ranges, an input")
    return expected


def _bounds_by_symbol(sizes: OpenSizes, ranges: Mapping[str, Bounds]) -> dict[int, Bounds]:
    bounds = {}
    for name, ends in ranges.items():
        named = [number for number, axis in enumerate(sizes.axes) if name and axis.name == name]
        symbols = named or [number for number, axis in enumerate(sizes.axes) if name in axis.places]
        if not symbols:
            known = list(dict.fromkeys(axis.label for axis in sizes.axes))
            names = Listing(map(repr, known))
            choices = f"Choose from {names}" if known else _ALL_FIXED
            message = f"the model has no open dimension {name!r}.{did_you_mean(str(name), known)} {choices}"
            raise ShapeError(message).quoting(names)
        bounds.update(dict.fromkeys(symbols, ends))
    return bounds


def _drawn(sizes: OpenSizes, ranges: Sequence[SizeRange]) -> tuple[SymbolValues, ...]:
    drawn = draw_requests(sizes, ranges, _DRAWN_REQUESTS)
    return tuple(drawn[:1] if len(set(drawn)) == 1 else drawn)


def _within_ranges(model: ExpectedSizes, ranges: tuple[SizeRange, ...]) -> ExpectedSizes:
    sizes = model.sizes
    expected = replace(model, ranges=ranges, requests=_drawn(sizes, ranges))
    if expected.requests:
        return expected
    given = [str(dim) for dim in expected.open_dims if dim.source == "given"]
    if not given:
        raise OpenSizeError("no sizes were found that the model accepts")
    middle = request_of(ranges, [entry.size_at(0.5) for entry in ranges])
    first_impossible = next(
        requirement
        for count, requirement in enumerate(sizes.requirements, 1)
        if not draw_requests(OpenSizes(sizes.axes, sizes.requirements[:count]), ranges, _DRAWN_REQUESTS)
    )
    raise ShapeError(
        f"the model accepts no request with {' and '.join(given)}: {_unmet_in_words(sizes, first_impossible, middle)}. "
        "Give another range, or sample requests."
    )


def _of_samples(model: ExpectedSizes, samples: Sequence[Sample]) -> ExpectedSizes:
    """Of many samples, keep a few that are spread evenly from the smallest to the largest, and some of each phase."""
    requests = {sample: _sizes_of(model, sample) for sample in samples}
    model = replace(model, ranges=_ranges_around(model.sizes, list(requests.values()), "samples"))
    ordered = sorted(samples, key=lambda sample: (model.volume(requests[sample]), requests[sample]))
    groups = [ordered]
    if decoder := model.decoder:
        phases = {sample: decoder.lengths(request).phase for sample, request in requests.items()}
        model = replace(model, phase_counts=Counter(phases.values()))
        groups = [[sample for sample in ordered if phases[sample] == phase] for phase in model.phase_counts]
    kept = tuple(sample for group in groups for sample in _spread(group, _MOST_SAMPLES // len(groups)))
    return replace(model, requests=tuple(requests[sample] for sample in kept), samples=kept)


def _spread(ordered: Sequence[Sample], most: int) -> list[Sample]:
    count = min(len(ordered), most)
    return [ordered[int((position + 0.5) * len(ordered) / count)] for position in range(count)]


def _ranges_around(sizes: OpenSizes, requests: Sequence[SymbolValues], source: RangeSource) -> tuple[SizeRange, ...]:
    """Return the least ranges that hold these requests. Axes that vary together share one."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for number, (axis, column) in enumerate(zip(sizes.axes, zip(*requests))):
        is_constant = len(set(column)) == 1  # which says nothing of whether two axes belong together
        groups.setdefault((axis.label, *column) if is_constant else column, []).append(number)
    ranges: list[SizeRange] = []
    for symbols in groups.values():
        seen = [request[symbols[0]] for request in requests]
        axis = sizes.axes[symbols[0]]
        is_reused = any(entry.name == axis.label for entry in ranges)  # by the exporter, for another size
        name = axis.places[0] if is_reused else axis.label
        ranges.append(SizeRange(name, tuple(symbols), min(seen), max(seen), source, step=math.gcd(*seen) or 1))
    return tuple(ranges)


def _sizes_of(model: ExpectedSizes, sample: Sample) -> SymbolValues:
    """Return the value of each symbol in a sample request. Raise `InputError` unless the model accepts it."""
    labels = {(axis.input, axis.axis): axis.label for axis in model.sizes.axes}
    shapes = {}
    for name, tensor in model.inputs.items():
        if name not in sample.outlines:
            held = Listing(map(repr, sample.outlines))
            message = f"{sample.name} has no array for input {name!r}, only: {held}. Save each input under its name."
            raise InputError(message).quoting(held)
        with sample.named_in_errors():
            shape = shapes[name] = as_array(name, sample.outlines[name], tensor.dtype).shape
        declared = tuple(labels.get((name, axis), dim) for axis, dim in enumerate(tensor.shape))
        if not fits_shape(shape, declared):
            raise ShapeError(
                f"in {sample.name}, input {name!r} has shape {list(shape)}, "
                f"but the model takes {shape_text(declared)}. Correct that request, or remove it."
            )

    request = tuple(shapes[axis.input][axis.axis] for axis in model.sizes.axes)
    unmet = model.sizes.unmet(request)
    if unmet:
        problem = _unmet_in_words(model.sizes, unmet, request)
        raise ShapeError(f"the model does not accept {sample.name}: {problem}. Correct that request, or remove it.")
    return request


def _unmet_in_words(sizes: OpenSizes, requirement: Requirement, request: SymbolValues) -> str:
    symbols = sorted(symbols_in(requirement.condition.left) | symbols_in(requirement.condition.right))
    values = " with ".join(f"{sizes.axes[number].places[0]} = {request[number]}" for number in symbols)
    return f"{requirement.origin} cannot take {values}"
