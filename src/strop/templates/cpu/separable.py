"""Winograd's transform of a whole tile: one small matrix is applied along each of its axes in turn.

A tile is a grid of *points*, each with a row of channels. In two dimensions this computes `A @ tile @ B.T` for
every channel, first along the columns and then along the rows, with scratch in between.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import TypeAlias

from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import DType
from strop.ir.expr import Expr, Index, constant, minimum, ravel
from strop.ir.loops import Pointer, ceil_div, round_up
from strop.templates.cpu.cook_toom import Matrix, multiply

Point: TypeAlias = Sequence[Expr]
Write: TypeAlias = Callable[[Span, Expr], None]  # stores one vector of channels
# These two are called once for each point, before the loop over channels, so that addresses are found outside it.
ReadPoint: TypeAlias = Callable[[Point], tuple[Pointer, Index]]  # gives the first channel, and the channels' stride
WritePoint: TypeAlias = Callable[[Point], Write]


class SeparableTransform:
    def __init__(self, k: KernelBuilder, lanes: int, shape: Sequence[int], channels: int, dtype: DType) -> None:
        """Reserve scratch for tiles of up to `shape` points and that many channels."""
        self.k = k
        self.lanes = lanes
        buffers = min(len(shape) - 1, 2)  # a pass in the middle reads one and writes the other
        size = prod(shape) * round_up(channels, lanes)
        self._buffers = [k.scratch("partial", size, "private", dtype) for _ in range(buffers)]

    def apply(
        self,
        matrices: Sequence[Matrix],
        channels: int,
        read: ReadPoint,
        write: WritePoint,
        convert: Callable[[Expr], Expr] = lambda vector: vector,
    ) -> None:
        """Emit the transform of one tile, with a matrix for each axis. `convert` is applied to what is read."""
        k = self.k
        lanes = min(self.lanes, channels)
        shape = [len(matrix[0]) for matrix in matrices]
        axes = [axis for axis, size in enumerate(shape) if size > 1]

        def in_buffer(pass_number: int, point: Point, shape: Sequence[int]) -> Pointer:
            return k.pin(self._buffers[pass_number % 2] + ravel(point, shape) * round_up(channels, lanes))

        for pass_number, axis in enumerate(axes):
            is_first = axis == axes[0]
            is_last = axis == axes[-1]
            new_shape = [*shape[:axis], len(matrices[axis]), *shape[axis + 1 :]]
            for others in k.grid(shape[:axis] + shape[axis + 1 :], "line"):
                line = [[*others[:axis], constant(at), *others[axis:]] for at in range(shape[axis])]
                new_line = line[: new_shape[axis]]
                sources = [read(at) if is_first else (in_buffer(pass_number - 1, at, shape), 1) for at in line]
                destinations = [write(at) if is_last else in_buffer(pass_number, at, new_shape) for at in new_line]

                for vector in k.loop(ceil_div(channels, lanes), name="vector"):
                    # The last vector is moved back to fit, except in the buffers, which have room for it.
                    in_buffers = vector * lanes
                    span = Span(minimum(in_buffers, channels - lanes), lanes)
                    first = span.start if is_first else in_buffers
                    loads = [(start + first * stride).load(lanes, stride) for start, stride in sources]
                    values = [k.let(convert(load) if is_first else load) for load in loads]
                    results = [k.let(result) for result in multiply(matrices[axis], values)]
                    for destination, result in zip(destinations, results):
                        if isinstance(destination, Pointer):
                            k.store(destination + in_buffers, result)
                        else:
                            destination(span, result)
            shape = new_shape
