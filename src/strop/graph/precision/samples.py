"""Trace the samples of a batch from a model's inputs to its outputs."""

from collections.abc import Collection
from math import prod
from typing import NamedTuple

from strop.graph.graph import Graph, Input, Node, Value
from strop.graph.row_axes import input_row_axes
from strop.ir.sizes import Dim, exact_quotient
from strop.ops import Conv, ConvTranspose, Reshape

_FIRST_SPATIAL_AXIS = 2


class _Place(NamedTuple):
    """Position `i` along `axis` belongs to sample `i // run % samples`."""

    axis: int
    run: Dim = 1


def following(graph: Graph, values: Collection[Value]) -> set[Value]:
    """Return these values, and all that are computed from any of them."""
    found = set(values)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def sample_axes(graph: Graph, inputs: Collection[Input]) -> dict[str, int] | None:
    """Return the axis that counts the samples in each output that depends on these inputs, whose first axes do.

    Return None if a node may mix samples, or if an output has no such axis.
    """
    counts = {x.shape[0] for x in inputs}
    if len(counts) != 1:
        return None
    (samples,) = counts
    places = _places(graph, inputs, samples)
    if not following(graph, inputs) <= places.keys():
        return None
    axes = {name: places[x].axis for name, x in graph.outputs.items() if x in places}
    return axes if all(graph.outputs[name].shape[axis] == samples for name, axis in axes.items()) else None


def convolutions_of_stacked_samples(graph: Graph) -> set[Node]:
    """Return the convolutions in which several samples are rows or columns of one image, and no window joins them."""
    convolutions = [node for node in graph.nodes if isinstance(node.op, Conv | ConvTranspose)]
    if not convolutions:
        return set()
    found = set()
    for samples in {x.shape[0] for x in graph.inputs if is_batched(x)}:
        places = _places(graph, [x for x in graph.inputs if x.shape[:1] == (samples,)], samples)
        for node in convolutions:
            place = places.get(node.inputs[0])
            if place and _has_one_tap(node, place.axis):
                found.add(node)
    return found


def _has_one_tap(convolution: Node, axis: int) -> bool:
    """Whether this is a spatial axis, along which the window has size 1."""
    return axis >= _FIRST_SPATIAL_AXIS and convolution.inputs[1].shape[axis] == 1


def is_batched(x: Input) -> bool:
    return x.shape[:1] not in ((), (1,))


def _places(graph: Graph, inputs: Collection[Input], samples: Dim) -> dict[Value, _Place]:
    """Return where each value has its samples. A node that may mix them is left out."""
    places: dict[Value, _Place] = dict.fromkeys(inputs, _Place(0))
    for node in graph.nodes:
        if any(x in places for x in node.inputs) and (place := _place_in(node, places, samples)):
            places[node] = place
    return places


def _place_in(node: Node, places: dict[Value, _Place], samples: Dim) -> _Place | None:
    traced = {number: places[x] for number, x in enumerate(node.inputs) if x in places}
    first, place = next(iter(traced.items()))
    shape = node.inputs[first].shape
    if isinstance(node.op, Reshape):
        if node.shape[: place.axis + 1] == shape[: place.axis + 1]:  # later axes may have other formulas
            return place
        return _after_reshape(node, place.run * prod(shape[place.axis + 1 :]), samples)
    if any(other.run != place.run for other in traced.values()):
        return None
    if isinstance(node.op, Conv) and list(traced) == [0] and _has_one_tap(node, place.axis):
        has_stride = node.op.strides[place.axis - _FIRST_SPATIAL_AXIS] > 1
        return None if has_stride or node.shape[place.axis] != shape[place.axis] else place
    for axis, size in enumerate(node.shape):
        read = input_row_axes(node, axis) if size == shape[place.axis] else None
        if read and all(read[number] == own.axis for number, own in traced.items()):
            return _Place(axis, place.run)
    return None


def _after_reshape(node: Node, elements: Dim, samples: Dim) -> _Place | None:
    """In row-major order, the samples take turns after so many `elements`."""
    for axis, size in enumerate(node.shape):
        run = exact_quotient(elements, prod(node.shape[axis + 1 :]))
        if run is not None and exact_quotient(size, run * samples) is not None:
            return _Place(axis, run)
    return None
