"""Give every value a place and strides, and turn fused groups into kernels.

Convolutions and pools work in the layout chosen for them, by default channels-last, and other kernels follow their
input. Reshapes, transposes and slices are views, and the parts of a concatenation are computed in their places in it.
A copy is made only where a view or a kernel needs another order, and for parts and outputs that no
kernel can write directly.

This file places one graph. `model.py` joins the graphs of a model.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod

import numpy as np
from msgspec.structs import replace

from strop.graph.deferred import deferred
from strop.graph.fusion import Group, epilogue_of
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.kernels import Kernel, Overlay, Placement, Storage
from strop.graph.layout import blocks, strides
from strop.graph.layout.caches import CacheLayout, segment_numbers, with_room
from strop.graph.layout.sites import Layout, UniqueNames, input_conversion, kernel_name, order_for, reads_blocked
from strop.graph.layout.strides import Order
from strop.graph.narrow import narrow_dtype
from strop.graph.patterns import before_views
from strop.graph.symbols import with_own_symbols
from strop.graph.task import Operand, Task, Variant, header_type
from strop.ir.loops import axis_order
from strop.ir.sizes import Dim, greatest, indicator, nominal
from strop.ir.tensor import TensorType
from strop.ops import Concat, Elementwise, MatMul, Reshape, Transpose
from strop.ops.attention import Attention, AttentionWeights
from strop.ops.cache import LatestRows, WriteRows
from strop.ops.epilogue import EpilogueStep
from strop.ops.integer_products import IntegerConv, IntegerProduct
from strop.ops.integer_sum import CentredTotals, IntegerSum
from strop.ops.matmul import AnyMatMul
from strop.ops.movement import Movement, slice_along
from strop.ops.quantization import QuantizationParameters
from strop.ops.rotary import Rotate

_MOST_VIEW_ORIGINS = 8  # names of earlier views that a view passes on; a chain of views may be very long


@dataclass
class Shared:
    """What the placers of a model's graphs have in common."""

    is_optimised: bool
    chosen: Mapping[Node, Layout]  # the layout of some groups, by their main node
    has_open_axes: bool
    finds_ranges: bool
    finds_totals: bool
    caches: CacheLayout
    room: Dim  # the setting
    kernels: list[Kernel] = field(default_factory=list)
    names: UniqueNames = field(default_factory=UniqueNames)
    constants: dict[Constant, Placement] = field(default_factory=dict)
    segment: int = -1  # to which new kernels belong


def _view(source: Placement, op: Movement) -> Placement | None:
    found = strides.view_of(source.operand, op)
    if found is None:
        return None
    operand, offset = found
    return Placement(source.storage, operand, source.offset + offset)


def _first_rows(place: Placement, axis: int, count: Dim) -> Placement:
    shape = place.operand.shape
    return dataclasses.replace(place, operand=replace(place.operand, shape=(*shape[:axis], count, *shape[axis + 1 :])))


def _sums_channels(node: Node) -> bool:
    return isinstance(node.op, IntegerSum) and node.op.axes == (2, 3) and len(node.shape) == 4


def _with_narrow_dtype(place: Placement, searches: bool) -> Operand:
    constant = place.storage.constant
    if constant is None or not place.operand.constant:
        return place.operand
    return replace(place.operand, narrow=narrow_dtype(constant, searches))


def _dense_operand(value: Value, order: Order | None) -> Operand:
    """Return a value in that order, with no gaps. A concatenation is blocked only if its parts are whole blocks."""
    if order == "blocked" and isinstance(value, Node) and isinstance(value.op, Concat):
        is_whole = all(part.shape[1] % blocks.BLOCK == 0 for part in value.inputs)
        order = order if is_whole else strides.channels_last(len(value.shape))
    return strides.dense_operand(value.type, order)


class Placer:
    """Takes one graph's groups in the order in which they run, places their values, and collects the kernels."""

    def __init__(self, graph: Graph, shared: Shared, inputs: Sequence[Placement], results: Sequence[Placement]) -> None:
        """`inputs` are where the graph's inputs are, and `results` where its results should be written."""
        self.graph = graph
        self.shared = shared
        self.consumers = graph.consumers()
        self.is_optimised = shared.is_optimised
        planar = {node for node, layout in shared.chosen.items() if layout == "planar"}
        self.channels_last = strides.wanted_channels_last(graph, planar) if self.is_optimised else set()
        is_quantised = any(isinstance(node.op, IntegerProduct) for node in graph.nodes)
        # Float models with fixed shapes keep the variants of their stored plans.
        may_transpose_early = self.is_optimised and (shared.has_open_axes or is_quantised)
        self.last_enlargements = strides.last_enlargements(graph) if may_transpose_early else set()
        self.places: dict[Value, Placement] = dict(zip(graph.inputs, inputs))
        self.output_places = dict(zip(graph.results, results))
        for result, place in self.output_places.items():
            for node, window in shared.caches.windows.get(result, {}).items():
                self.places[node] = Placement(place.storage, *window)
                if isinstance(node.op, LatestRows):
                    self._overlay_tokens(node)
        # Memory can be given out only for the nodes of the present segment, since later sizes are not known yet.
        self.controls_before = segment_numbers(graph)
        finders = (node for node in graph.nodes if isinstance(node.op, QuantizationParameters))
        self.wants_header = (
            {before_views(node.inputs[0], Reshape | Transpose) for node in finders} if shared.finds_ranges else set()
        )
        self.headers: dict[Value, Storage] = {}  # for those of them whose own kernel has filled one
        self.reordered: dict[tuple[Value, Order], Placement] = {}  # copies, which several readers can share
        self.starts: dict[Node, list[int]] = {}  # kept, since a concatenation may have thousands of parts
        # The names of nodes that became views, for the kernels that read them.
        self.view_origins: dict[Value, tuple[str, ...]] = {}

    def add(self, group: Group) -> None:
        main = group[0]
        if isinstance(main.op, Movement):
            self._add_view(main, main.op)
        elif isinstance(main.op, Concat):
            self._add_concat(main)
        elif isinstance(main.op, QuantizationParameters) and group == (main,) and (header := self._header_for(main)):
            self.places[main] = header
        elif _sums_channels(main) and main.inputs[0] in self.headers:
            self._add_kernel_on_totals(group)
        elif isinstance(main.op, LatestRows) and self.place(main.inputs[0]).storage.overlay:
            self._add_latest_rows(main, main.op)
        else:
            self._add_kernel(group)

    def write(self, value: Value, destination: Placement, name: str) -> None:
        """Copy a value to some place, unless a kernel has written it straight there."""
        if self.place(value) != destination:
            self._copy(self.place(value), destination, name, self.view_origins.get(value, ()))

    def place(self, value: Value) -> Placement:
        if not isinstance(value, Constant):
            return self.places[value]
        if value not in self.shared.constants:
            storage = Storage("constant", value.type, constant=value)
            self.shared.constants[value] = Placement(storage, Operand.dense(value.type, constant=True))
        return self.shared.constants[value]

    def _header_for(self, parameters: Node) -> Placement | None:
        storage = self.headers.get(before_views(parameters.inputs[0], Reshape | Transpose))
        return Placement(storage, Operand.dense(parameters.type)) if storage else None

    def _is_in_one_segment(self, value: Value, later: Node) -> bool:
        return self.controls_before[value] == self.controls_before[later]

    def _allocate(self, value: Value, order: Order | None) -> Placement:
        """Place a value that a kernel will write, if possible inside a concatenation, so that joining needs no copy.

        That is the first concatenation that reads the value, which in turn may lie inside another.
        """
        nested = [value]
        while self.is_optimised and nested[-1] not in self.places and nested[-1] not in self.output_places:
            concats = [node for node in self.consumers[nested[-1]] if isinstance(node.op, Concat)]
            concats = [node for node in concats if self._is_in_one_segment(value, node)]
            if not concats or not self._can_write_into(concats[0], nested[-1], value, order):
                break
            nested.append(concats[0])
        whole = nested.pop()
        if whole not in self.places:
            self.places[whole] = self._new_placement(whole, order)
        for part in reversed(nested):
            assert isinstance(whole, Node)
            self.places[part] = self._part_of_concat(whole, whole.inputs.index(part))
            whole = part
        return self.places[value]

    def _part_of_concat(self, concat: Node, number: int) -> Placement:
        """Return where the part of that number lies in a concatenation that has its place."""
        op = concat.op
        assert isinstance(op, Concat)
        if concat not in self.starts:
            self.starts[concat] = op.starts(*(part.shape for part in concat.inputs))
        start = self.starts[concat][number]
        shape = concat.inputs[number].shape
        window = _view(self.places[concat], slice_along(shape, op.axis, start, shape[op.axis]))
        assert window is not None
        return window

    def _can_write_into(self, concat: Node, part: Value, written: Value, order: Order | None) -> bool:
        """Return whether the kernel of `written`, which is or lies in `part`, would write runs into `concat`."""
        whole = self.places[concat].operand if concat in self.places else _dense_operand(concat, order)
        if concat in self.output_places and not self.consumers[concat]:
            whole = Operand.dense(concat.type)
        if whole.block:
            own = _dense_operand(part, order)
            return bool(own.block) or (own.shape[1], own.strides[1]) == (blocks.BLOCK, 1)
        own = _dense_operand(written, order)
        return not own.block and strides.innermost(whole) == strides.innermost(own)

    def _new_placement(self, value: Value, order: Order | None) -> Placement:
        """Return the model's output if the value, or a reshape of it, is one and the layout suits; else new storage."""
        operand = _dense_operand(value, order)
        output = self.output_places.get(value)
        if output and (output.operand == operand or not self.consumers[value]):
            return output
        if self.is_optimised and not operand.block:
            operand = strides.layout_for_views(value, operand, self.consumers)
        if self.is_optimised and operand == Operand.dense(value.type):
            for reader in self.consumers[value]:
                output = self.output_places.get(reader) if isinstance(reader.op, Reshape) else None
                if output and output.operand == Operand.dense(reader.type) and self._is_in_one_segment(value, reader):
                    return Placement(output.storage, operand)
        is_concat = isinstance(value, Node) and isinstance(value.op, Concat)  # several kernels write that
        has_header = value in self.wants_header and not is_concat and value.type.size != 0
        storage = Storage("activation", value.type, has_header=has_header)
        return Placement(storage, operand, storage.first_element)

    def copy_in_order(self, value: Value, order: Order, reader: Node) -> Placement:
        """Return a copy of a value in another order. A constant is copied while compiling, others by a kernel."""
        if (value, order) not in self.reordered:
            if isinstance(value, Constant):
                assert not isinstance(order, str)
                operand = Operand.dense(value.type, order, constant=True)
                reordered = TensorType(tuple(value.shape[axis] for axis in order), value.dtype)
                constant = deferred(reordered, partial(np.transpose, axes=order), [value])
                copy = Placement(Storage("constant", value.type, constant=constant), operand)
            else:
                copy = Placement(Storage("activation", value.type), strides.dense_operand(value.type, order))
                self._copy(self.place(value), copy, reader.origins[0], self.view_origins.get(value, ()))
            self.reordered[value, order] = copy
        return self.reordered[value, order]

    def _add_view(self, node: Node, op: Movement) -> None:
        """Show a movement in its input's memory. If no strides can express it, first copy the input."""
        (source,) = node.inputs
        view = _view(self.place(source), op)
        if view is None and self.place(source).operand.block:
            unblocked = strides.channels_last(len(source.shape))
            if strides.view_of(Operand.dense(source.type, unblocked), op):
                view = _view(self.copy_in_order(source, unblocked, node), op)
        if view is None:  # a reshape of axes that are not neighbours in memory
            order = strides.channels_last(len(node.shape)) if node in self.channels_last else None
            wanted = strides.layout_before_views([node], Operand.dense(node.type, order)) or Operand.dense(source.type)
            view = _view(self.copy_in_order(source, axis_order(wanted.strides), node), op)
        assert view is not None
        self.places[node] = view
        self.view_origins[node] = (*self.view_origins.get(source, ())[-_MOST_VIEW_ORIGINS:], *node.origins)

    def _add_concat(self, node: Node) -> None:
        if node not in self.places:
            self._allocate(node, self._order_of_inputs(node, [self.place(part) for part in node.inputs]))
        self.view_origins[node] = node.origins
        for number, part in enumerate(node.inputs):
            window = self._part_of_concat(node, number)
            source = self.place(part)
            if source == window:
                continue
            if number == 0 and node in self.shared.caches.appends:
                assert isinstance(node.op, Concat)
                axis = node.op.axis
                copied = greatest(part.shape[axis] - self.shared.room, 0)  # none, if the caller gives room for all
                source = _first_rows(source, axis, copied)
                window = _first_rows(window, axis, copied)
            nodes = (*self.view_origins.get(part, ()), *node.origins)
            self._copy(source, window, node.origins[0], nodes)

    def _overlay_tokens(self, present: Node) -> None:
        """Place the tokens that a window-sized cache is cut from: in that cache, in the runs in which it keeps all."""
        tokens = present.inputs[0]
        keeps_all = indicator(tokens.shape[2] <= present.shape[2])  # it never has more rows
        overlay = Overlay(self.places[present].storage.number, keeps_all)
        storage = Storage("activation", tokens.type, overlay=overlay)
        self.places[tokens] = Placement(storage, with_room(tokens.type, 2, self.shared.room))

    def _add_latest_rows(self, node: Node, op: LatestRows) -> None:
        """Copy only in the runs in which the tokens do not lie in the cache already."""
        inputs = [self.place(value) for value in node.inputs]
        overlay = inputs[0].storage.overlay
        assert overlay
        rows = greatest(op.rows * (1 - overlay.is_there), 0)
        task = Task(LatestRows(rows, op.window, missing=0), tuple(value.type for value in node.inputs))
        self._append_kernel(kernel_name(node), node.origins, task, inputs, _first_rows(self.places[node], 2, rows), ())

    def _order_of_inputs(self, node: Node, inputs: Sequence[Placement]) -> Order | None:
        """Return the order of the largest computed input, preferring one that is not row-major."""
        operands = [place.operand for place in inputs]
        alike = [x for x in operands if len(x.shape) == len(node.shape) and not x.constant]
        if not alike or isinstance(node.op, AnyMatMul | Attention | AttentionWeights) or not self.is_optimised:
            return None
        leader = max(alike, key=lambda x: (nominal(x.type.size), x != Operand.dense(x.type)))
        if leader.block:
            return "blocked"
        order = axis_order(leader.strides)
        moving = [axis for axis in order if leader.strides[axis]]
        return None if moving == sorted(moving) else order

    def _kernel_inputs(self, main: Node, values: Sequence[Value], layout: Layout | None) -> list[Placement]:
        """Return where a kernel reads each value: in its own place, or in a copy whose layout the kernel can read."""
        inputs = [self.place(value) for value in values]
        if layout and main.op.prefers_channels_last:
            wanted = input_conversion(main.op, inputs[0].operand, layout)
            if wanted:
                inputs[0] = self.copy_in_order(values[0], wanted, main)
        if main in self.last_enlargements and not strides.is_planar(inputs[0].operand):
            inputs[0] = self.copy_in_order(values[0], tuple(range(len(main.shape))), main)
        for number, value in enumerate(values):
            operand = inputs[number].operand
            if operand.block and not reads_blocked(main, number, operand):
                inputs[number] = self.copy_in_order(value, strides.channels_last(len(value.shape)), main)
        if isinstance(main.op, Attention):  # its vectors run along the queries, so they should be innermost in a mask
            for number, mask in enumerate(main.inputs[3:], start=3):
                query_stride, key_stride = (0, 0, *inputs[number].operand.strides)[-2:]
                if nominal(query_stride) > 1 and key_stride:
                    inputs[number] = self.copy_in_order(mask, Transpose.of_matrices(len(mask.shape)).order, main)
        if isinstance(main.op, Rotate):  # its vectors run along the features
            for number, table in enumerate(main.inputs[1:], start=1):
                if inputs[number].operand.strides[-1] not in (0, 1):
                    inputs[number] = self.copy_in_order(table, tuple(range(len(table.shape))), main)
        return inputs

    def _add_kernel(self, group: Group) -> None:
        main = group[0]
        values, steps = epilogue_of(group)
        layout = self.shared.chosen.get(main)
        if layout is None and main.op.prefers_channels_last and self.is_optimised:
            layout = "channels_last"
        inputs = self._kernel_inputs(main, values, layout)
        order: Order | None
        if layout:
            order = order_for(main.op, main.type, layout)
        else:
            order = self._order_of_inputs(main, inputs[: len(main.inputs)])
        if layout == "channels_last" and self._finds_totals(group):
            self.wants_header.add(group[-1])
        op = main.op
        if isinstance(op, WriteRows) and main in self.shared.caches.appends:
            op = dataclasses.replace(op, room=self.shared.room)
        task = Task(op, tuple(value.type for value in main.inputs))
        self._add_writer(group, values, task, inputs, order, steps)

    def _add_writer(
        self,
        group: Group,
        values: Sequence[Value],
        task: Task,
        inputs: Sequence[Placement],
        order: Order | None,
        steps: tuple[EpilogueStep, ...],
    ) -> None:
        """Place a group's result, and add the kernel that writes it."""
        output = self._allocate(group[-1], order)
        if output.storage.has_header:
            self.headers[group[-1]] = output.storage
            output = Placement(output.storage, replace(output.operand, header=True), output.offset)
        nodes = [name for node in group for name in node.origins]
        nodes += [name for value in values for name in self.view_origins.get(value, ())]
        self._append_kernel(kernel_name(group[0]), nodes, task, inputs, output, steps)

    def _finds_totals(self, group: Group) -> bool:
        """Whether it is a depthwise convolution of bytes, and another node sums each channel of its result."""
        main, result = group[0], group[-1]
        if not self.shared.finds_totals or not isinstance(main.op, IntegerConv):
            return False
        is_depthwise = main.op.groups == main.inputs[0].shape[1] == main.shape[1]
        is_bytes = result.dtype.is_integer and Operand.dense(result.type).can_have_header
        return is_depthwise and is_bytes and any(map(_sums_channels, self.consumers[result]))

    def _add_kernel_on_totals(self, group: Group) -> None:
        """Finish an `IntegerSum` from the totals in its input's header."""
        main = group[0]
        assert isinstance(main.op, IntegerSum)
        (x, *values), steps = epilogue_of(group)
        totals = Placement(self.headers[x], Operand.dense(header_type(x.type)))
        inputs = [totals, *self._kernel_inputs(main, (x, *values), None)[1:]]
        op = CentredTotals(prod(x.shape[2:]), main.op.is_mean)
        task = Task(op, (totals.operand.type, values[0].type))
        self._add_writer(group, values, task, inputs, self._order_of_inputs(main, [self.place(x)]), steps)

    def _copy(self, source: Placement, destination: Placement, name: str, nodes: Sequence[str]) -> None:
        task = Task(Elementwise("identity"), (TensorType(source.operand.shape, source.operand.dtype),))
        self._append_kernel(f"{name}:copy", nodes, task, [source], destination, ())

    def _append_kernel(
        self,
        name: str,
        nodes: Sequence[str],
        task: Task,
        inputs: Sequence[Placement],
        output: Placement,
        steps: tuple[EpilogueStep, ...],
    ) -> None:
        if output.operand.type.size == 0:
            return
        unique = self.shared.names.unique(name)
        operands = [place.operand for place in inputs]
        if isinstance(task.op, MatMul) and self.is_optimised:
            operands[1] = _with_narrow_dtype(inputs[1], searches=self.shared.has_open_axes)
        variant = Variant(task, tuple(operands), output.operand, steps)
        variant, symbols = with_own_symbols(variant, (place.storage.type for place in (*inputs, output)))
        origins = tuple(dict.fromkeys(nodes))
        self.shared.kernels.append(
            Kernel(unique, origins, variant, tuple(inputs), output, symbols, self.shared.segment)
        )
