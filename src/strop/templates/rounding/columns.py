"""Round the columns of a right operand into panels: weights at compile time, and anything else while a kernel runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from strop.ir.builder import KernelBuilder, MaskedSpan
from strop.ir.dtypes import FLOAT32, INT16, INT32
from strop.ir.expr import Expr, Index, apply, constant, dot, fma, minimum, with_lanes
from strop.ir.loops import ALIGNMENT, Array, Pointer, ceil_div, round_up
from strop.ir.sizes import Dim
from strop.templates.register_tile import Panels
from strop.templates.rounding.rules import MOST_DEPTH, Peak, Rounding, RunningPeak, Scale, divided_by_peaks, rounded
from strop.templates.vectors import filled, interleaved

_MOST_NUDGE = 0.25  # well under a half, so that whole numbers stay as they are


@dataclass(frozen=True)
class RoundedPanels:
    """How `count` matrices are packed as codes: first all their `panels`, and then the scales of their columns.

    The panels must have totals if the rounding `has_zero`.
    """

    panels: Panels
    rounding: Rounding
    count: int = 1
    slab: int = 0  # if set, each so many steps have scales of their own. Totals are always those of all steps

    @property
    def _slabs(self) -> int:
        return ceil_div(self.panels.depth, self.slab) if self.slab else 1

    @property
    def _codes_size(self) -> int:
        return round_up(self.count * self.panels.size, ALIGNMENT)

    @property
    def _padded_columns(self) -> int:
        return round_up(self.panels.columns, self.panels.lanes) if self.rounding.is_scaled else 0

    @property
    def size(self) -> int:
        """The room that it all takes, counted in codes."""
        scales = self.count * self._slabs * self._padded_columns
        return self._codes_size + scales * FLOAT32.bits // self.rounding.right.bits

    def scales(self, start: Pointer, matrix: Index, column: Index, slab: Index = 0) -> Pointer:
        """Return where a column has its scale, given the start of the packing. Whole vectors can be read there."""
        first = Pointer((start + self._codes_size).address, FLOAT32)
        return first + (matrix * self._slabs + slab) * self._padded_columns + column

    def pack(self, matrices: Array) -> Array:
        """Turn float32 [matrix, step, column] into a flat array of `size` codes."""
        dtype = self.rounding.right.numpy
        packed = np.zeros(self.size, dtype)
        codes = np.empty(matrices.shape, dtype)
        if self.rounding.is_scaled:
            scales = packed[self._codes_size :].view(np.float32).reshape(self.count, self._slabs, -1)
            steps = self.slab or self.panels.depth
            for slab in range(self._slabs):
                part = np.s_[:, slab * steps : (slab + 1) * steps]
                codes[part], scales[:, slab, : self.panels.columns] = self._codes_and_scales(matrices[part])
        else:
            codes[...] = matrices
        packed[: self.count * self.panels.size] = self.panels.pack(codes).reshape(-1)
        return packed

    def _codes_and_scales(self, matrices: Array) -> tuple[Array, Array]:
        assert matrices.shape[1] <= MOST_DEPTH
        largest, longest = self.rounding.column_limits
        codes, peaks = divided_by_peaks(matrices.astype(np.float32, copy=False))
        lengths = np.sqrt(np.einsum("msc,msc->mc", codes, codes))
        factors = np.minimum(largest, longest / np.maximum(lengths, 1))
        codes *= factors[:, None]
        if self.rounding.right == INT16:
            # A weight that became 0 would turn an infinite input into NaN. So few are this small that it costs nothing.
            is_small = np.abs(codes) < 1
            codes[is_small] = np.sign(codes[is_small])
        if self.rounding.right.is_integer:
            codes = _rounded_without_bias(codes)
        return codes, peaks[:, 0] / factors

    def copy(
        self,
        k: KernelBuilder,
        matrix: Pointer,
        strides: Sequence[Dim],
        columns: MaskedSpan,
        to: Pointer,
        scales: Pointer,
        depth: Index | None = None,
    ) -> None:
        """Do what `Panels.copy` does, from float32, and store the columns' `scales`. The matrix may be less deep."""
        panels = self.panels
        lanes = panels.lanes
        depth = panels.depth if depth is None else depth
        step_stride, column_stride = strides
        width = round_up(columns.size, lanes)
        first = k.pin(matrix + columns.start * column_stride)
        starts = range(0, width, lanes)

        def read(step: Expr) -> list[Expr]:
            places = [(first + step * step_stride + at * column_stride, min(lanes, columns.size - at)) for at in starts]
            vectors = [place.load(count, column_stride, columns.active) for place, count in places]
            return [k.let(filled(vector, lanes, constant(0, FLOAT32))) for vector in vectors]

        coders = self._coders(k, read, len(starts), depth, scales)
        no_total = with_lanes(constant(0, INT32), lanes)
        totals = [k.register(no_total, "total") for _ in starts if panels.has_totals]
        nothing = with_lanes(constant(0, FLOAT32), lanes)
        for word in k.tiles(depth, panels.products, name="row", tails=range(panels.products - 1, 0, -1)):
            steps = [read(step) for step in word.indices()]
            steps += [[nothing] * len(starts)] * (panels.products - word.size)
            for number, code in enumerate(coders):
                codes = k.let(interleaved([code(vectors[number]) for vectors in steps]))
                k.store(to + word.start * width + starts[number] * panels.products, codes)
                if totals:
                    k.assign(totals[number], dot(constant(1, self.rounding.left), codes, totals[number]))
        for column, total in zip(starts, totals):
            k.store(panels.totals(to, width, column), total)

    def _coders(
        self, k: KernelBuilder, read: Callable[[Expr], list[Expr]], vectors: int, depth: Index, scales: Pointer
    ) -> list[Callable[[Expr], Expr]]:
        """Measure a panel's columns, and store their scales. For each vector of them, return what makes its codes."""
        dtype = self.rounding.right
        if not self.rounding.is_scaled:
            return [partial(rounded, scale=None, dtype=dtype)] * vectors
        lanes = self.panels.lanes
        running = [RunningPeak(k, lanes) for _ in range(vectors)]
        for step in k.loop(depth, name="row"):
            for so_far, x in zip(running, read(step)):
                so_far.include(x)
        peaks = [so_far.by_lane() for so_far in running]

        largest, longest = self.rounding.column_limits
        factors = [with_lanes(constant(largest, FLOAT32), lanes)] * vectors
        if math.isfinite(longest):
            squares = [k.register(with_lanes(constant(0, FLOAT32), lanes), "squares") for _ in range(vectors)]
            for step in k.loop(depth, name="row"):
                for total, peak, x in zip(squares, peaks, read(step)):
                    divided = k.let(peak.divided(x))
                    k.assign(total, fma(divided, divided, total))
            factors = [k.let(minimum(largest, longest / apply("sqrt", total))) for total in squares]

        def code(peak: Peak, scale: Scale, x: Expr) -> Expr:
            return rounded(peak.divided(x), scale, dtype)

        by_vector = [Scale(factor, peak.worth / factor) for peak, factor in zip(peaks, factors)]
        for number, scale in enumerate(by_vector):
            k.store(scales + number * lanes, scale.step)
        return [partial(code, peak, scale) for peak, scale in zip(peaks, by_vector)]


def _rounded_without_bias(weights: Array) -> Array:
    """Round [matrix, step, column] so that the errors of each column nearly cancel. None grows beyond 1.

    Inputs are often mostly positive, as after a ReLU. Errors that did not cancel would then move all of a column's
    results the same way, which no later pooling evens out.
    """
    nudges = (weights - np.rint(weights)).mean(1, keepdims=True)
    weights += np.clip(nudges, -_MOST_NUDGE, _MOST_NUDGE)
    return np.rint(weights, out=weights)
