"""A register tile for few columns. Each vector of its sums has half as many columns, and two steps of each.

With 16 lanes, 24 columns then fill three vectors for two steps, where they would take four. A tile also broadcasts
two inputs at once, so it loads half as often.
"""

from dataclasses import replace
from typing import Any

from strop.ir.expr import constant, shuffle, with_lanes
from strop.ir.sizes import Dim
from strop.targets.dots import Dot
from strop.templates.register_tile.panels import Panels
from strop.templates.register_tile.sums import Sums

HALVES = 2  # the steps that share a vector


def halved_panels(depth: Dim, columns: int, vectors: int, lanes: int, dot: Dot) -> Panels:
    """Return the panels for a tile of so many `vectors`. They are packed as for an instruction with two products."""
    in_vector = lanes // HALVES
    return Panels(depth, columns, vectors * in_vector, in_vector, dot=replace(dot, products=HALVES, by_lane=False))


class HalvedSums(Sums):
    """The sums for `halved_panels`. Accumulate an even number of steps each time, and `join` before reading them."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        zero = with_lanes(constant(0, self.dot.accumulator), HALVES * self.lanes)
        self.registers = [[self.k.register(zero) for _ in row] for row in self.registers]

    def join(self) -> None:
        """Add the two sums of each column. Two vectors become one."""
        self.lanes *= HALVES
        evens, odds = (range(step, HALVES * self.lanes, HALVES) for step in range(HALVES))
        for row in self.registers:
            neighbours = zip(row[::2], [*row[1::2], row[-1]])
            row[:] = [self.k.register(shuffle(a, b, evens) + shuffle(a, b, odds)) for a, b in neighbours]
