"""Branches."""

from strop.frontends.onnx.context import Held, NodeContext
from strop.frontends.onnx.converters.registry import converts
from strop.ops.base import require


@converts("If", limit="constant condition")
def if_(node: NodeContext) -> list[Held]:
    condition = node.known(0, "condition")
    require(condition.size == 1, f"the condition must be one value, not {condition.size}")
    node.ignore("then_branch", "else_branch")
    return node.subgraph("then_branch" if condition.item() else "else_branch")
