"""Winograd convolution of an image with few channels, as in a model's first layer.

The input transform works on vectors of channels, and three channels leave most lanes idle. But a stride of 2 makes
four input phases, which are transformed alike. In a padded, channels-last copy of the image, the phases of one row lie
side by side. So a vector takes all twelve values with two loads, and no load needs a bounds check.
"""

from itertools import product
from math import lcm, prod

from strop.graph.task import Variant
from strop.ir.expr import Expr, Index, constant, ravel, shuffle, unravel
from strop.ir.loops import Pointer, View
from strop.ir.sizes import Dim, greatest
from strop.templates.correlation import correlation
from strop.templates.cpu.padding import padded_copy
from strop.templates.cpu.separable import Point, Write
from strop.templates.cpu.winograd_kernel import WinogradKernel
from strop.templates.cpu.winograd_tiling import TiledAxis, WinogradTiling
from strop.templates.register_tile import stacked_matrices

_MOST_CHANNELS = 8


def can_copy(variant: Variant) -> bool:
    """Whether it is a float32 convolution whose few channels and last phases would lie side by side in a copy."""
    conv = correlation(variant.task)
    is_plain = conv.groups == 1 and conv.axes[-1].dilation == 1 and not variant.inputs[0].block
    run = TiledAxis(conv.axes[-1], 1).input_phases * conv.channels
    return is_plain and not variant.task.precision and conv.channels <= _MOST_CHANNELS and run <= WinogradKernel.chunk


def run_length(tiling: WinogradTiling) -> int:
    """Return how many values of a point lie side by side in the copy."""
    return tiling.input_phases[-1] * tiling.conv.channels


def runs_together(tiling: WinogradTiling, lanes: int) -> int:
    """Return how many runs are transformed in one vector: two if a point has two and they fit, and otherwise one."""
    return 2 if prod(tiling.input_phases[:-1]) == 2 and tiling.depth <= lanes else 1


class CopiedWinogradKernel(WinogradKernel):
    """It transforms whole vectors. Their spare lanes hold the next pixels, and no product reads those."""

    def emit(self, shared: bool) -> None:
        margins = [(0, 0), (0, 0), *map(_margins, self.tiling.axes)]
        self._copy = padded_copy(self.k, self.io.inputs[0], margins, self.lanes, channels_last=True, slack=self.lanes)
        super().emit(shared)

    def _reserve_inputs(self, rows: Dim, groups: int | None) -> View:
        tiling = self.tiling
        together = runs_together(tiling, self.lanes) * run_length(tiling)
        columns = tiling.depth + max(self.lanes - together, 0)
        return stacked_matrices(self.k, "spectra", tiling.points, rows, columns, groups, self.dot.left)

    def transform_input(self, tile: Expr, group: Expr, inputs: View, row: Expr) -> None:
        tiling = self.tiling
        place = list(map(self.k.let, unravel(tile, tiling.tile_shape)))
        first_phases = list(product(*map(range, tiling.input_phases[:-1])))
        count = runs_together(tiling, self.lanes)
        for first in range(0, len(first_phases), count):
            start = inputs.at(group, 0, row, first * run_length(tiling))
            phases = [(*phase, 0) for phase in first_phases[first : first + count]]
            self._transform_runs(place, phases, View(start, inputs.shape, inputs.strides))

    def _transform_runs(self, place: list[Expr], phases: list[tuple[int, ...]], destination: View) -> None:
        """Transform the runs that start at one or two input phases. `place` is the tile's image and position."""
        k = self.k
        tiling = self.tiling
        image, *position = place
        run = run_length(tiling)

        def start_of(phase: tuple[int, ...], point: Point) -> Pointer:
            along_axes = zip(tiling.axes, position, map(constant, phase), point)
            return k.pin(self._copy.at(image, 0, *(axis.input(*where) for axis, *where in along_axes)))

        def read(point: Point) -> tuple[Pointer, Index]:
            first, *others = (start_of(phase, point) for phase in phases)
            if not others:
                return first, 1
            return _TwoRuns(first.base, first.dtype, first.offset, second=others[0], length=run), 1

        def write(point: Point) -> Write:
            start = k.pin(destination.at(0, ravel(point, tiling.point_shape), 0, 0))
            return lambda span, value: k.store(start + span.start, value)

        matrices = [axis.transform.input for axis in tiling.axes]
        self.input_transform.apply(matrices, max(run, self.lanes), read, write)


def _margins(tiled: TiledAxis) -> tuple[Dim, Dim]:
    """Return how far the tiles reach before the input's start, and past its end."""
    axis = tiled.axis
    first = min(axis.origins)
    last_point = tiled.tiles // tiled.residues * tiled.size + tiled.taps - 2
    last_phase = (tiled.residues - 1) * axis.stride + (tiled.input_phases - 1) * axis.dilation
    last = first + last_point * lcm(axis.stride, axis.dilation) + last_phase
    return greatest(-first, 0), greatest(last + 1 - axis.inputs, 0)


class _TwoRuns(Pointer, frozen=True, kw_only=True):
    """The start of a vector whose lanes after the first `length` come from a `second` place."""

    second: Pointer
    length: int

    def __add__(self, elements: Index) -> Pointer:
        offset = self.offset + elements
        return _TwoRuns(self.base, self.dtype, offset, second=self.second + elements, length=self.length)

    def load(self, lanes: int = 1, stride: Index = 1, active: Index | None = None) -> Expr:
        first = Pointer(self.base, self.dtype, self.offset).load(lanes)
        second = (self.second + -self.length).load(lanes)
        return shuffle(first, second, (at if at < self.length else lanes + at for at in range(lanes)))
