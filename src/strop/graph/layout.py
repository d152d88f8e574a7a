"""Give every value a place and strides, and turn fused groups into kernels.

Convolutions and pools write channels-last, and elementwise kernels follow their input. Reshapes,
transposes and slices are views. A copy is made only where a view or a kernel needs another order,
for the parts of a concatenation, and for outputs that no kernel can write directly.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from strop.graph.fusion import Group
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.kernels import Kernel, KernelGraph, Placement, Storage
from strop.graph.task import Argument, Operand, Result, Scalar, Step, Task, Variant
from strop.ir.loops import axis_order
from strop.ir.tensor import Shape, TensorType
from strop.ops import Concat, Conv, Elementwise, MatMul, Op, Slice
from strop.ops.movement import Movement

_FEW_CHANNELS = 8  # below this, a convolution reads any layout as fast as a converted one


def lay_out(graph: Graph, groups: Sequence[Group]) -> KernelGraph:
    layout = _Layout(graph)
    for group in groups:
        layout.add(group)
    layout.copy_outputs()
    inputs = {value.name: value.type for value in graph.inputs}
    outputs = {name: value.type for name, value in graph.outputs.items()}
    return KernelGraph(inputs, outputs, tuple(layout.kernels), tuple(graph.checks))


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def reads_any_layout(op: Op, shape: Shape) -> bool:
    return isinstance(op, Conv) and op.groups == 1 and shape[1] < _FEW_CHANNELS


def _view(source: Placement, op: Movement) -> Placement | None:
    shape = op.output_shape(source.operand.shape)
    found = op.as_view(source.operand.shape, source.operand.strides) if all(shape) else ((0,) * len(shape), 0)
    if found is None:
        return None
    operand = replace(source.operand, shape=shape, strides=found[0])
    return Placement(source.storage, operand, source.offset + found[1])


class _Layout:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.consumers = graph, graph.consumers()
        self.kernels: list[Kernel] = []
        self.names: Counter[str] = Counter()
        self.places: dict[Value, Placement] = {
            value: Placement(Storage("input", value.type, number), Operand.dense(value.type))
            for number, value in enumerate(graph.inputs)
        }
        self.outputs = [
            (value, Placement(Storage("output", value.type, number), Operand.dense(value.type)))
            for number, value in enumerate(graph.results)
        ]
        self.output_places = dict(self.outputs)
        self.reordered: dict[tuple[Value, Shape], Placement] = {}
        self.viewed_through: dict[Value, tuple[str, ...]] = {}  # nodes that have no kernel of their own

    def add(self, group: Group) -> None:
        main = group[0]
        if isinstance(main.op, Movement):
            self._add_view(main, main.op)
        elif isinstance(main.op, Concat):
            self._add_concat(main, main.op)
        else:
            self._add_kernel(group)

    def copy_outputs(self) -> None:
        for name, (value, place) in zip([*self.graph.outputs, *["check"] * len(self.graph.checks)], self.outputs):
            if self._place(value) is not place:
                self._copy(self._place(value), place, name, self.viewed_through.get(value, ()))

    def _place(self, value: Value) -> Placement:
        if isinstance(value, Constant) and value not in self.places:
            storage = Storage("constant", value.type, array=np.asarray(value.array, order="C"))
            self.places[value] = Placement(storage, Operand.dense(value.type, constant=True))
        return self.places[value]

    def _allocate(self, value: Value, order: Shape | None) -> Placement:
        operand = Operand.dense(value.type, order)
        output = self.output_places.get(value)
        if output and (output.operand == operand or not self.consumers[value]):
            return output
        return Placement(Storage("activation", value.type), operand)

    def _reorder(self, value: Value, order: Shape, reader: Node) -> Placement:
        if (value, order) not in self.reordered:
            copy = Placement(Storage("activation", value.type), Operand.dense(value.type, order))
            self._copy(self._place(value), copy, reader.origins[0], self.viewed_through.get(value, ()))
            self.reordered[value, order] = copy
        return self.reordered[value, order]

    def _add_view(self, node: Node, op: Movement) -> None:
        (source,) = node.inputs
        row_major = tuple(range(len(source.shape)))
        view = _view(self._place(source), op) or _view(self._reorder(source, row_major, node), op)
        assert view is not None, "every movement is a view of a row-major tensor"
        self.places[node] = view
        self.viewed_through[node] = (*self.viewed_through.get(source, ())[-8:], *node.origins)

    def _add_concat(self, node: Node, op: Concat) -> None:
        whole = self.places[node] = self._allocate(node, self._inherited_order(node))
        rank = len(node.shape)
        for part, start in zip(node.inputs, op.starts(*(part.shape for part in node.inputs))):
            starts = tuple(start if axis == op.axis else 0 for axis in range(rank))
            window = _view(whole, Slice(starts, (1,) * rank, part.shape))
            assert window is not None
            nodes = (*self.viewed_through.get(part, ()), *node.origins)
            self._copy(self._place(part), window, node.origins[0], nodes)

    def _inherited_order(self, node: Node) -> Shape | None:
        """The layout of the largest computed input, preferring one that is not row-major."""
        operands = [self._place(value).operand for value in node.inputs]
        alike = [x for x in operands if len(x.shape) == len(node.shape) and not x.constant]
        if not alike or isinstance(node.op, MatMul):
            return None
        leader = max(alike, key=lambda x: (x.type.size, x != Operand.dense(x.type)))
        order = axis_order(leader.strides)
        moving = [axis for axis in order if leader.strides[axis]]
        return None if moving == sorted(moving) else order

    def _add_kernel(self, group: Group) -> None:
        main = group[0]
        values, steps = _steps(group)
        inputs = [self._place(value) for value in values]
        order = self._inherited_order(main)
        if main.op.prefers_channels_last:
            order = channels_last(len(main.shape))
            x = inputs[0].operand
            if x.strides[1] != 1 and x.shape[1] > 1 and not reads_any_layout(main.op, x.shape):
                inputs[0] = self._reorder(values[0], order, main)
        self.places[group[-1]] = self._allocate(group[-1], order)
        nodes = [name for node in group for name in node.origins]
        nodes += [name for value in values for name in self.viewed_through.get(value, ())]
        task = Task(main.op, tuple(value.type for value in main.inputs))
        self._emit(main.origins[0], nodes, task, inputs, self.places[group[-1]], steps)

    def _copy(self, source: Placement, destination: Placement, name: str, nodes: Sequence[str]) -> None:
        task = Task(Elementwise("identity"), (TensorType(source.operand.shape, source.operand.dtype),))
        self._emit(f"{name}:copy", nodes, task, [source], destination, ())

    def _emit(
        self,
        name: str,
        nodes: Sequence[str],
        task: Task,
        inputs: Sequence[Placement],
        output: Placement,
        steps: tuple[Step, ...],
    ) -> None:
        if output.operand.type.size == 0:
            return
        unique = name
        while self.names[unique]:
            self.names[name] += 1
            unique = f"{name}#{self.names[name]}"
        self.names[unique] += 1
        variant = Variant(task, tuple(place.operand for place in inputs), output.operand, steps)
        self.kernels.append(Kernel(unique, tuple(dict.fromkeys(nodes)), variant, tuple(inputs), output))


def _is_literal(value: Constant) -> bool:
    """JSON has no NaN or infinity, and variants that differed only in the sign of a zero would be equal."""
    if value.type.size != 1:
        return False
    number = value.array.item()
    return math.isfinite(number) and (number != 0 or math.copysign(1, number) > 0)


def _steps(group: Group) -> tuple[list[Value], tuple[Step, ...]]:
    """All the values that a group reads, and its fused nodes as steps."""
    values = list(group[0].inputs)
    refs: dict[Value, Result | Argument | Scalar] = {node: Result(number) for number, node in enumerate(group)}

    def refer(value: Value) -> Result | Argument | Scalar:
        if value not in refs:
            if isinstance(value, Constant) and _is_literal(value):
                refs[value] = Scalar(value.array.item() * 1, value.dtype)  # a bool is stored as 0 or 1
            else:
                refs[value] = Argument(len(values))
                values.append(value)
        return refs[value]

    steps = []
    for node in group[1:]:
        assert isinstance(node.op, Elementwise)
        steps.append(Step(node.op.function, tuple(map(refer, node.inputs))))
    return values, tuple(steps)
