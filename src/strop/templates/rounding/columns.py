"""Round the columns of a right operand into panels: weights at compile time, and anything else while a kernel runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from strop.ir.builder import KernelBuilder, MaskedSpan
from strop.ir.dtypes import FLOAT32, INT16, INT32
from strop.ir.expr import Expr, Index, apply, constant, dot, fma, minimum, with_lanes
from strop.ir.loops import ALIGNMENT, Array, Pointer, ceil_div, round_up
from strop.ir.sizes import Dim
from strop.templates.register_tile import Panels
from strop.templates.rounding.rules import MOST_DEPTH, Peak, Rounding, Scale, divided_by_peaks, rounded
from strop.templates.vectors import filled, interleaved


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
            np.rint(codes, out=codes)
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
        for vector in k.tiles(columns.size, lanes, name="vector"):
            first = k.pin(matrix + (columns.start + vector.start) * column_stride)

            def read(step: Expr) -> Expr:
                elements = (first + step * step_stride).load(vector.size, column_stride, columns.active)
                return k.let(filled(elements, lanes, constant(0, FLOAT32)))

            code = self._coder(k, read, depth, scales + vector.start)
            total = k.register(with_lanes(constant(0, INT32), lanes), "total")
            for word in k.tiles(depth, panels.products, name="row", tails=range(panels.products - 1, 0, -1)):
                floats = [read(step) for step in word.indices()]
                floats += [with_lanes(constant(0, FLOAT32), lanes)] * (panels.products - word.size)
                codes = k.let(interleaved([code(x) for x in floats]))
                k.store(to + word.start * width + vector.start * panels.products, codes)
                if panels.has_totals:
                    k.assign(total, dot(constant(1, self.rounding.left), codes, total))
            if panels.has_totals:
                k.store(panels.totals(to, width, vector.start), total)

    def _coder(
        self, k: KernelBuilder, read: Callable[[Expr], Expr], depth: Index, scales: Pointer
    ) -> Callable[[Expr], Expr]:
        """Measure one vector of columns, and store their scales. Return what makes the codes of one of its steps."""
        dtype = self.rounding.right
        if not self.rounding.is_scaled:
            return lambda x: rounded(x, None, dtype)
        lanes = self.panels.lanes
        bits, infinities = (k.register(part, "peak") for part in Peak.of_nothing(lanes))
        for step in k.loop(depth, name="row"):
            for register, value in zip((bits, infinities), Peak(bits, infinities).including(read(step))):
                k.assign(register, value)
        peak = Peak(k.let(bits), k.let(infinities))
        largest, longest = self.rounding.column_limits
        factor = with_lanes(constant(largest, FLOAT32), lanes)
        if math.isfinite(longest):
            squares = k.register(with_lanes(constant(0, FLOAT32), lanes), "squares")
            for step in k.loop(depth, name="row"):
                x = k.let(peak.divided(read(step)))
                k.assign(squares, fma(x, x, squares))
            factor = k.let(minimum(factor, longest / apply("sqrt", squares)))
        scale = Scale(factor, peak.worth / factor)
        k.store(scales, scale.step)
        return lambda x: rounded(peak.divided(x), scale, dtype)
