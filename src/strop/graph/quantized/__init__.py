"""Run quantised models on integers. Front ends write them as their specification does, around float operators.

quantize(relu(conv(dequantize(x), dequantize(w)) + bias))  ->  round_to(float(integer_conv(x, w) + bias') * scale)

The result is the same graph for every processor, so all of them give the same integers.
"""

from dataclasses import replace

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.passes.constants import fold_constants
from strop.graph.passes.repeats import merge_repeats
from strop.graph.patterns import function_of
from strop.graph.quantized.blocks import split_blocks
from strop.graph.quantized.floats import use_floats, warn_of_float_products
from strop.graph.quantized.moving import move_integers, rectify_integers
from strop.graph.quantized.nodes import is_decoding, is_quantised, with_plain_parameters
from strop.graph.quantized.packing import pack_products
from strop.graph.quantized.pools import pool_integers
from strop.graph.quantized.products import multiply_integers
from strop.graph.quantized.readers import dequantize_in_readers
from strop.graph.quantized.rescaling import fold_scales
from strop.graph.quantized.signs import make_unsigned
from strop.graph.quantized.tables import use_tables
from strop.graph.subgraphs import all_nodes, on_every_graph
from strop.ops.packed import PackedMatMul

__all__ = ["dequantize_in_readers", "rounds_activations", "use_floats", "use_integers", "with_float_activations"]


def _fold_all_but_weights(graph: Graph) -> Graph:
    return fold_constants(graph, kept=is_decoding)


_STEPS = (
    _fold_all_but_weights,
    with_plain_parameters,
    merge_repeats,
    rectify_integers,
    make_unsigned,
    _fold_all_but_weights,
    move_integers,
    _fold_all_but_weights,
    pool_integers,
    split_blocks,
    multiply_integers,
    pack_products,
    warn_of_float_products,
    fold_constants,
    use_tables,
    fold_scales,
)


def rounds_activations(graph: Graph) -> bool:
    """Whether a model quantises values as it runs, so that a tiny change in one may move it by a whole step."""
    weights: set[Value] = set()  # what the model computes from constants alone
    for node in all_nodes(graph):
        if node.op.is_task and node.inputs and all(isinstance(x, Constant) or x in weights for x in node.inputs):
            weights.add(node)
        elif function_of(node) in ("quantize", "round_to") or (isinstance(node.op, PackedMatMul) and node.op.rounds):
            return True
    return False


def with_float_activations(graph: Graph) -> Graph:
    """Do not round the inputs of products with packed weights, even where the model allows it."""

    def rule(node: Node, _: Node) -> Value:
        return replace(node, op=replace(node.op, rounds=False)) if isinstance(node.op, PackedMatMul) else node

    return on_every_graph(lambda each: each.rewrite(rule), graph)


def use_integers(graph: Graph) -> Graph:
    if not is_quantised(graph):
        return graph
    for step in _STEPS:
        graph = step(graph).without_dead_nodes()
    return graph
