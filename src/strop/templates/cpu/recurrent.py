"""A recurrent layer whose steps are shared among the threads, by samples or by hidden units."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Piece
from strop.ir.expr import Expr, constant
from strop.ir.loops import ceil_div
from strop.ir.sizes import is_open, least
from strop.ops import Op
from strop.ops.recurrent import Gru, IntegerLstm, Recurrent
from strop.targets.dots import Dot
from strop.templates import cost, fitted
from strop.templates.cpu.recurrent_kernel import UNROLL, IntegerLstmKernel, RecurrentKernel, state_dot
from strop.templates.operands import Operands, has_plain_dot
from strop.templates.register_tile import ENOUGH_ROWS, RegisterTile, product_cycles, register_tiles
from strop.templates.template import Template, Workload, knob

_MOST_VECTORS = 4  # in a tile of several samples
_ACTIVATION = 12  # cycles for one vector
_HANDOVER = 3000  # cycles in each step beside the barrier, while threads take one another's cache lines
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)  # of parts or groups
_LARGE_COUNTS = (24, 32, 48, 64)  # the same, where there are so many threads


def _batch_for_knobs(workload: Workload) -> int:
    """An open batch counts as a large one, since tall tiles and many parts cost a small one nothing."""
    batch = workload.task.output.shape[2]
    is_open_batch = is_open(workload.kernel_variant.output.shape[2])
    return max(batch, ENOUGH_ROWS if is_open_batch else 1)


def _tiles(workload: Workload) -> list[RegisterTile]:
    batch = _batch_for_knobs(workload)
    hidden = workload.task.output.shape[3]
    columns = hidden if batch == 1 else min(hidden, _MOST_VECTORS * workload.target.lanes)
    dot = state_dot(workload.variant, workload.target)
    tallest = {tile.vectors: tile.rows for tile in register_tiles(workload.target, batch, columns, dot)}
    return [RegisterTile(min(rows, ENOUGH_ROWS), vectors) for vectors, rows in tallest.items()]


class Split(NamedTuple):
    """These are one knob, since a search that changed one at a time would never trade groups for parts."""

    parts: int  # work items that share the batch
    groups: int  # work items that share the hidden units


def _splits(workload: Workload) -> list[Split]:
    vectors = ceil_div(workload.task.output.shape[3], workload.target.lanes)
    counts = [*_COUNTS, *(count for count in _LARGE_COUNTS if count <= workload.threads)]
    parts = [count for count in counts if count <= _batch_for_knobs(workload)]
    groups = [count for count in counts if count == 1 or 2 * count <= vectors]
    return [Split(part_count, group_count) for group_count in groups for part_count in parts]


@dataclass(frozen=True)
class SharedRecurrence(Template):
    """An RNN, GRU or LSTM. Samples never meet, so threads that share them need not wait for one another. Threads that
    share the hidden units wait after each step, but each reads only its own weights, which may then fit its cache.
    The samples of an `IntegerLstm` do meet, in the range of their states, so all its threads wait after each step.

    for each part of the batch (parallel, if there is one group of units):
        for each step, and each group of units (parallel, if there are several):
            for each panel of units, and each tile of samples:
                for each gate: multiply the state by the weights
                for each sample: compute the next state, finish and store
    """

    template: ClassVar[str] = "recurrent"
    handles_open_sizes: ClassVar[bool] = True

    tile: RegisterTile = knob(_tiles, "samples x vectors of units held in registers")
    split: Split = knob(_splits, "parts of the batch x groups of hidden units, each pair of which is a work item")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        op = variant.task.op
        if not isinstance(op, Recurrent) or variant.has_blocks:
            return False
        has_one_product = not isinstance(op, Gru) or op.linear_before_reset
        _, weights, initial, _, *own = variant.task.inputs
        widths = (weights.size, initial.shape[0], initial.shape[2], *(x.size for x in own))
        is_packable = variant.inputs[1].constant and (has_plain_dot(weights.dtype) or isinstance(op, IntegerLstm))
        return has_one_product and is_packable and not any(map(is_open, widths)) and variant.output.type.size != 0

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op = io.variant.task.op
        kind = IntegerLstmKernel if isinstance(op, IntegerLstm) else RecurrentKernel
        kernel = kind(k, io, self.tile)
        steps, _, batch, _ = io.output.shape
        parts = least(self.split.parts, batch)
        groups = min(self.split.groups, kernel.panels.count)
        waits = self._waits(op, groups)

        def samples_of(part: Expr) -> Piece:
            first = k.let(part * batch // parts, "first")
            return Piece(first, k.let((part + 1) * batch // parts - first, "samples"))

        for (part,) in k.parallel(parts):
            samples = samples_of(part)
            kernel.begin(samples)
            if not waits:
                for time in k.loop(steps, name="time", may_be_long=True):
                    kernel.advance(time, samples, Piece(constant(0), kernel.panels.count))
        if waits:
            for time, (group, part) in k.rounds(steps, groups, parts):
                first = k.let(group * kernel.panels.count // groups, "first")
                count = k.let((group + 1) * kernel.panels.count // groups - first, "panels")
                kernel.advance(time, samples_of(part), Piece(first, count))

    def _waits(self, op: Op, groups: int) -> bool:
        """Whether a step needs what other work items have computed in the step before."""
        return groups > 1 or (self.split.parts > 1 and isinstance(op, IntegerLstm))

    def instruction(self, workload: Workload) -> Dot:
        return state_dot(workload.variant, workload.target)

    def estimate(self, workload: Workload) -> float:
        op = workload.task.op
        assert isinstance(op, Recurrent)
        target = workload.target
        steps, _, batch, hidden = workload.task.output.shape
        width = self.tile.vectors * target.lanes
        panels = ceil_div(hidden, width)
        parts = min(self.split.parts, batch)
        groups = min(self.split.groups, panels)

        # One step of the busiest work item.
        samples = ceil_div(batch, parts)
        units = min(ceil_div(panels, groups) * width, hidden)
        tiles = ceil_div(samples, self.tile.rows)
        tile = RegisterTile(ceil_div(samples, tiles), self.tile.vectors)
        dot = state_dot(workload.variant, target)
        compute = op.gates * product_cycles(tile, target, samples, units, hidden, UNROLL, dot)
        weight_size = dot.right.bytes / workload.element_bytes
        weights = op.gates * hidden * units * weight_size
        weights_a_thread = weights * ceil_div(groups, workload.threads)
        memory = cost.fetch(workload, weights, weights_a_thread)
        memory += cost.fetch(workload, weights * (tiles - 1), op.gates * hidden * width * weight_size)
        cycles = cost.overlapped(compute, memory, fitted.REREAD_HIDDEN) + fitted.WORK_ITEM
        cycles += samples * ceil_div(units, target.lanes) * (op.gates + op.parts - 1) * _ACTIVATION

        if not self._waits(op, groups):
            return cost.on_threads(workload, steps * parts * cycles, parts)
        cycles += cost.exchange(workload, samples * hidden) + _HANDOVER
        return steps * cost.on_threads(workload, groups * parts * cycles, groups * parts)
