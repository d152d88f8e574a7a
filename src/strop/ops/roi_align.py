"""Pooling regions of an image to one size. A region's own size may decide how many samples it takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Literal

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import INDEX, INT64
from strop.ir.expr import Expr, apply, cast, clamp, constant, maximum, minimum, where, with_lanes
from strop.ir.loops import Array, View
from strop.ir.sizes import Dim
from strop.ir.tensor import Tensor, combine, identity, placeholder
from strop.ops.base import require, require_equal, require_one_type
from strop.ops.indexing import data_index, require_source
from strop.ops.procedure import Procedure

_CHANNELS = 32  # that share the work of locating a sample


@dataclass(frozen=True)
class RoiAlign(Procedure):
    """Inputs: x (batch, channels, height, width), boxes (regions, 4) as x1, y1, x2, y2, and each region's image.

    Each cell of a region is sampled bilinearly on a grid. A sample more than a pixel outside is 0.
    `max` is ONNX's: the greatest of the weighted corners, not of their sums.
    """

    kind: ClassVar[str] = "roi_align"
    prefers_channels_last: ClassVar[bool] = True

    cells: tuple[int, int]
    mode: Literal["avg", "max"]
    samples: int  # along each side of a cell; 0 for about one a pixel
    scale: float
    half_pixel: bool

    def define(self, *inputs: Tensor) -> Tensor:
        x, boxes, images = inputs
        require_one_type((x, boxes))
        problem = f"boxes {boxes.type} and batch indices {images.type} do not fit the input {x.type}"
        require(x.rank == 4 and images.rank == 1, problem)
        require_equal(boxes.shape, (*images.shape, 4), problem)
        for extent in (x.shape[0], *x.shape[2:]):
            require_source(extent, images.shape[0], f"{x.type} has nothing to sample")
        is_valid = min(self.cells) > 0 and self.samples >= 0
        require(is_valid, "the output size must be positive, and the ratio not negative")
        return placeholder((boxes.shape[0], x.shape[1], *self.cells), x.dtype)

    @property
    def _shift(self) -> float:
        return 0.5 if self.half_pixel else 0.0

    def _most_samples(self, extent: Dim) -> Dim:
        """Return the most samples that fit in the image, however large the box. They are over half a pixel apart."""
        return self.samples or 2 * extent + 8

    def evaluate(self, *arrays: Array) -> Array:
        x, boxes, images = arrays
        result = np.zeros((len(boxes), x.shape[1], *self.cells), x.dtype)
        with np.errstate(all="ignore"):
            for region, row, column in np.ndindex(len(boxes), *self.cells):
                box = boxes[region] * self.scale - self._shift
                image = x[images[region] % len(x)]
                rows, heights, down = self._taps(box[1], box[3], row, self.cells[0], x.shape[2])
                columns, widths, across = self._taps(box[0], box[2], column, self.cells[1], x.shape[3])
                terms = image[:, rows[:, None], columns] * np.outer(heights, widths)
                if terms.size:
                    pooled = terms.max((1, 2)) if self.mode == "max" else terms.sum((1, 2)) / (down * across)
                    result[region, :, row, column] = pooled
        return result

    def _taps(self, low: float, high: float, cell: int, cells: int, extent: int) -> tuple[Array, Array, float]:
        size = (high - low if self.half_pixel else max(high - low, 1)) / cells
        count = self.samples or np.ceil(size)
        start = low + cell * size
        step = size / count
        first = 0 if self.samples else np.clip(np.floor((-1 - start) / step) - 2, 0, count - 1)
        numbers = first + np.arange(self._most_samples(extent))
        at = start + (numbers[numbers < count] + 0.5) * step if count > 0 else np.zeros(0)
        inside = (at >= -1) & (at <= extent)
        at = np.nan_to_num(at).clip(0, extent - 1)
        pixels = np.concatenate([at, np.minimum(at + 1, extent - 1)]).astype(INT64)
        return pixels, np.concatenate([(1 - at % 1) * inside, at % 1 * inside]), count

    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        x, boxes, images = inputs
        reducer: Literal["max", "sum"] = "max" if self.mode == "max" else "sum"
        for region, row, column in k.parallel(output.shape[0], *self.cells):
            image = k.let(data_index(images.at(region).load(), x.shape[0]))
            box = [boxes.at(region, side).load() * self.scale - self._shift for side in range(4)]
            down = self._side(k, box[1], box[3], row, self.cells[0], x.shape[2])
            across = self._side(k, box[0], box[2], column, self.cells[1], x.shape[3])
            for channels in k.tiles(x.shape[1], _CHANNELS):
                total = k.register(with_lanes(identity(reducer, x.start.dtype), channels.size))
                for rows in down.taps(k):
                    for columns in across.taps(k):
                        for (y, height), (at, width) in product(rows, columns):
                            pixel = x.load((image, channels.start, y, at), 1, channels.size)
                            k.assign(total, combine(reducer, total, pixel * (height * width)))
                pooled = total if self.mode == "max" else total / (down.count * across.count)
                value = where((down.count > 0) & (across.count > 0), pooled, 0)
                k.store(output.at(region, channels.start, row, column), value, output.strides[1])

    def _side(self, k: KernelBuilder, low: Expr, high: Expr, cell: Expr, cells: int, extent: Dim) -> "_Side":
        size = k.let((high - low if self.half_pixel else maximum(high - low, 1)) / cells)
        count = k.let(constant(self.samples, size.dtype) if self.samples else apply("ceil", size))
        start = k.let(low + cast(cell, size.dtype) * size)
        step = k.let(size / count)
        if self.samples:
            return _Side(extent, start, step, count, constant(0, size.dtype), constant(self.samples))
        first = k.let(clamp(apply("floor", (-1 - start) / step) - 2, 0, count - 1))
        taken = cast(clamp(count - first, 0, self._most_samples(extent)), INDEX)
        return _Side(extent, start, step, count, first, k.let(taken))


@dataclass(frozen=True)
class _Side:
    """A cell's `count` samples along one axis, of which `taken` from `first` can lie in the image."""

    extent: Dim
    start: Expr
    step: Expr
    count: Expr
    first: Expr
    taken: Expr

    def taps(self, k: KernelBuilder) -> Iterator[list[tuple[Expr, Expr]]]:
        """Loop over the samples, giving the two pixels of each with their weights."""
        last = self.extent - 1
        for number in k.loop(self.taken):
            at = k.let(self.start + (self.first + cast(number, self.step.dtype) + 0.5) * self.step)
            inside = (at >= -1) & (at <= self.extent)
            at = clamp(at, 0, last)
            pixel = k.let(clamp(cast(at, INDEX), 0, last))
            part = at - apply("floor", at)
            yield [
                (pixel, k.let(where(inside, 1 - part, 0))),
                (minimum(pixel + 1, last), k.let(where(inside, part, 0))),
            ]
