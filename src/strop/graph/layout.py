"""Give every value a place and strides, and turn fused groups into kernels.

Convolutions and pools write channels-last, and elementwise kernels follow their input. Reshapes,
transposes and slices are views, and the parts of a concatenation are computed in their places in it.
A copy is made only where a view or a kernel needs another order, and for parts and outputs that no
kernel can write directly.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from strop.graph import strides
from strop.graph.fusion import Group
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.kernels import Kernel, KernelGraph, Placement, Storage
from strop.graph.steps import as_steps
from strop.graph.task import Operand, Task, Variant
from strop.ir.loops import axis_order
from strop.ir.tensor import Shape, TensorType
from strop.ops import Concat, Elementwise, MatMul, Slice, Transpose
from strop.ops.attention import Attention
from strop.ops.indexing import AnyOutside
from strop.ops.movement import Movement
from strop.ops.steps import Step


def lay_out(graph: Graph, groups: Sequence[Group], is_optimised: bool = True) -> KernelGraph:
    """If not optimised, every kernel writes a row-major tensor of its own."""
    layout = _Layout(graph, is_optimised)
    for group in groups:
        layout.add(group)
    layout.copy_outputs()
    inputs = {value.name: value.type for value in graph.inputs}
    outputs = {name: value.type for name, value in graph.outputs.items()}
    return KernelGraph(inputs, outputs, tuple(layout.kernels), tuple(graph.checks))


def _view(source: Placement, op: Movement) -> Placement | None:
    found = strides.viewed(source.operand, op)
    return found and Placement(source.storage, found[0], source.offset + found[1])


class _Layout:
    def __init__(self, graph: Graph, is_optimised: bool) -> None:
        self.graph, self.consumers, self.is_optimised = graph, graph.consumers(), is_optimised
        self.channels_last = strides.bound_for_channels_last(graph) if is_optimised else set()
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
        self.starts: dict[Node, list[int]] = {}  # kept, since a concatenation may have thousands of parts
        self.viewed_through: dict[Value, tuple[str, ...]] = {}  # nodes that have no kernel of their own

    def add(self, group: Group) -> None:
        main = group[0]
        if isinstance(main.op, Movement):
            self._add_view(main, main.op)
        elif isinstance(main.op, Concat):
            self._add_concat(main)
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
        """In the first concatenation that the value is part of, which in turn may be part of another."""
        nested = [value]
        while self.is_optimised and nested[-1] not in self.places and nested[-1] not in self.output_places:
            concats = [node for node in self.consumers[nested[-1]] if isinstance(node.op, Concat)]
            if not concats or not self._suits(concats[0], value, order):
                break
            nested.append(concats[0])
        if (whole := nested.pop()) not in self.places:
            self.places[whole] = self._new_place(whole, order)
        for part in reversed(nested):
            assert isinstance(whole, Node)
            self.places[part], whole = self._window(whole, whole.inputs.index(part)), part
        return self.places[value]

    def _window(self, concat: Node, number: int) -> Placement:
        """Where a part of a concatenation lies."""
        op = concat.op
        assert isinstance(op, Concat)
        if concat not in self.starts:
            self.starts[concat] = op.starts(*(part.shape for part in concat.inputs))
        start, shape = self.starts[concat][number], concat.inputs[number].shape
        corner = tuple(start * (axis == op.axis) for axis in range(len(shape)))
        window = _view(self.places[concat], Slice(corner, (1,) * len(shape), shape))
        assert window is not None
        return window

    def _suits(self, concat: Node, part: Value, order: Shape | None) -> bool:
        """Whether the kernel of a part would still write runs of elements, if it wrote into the whole."""
        own = Operand.dense(part.type, order)
        whole = self.places[concat].operand if concat in self.places else None
        if concat in self.output_places and not self.consumers[concat]:
            whole = Operand.dense(concat.type)
        return strides.innermost(whole or Operand.dense(concat.type, order)) == strides.innermost(own)

    def _new_place(self, value: Value, order: Shape | None) -> Placement:
        operand = Operand.dense(value.type, order)
        output = self.output_places.get(value)
        if output and (output.operand == operand or not self.consumers[value]):
            return output
        if self.is_optimised:
            operand = strides.suited_to_views(value, operand, self.consumers)
        return Placement(Storage("activation", value.type), operand)

    def _reorder(self, value: Value, order: Shape, reader: Node) -> Placement:
        if (value, order) not in self.reordered:
            operand = Operand.dense(value.type, order, constant=isinstance(value, Constant))
            if isinstance(value, Constant):
                copy = Placement(Storage("constant", value.type, array=value.array.transpose(order).copy()), operand)
            else:
                copy = Placement(Storage("activation", value.type), operand)
                self._copy(self._place(value), copy, reader.origins[0], self.viewed_through.get(value, ()))
            self.reordered[value, order] = copy
        return self.reordered[value, order]

    def _add_view(self, node: Node, op: Movement) -> None:
        (source,) = node.inputs
        view = _view(self._place(source), op)
        if view is None:  # a reshape of axes that are not neighbours in memory
            order = strides.channels_last(len(node.shape)) if node in self.channels_last else None
            wanted = strides.before([node], Operand.dense(node.type, order)) or Operand.dense(source.type)
            view = _view(self._reorder(source, axis_order(wanted.strides), node), op)
        assert view is not None
        self.places[node] = view
        self.viewed_through[node] = (*self.viewed_through.get(source, ())[-8:], *node.origins)

    def _add_concat(self, node: Node) -> None:
        if node not in self.places:
            self._allocate(node, self._inherited_order(node))
        self.viewed_through[node] = node.origins
        for number, part in enumerate(node.inputs):
            if self._place(part) != (window := self._window(node, number)):
                nodes = (*self.viewed_through.get(part, ()), *node.origins)
                self._copy(self._place(part), window, node.origins[0], nodes)

    def _inherited_order(self, node: Node) -> Shape | None:
        """The layout of the largest computed input, preferring one that is not row-major."""
        operands = [self._place(value).operand for value in node.inputs]
        alike = [x for x in operands if len(x.shape) == len(node.shape) and not x.constant]
        if not alike or isinstance(node.op, MatMul | Attention) or not self.is_optimised:
            return None
        leader = max(alike, key=lambda x: (x.type.size, x != Operand.dense(x.type)))
        order = axis_order(leader.strides)
        moving = [axis for axis in order if leader.strides[axis]]
        return None if moving == sorted(moving) else order

    def _add_kernel(self, group: Group) -> None:
        main = group[0]
        values, steps = as_steps(group)
        inputs = [self._place(value) for value in values]
        order = self._inherited_order(main)
        if main.op.prefers_channels_last and self.is_optimised:
            order = strides.channels_last(len(main.shape))
            x = inputs[0].operand
            if x.strides[1] != 1 and x.shape[1] > 1 and not strides.reads_any_layout(main.op, x.shape):
                inputs[0] = self._reorder(values[0], order, main)
        if isinstance(main.op, Attention):  # its vectors run along the queries
            for number, mask in list(enumerate(main.inputs))[3:]:
                rank, (down, across) = len(mask.shape), (0, 0, *inputs[number].operand.strides)[-2:]
                if down > 1 and across:
                    inputs[number] = self._reorder(mask, Transpose.of_matrices(rank).order, main)
        output = self._allocate(group[-1], order)
        nodes = [name for node in group for name in node.origins]
        nodes += [name for value in values for name in self.viewed_through.get(value, ())]
        task = Task(main.op, tuple(value.type for value in main.inputs))
        name = main.origins[0] + ":check" * isinstance(main.op, AnyOutside)
        self._emit(name, nodes, task, inputs, output, steps)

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
