"""The inputs of a convolution's windows, rounded one band at a time. Windows overlap, so a band has one scale:

    copy its inputs as floats, channels-last and with their padding
    measure the copy, and round it

A scale cannot say which input is NaN or infinite. So a band that has one is multiplied in float32, from the copy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod, sqrt

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32, INT32, UINT32
from strop.ir.expr import (
    TRUE,
    Expr,
    all_of,
    apply,
    bitcast,
    cast,
    clamp,
    constant,
    fma,
    lane,
    linear,
    maximum,
    where,
    with_lanes,
    within,
)
from strop.ir.loops import Pointer, Register, View, ceil_div
from strop.targets.dots import Dot
from strop.templates.correlation import Correlation
from strop.templates.cpu.bands import Bands
from strop.templates.cpu.padding import clear, copy_pixels
from strop.templates.cpu.patches import ConvInput, Patches, Pixel
from strop.templates.cpu.words import Stretches
from strop.templates.operands import CHANNEL, Operands
from strop.templates.register_tile import Panels, Sums
from strop.templates.rounding import ByLength, Rounding, Scale, rounding_of
from strop.templates.vectors import SIDE_BY_SIDE, across_lanes, filled

FEW_CHANNELS = 4  # with no more, the largest magnitude bounds a pixel's length well enough
_MOST_WINDOW_LENGTH = 70000  # of codes. Most windows are far below their bound, so they get more bits than the filters


def window_rounding(conv: Correlation, dot: Dot) -> Rounding:
    """A window's length is bounded by that of the longest pixel at every tap. So one code has only its tap's share."""
    rounding = rounding_of(dot)
    if isinstance(rounding, ByLength) and dot.left.is_integer:
        return replace(rounding, row_length=min(rounding.row_length * sqrt(prod(conv.window)), _MOST_WINDOW_LENGTH))
    return rounding


class RoundedBands:
    """A thread's scratch for one band of one group, and the code that fills it and multiplies it."""

    def __init__(self, k: KernelBuilder, io: Operands, bands: Bands) -> None:
        self._k = k
        self._x = io.inputs[0]
        self._target = io.target
        self._lanes = io.target.lanes
        self._bands = bands
        self._conv = conv = bands.conv
        self._rounding = window_rounding(conv, io.dot)
        self._stretches = Stretches.of_codes(conv, io.dot)
        self._shape = bands.input_shape
        self._strides = [prod(self._shape[axis + 1 :]) * conv.channels for axis in range(len(self._shape))]
        self._at_once = SIDE_BY_SIDE * self._lanes  # elements; the copy ends with as many zeros
        size = prod(self._shape) * conv.channels + 2 * self._at_once
        self._floats = k.scratch("band", size, "private")
        self._codes = k.scratch("codes", size, "private", self._rounding.left)
        self._scale = k.scratch("scale", len(Scale._fields), "private")

    # Rounding

    def round(self, band: Expr, group: Expr) -> None:
        k = self._k
        size = self._copy(band, group)
        clear(k, self._floats + size, self._at_once, self._lanes, constant(0, FLOAT32))
        scale = self._find_scale(size) if self._rounding.is_scaled else None
        in_register = self._lanes * FLOAT32.bits // self._codes.dtype.bits
        for start in self._each_start(size):
            for at in range(0, self._at_once, in_register):
                floats = (self._floats + start + at).load(in_register)
                k.store(self._codes + start + at, self._rounding.codes(floats, scale))

    def _each_start(self, size: Expr) -> Iterator[Expr]:
        for turn in self._k.loop(ceil_div(size, self._at_once), name="turn"):
            yield turn * self._at_once

    def _corner(self, first_row: Expr) -> list[Expr]:
        """Return the position in the input at which a band's copy starts."""
        corner = [constant(min(axis.origins)) for axis in self._conv.axes]
        corner[self._bands.axis] += first_row * self._conv.axes[self._bands.axis].stride
        return corner

    def _copy(self, band: Expr, group: Expr) -> Expr:
        """Copy a band's inputs, and return their number."""
        k = self._k
        x = self._x
        channels = self._conv.channels
        zero = constant(0, FLOAT32)
        image, first_row, rows = self._bands.rows(k, band)
        extents = [constant(size) for size in self._shape]
        if self._bands.axis == 0:  # along a later axis, a shorter band would leave gaps in the copy
            extents[0] = self._bands.input_rows(rows)
        *line_extents, length = extents
        *line_corner, left = self._corner(first_row)

        first = k.let(clamp(-left, 0, length), "first")
        end = k.let(clamp(x.shape[-1] - left, first, length), "end")
        for line in k.grid(line_extents, "line"):
            source = [at + start for at, start in zip(line, line_corner)]
            row = k.pin(self._floats + linear(zip(line, self._strides)))
            is_inside = all_of(map(within, source, x.shape[2:-1]))
            with k.when(is_inside):
                start = k.pin(x.at(image, group * channels, *source, left + first))
                pixels = View(start, (x.shape[-1], channels), (x.strides[-1], x.strides[CHANNEL]), x.block)
                clear(k, row, first * channels, self._lanes, zero)
                copy_pixels(k, pixels, end - first, row + first * channels, (0, 0), self._lanes, zero)
                clear(k, row + end * channels, (length - end) * channels, self._lanes, zero)
            with k.when(~is_inside):
                clear(k, row, length * channels, self._lanes, zero)
        return k.let(extents[0] * self._strides[0], "size")

    def _find_scale(self, size: Expr) -> Scale:
        """Measure the copy, and store its scale. The step is NaN if the copy is not finite."""
        k = self._k
        rounding = self._rounding
        measures = [k.register(x, "measure") for x in self._measures(size)]
        worth = k.register(constant(1, FLOAT32), "worth")
        with k.when(~rounding.is_usual(measures)):
            peak = self._peak(size)
            k.assign(worth, where(peak <= FLOAT32.max, peak, float("nan")))
            with k.when(worth > 0):  # tiny or huge
                for span in k.masked_tiles(size, self._lanes, self._lanes):
                    place = self._floats + span.start
                    k.store(place, place.load(self._lanes) / peak)
                for register, measure in zip(measures, self._measures(size)):
                    k.assign(register, measure)
        is_usual = k.let(rounding.is_usual(measures))
        scale = Scale(*(k.let(where(is_usual, part, 0)) for part in rounding.scale(measures) if part is not None))
        for number, part in enumerate(scale._replace(step=scale.step * worth)):
            if part is not None:
                k.store(self._scale + number, part)
        return scale

    def _measures(self, size: Expr) -> list[Expr]:
        """Return measures that hold for every window in the copy."""
        k = self._k
        conv = self._conv
        rounding = self._rounding
        if isinstance(rounding, ByLength) and conv.channels > FEW_CHANNELS:
            return [self._most_squares(size) * prod(conv.window)]
        if isinstance(rounding, ByLength):
            peak = self._peak(size)
            return [peak * peak * conv.depth]
        registers = [k.register(x, "measure") for x in rounding.no_measures(self._lanes)]
        for vector in self._each_vector(size):
            for register, value in zip(registers, rounding.measured(registers, vector)):
                k.assign(register, value)
        return [k.let(lane(across_lanes(reducer, x), 0)) for reducer, x in zip(rounding.reducers, registers)]

    def _each_vector(self, size: Expr) -> Iterator[Expr]:
        for start in self._each_start(size):
            for at in range(0, self._at_once, self._lanes):
                yield self._k.let((self._floats + start + at).load(self._lanes), "x")

    def _peak(self, size: Expr) -> Expr:
        """Return the largest magnitude in the copy. Its bits are compared, so that a NaN wins."""
        k = self._k
        bits = k.register(with_lanes(constant(0, INT32), self._lanes), "peak")
        for vector in self._each_vector(size):
            k.assign(bits, maximum(bits, bitcast(apply("abs", vector), INT32)))
        return k.let(bitcast(lane(across_lanes("max", bits), 0), FLOAT32), "peak")

    def _most_squares(self, size: Expr) -> Expr:
        """Return the greatest sum of squares of one pixel's channels, or NaN."""
        k = self._k
        channels = self._conv.channels
        zero = constant(0, FLOAT32)
        bits = k.register(with_lanes(constant(0, UINT32), self._lanes), "most")
        for pixel in k.loop(size // channels, name="pixel"):
            start = k.pin(self._floats + pixel * channels)
            chains: list[Register] = []
            for _ in range(min(SIDE_BY_SIDE, ceil_div(channels, self._lanes))):
                chains.append(k.register(with_lanes(zero, self._lanes), "squares"))
            for span in k.tiles(channels, self._at_once):
                for squares, at in zip(chains, range(0, span.size, self._lanes)):
                    floats = (start + span.start + at).load(min(self._lanes, span.size - at))
                    x = k.let(filled(floats, self._lanes, zero), "x")
                    k.assign(squares, fma(x, x, squares))
            total = across_lanes("sum", k.let(sum(chains[1:], chains[0])))
            k.assign(bits, maximum(bits, bitcast(total, UINT32)))
        return k.let(bitcast(lane(bits, 0), FLOAT32), "squares")

    # Multiplying

    def _stored_scale(self) -> Scale:
        return Scale(*((self._scale + number).load() for number in range(len(Scale._fields))))

    @property
    def is_finite(self) -> Expr:
        """Whether the codes of the band in scratch stand for its inputs."""
        return self._stored_scale().step >= 0 if self._rounding.is_scaled else TRUE

    def _view(self, start: Pointer, band: Expr) -> View:
        """Return a copy with the indices of the input."""
        _, first_row, _ = self._bands.rows(self._k, band)
        origin = self._k.pin(start + -linear(zip(self._corner(first_row), self._strides)))
        return View(origin, self._x.shape, (0, 1, *self._strides))

    def patches(self, band: Expr, phase: Sequence[Expr]) -> Patches:
        source = ConvInput(self._view(self._codes, band), self._conv.channels, False, self._stretches)
        return Patches(self._k, self._conv, source, 0, phase)

    def multiply(self, sums: Sums, patches: Patches, pixels: Sequence[Pixel], scales: Pointer, unroll: int) -> None:
        """Leave the float32 results of a tile in `sums`. `scales` are those of the panel's filters."""
        _, step, zero = self._stored_scale()
        if self._rounding.has_zero:
            assert zero is not None
            sums.centre(cast(zero, INT32))
        patches.accumulate_words(sums, pixels, unroll)
        if self._rounding.is_scaled:
            sums.scale([self._k.let(step, "step")] * len(pixels), scales)

    def in_floats(
        self, band: Expr, phase: Sequence[Expr], panel: Pointer, panels: Panels, filters: int, scales: Pointer
    ) -> Iterator[tuple[Pixel, Sums]]:
        """Loop over a band's pixels, and multiply the floats of each by what the filters' codes stand for."""
        k = self._k
        conv = self._conv
        lanes = self._lanes
        stretches = self._stretches
        width = ceil_div(filters, lanes) * lanes

        def read(number: Expr, column: int) -> Expr:
            step = k.let(number // stretches.length * stretches.steps + number % stretches.length, "step")
            in_word = step % stretches.word
            codes = (panel + (step - in_word) * width + column * stretches.word + in_word).load(lanes, stretches.word)
            return cast(codes, FLOAT32) * (scales + column).load(lanes)

        patches = Patches(k, conv, ConvInput(self._view(self._floats, band), conv.channels, False), 0, phase)
        floats = Panels(conv.depth, filters, width, lanes, dot=self._target.dot(FLOAT32))
        for pixel in self._bands.each_pixel(k, band):
            sums = Sums(k, (1, filters), panel, floats, turn=None, read=read)
            patches.accumulate(sums, [pixel], unroll=1)
            yield pixel, sums
