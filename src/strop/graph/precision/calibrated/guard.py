"""The guard of a calibrated model. Bytes with fixed scales cannot hold NaN, or inputs far from those of the samples.

So after the model's own kernels, each sample's inputs are compared with the bands that calibration found:

    outside = any input of the sample is not within its band
    if any(outside):
        outputs = where(outside, the model in float32, outputs)

The usual run only reads its inputs once more. No sample changes another's answer, since each takes its own result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from msgspec.structs import replace as with_fields

from strop.graph.fusion import Group, fuse
from strop.graph.graph import Graph, Input, Node, Value
from strop.graph.open_sizes import DecidedSize
from strop.graph.precision.calibration import InputBand
from strop.graph.precision.samples import following, is_batched, sample_axes
from strop.graph.quantized.nodes import NodeMaker, number
from strop.graph.subgraphs import Body, Branch
from strop.ir.dtypes import FLOAT32, INT32
from strop.ir.sizes import symbol
from strop.ops import Reduce
from strop.ops.control import ReadSizes, Result

_make = NodeMaker(["range_guard"])


class Guard(NamedTuple):
    """A graph that runs after a model. It takes the model's inputs and then its outputs, and rewrites some of those."""

    graph: Graph
    groups: Sequence[Group]


def guarded_outputs(graph: Graph, inputs: Sequence[Input]) -> dict[str, int | None] | None:
    """Return the outputs that depend on these inputs, each with the axis of its samples if the inputs have several.

    Return None if the model cannot be guarded.
    """
    dependents = following(graph, inputs)
    if graph.sizes.count > len(graph.sizes.axes) or not dependents.isdisjoint(graph.checks.values()):
        return None
    names = [name for name, x in graph.outputs.items() if x in dependents]
    batched = [x for x in inputs if is_batched(x)]
    if not batched:
        return dict.fromkeys(names)
    axes = sample_axes(graph, batched)
    return {**axes} if axes is not None and list(axes) == names else None


def guard_of(wide: Graph, bands: Sequence[InputBand]) -> Guard:
    """`wide` is the model in float32."""
    axes = guarded_outputs(wide, [wide.inputs[band.input] for band in bands])
    assert axes is not None
    outputs = {name: Input(x.type, name) for name, x in wide.outputs.items()}
    flags = (_is_outside(wide.inputs[band.input], band) for band in bands)
    outside = reduce(partial(_make.apply, "or"), flags)
    count = _make.emit(Reduce("sum", (0,)), _make.cast(outside, INT32))
    sizes = with_fields(wide.sizes, decided=(DecidedSize(_make.origins[0], "number of unusual samples", 0),))
    inner_sizes = with_fields(sizes, requirements=(), later=())

    fallback = replace(_as_fallback(wide, list(axes)), sizes=inner_sizes)
    flag = Input(outside.type, "outside")
    kept = {name: outputs[name] for name in axes}
    merged = {name: _merged(flag, x, kept[name], axes[name]) for name, x in fallback.outputs.items()}
    then = _graph((*wide.inputs, flag, *kept.values()), fallback.nodes, merged, fallback)
    otherwise = Graph(tuple(kept.values()), (), kept, sizes=inner_sizes)

    decided = len(sizes.axes)
    read = _make.emit(ReadSizes((decided,)), count)
    operands = (*wide.inputs, outside, *kept.values(), *kept.values())
    branch = _make.emit(Branch((Body(then), Body(otherwise)), symbol(decided), ()), *operands)
    results = {name: _make.emit(Result(at, x.type), branch) for at, (name, x) in enumerate(kept.items())}
    graph = _graph((*wide.inputs, *outputs.values()), (read,), results, replace(wide, sizes=sizes))

    # The nodes that merge are not fused, so that no kernel reads the output that it writes.
    merging = [(node,) for node in then.nodes[len(fallback.nodes) :]]
    own = [group for group in fuse(graph) if group[-1] in graph.nodes]
    return Guard(graph, [*fuse(fallback), *merging, *own])


def _is_outside(x: Input, band: InputBand) -> Value:
    """Return a bool for each sample, or a single one for an input that the samples share."""
    samples = x.shape[0] if is_batched(x) else 1
    values = _make.cast(x, FLOAT32)
    axes = tuple(range(1, len(x.shape)))
    highest, lowest = (
        _make.reshape(_make.emit(Reduce(reducer, axes), values) if axes else values, (samples,))
        for reducer in ("max", "min")
    )
    peak = _make.apply("max", highest, _make.apply("neg", lowest))
    pairs = [
        (highest, number(band.high, FLOAT32)),
        (number(band.low, FLOAT32), lowest),
        (number(band.least_peak, FLOAT32), peak),
    ]
    holds = (_make.apply("less_or_equal", *pair) for pair in pairs)  # none does for NaN
    return _make.apply("not", reduce(partial(_make.apply, "and"), holds))


def _as_fallback(wide: Graph, names: Sequence[str]) -> Graph:
    """Return the part of a model that gives these outputs, in nodes of its own."""
    part = replace(wide, outputs={name: wide.outputs[name] for name in names}, checks={}).without_dead_nodes()
    return part.rewrite(lambda node, _: replace(node, origins=(f"{node.origins[0]}:fallback",)))


def _merged(outside: Value, wide: Value, narrow: Value, axis: int | None) -> Value:
    if axis is None:
        return wide
    flags = _make.reshape(outside, (*outside.shape, *[1] * (len(wide.shape) - axis - 1)))
    return _make.apply("where", flags, wide, _make.apply("identity", narrow))


def _graph(inputs: tuple[Input, ...], first: Sequence[Node], outputs: Mapping[str, Value], like: Graph) -> Graph:
    """Return a graph that starts with some nodes, and has all others that they and the outputs need."""
    last = [x for x in outputs.values() if isinstance(x, Node)]
    listed = Graph(inputs, tuple(dict.fromkeys((*first, *last))), outputs, sizes=like.sizes)
    return listed.rewrite(lambda node, _: node)
