"""Prefetch the rows that the next tile of a matrix product reads and writes.

A tile touches a few short pieces of memory that lie far apart, which the processor's own prefetcher does not foresee.
The requests are spread over the whole sum. All at once, they would hold up the loads of the panel.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, MaskedSpan, Span
from strop.ir.expr import Expr, Index
from strop.ir.loops import Pointer, View, ceil_div
from strop.ir.sizes import Dim
from strop.templates.operands import Operands
from strop.templates.product import batched_product, row_start
from strop.templates.register_tile import PrefetchRows, line_elements


def activation_bytes(variant: Variant) -> int:
    """Return the size of the tensors that have a row for each row of the product."""
    a, _, *others = variant.inputs
    like_output = [x for x in (*others, variant.output) if x.shape == variant.output.shape]
    return sum(x.type.nbytes for x in (a, *like_output))


class Share(NamedTuple):
    """What one tile prefetches of `a`.

    Take as many rows as the tile has, `rows_below` its own. Cut them into `of` parts. The tile fetches part `number`.
    """

    rows_below: Index
    number: Index = 0
    of: int = 1


class NextRows:
    """The prefetches of one tile, for the tile below it: its rows of `a`, of the output and of residuals."""

    def __init__(
        self, k: KernelBuilder, io: Operands, rows: Sequence[Sequence[Expr]], columns: MaskedSpan, share: Share | None
    ) -> None:
        """`rows` has the index in the output of each row of this tile. It fetches its `share` of `a`, if it has one."""
        self.k = k
        self.height = len(rows)
        self.width = columns.size
        self.depth = batched_product(io.variant.task).depth
        a = io.inputs[0]
        self.inputs: Pointer | None = None  # only if they are one piece of memory
        self.shares = 1
        if share and a.strides[-1] == 1 and _row_stride(a) == self.depth:
            self.shares = share.of
            own_part = share.number * (self.height * self.depth // share.of)
            self.inputs = k.pin(row_start(a, rows[0]) + share.rows_below * self.depth + own_part, "ahead")
        self.results: list[tuple[Pointer, Dim]] = []
        for view in io.finishing:
            if view.shape == io.output.shape and view.strides[-1] == 1:
                stride = _row_stride(view)
                self.results.append((k.pin(view.at(*rows[0], columns.start) + self.height * stride, "ahead"), stride))

    def prefetch(self, steps: Span) -> None:
        """Emit the share of one turn of the sum."""
        k = self.k
        if self.inputs is not None:
            advance = ceil_div(steps.size * self.height, self.shares)
            for distance in range(0, advance, line_elements(self.inputs.dtype)):
                k.prefetch(self.inputs + steps.start // steps.size * advance + distance)
        PrefetchRows(self.results, self.height, self.width, self.depth).emit(k, steps)


def _row_stride(view: View) -> Dim:
    """Return the distance from most rows to the next."""
    strides = [stride for size, stride in zip(view.shape[:-1], view.strides) if size != 1]
    return strides[-1] if strides else 0
