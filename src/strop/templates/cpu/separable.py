"""Multiply a tile of channel vectors by one small matrix along each of its axes."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TypeAlias

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Index, constant, minimum, ravel
from strop.ir.loops import Pointer, ceil_div, round_up
from strop.templates.cpu.cook_toom import Matrix, multiply

# Given a place in the tile, these work out its address, before the loop over channels begins.
Source: TypeAlias = Callable[[Sequence[Expr]], tuple[Pointer, Index]]  # the first channel, and their stride
Sink: TypeAlias = Callable[[Sequence[Expr]], Callable[[Span, Expr], None]]


class Separable:
    def __init__(self, k: KernelBuilder, lanes: int, shape: Sequence[int], width: int) -> None:
        """Reserves scratch for tiles of up to `shape` places and `width` channels."""
        self.k, self.lanes = k, lanes
        self._partials = [k.scratch("partial", prod(shape) * round_up(width, lanes), "private") for _ in shape[1:3]]

    def transform(self, matrices: Sequence[Matrix], width: int, source: Source, sink: Sink) -> None:
        k, lanes, shape = self.k, min(self.lanes, width), [len(matrix[0]) for matrix in matrices]
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        vectors = ceil_div(width, lanes)
        for number, axis in enumerate(axes):
            after = [*shape[:axis], len(matrices[axis]), *shape[axis + 1 :]]

            def partial(turn: int, place: Sequence[Expr], extents: Sequence[int]) -> Pointer:
                return k.pin(self._partials[turn % 2] + ravel(place, extents) * (vectors * lanes))

            for others in k.grid(shape[:axis] + shape[axis + 1 :], "line"):
                line = [[*others[:axis], constant(at), *others[axis:]] for at in range(shape[axis])]
                is_first, is_last = axis == axes[0], axis == axes[-1]
                reads = [source(at) if is_first else (partial(number - 1, at, shape), 1) for at in line]
                writes = [sink(at) if is_last else partial(number, at, after) for at in line[: after[axis]]]
                for vector in k.loop(vectors, name="vector"):
                    # The last vector overlaps its neighbour, except in the partial results.
                    aligned = vector * lanes
                    span = Span(minimum(aligned, width - lanes), lanes)
                    start = span.start if is_first else aligned
                    values = [k.let((pointer + start * stride).load(lanes, stride)) for pointer, stride in reads]
                    for write, value in zip(writes, [*map(k.let, multiply(matrices[axis], values))]):
                        if isinstance(write, Pointer):
                            k.store(write + aligned, value)
                        else:
                            write(span, value)
            shape = after
