"""Branches and loops."""

from functools import partial

from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.graph.builder import GraphBuilder, ModelValue
from strop.graph.composites.control import Turn, branch, flag, loop
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL, INT64, DType
from strop.ir.sizes import LARGEST_SYMBOL, Dim

_USUAL_TRIP_COUNT = 32


@converts("If")
def convert_if(g: GraphBuilder, node: OnnxNode) -> list[ModelValue]:
    dtypes: list[DType] = []

    def body(name: str, inner: GraphBuilder) -> list[Value]:
        outputs = node.subgraph(name, inner)
        dtypes[:] = [output.dtype for output in outputs]
        return [output.value for output in outputs]

    node.ignore("then_branch", "else_branch")
    values = branch(g, flag(g, node.input()), partial(body, "then_branch"), partial(body, "else_branch"))
    return list(map(ModelValue, values, dtypes))


@converts("Loop")
def convert_loop(g: GraphBuilder, node: OnnxNode) -> list[ModelValue]:
    trip_count = node.optional(0)
    condition = node.optional(1)
    initial = [node.input(position) for position in range(2, len(node.listed_inputs()))]
    declared = [node.declared_type(position) for position in range(2, 2 + len(initial))]
    limit: Dim = LARGEST_SYMBOL
    if trip_count is not None:
        (limit,) = g.read_sizes(g.apply("clip", trip_count, 0, LARGEST_SYMBOL), "trip count", _USUAL_TRIP_COUNT)
    if condition is not None:
        limit *= flag(g, condition)
    dtypes: list[DType] = []

    def body(inner: GraphBuilder, turn: Dim, carried: list[Value]) -> Turn:
        given = [ModelValue(inner.sizes(turn), INT64), ModelValue(inner.scalar(True, BOOL), BOOL)]
        goes_on, *outputs = node.subgraph("body", inner, [*given, *map(ModelValue, carried, declared)])
        dtypes[:] = [output.dtype for output in outputs]
        values = [output.value for output in outputs]
        return Turn(values[: len(carried)], values[len(carried) :], flag(inner, goes_on.value))

    carried, stacked = loop(g, limit, initial, body)
    return list(map(ModelValue, [*carried, *stacked], dtypes))
