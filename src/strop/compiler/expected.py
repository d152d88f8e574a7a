"""The sizes to expect of a model's requests: from sample requests, from ranges, or as Strop picks them.

They decide which schedules are chosen and timed. A program gives right answers at any other size too.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from strop.compiler.size_ranges import SizeRange, draw_requests, request_of
from strop.compiler.usual_sizes import Bounds, largest_tensor_bytes, size_ranges
from strop.errors import Listing, OpenSizeError, ShapeError
from strop.graph.graph import Graph
from strop.graph.limits import check_bytes
from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.ir.sizes import LARGEST_SYMBOL, is_open, symbols_in
from strop.ir.tensor import Shape, TensorType, stands_for_scalar
from strop.suggestions import did_you_mean

_DRAWN_REQUESTS = 16
_MOST_SAMPLES = 24  # of more, this many stand for all


@dataclass(frozen=True)
class SizeHints:
    """What the user says about the sizes to come. It leaves them open."""

    ranges: Mapping[str, Bounds] = field(default_factory=dict)  # by a dimension's name, or by an axis's place
    samples: Mapping[str, Mapping[str, Shape]] = field(default_factory=dict)  # each request's shapes, by its name

    @classmethod
    def of_ranges(cls, ranges: Mapping[str, Sequence[int]]) -> "SizeHints":
        """From a caller's `dims`, which are checked."""
        for name, ends in ranges.items():
            is_pair = len(ends) == 2 and all(isinstance(end, Integral) for end in ends)
            if not is_pair or not 0 <= ends[0] <= ends[1] <= LARGEST_SYMBOL or not ends[1]:
                raise ShapeError(
                    f"{':'.join(map(str, ends))} is not a range for dimension {name!r}. "
                    "Give its least and then its greatest size, as in --dim seq=8:512 or dims={'seq': (8, 512)}."
                )
        return cls({name: (int(low), int(high)) for name, (low, high) in ranges.items()})

    def share_of(self, graph: Graph) -> "SizeHints":
        """Return the part of the hints for several models that concerns this one."""
        names = {name for axis in graph.sizes.axes for name in (axis.name, *axis.places)}
        inputs = {value.name for value in graph.inputs}
        return SizeHints(
            {name: bounds for name, bounds in self.ranges.items() if name in names},
            {name: shapes for name, shapes in self.samples.items() if inputs.issubset(shapes)},
        )


@dataclass(frozen=True)
class ExpectedSizes:
    """What is expected of one model. With fixed shapes, it is empty."""

    sizes: OpenSizes = OpenSizes()
    ranges: tuple[SizeRange, ...] = ()
    requests: tuple[SymbolValues, ...] = ()  # all equally likely

    @property
    def typical(self) -> SymbolValues:
        """The request of middling size."""
        return self.by_size(self.requests)[len(self.requests) // 2] if self.requests else ()

    def volume(self, request: SymbolValues) -> int:
        """Return the product of a request's sizes, each range counted once."""
        return math.prod(max(request[entry.symbols[0]], 1) for entry in self.ranges)

    def by_size(self, requests: Sequence[SymbolValues]) -> list[SymbolValues]:
        return sorted(requests, key=lambda request: (self.volume(request), request))

    def draw(self, count: int, seed: int) -> list[SymbolValues]:
        """Return other valid requests from the same ranges."""
        return draw_requests(self.sizes, self.ranges, count, random.Random(seed).random()) or list(self.requests)


def expected_sizes(graph: Graph, hints: SizeHints) -> ExpectedSizes:
    """Return the sizes to choose a model's schedules for. Hints that the model cannot meet are refused."""
    sizes = graph.sizes
    given = bounds_by_symbol(sizes, hints.ranges)
    types = {value.name: value.type for value in graph.inputs}
    samples = [sample_sizes(sizes, types, name, shapes) for name, shapes in hints.samples.items()]
    if not sizes.axes:
        return ExpectedSizes()
    if samples:
        return of_samples(sizes, samples)
    expected = within_ranges(sizes, size_ranges(graph, given))
    for request in expected.requests if given else ():
        check_bytes(largest_tensor_bytes(graph, request), "within these ranges, a tensor")
    return expected


def within_ranges(sizes: OpenSizes, ranges: tuple[SizeRange, ...]) -> ExpectedSizes:
    requests = draw_requests(sizes, ranges, _DRAWN_REQUESTS)
    if requests:
        return ExpectedSizes(sizes, ranges, tuple(requests))
    given = [entry for entry in ranges if entry.source == "given"]
    if not given:
        raise OpenSizeError("no sizes were found that the model accepts")

    # Name the first requirement that cannot be met together with those before it.
    middle = request_of(ranges, [entry.size_at(0.5) for entry in ranges])
    count = next(
        count
        for count in range(1, len(sizes.requirements) + 1)
        if not draw_requests(OpenSizes(sizes.axes, sizes.requirements[:count]), ranges, _DRAWN_REQUESTS)
    )
    raise ShapeError(
        f"the model accepts no request with {Listing(map(str, given))}: {_needs(sizes, count - 1, middle)}. "
        "Widen the range, or give sample requests."
    )


def of_samples(sizes: OpenSizes, samples: Sequence[SymbolValues]) -> ExpectedSizes:
    """Return what is expected if requests are like these. Axes that are equal in all of them share a range."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for number, (axis, column) in enumerate(zip(sizes.axes, zip(*samples))):
        is_constant = len(set(column)) == 1  # which says nothing of whether two axes belong together
        groups.setdefault((axis.label, *column) if is_constant else column, []).append(number)
    ranges = []
    for symbols in groups.values():
        seen = [request[symbols[0]] for request in samples]
        ranges.append(SizeRange(sizes.axes[symbols[0]].label, tuple(symbols), min(seen), max(seen), "samples"))

    ordered = ExpectedSizes(sizes, tuple(ranges)).by_size(samples)
    count = min(len(ordered), _MOST_SAMPLES)
    spread = (ordered[int((position + 0.5) * len(ordered) / count)] for position in range(count))
    return ExpectedSizes(sizes, tuple(ranges), tuple(spread))


def bounds_by_symbol(sizes: OpenSizes, ranges: Mapping[str, Bounds]) -> dict[int, Bounds]:
    bounds = {}
    for name, ends in ranges.items():
        named = [number for number, axis in enumerate(sizes.axes) if axis.name == name]
        symbols = named or [number for number, axis in enumerate(sizes.axes) if name in axis.places]
        if not symbols:
            known = list(dict.fromkeys(axis.label for axis in sizes.axes))
            names = Listing(map(repr, known))
            choices = f"Choose from {names}" if known else "All its sizes are fixed: leave out the range"
            message = f"the model has no open dimension {name!r}.{did_you_mean(name, known)} {choices}"
            raise ShapeError(message).quoting(names)
        bounds.update(dict.fromkeys(symbols, ends))
    return bounds


def sample_sizes(
    sizes: OpenSizes, types: Mapping[str, TensorType], name: str, shapes: Mapping[str, Shape]
) -> SymbolValues:
    """Return the value of each symbol in the sample request `name`. Raise `ShapeError` unless the model accepts it."""
    open_axes = {(axis.input, axis.axis): axis.label for axis in sizes.axes}
    for input_name, tensor in types.items():
        if input_name not in shapes:
            held = Listing(map(repr, shapes))
            message = f"{name} has no array for the input {input_name!r}, only: {held}. Save each input under its name."
            raise ShapeError(message).quoting(held)
        shape = shapes[input_name]
        declared = [open_axes.get((input_name, axis), dim) for axis, dim in enumerate(tensor.shape)]
        fits = all(isinstance(dim, str) or is_open(dim) or dim == size for dim, size in zip(declared, shape))
        if not (fits and len(shape) == len(declared)) and not stands_for_scalar(shape, tensor.shape):
            raise ShapeError(
                f"in {name}, input {input_name!r} has shape {list(shape)}, "
                f"but the model takes [{', '.join(map(str, declared))}]. Correct that request, or remove it."
            )

    request = tuple(shapes[axis.input][axis.axis] for axis in sizes.axes)
    unmet = sizes.unmet(request)
    if unmet:
        problem = _needs(sizes, sizes.requirements.index(unmet), request)
        raise ShapeError(f"the model does not accept {name}: {problem}. Correct that request, or remove it.")
    return request


def _needs(sizes: OpenSizes, position: int, request: SymbolValues) -> str:
    """Say which node has the requirement at this position, and which sizes of a request it concerns."""
    requirement = sizes.requirements[position]
    symbols = sorted(symbols_in(requirement.condition.left) | symbols_in(requirement.condition.right))
    axes = (
        f"{request[number]} on axis {sizes.axes[number].axis} of {sizes.axes[number].input!r}" for number in symbols
    )
    return f"{requirement.origin} cannot take {' with '.join(axes)}"
