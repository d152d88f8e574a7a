"""Cut the depth of a matrix product into slabs, whose sums are taken one after the other and then added.

The weights of one slab stay in the cache while all the tiles of a block use them. In a narrow precision each slab also
has scales of its own, which keeps a deep sum accurate, and in range.
"""

from collections.abc import Iterator
from dataclasses import replace

from strop.ir.builder import KernelBuilder, Piece
from strop.ir.dtypes import DType
from strop.ir.expr import TRUE, Expr, clamp, constant
from strop.ir.loops import ceil_div, round_up
from strop.ir.sizes import Dim, greatest, maybe
from strop.templates.register_tile import Panels, Sums


class Slabs:
    def __init__(self, k: KernelBuilder, panels: Panels, size: int, rows: int, dtype: DType) -> None:
        """A `size` of 0 leaves the depth whole. A block has at most so many `rows`, and its sums have that `dtype`."""
        self._depth = panels.depth
        self._size = round_up(size, panels.products)
        self._is_cut = size > 0 and maybe(self._size < panels.depth)
        self.panels = replace(panels, depth=self._size) if self._is_cut else panels  # as one slab sees them
        self.count: Dim = greatest(ceil_div(self._depth, self._size), 1) if self._is_cut else 1
        self._earlier = k.scratch("earlier", rows * panels.width if self._is_cut else 0, "private", dtype)

    def each(self, k: KernelBuilder) -> Iterator[Piece]:
        if not self._is_cut:
            yield Piece(constant(0), self._depth)
            return
        for number in k.loop(self.count, name="slab"):
            start = number * self._size
            yield Piece(start, k.let(clamp(self._depth - start, 0, self._size), "steps"))

    def number(self, slab: Piece) -> Expr:
        return slab.start // self._size if self._is_cut else constant(0)

    def carry(self, k: KernelBuilder, sums: Sums, slab: Piece, first_row: Expr) -> Expr:
        """Add the earlier slabs' sums to a tile's, and keep the result. Return whether the sums are complete."""
        if not self._is_cut:
            return TRUE
        places = [
            (register, self._earlier + (first_row + row) * self.panels.width + number * sums.lanes)
            for row, registers in enumerate(sums.registers)
            for number, register in enumerate(registers)
        ]
        with k.when(slab.start > 0):
            for register, place in places:
                k.assign(register, register + place.load(sums.lanes))
        for register, place in places:
            k.store(place, register)
        return slab.start + self._size >= self._depth
