"""Lay a whole model out: its graph, the sub-graphs of its branches and loops, and the flow that joins them."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from itertools import count

from msgspec.structs import replace

from strop.graph.flow import (
    BranchStep,
    CarriedTensor,
    DrawStep,
    Flow,
    LoopStep,
    MergedTensor,
    ReadStep,
    Segment,
    StackedTensor,
    StackPart,
    Step,
)
from strop.graph.fusion import Group
from strop.graph.graph import Graph, Node, Value
from strop.graph.kernels import KernelGraph, Placement, Storage
from strop.graph.layout import strides
from strop.graph.layout.caches import CacheLayout, with_room
from strop.graph.layout.placement import Placer, Shared
from strop.graph.layout.sites import Layout, sites
from strop.graph.open_sizes import Requirement
from strop.graph.subgraphs import Branch, Repeat, operands_by_body
from strop.graph.task import Operand
from strop.ir.loops import axis_order
from strop.ir.tensor import TensorType
from strop.ops import Concat
from strop.ops.control import Control, Draw, ReadSizes, Result


def lay_out(
    graph: Graph,
    groups: Sequence[Group],
    is_optimised: bool = True,
    layouts: Mapping[str, Layout] = {},
    finds_ranges: bool = False,
    finds_totals: bool = False,
    caches: CacheLayout | None = None,
    afterwards: Graph | None = None,
) -> KernelGraph:
    """Return the kernels for a model's groups, with a place in memory for every value.

    `layouts` goes by the names of `sites`. If not optimised, every kernel writes a row-major tensor of its own.
    With `finds_ranges`, the kernel that writes a tensor also finds the parameters for its dynamic quantisation.
    With `finds_totals`, a depthwise convolution of bytes also sums each channel, if their mean is taken.

    `afterwards` runs last. It takes the model's inputs and then its outputs, and its own outputs replace those of the
    same names. It may have more symbols, and its groups are among `groups`.
    """
    chosen = {group[0]: layouts[name] for name, group in sites(groups).items() if name in layouts}
    caches = caches or CacheLayout()
    room = graph.sizes.setting("room")
    shared = Shared(
        is_optimised, chosen if is_optimised else {}, bool(graph.sizes.axes), finds_ranges, finds_totals, caches, room
    )
    model = _Model(graph, groups, shared)
    inputs = [model.buffer(Storage("input", value.type, number)) for number, value in enumerate(graph.inputs)]
    outputs = [model.buffer(Storage("output", x.type, number)) for number, x in enumerate(graph.outputs.values())]
    known = set(range(len(graph.sizes.axes)))
    flow, _ = model.place_graph(graph, inputs, outputs, graph.sizes.later, known)
    if afterwards:
        by_name = dict(zip(graph.outputs, outputs))
        replaced = [by_name[name] for name in afterwards.outputs]
        flow += model.place_graph(afterwards, [*inputs, *outputs], replaced, (), known)[0]
    return KernelGraph(
        inputs={value.name: value.type for value in graph.inputs},
        outputs={name: value.type for name, value in graph.outputs.items()},
        kernels=tuple(model.shared.kernels),
        checks=tuple(model.checks),
        sizes=(afterwards or graph).sizes,
        flow=flow,
        held=tuple(model.held),
        variables=next(model.variable_numbers),
        caches=tuple(caches.caches),
    )


def _whole(storage: Storage) -> Placement:
    return Placement(storage, Operand.dense(storage.type))


def _is_row_major(place: Placement) -> bool:
    operand = place.operand
    return not operand.block and operand.strides == Operand.dense(operand.type).strides


class _Model:
    def __init__(self, graph: Graph, groups: Sequence[Group], shared: Shared) -> None:
        self.shared = shared
        self.checks: list[str] = []
        self.held: list[Placement] = []
        self._output_count = len(graph.outputs)
        self._groups = {group[-1]: group for group in groups}
        self.variable_numbers = count()
        self._variables: list[Storage] = []
        inputs = {value.name: number for number, value in enumerate(graph.inputs)}
        outputs = {name: number for number, name in enumerate(graph.outputs)}
        self._cache_axes = {("input", inputs[cache.past]): cache.axis for cache in shared.caches.caches}
        self._cache_axes |= {("output", outputs[cache.present]): cache.axis for cache in shared.caches.caches}

    def buffer(self, storage: Storage) -> Placement:
        """Return the place of an input or an output of the model."""
        axis = self._cache_axes.get((storage.role, storage.number))
        return _whole(storage) if axis is None else Placement(storage, with_room(storage.type, axis, self.shared.room))

    def place_graph(
        self,
        graph: Graph,
        inputs: Sequence[Placement],
        destinations: Sequence[Placement | None],
        requirements: Sequence[Requirement],
        known: set[int],
    ) -> tuple[Flow, Placer]:
        """Place a graph's kernels, and write each output that has a destination there. The others may lie anywhere.

        `known` are the symbols that have their values when the graph starts.
        """
        outputs = list(graph.outputs.values())
        preferred = [place or _whole(Storage("activation", x.type)) for place, x in zip(destinations, outputs)]
        checks = [self._new_check(message, value) for message, value in graph.checks.items()]
        placer = Placer(graph, self.shared, inputs, [*preferred, *checks])
        waiting = list(requirements)
        known = set(known)

        def next_segment() -> Segment:
            ready = [requirement for requirement in waiting if requirement.symbols <= known]
            waiting[:] = [requirement for requirement in waiting if not requirement.symbols <= known]
            self.shared.segment += 1
            return Segment(self.shared.segment, tuple(ready))

        steps: list[Step] = [next_segment()]
        for node in graph.nodes:
            if isinstance(node.op, Control):
                steps.append(self._step(placer, node, known))
                steps.append(next_segment())
            elif node in self._groups and node.op.is_task:
                placer.add(self._groups[node])
        assert not waiting, "a requirement has a symbol that nothing decides"

        names = [*graph.outputs, *["check"] * len(checks)]
        for name, value, place in zip(names, graph.results, [*destinations, *checks]):
            if place:
                placer.write(value, place, name)
        return tuple(steps), placer

    def _new_check(self, message: str, value: Value) -> Placement:
        self.checks.append(message)
        return _whole(Storage("output", value.type, self._output_count + len(self.checks) - 1))

    def _new_variable(self, type: TensorType, number: int | None = None) -> Placement:
        storage = Storage("variable", type, next(self.variable_numbers) if number is None else number)
        self._variables.append(storage)
        return _whole(storage)

    def _hold(self, placer: Placer, value: Value, name: str, unsafe: Container[Storage] = ()) -> int:
        """Return the number of a value among the held tensors. It is copied if it is not dense, or lies in `unsafe`."""
        place = placer.place(value)
        if not _is_row_major(place) or place.storage in unsafe:
            place = _whole(Storage("activation", value.type))
            placer.write(value, place, name)
        self.held.append(place)
        return len(self.held) - 1

    def _step(self, placer: Placer, node: Node, known: set[int]) -> Step:
        """Return the step for a `Control` node. Give its results their places, and add its symbols to `known`."""
        op = node.op
        if isinstance(op, ReadSizes):
            (source,) = node.inputs
            known.update(op.symbols)
            return ReadStep(op.symbols, self._hold(placer, source, node.origins[0]), source.dtype)
        if isinstance(op, Draw):
            known.update(op.symbols)
            return DrawStep(op.symbols, op.seed)
        results = {reader.op.number: reader for reader in placer.consumers[node] if isinstance(reader.op, Result)}
        if isinstance(op, Branch):
            return self._branch_step(placer, node, op, results, known)
        assert isinstance(op, Repeat)
        return self._loop_step(placer, node, op, results, known)

    def _branch_step(
        self, placer: Placer, node: Node, op: Branch, results: Mapping[int, Node], known: set[int]
    ) -> BranchStep:
        # A result that is an output of the model is written there by each branch. The others stay where they are.
        wanted = {number: placer.output_places.get(result) for number, result in results.items()}
        direct = {number: place for number, place in wanted.items() if place and place.storage.role == "output"}
        passed = [number for number in results if number not in direct]
        bodies = [(graph, _inputs_of(placer, node, graph, operands)) for graph, operands in operands_by_body(node)]

        flows = []
        held = []
        for graph, inputs in bodies:
            outputs = list(graph.outputs.items())
            destinations = [
                self._output_as(direct[number], x.type) if number in direct else None
                for number, (_, x) in enumerate(outputs)
            ]
            flow, inner = self.place_graph(graph, inputs, destinations, graph.sizes.all_requirements, known)
            flows.append(flow)
            held.append([self._hold(inner, outputs[number][1], outputs[number][0]) for number in passed])

        tensors = []
        for number, by_branch in zip(passed, zip(*held)):
            place = placer.places[results[number]] = self._new_variable(results[number].type)
            tensors.append(MergedTensor(place.storage.number, by_branch))
        placer.places.update({results[number]: place for number, place in direct.items()})
        known.update(size.symbol for size in op.sizes)
        return BranchStep(op.condition, (flows[0], flows[1]), op.sizes, tuple(tensors))

    def _output_as(self, output: Placement, type: TensorType) -> Placement:
        """Return an output's place as a branch sees it, which may have other formulas for its sizes."""
        return output if type == output.storage.type else self.buffer(Storage("output", type, output.storage.number))

    def _loop_step(
        self, placer: Placer, node: Node, op: Repeat, results: Mapping[int, Node], known: set[int]
    ) -> LoopStep:
        ((graph, operands),) = operands_by_body(node)
        first_variable = len(self._variables)
        first_check = len(self.checks)
        firsts = [self._hold(placer, operands[position], node.origins[0]) for position in op.carried]
        inputs = [
            self._new_variable(value.type) if position in op.carried else _input_of(placer, node, value, operand)
            for position, (value, operand) in enumerate(zip(graph.inputs, operands))
        ]
        inside = {*known, op.turn, *(size.symbol for size in op.sizes)}
        grown = _grown_values(graph, op)
        body = _with_parts_as_outputs(graph, grown)
        flow, inner = self.place_graph(body, inputs, [None] * len(body.outputs), graph.sizes.all_requirements, inside)

        def stack_parts(name: str, parts: Sequence[Value]) -> tuple[StackPart, ...]:
            return tuple(StackPart(self._hold(inner, part, name), part.type.nbytes) for part in parts)

        # A turn's memory lasts through the next turn only. A variable of this loop may point to that of an earlier one.
        unsafe = set(self._variables[first_variable:])
        carried = []
        stacked = []
        for number, (name, value) in enumerate(graph.outputs.items()):
            if number < len(op.carried):
                variable = inputs[op.carried[number]].storage.number
                if name in grown:
                    first = StackPart(firsts[number], operands[op.carried[number]].type.nbytes)
                    stacked.append(StackedTensor(variable, stack_parts(name, grown[name].inputs[1:]), first))
                else:
                    carried.append(CarriedTensor(variable, firsts[number], self._hold(inner, value, name, unsafe)))
            elif number in results:
                variable = next(self.variable_numbers)
                stacked.append(StackedTensor(variable, stack_parts(name, [value])))
            if number in results:
                placer.places[results[number]] = self._new_variable(results[number].type, variable)

        known.update([op.turns, *(size.last for size in op.sizes)])
        checks = range(first_check, len(self.checks))
        return LoopStep(op.limit, op.goes_on, op.turn, op.turns, op.sizes, flow, tuple(carried), tuple(stacked), checks)


def _grown_values(body: Graph, op: Repeat) -> dict[str, Node]:
    """Return the carried outputs that only add to the end of their input's memory, as `concat(tokens, token)` does.

    These grow in place. Joining them anew in each turn would take time in proportion to the square of the turns.
    """
    consumers = body.consumers()
    grown = {}
    for position, (name, value) in zip(op.carried, body.outputs.items()):
        if isinstance(value, Node) and isinstance(value.op, Concat) and value.inputs[0] is body.inputs[position]:
            is_at_end = all(size == 1 for size in value.shape[: value.op.axis])
            if is_at_end and not consumers[value] and body.results.count(value) == 1:
                grown[name] = value
    return grown


def _with_parts_as_outputs(body: Graph, grown: Mapping[str, Node]) -> Graph:
    """Return a loop's body that gives what it adds to the grown values, and does not join them."""
    outputs = {name: value for name, value in body.outputs.items() if name not in grown}
    for name, concat in grown.items():
        outputs.update({f"{name}:part{number}": part for number, part in enumerate(concat.inputs[1:])})
    return dataclasses.replace(body, outputs=outputs).without_dead_nodes()


def _inputs_of(placer: Placer, owner: Node, subgraph: Graph, operands: Sequence[Value]) -> list[Placement]:
    return [_input_of(placer, owner, value, operand) for value, operand in zip(subgraph.inputs, operands)]


def _input_of(placer: Placer, owner: Node, input: Value, operand: Value) -> Placement:
    """Return an outer value's place as that of a sub-graph's input, which may have simpler formulas for its sizes."""
    place = placer.place(operand)
    if input.shape == operand.shape:
        return place
    if place.operand.block:
        place = placer.copy_in_order(operand, strides.channels_last(len(operand.shape)), owner)
    old = place.operand
    order = axis_order(old.strides)
    if old == Operand.dense(old.type, order):
        return Placement(place.storage, Operand.dense(input.type, order), place.offset)
    moving = tuple(0 if size == 1 else stride for size, stride in zip(input.shape, old.strides))
    return Placement(place.storage, replace(old, shape=input.shape, strides=moving), place.offset)
