"""Elementwise nodes as steps."""

import math
from collections.abc import Sequence

from strop.graph.graph import Constant, Node, Value
from strop.ops import Elementwise
from strop.ops.steps import Argument, Result, Scalar, Step


def _is_literal(value: Constant) -> bool:
    """JSON has no NaN or infinity, and variants that differed only in the sign of a zero would be equal."""
    if value.type.size != 1:
        return False
    number = value.array.item()
    return math.isfinite(number) and (number != 0 or math.copysign(1, number) > 0)


def as_steps(group: Sequence[Node]) -> tuple[list[Value], tuple[Step, ...]]:
    """All the values that a group reads, the first node's inputs first, and its other nodes as steps."""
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
