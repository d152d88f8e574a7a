"""Decide which requests to expect of a model: from sample requests, from ranges, or as Strop picks them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice

import msgspec

from strop.codegen.feeds import as_array, fits_shape, shape_text
from strop.codegen.program import Manifest
from strop.compiler.decoders import find_decoder
from strop.compiler.expected import DRAWN_REQUESTS, ExpectedSizes, SizeHints
from strop.compiler.generation import REQUESTS_PER_PHASE, generation, most_positions, pinned_lengths
from strop.compiler.paths import sizes_for_all_paths, sizes_for_each_path
from strop.compiler.samples import Sample
from strop.compiler.size_ranges import RangeSource, SizeRange, draw_requests, request_of
from strop.compiler.usual_sizes import MOST_BYTES, Bounds, largest_tensor_bytes, size_ranges, symbol_groups
from strop.errors import InputError, Listing, OpenSizeError, ShapeError
from strop.graph.caches import Cache
from strop.graph.graph import Graph
from strop.graph.limits import check_bytes
from strop.graph.open_sizes import OpenSizes, Requirement, SymbolValues
from strop.graph.tables import table_rows
from strop.ir.formulas import symbols_in
from strop.ir.sizes import value_of
from strop.suggestions import did_you_mean

_MOST_SAMPLES = 24  # of more, this many stand for all
_ALL_FIXED = "All its sizes are fixed, by the model or by the shapes or the one request given: leave out the range"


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
    halves = [islice(cycle(part.requests[::2]), DRAWN_REQUESTS // 2) for part in parts]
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
    drawn = draw_requests(sizes, ranges, DRAWN_REQUESTS)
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
        if not draw_requests(OpenSizes(sizes.axes, sizes.requirements[:count]), ranges, DRAWN_REQUESTS)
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
