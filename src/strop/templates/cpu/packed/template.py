"""The template: its knobs, and its estimate."""

from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32, INT32
from strop.ir.loops import dense_strides, round_up
from strop.ir.sizes import indicator, maybe
from strop.ops.packed import PANEL, WORD, PackedMatMul
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates import cost
from strop.templates.cpu.packed.floats import FloatArithmetic
from strop.templates.cpu.packed.integers import IntegerArithmetic
from strop.templates.cpu.packed.loops import multiply_few_rows, multiply_many_rows
from strop.templates.cpu.packed.operands import PackedOperands
from strop.templates.operands import Operands
from strop.templates.register_tile import RegisterTile, product_cycles, register_tiles
from strop.templates.template import Template, Workload, knob

_MOST_FEW_ROWS = 4


def _op(workload: Workload) -> PackedMatMul:
    assert isinstance(workload.task.op, PackedMatMul)
    return workload.task.op


def _rows(workload: Workload) -> int:
    return prod(workload.task.output.shape[:-1])


def _dot(op: PackedMatMul, target: Target) -> Dot:
    return target.code_dot if op.rounds else target.dot(FLOAT32)


def _sum_registers(op: PackedMatMul, target: Target) -> int:
    """Return the registers that the sums of one vector of columns take."""
    dot = _dot(op, target)
    return WORD // dot.products * dot.accumulator.bits // INT32.bits if op.rounds else 1


def _few_rows(op: PackedMatMul, target: Target) -> int:
    """Return the most rows for which the weights are not unpacked. Their sums may take half of the registers."""
    a_row = PANEL // target.lanes * _sum_registers(op, target)
    return min(max(target.registers // 2 // a_row, 1), _MOST_FEW_ROWS)


def _tiles(workload: Workload) -> list[RegisterTile]:
    op = _op(workload)
    target = workload.target
    room = replace(target, registers=target.registers // _sum_registers(op, target))
    dot = replace(_dot(op, target), accumulator=FLOAT32)
    tiles = register_tiles(room, 1 << 20, 4 * target.lanes, dot)
    return [tile for tile in tiles if tile.vectors in (1, 2, 4)]


@dataclass(frozen=True)
class PackedProduct(Template):
    """Matrix product with weights of 2, 4 or 8 bits, which are read as they are stored.

    with a few rows, for each pair of panels (parallel):
        in a thread's first item: normalise and round the rows
        for each block of weights: unpack it in registers, multiply and rescale
    with more, for each row (parallel): normalise and round it
        for each block of rows and group of panels (parallel), and each slab of the depth:
            unpack the slab; for each tile of rows and block of weights: multiply and rescale
    """

    template: ClassVar[str] = "packed"
    handles_open_sizes: ClassVar[bool] = True

    tile: RegisterTile = knob(_tiles, "rows x vectors of columns held in registers")
    block: int = knob([144], "rows that share the weights that have been unpacked")
    slab: int = knob([1024], "steps of the sum whose weights are unpacked at once")
    ahead: int = knob([128], "cache lines by which a few rows prefetch their weights")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        op = variant.task.op
        if not isinstance(op, PackedMatMul) or variant.has_blocks or not op.encoding.depth:
            return False
        weights = variant.inputs[1 : 1 + op.encoding.tensors]
        are_dense = all(x.strides == dense_strides(x.shape) for x in weights)
        return are_dense and not (op.encoding.levels and (op.rounds or op.encoding.bits > 4))

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        p = PackedOperands(k, io)
        arithmetic = IntegerArithmetic(p) if p.op.rounds else FloatArithmetic(p)
        most = _few_rows(p.op, p.target)
        has_few = indicator(p.rows <= most)
        if maybe(p.rows <= most):
            with k.stages_if(has_few):
                multiply_few_rows(p, arithmetic, most, self.ahead * 64)
        if maybe(p.rows > most):
            with k.stages_if(1 - has_few):
                multiply_many_rows(p, arithmetic, self.tile, self.block, self.slab)

    def estimate(self, workload: Workload) -> float:
        op = _op(workload)
        encoding = op.encoding
        dot = replace(_dot(op, workload.target), accumulator=FLOAT32)
        rows = round_up(_rows(workload), self.tile.rows)
        cycles = product_cycles(self.tile, workload.target, rows, encoding.columns, encoding.depth, 8, dot)
        return cost.on_threads(workload, cycles, encoding.panels)
