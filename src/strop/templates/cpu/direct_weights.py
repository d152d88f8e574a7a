"""The weights of a direct convolution: packed at compile time or in each run, and multiplied by a gate."""

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Index, ravel, repeated, with_lanes
from strop.ir.loops import Packing, Pointer, View, round_up
from strop.templates import cost, fitted
from strop.templates.correlation import Axis, Correlation
from strop.templates.cpu.patches import ConvInput, pack_filters
from strop.templates.operands import CHANNEL, Operands
from strop.templates.register_tile import Panels
from strop.templates.template import Workload


def packed_weights(k: KernelBuilder, io: Operands, conv: Correlation, panels: Panels, source: ConvInput) -> Pointer:
    if io.variant.inputs[1].constant:
        settings = (conv.without_images(), panels, source.run, source.stretches)
        return k.packed(1, Packing(pack_filters, settings, conv.matrices * panels.size, io.dot.right))
    return _pack_at_run_time(k, io.inputs[1], conv, panels, source.run)


def _pack_at_run_time(k: KernelBuilder, weights: View, conv: Correlation, panels: Panels, run: int) -> Pointer:
    """Emit a stage that does what `pack_filters` does."""
    packed = k.scratch("weights", conv.matrices * panels.size, "shared", weights.start.dtype)
    for group, *phase, panel_number in k.parallel(conv.groups, *conv.phase_shape, panels.count):
        tap_counts = [k.lookup(axis.tap_counts, at, "taps") for axis, at in zip(conv.axes, phase)]
        first_taps = [k.lookup(_first_taps(axis), at, "tap") for axis, at in zip(conv.axes, phase)]
        extents: list[Index] = [conv.channels // run, *tap_counts, run]
        for filters in k.tile(conv.filters, panels.width, panel_number):
            width = round_up(filters.size, panels.lanes)
            panel = packed + panels.offset(conv.matrix(group, phase), filters)
            for index in k.grid(extents, "step"):
                run_number, *taps, channel_in_run = index
                channel = run_number * run + channel_in_run
                at = [first + tap * _tap_step(axis) for first, tap, axis in zip(first_taps, taps, conv.axes)]
                if conv.transposed:
                    values = weights.load((group * conv.channels + channel, filters.start, *at), 1, filters.size)
                else:
                    values = weights.load((group * conv.filters + filters.start, channel, *at), 0, filters.size)
                k.store(panel + ravel(index, extents) * width, with_lanes(values, width))
    return packed


def _first_taps(axis: Axis) -> list[int]:
    """Return each phase's first tap of the weights."""
    return [taps[0] if taps else 0 for taps in axis.taps]


def _tap_step(axis: Axis) -> int:
    """Return the distance in the weights from one tap of a phase to its next, which all phases share."""
    return next((taps[1] - taps[0] for taps in axis.taps if len(taps) > 1), 0)


def gate_weights(k: KernelBuilder, packed: Pointer, gate: View, panels: Panels, gated: Pointer) -> None:
    """Copy the packed weights of a 1x1 convolution, and multiply those of each channel by its factor."""
    vector = panels.lanes * panels.products
    for filters in k.tiles(panels.columns, panels.width, name="panel"):
        width = round_up(filters.size, panels.lanes)
        for word in k.tiles(panels.depth, panels.products, name="step"):
            factors = k.let(repeated(gate.load((0, word.start, 0, 0), CHANNEL, word.size), panels.lanes), "factors")
            first = panels.offset(0, filters) + word.start * width
            source, copy = k.pin(packed + first), k.pin(gated + first)
            for at in range(0, width * panels.products, vector):
                k.store(copy + at, (source + at).load(vector) * factors)


def gating_cycles(workload: Workload) -> float:
    """Return the time of `gate_weights`, which every thread runs. Nothing hides its wait for the weights."""
    weights = workload.task.inputs[1].size
    fetching = cost.first_fetch(workload, weights) + fitted.COPY_FETCHES * cost.fetch(workload, weights, 2 * weights)
    return weights / workload.target.lanes + fetching
