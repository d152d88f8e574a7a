"""The template, and its knobs."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import dense_strides
from strop.ir.sizes import Dim, indicator, maybe
from strop.ops.packed import PackedMatMul
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates import cost
from strop.templates.cpu.packed.arithmetic import Arithmetic
from strop.templates.cpu.packed.estimate import USUAL_AHEAD, Estimate
from strop.templates.cpu.packed.floats import LEVELS, FloatArithmetic
from strop.templates.cpu.packed.integers import IntegerArithmetic
from strop.templates.cpu.packed.loops import FewRows, ManyRows
from strop.templates.cpu.packed.operands import PackedOperands
from strop.templates.cpu.packed.rounded import RoundedArithmetic
from strop.templates.cpu.packed.tiling import MOST_FEW_ROWS, Tiling, dot_for, few_heights, tiles_for
from strop.templates.cpu.packed.unscaled import UnscaledArithmetic
from strop.templates.operands import Operands
from strop.templates.register_tile import Blocks, RegisterTile
from strop.templates.template import Template, Workload, knob

# An open kernel may meet a prompt even if none is expected. So one counts a little in the estimate for a few rows.
_PROMPT_ROWS = 100
_PROMPT_SHARE = 1e-4
_LONGEST_BLOCK = 1 << 16  # whose sum of bytes times codes is sure to fit 32 bits


def _op(workload: Workload) -> PackedMatMul:
    assert isinstance(workload.task.op, PackedMatMul)
    return workload.task.op


def _tiles(workload: Workload) -> list[RegisterTile]:
    return tiles_for(_op(workload), workload.target)


def _parts(workload: Workload) -> list[int]:
    """A few threads do best with rows of their own. Many would each read all the weights for only a few rows."""
    divisors = [parts for parts in (2, 3, 4) if workload.threads % parts == 0]
    return [1, *divisors] if cost.has_many_threads(workload) else divisors or [1]


def _slabs(workload: Workload) -> list[int]:
    op = _op(workload)
    if op.precision:
        return [256, 512, 1024]
    if op.encoding.has_floats:  # rows that are read in place need long runs, for the processor to fetch them ahead
        return [1024, 2048]
    return [384, 768, 1536] if op.rounds else [128, 256, 512]


def _may_have_many_rows(variant: Variant) -> bool:
    return maybe(prod(variant.output.shape[:-1]) > MOST_FEW_ROWS)


def _arithmetic(p: PackedOperands) -> Arithmetic:
    if p.op.rounds:
        return IntegerArithmetic(p)
    if p.op.precision:
        return RoundedArithmetic(p)
    return UnscaledArithmetic(p) if p.encoding.has_floats else FloatArithmetic(p)


@dataclass(frozen=True)
class PackedProduct(Template):
    """Matrix product with packed weights, which are read as they are stored.

    with a few rows, for each pair of panels (parallel):
        in a thread's first item: normalise and round the rows
        for each block of weights: unpack it in registers, multiply and rescale
    with more, for each row (parallel): normalise and round it
        for each block of rows and group of panels (parallel), and each slab of the depth:
            unpack the slab; for each tile of rows and block of weights: multiply and rescale
    """

    template: ClassVar[str] = "packed"
    handles_open_sizes: ClassVar[bool] = True
    precisions: ClassVar[frozenset[str]] = frozenset({"int16", "bfloat16", "float16"})

    tile: RegisterTile = knob(_tiles, "rows x vectors of columns held in registers")
    block: int = knob([64, 128, 256], "rows that share the weights that have been unpacked")
    parts: int = knob(_parts, "a number of which the blocks of rows are a multiple, if there are rows enough")
    slab: int = knob(_slabs, "steps of the sum whose weights are unpacked at once")
    ahead: int = knob([48, USUAL_AHEAD, 192], "cache lines by which a few rows prefetch their weights")
    by_tile: bool = knob(
        cost.on_many_threads, "make each tile a work item, so that many threads have equal shares", default=False
    )

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        op = variant.task.op
        if not isinstance(op, PackedMatMul) or variant.has_blocks or not op.encoding.depth:
            return False
        if op.rounds and op.encoding.block > _LONGEST_BLOCK:
            return False
        if op.precision and not (op.encoding.has_floats and _may_have_many_rows(variant)):
            return False
        if op.encoding.levels and (op.rounds or len(op.encoding.levels) > LEVELS):
            return False
        return all(x.strides == dense_strides(x.shape) for x in variant.inputs[1 : 1 + op.encoding.tensors])

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        p = PackedOperands(k, io)
        arithmetic = _arithmetic(p)
        most = few_heights(p.op, p.target)[-1]
        has_few = indicator(p.rows <= most)
        if maybe(p.rows <= most):
            with k.stages_if(has_few):
                FewRows(p, arithmetic, self.ahead, self.by_tile).emit()
        if maybe(p.rows > most):
            with k.stages_if(1 - has_few):
                ManyRows(p, arithmetic, self._tiling(p.op, p.target, p.rows)).emit()

    def _tiling(self, op: PackedMatMul, target: Target, rows: Dim) -> Tiling:
        blocks = Blocks(rows, self.tile.rows, self.block, self.parts)
        return Tiling(op, target, self.tile, blocks, self.slab, self.by_tile)

    def instruction(self, workload: Workload) -> Dot:
        return dot_for(_op(workload), workload.target)

    def code_key(self, workload: Workload) -> Hashable:
        estimate = Estimate(workload)
        if estimate.has_few_rows:
            return self.template, self.ahead, self.by_tile
        tiling = self._tiling(_op(workload), workload.target, estimate.rows)
        return self.template, self.tile, tiling.blocks.count, tiling.slabs, self.by_tile

    def estimate(self, workload: Workload) -> float:
        estimate = Estimate(workload)
        rows = _PROMPT_ROWS if estimate.has_few_rows else estimate.rows
        cycles = estimate.many_rows(self._tiling(_op(workload), workload.target, rows))
        if estimate.has_few_rows:
            cycles = estimate.few_rows(self.by_tile) + _PROMPT_SHARE * cycles
        return cycles * estimate.prefetching(self.ahead)
