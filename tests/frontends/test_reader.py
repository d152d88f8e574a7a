"""The form of the graph that the reader builds."""

import numpy as np
from frontends.support import floats, make_model, one_node
from onnx.helper import make_node

from strop.frontends.onnx import Binding, read_model
from strop.ops import AveragePool, Conv, Elementwise, Reshape


def test_bias_is_a_separate_addition_and_padding_is_explicit():
    model, _ = one_node("Conv", floats(1, 3, 8, 8), floats(4, 3, 3, 3), floats(4), auto_pad="SAME_UPPER")
    graph = read_model(model)
    conv = Conv((1, 1), (1, 1), (1, 1, 1, 1))
    assert [node.op for node in graph.nodes] == [conv, Reshape((1, 4, 1, 1)), Elementwise("add")]
    assert {node.origins for node in graph.nodes} == {("n",)}


def test_flags_without_effect_are_dropped():
    model, _ = one_node("AveragePool", floats(1, 1, 4), kernel_shape=[2], ceil_mode=1, count_include_pad=1)
    assert read_model(model).nodes[0].op == AveragePool((1,), (1,), (0, 0), (2,))


def test_nodes_are_sorted_and_nameless_ones_take_their_output_name():
    nodes = [make_node("Neg", ["a"], ["y"]), make_node("Relu", ["x"], ["a"], "first")]
    assert [node.origins for node in read_model(make_model(nodes, {"x": [2]})).nodes] == [("first",), ("y",)]


def test_unneeded_nodes_are_skipped_and_unused_inputs_kept():
    nodes = [make_node("Unheard", ["spare"], ["z"]), make_node("Identity", ["x"], ["y"])]
    graph = read_model(make_model(nodes, {"x": [2], "spare": [3]}))
    assert [value.name for value in graph.inputs] == ["x", "spare"]
    assert not graph.nodes
    assert graph.outputs == {"y": graph.inputs[0]}


def test_a_named_dimension_is_bound_in_every_input():
    model = make_model([make_node("Add", ["a", "b"], ["y"])], {"a": ["batch", 3], "b": ["batch", 1]})
    assert [value.shape for value in read_model(model, Binding({"a": (np.int64(4), 3)})).inputs] == [(4, 3), (4, 1)]


def test_given_shapes_may_differ_in_a_reused_name():
    model = make_model([make_node("Concat", ["a", "b"], ["y"], axis=0)], {"a": ["n"], "b": ["n"]})
    assert read_model(model, Binding({"a": (2,), "b": (3,)})).outputs["y"].shape == (5,)


def test_a_deep_shape_computation_is_folded_and_leaves_no_nodes():
    depth = 2000
    nodes = [make_node("Max", [f"s{i}", f"s{i}"], [f"s{i + 1}"]) for i in reversed(range(depth))]
    nodes.append(make_node("Reshape", ["x", f"s{depth}"], ["y"]))
    graph = read_model(make_model(nodes, {"x": [6]}, {"s0": [2, 3]}))
    assert [node.op for node in graph.nodes] == [Reshape((2, 3))]
