"""Group each node with its epilogue: the elementwise nodes after it that can work on its values in registers.

conv -> add(bias) -> add(skip) -> relu      one group
conv -> sigmoid -> mul(conv's value)        one group: no value but the last is read outside it
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import TypeAlias

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.magnitudes import fits_int32
from strop.graph.patterns import function_of
from strop.graph.subgraphs import WithBodies
from strop.ops import Concat, Elementwise
from strop.ops.epilogue import Argument, EpilogueStep, Scalar, StepResult
from strop.ops.movement import Movement
from strop.ops.procedure import Procedure

Group: TypeAlias = tuple[Node, ...]  # the main node first; only the last one's value is stored

_WITH_SCALES = frozenset({"quantize", "dequantize", "round_to", "look_up"})
_LONGEST_GROUP = 24  # the epilogue is repeated for every register of a tile, so code grows with it


def fuse(graph: Graph, is_enabled: bool = True) -> list[Group]:
    """Return every node's group, in an order in which the groups can run. If not enabled, each node is alone.

    The groups of a sub-graph come just before that of its owner.
    """
    groups = []
    for group in _own_groups(graph, is_enabled):
        op = group[0].op
        if isinstance(op, WithBodies):
            for body in op.bodies:
                groups += fuse(body.graph, is_enabled)
        groups.append(group)
    return groups


def _own_groups(graph: Graph, is_enabled: bool) -> list[Group]:
    consumers = graph.consumers()
    results = set(graph.results)
    position = {node: index for index, node in enumerate(graph.nodes)}
    grouped: set[Node] = set()

    def longest_group(main: Node) -> Group:
        members = [main]
        length = 1  # of the longest start of `members` in which only the last value is read from outside
        outside_readers: set[Node] = set()
        while members[-1] not in results and len(members) < _LONGEST_GROUP:
            outside_readers.update(consumers[members[-1]])
            node = min(outside_readers, key=position.__getitem__)
            if node in grouped or not isinstance(node.op, Elementwise) or node.shape != main.shape:
                break
            outside_readers.remove(node)
            members.append(node)
            if not outside_readers:
                length = len(members)
        return tuple(members[:length])

    groups = []
    for node in graph.nodes:
        if node not in grouped:
            takes_epilogue = is_enabled and node.op.is_task and not isinstance(node.op, Movement | Concat | Procedure)
            group = longest_group(node) if takes_epilogue else (node,)
            grouped.update(group)
            groups.append(group)
    if is_enabled:
        groups = _with_late_dequantizing(groups, consumers, results)
    return sorted(groups, key=lambda group: position[group[-1]])


def _with_late_dequantizing(
    groups: Sequence[Group], consumers: Mapping[Value, list[Node]], results: Container[Value]
) -> list[Group]:
    """Move a `dequantize` that ends a group into its reader's group, so that integers are stored and not floats."""

    def can_move(group: Group) -> bool:
        node = group[-1]
        if function_of(node) != "dequantize" or node in results or len(consumers[node]) != 1:
            return False
        (reader,) = consumers[node]
        reads_unstored = any(x in group[:-2] for x in node.inputs)
        if reads_unstored or function_of(reader) == "dequantize":  # the reader may move too
            return False
        return isinstance(reader.op, Elementwise) and reader.shape == node.shape

    moved = {group[-1] for group in groups if can_move(group)}
    regrouped = []
    for group in groups:
        members = []
        for node in group:
            if node not in moved:
                members += [x for x in dict.fromkeys(node.inputs) if isinstance(x, Node) and x in moved]
                members.append(node)
        regrouped.append(tuple(members))
    return [group for group in regrouped if group]


def epilogue_of(group: Sequence[Node]) -> tuple[list[Value], tuple[EpilogueStep, ...]]:
    """Return the values that a group reads, and its nodes after the first as steps.

    For `conv(x, w) -> add(b) -> mul(0.5)`, the values are `[x, w, b]`. The steps add input 2 to result 0, and then
    multiply result 1 by the scalar 0.5.
    """
    values = list(group[0].inputs)
    operands: dict[Value, StepResult | Argument | Scalar] = {
        node: StepResult(number) for number, node in enumerate(group)
    }

    # Each quantised layer has scales of its own. As inputs, they let layers of one shape share a kernel.
    # A zero point of 0 is a literal even so: most layers with a ReLU have it, and it saves instructions.
    takes_literals = not any(function_of(node) in _WITH_SCALES for node in group)

    def operand_for(value: Value) -> StepResult | Argument | Scalar:
        if value not in operands:
            if isinstance(value, Constant) and (takes_literals or _is_integer_zero(value)) and _is_literal(value):
                number = value.array.item()
                operands[value] = Scalar(int(number) if isinstance(number, bool) else number, value.dtype)
            else:
                operands[value] = Argument(len(values))
                values.append(value)
        return operands[value]

    steps = []
    for node in group[1:]:
        assert isinstance(node.op, Elementwise)
        function = node.op.function
        if function == "round_to" and fits_int32(node.inputs[0]):
            function = "round_bounded_to"
        steps.append(EpilogueStep(function, tuple(map(operand_for, node.inputs))))
    return values, tuple(steps)


def _is_integer_zero(value: Constant) -> bool:
    return value.dtype.is_integer and not value.shape and not value.array


def _is_literal(value: Constant) -> bool:
    """Return whether a constant can be written into a step as a number.

    JSON has no NaN or infinity, and variants that differed only in the sign of a zero would be equal.
    """
    if value.type.size != 1:
        return False
    number = value.array.item()
    return math.isfinite(number) and (number != 0 or math.copysign(1, number) > 0)
