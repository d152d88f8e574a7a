"""Find the range of a float32 tensor, and from it the parameters of dynamic quantisation.

    for each work item (parallel): find the least and the greatest of its values, and note them in scratch
    one thread: find the range of those notes, and store the scale and the zero point

The first stage is usually the one that writes the tensor. No template has code for that: `stages_with_range` follows
the stores in its loop IR. Minima and maxima are exact in any order, so the result does not depend on the threads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32, INT32, POINTER, UINT32
from strop.ir.expr import Expr, Index, bitcast, constant, lane, maximum, with_lanes
from strop.ir.loops import (
    Address,
    Assign,
    Let,
    LoopKernel,
    Pointer,
    Stage,
    Statement,
    Store,
    View,
    only_active,
    round_up,
)
from strop.ir.rewrite import children
from strop.ir.sizes import Dim
from strop.ir.tiling import TilingBuilder
from strop.ops.quantization import parameters_for
from strop.templates.lines import USUAL_ITEM, Lines
from strop.templates.operands import Operands
from strop.templates.vectors import SIDE_BY_SIDE, across_lanes, parts

_SIGN_BIT = 1 << 31


class Extremes:
    """The running range of 0 and some floats.

    Their bits are compared as integers. As signed ones, the greatest is the highest float; as unsigned ones, it is the
    lowest. That is quicker than comparing floats, and it keeps a NaN, which lies beyond infinity on one of the sides.
    """

    def __init__(self, k: TilingBuilder, lanes: int) -> None:
        self._k = k
        self._lanes = lanes
        self._low = k.register(with_lanes(constant(_SIGN_BIT, UINT32), lanes), "low")
        self._high = k.register(with_lanes(constant(0, INT32), lanes), "high")

    def take(self, values: Expr) -> None:
        """Any lanes that hold no value must be 0."""
        for vector in parts(with_lanes(values, round_up(values.lanes, self._lanes)), self._lanes):
            for register in (self._low, self._high):
                self._k.assign(register, maximum(register, bitcast(vector, register.dtype)))

    def take_line(self, start: Pointer, length: Index, stride: Dim = 1) -> None:
        for span in self._k.masked_tiles(length, SIDE_BY_SIDE * self._lanes, self._lanes):
            self.take(self._k.let((start + span.start * stride).load(span.size, stride, span.active)))

    def ends(self) -> tuple[Expr, Expr]:
        low, high = (bitcast(lane(across_lanes("max", x), 0), FLOAT32) for x in (self._low, self._high))
        return self._k.let(low, "low"), self._k.let(high, "high")


class ItemRanges(NamedTuple):
    """Scratch with the two ends of each work item's range."""

    start: Pointer
    items: Dim

    @classmethod
    def reserve(cls, k: KernelBuilder, items: Dim) -> "ItemRanges":
        return cls(k.scratch("ranges", 2 * items, "shared"), items)

    def note(self, k: TilingBuilder, item: Expr, extremes: Extremes) -> None:
        _store_pair(k, self.start + 2 * item, extremes.ends())

    def store_parameters(self, k: KernelBuilder, lanes: int, to: Pointer, stride: Dim = 1) -> None:
        """Emit the last stage."""
        for _ in k.parallel():
            extremes = Extremes(k, lanes)
            extremes.take_line(self.start, 2 * self.items)
            _store_pair(k, to, parameters_for(*extremes.ends()), stride)


def _store_pair(k: TilingBuilder, to: Pointer, pair: Sequence[Expr], stride: Dim = 1) -> None:
    for number, value in enumerate(pair):
        k.store(to + number * stride, value)


# A pass of its own


def scan(k: KernelBuilder, x: View, lanes: int, item_size: int = USUAL_ITEM) -> ItemRanges:
    """Emit a stage that reads all of `x`."""
    lines = Lines([x], item_size)
    ranges = ItemRanges.reserve(k, lines.items)
    for (item,) in k.parallel(lines.items):
        extremes = Extremes(k, lanes)
        for (start,), length in lines.pieces(k, item, [x.start]):
            extremes.take_line(start, length, *lines.strides)
        ranges.note(k, item, extremes)
    return ranges


# In the kernel that writes the tensor


def stages_with_range(k: KernelBuilder, io: Operands, kernel: LoopKernel, stores_only_results: bool) -> list[Stage]:
    """Return the stages that `k` has built, with the code that fills the header of its output.

    If the output may hold anything but results on the way, it is read again at the end.
    """
    lanes = io.target.lanes
    stages = list(kernel.stages)
    writers = {number: _OutputStores(stage, len(io.inputs)) for number, stage in enumerate(stages)}
    if stores_only_results and all(writer.are_plain for writer in writers.values()):
        writers = {number: writer for number, writer in writers.items() if writer.found}
        ranges = ItemRanges.reserve(k, sum(stages[number].items for number in writers))
        first: Dim = 0
        for number, writer in writers.items():
            stages[number] = _Watcher(writer, lanes).watched(stages[number], ranges, first)
            first += stages[number].items
    else:
        ranges = scan(k, io.output, lanes)
    ranges.store_parameters(k, lanes, io.header)
    return [*stages, *k.finish().stages[len(stages) :]]


def clear_range(k: KernelBuilder, io: Operands) -> None:
    """Store the parameters of an empty output."""
    zero = constant(0, FLOAT32)
    _store_pair(k, io.header, parameters_for(zero, zero))


def _all_statements(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from _all_statements(getattr(statement, "body", ()))


class _OutputStores:
    """The stores of one stage that write to an argument. They are plain if each surely does, once, and as floats."""

    def __init__(self, stage: Stage, argument: int) -> None:
        self._argument = argument
        self._pinned: dict[Expr, Expr] = {}
        self.found: set[int] = set()  # by identity
        self.are_plain = True
        for statement in _all_statements(stage.body):
            match statement:
                case Let(var, value) if var.dtype == POINTER:
                    self._pinned[var] = value
                case Assign(register, value) if register.dtype == POINTER:
                    self.are_plain &= not any(self._origins(value))
                case Store(pointer) if any(self._origins(pointer.base)):
                    self.found.add(id(statement))
                    is_sure = all(self._origins(pointer.base))
                    self.are_plain &= is_sure and pointer.dtype == FLOAT32 and stage.rounds == 1

    def _origins(self, address: Expr) -> list[bool]:
        """Return, for each buffer in which an address may lie, whether that is the argument."""
        address = self._pinned.get(address, address)
        sources = [address.base] if isinstance(address, Address) else children(address)
        origins = [origin for source in sources if source.dtype == POINTER for origin in self._origins(source)]
        return origins or [getattr(address, "argument", None) == self._argument]


class _Watcher(TilingBuilder):
    """Copies the statements of a stage, and takes each value that is stored in the output into a range."""

    def __init__(self, stores: _OutputStores, lanes: int) -> None:
        super().__init__()
        self._stores = stores
        self._extremes = Extremes(self, lanes)

    def watched(self, stage: Stage, ranges: ItemRanges, first_item: Dim) -> Stage:
        self._copy(stage.body)
        ranges.note(self, stage.item + first_item, self._extremes)
        return replace(stage, body=self._body)

    def _copy(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Store) and id(statement) in self._stores.found:
                value = self.let(statement.value, "result")
                self._body.append(structs.replace(statement, value=value))
                self._extremes.take(only_active(value, statement.active, 0))
            elif hasattr(statement, "body"):
                inner: list[Statement] = []
                with self._inside(inner):
                    self._copy(statement.body)
                self._body.append(structs.replace(statement, body=inner))
            else:
                self._body.append(statement)
