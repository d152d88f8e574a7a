"""What the nodes that compute a value tell of its elements, before any run."""

from collections.abc import Sequence
from math import prod

from strop.graph.graph import Node, Value
from strop.graph.size_arithmetic import only_moves, takes_indices
from strop.ir.dtypes import BOOL
from strop.ir.sizes import Dim
from strop.ops import Elementwise, Reduce
from strop.ops.cumulative import Cumulative
from strop.ops.reduction import ArgExtreme
from strop.ops.top_k import TopIndices

_NEVER_NEGATIVE = ("abs", "relu", "exp", "sigmoid", "softplus", "hard_sigmoid")
_KEEP_SIGN = ("identity", "add", "mul", "div", "min", "floor", "ceil", "round", "sqrt", "remainder", "modulo")
_ROUND_OR_LIMIT = ("to_", "min", "max", "clip", "ceil", "floor", "round")
_USUAL_SUMMAND = 4  # such as the frames that a phoneme lasts
_LONGEST_CHAIN = 16  # nodes between a sum and the size that it decides


def data_operands(node: Node) -> list[Value]:
    """Return the inputs of a node, without its indices."""
    return [x for position, x in enumerate(node.inputs) if position != 1 or not takes_indices(node.op)]


def has_no_sign(value: Value) -> bool:
    """Whether no element is negative, whatever the operands are."""
    if not value.dtype.is_float and not value.dtype.is_signed:
        return True
    op = value.op if isinstance(value, Node) else None
    return isinstance(op, ArgExtreme | TopIndices) or (isinstance(op, Elementwise) and op.function in _NEVER_NEGATIVE)


def keeps_sign(node: Node, operands: Sequence[bool]) -> bool:
    """Whether a node gives nothing negative, given which of its `data_operands` hold nothing negative.

    Only overflow can prove this wrong. A run then fails, since it reads a negative size.
    """
    op = node.op
    if not isinstance(op, Elementwise):
        return (only_moves(op) or isinstance(op, Reduce | Cumulative)) and all(operands)
    if op.function == "max":
        return any(operands)
    if op.function == "clip":
        x, low, high = operands
        return (x or low) and high
    if op.function == "where":
        return all(operands[1:])
    if op.function.startswith("to_"):
        source = node.inputs[0].dtype
        may_wrap = source.is_integer and node.dtype.is_integer and node.dtype.max < source.max
        return operands[0] and not may_wrap
    return op.function in _KEEP_SIGN and all(operands)


def usual_total(value: Value) -> Dim | None:
    """Guess a number that is a sum, perhaps rounded or limited: a count of bools, or a total of durations."""
    for _ in range(_LONGEST_CHAIN):
        if not isinstance(value, Node) or not value.inputs or value.dtype == BOOL:
            return None
        op = value.op
        operand = value.inputs[0]
        count = _summands(value)
        if count is not None:
            sums_bools = isinstance(operand, Node) and any(x.dtype == BOOL for x in operand.inputs)
            return (count + 1) // 2 if sums_bools else count * _USUAL_SUMMAND
        is_limit = isinstance(op, Elementwise) and op.function.startswith(_ROUND_OR_LIMIT)
        if not (is_limit or isinstance(op, Reduce) or only_moves(op)):
            return None
        value = operand
    return None


def _summands(node: Node) -> Dim | None:
    shape = node.inputs[0].shape
    match node.op:
        case Reduce("sum", axes):
            return prod(shape[axis] for axis in axes)
        case Cumulative("sum", axis):
            return shape[axis]
    return None
