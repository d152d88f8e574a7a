"""What the reader turns down, and what it says."""

import contextlib
import random

import pytest
from frontends.support import floats, make_model, one_node
from onnx.helper import make_node

from strop.errors import InputError, ModelError, ShapeError, UnsupportedError
from strop.frontends.onnx import Binding, read_model

X = floats(1, 3, 5, 5)
W = floats(4, 3, 3, 3)
NORM = (X, *[floats(3)] * 4)
DOUBLE = [1.0, 1.0, 2.0, 2.0]
OPEN = make_model([make_node("Relu", ["x"], ["y"])], {"x": ["batch", 3, None, 224]})


def refusal(model, kind, shapes=None):
    with pytest.raises(kind) as caught:
        read_model(model, Binding(shapes or {}))
    assert caught.type.__name__ == kind.__name__
    return str(caught.value)


def case(message, op, *operands, **settings):
    return pytest.param(one_node(op, *operands, **settings)[0], f"node 'n' ({op}): ", message, id=message)


@pytest.mark.parametrize(
    ("model", "prefix", "message"),
    [
        case("the attribute 'surprise'", "Relu", X, surprise=1),
        case("the attribute 'axes'", "ReduceSum", X, axes=[1], opset=13),
        case("input 1 of this operator at opset 11", "Squeeze", X, [0], opset=11),
        case("has type float8e4m3fn", "Cast", X, to=17),
        case("training_mode=1", "BatchNormalization", *NORM, training_mode=1),
        case("is_test=0", "BatchNormalization", *NORM, opset=6),
        case("running statistics", "BatchNormalization", *NORM, outputs=("y", "mean"), opset=9),
        case("alpha=0.5 on int32", "Gemm", *[floats(2, 2).astype("int32")] * 2, alpha=0.5),
        case("'value_string'", "Constant", value_string="text"),
    ],
)
def test_unsupported_nodes(model, prefix, message):
    text = refusal(model, UnsupportedError)
    assert text.startswith(prefix) and message in text


@pytest.mark.parametrize(
    ("model", "prefix", "message"),
    [
        case("cannot be broadcast", "Add", X, floats(4)),
        case("float32 and int64", "Add", X, 1),
        case("do not fit the input", "Conv", X, floats(4, 2, 3, 3)),
        case("one value for each channel", "Conv", X, W, floats(5)),
        case("contradicts the weights", "Conv", X, W, kernel_shape=[2, 2]),
        case("strides must be 2 values of at least 1", "Conv", X, W, strides=[0, 1]),
        case("cannot be reshaped to [2, -1]", "Reshape", X, [2, -1]),
        case("axis 4 is out of range", "Softmax", X, axis=4),
        case("name an axis twice", "ReduceSum", X, [1, -3]),
        case("must have size 1", "Squeeze", X, [1]),
        case("cannot be split", "Split", X, axis=1, outputs=("a", "b")),
        case("a step cannot be 0", "Slice", X, [0], [1], [0], [0]),
        case("within -3 to 2", "Gather", X, [0, 3], axis=1),
        case("remove more than all", "Pad", floats(3), [-2, -2]),
        case("must be 4 positive numbers", "Resize", X, None, [2.0, 2.0]),
        case("is larger than the product", "Gemm", floats(1, 2), floats(2, 3), floats(4, 3)),
    ],
)
def test_nodes_whose_shapes_do_not_fit(model, prefix, message):
    text = refusal(model, ShapeError)
    assert text.startswith(prefix) and message in text


@pytest.mark.parametrize(
    ("model", "prefix", "message"),
    [
        case("input 1 is missing", "Add", X),
        case("'kernel_shape' is missing", "MaxPool", X),
        case("'axis' must be of type INT", "Softmax", X, axis=1.0),
        case("must hold integers", "Reshape", X, [75.0]),
        case("both pads and auto_pad", "Conv", X, W, pads=[1, 1, 1, 1], auto_pad="VALID"),
        case("either scales or sizes", "Resize", X),
    ],
)
def test_invalid_nodes(model, prefix, message):
    text = refusal(model, ModelError)
    assert text.startswith(prefix) and message in text


@pytest.mark.parametrize(
    ("wiring", "message"),
    [
        ([("ghost", "y")], "node 'y' needs the value 'ghost', which nothing defines"),
        ([("x", "a")], "the model's output needs the value 'y'"),
        ([("y", "a"), ("a", "y")], "through a cycle"),
        ([("y", "y")], "through a cycle"),
        ([("x", "y"), ("x", "y")], "value 'y' is defined twice"),
    ],
)
def test_invalid_graphs(wiring, message):
    nodes = [make_node("Relu", [source], [target]) for source, target in wiring]
    assert message in refusal(make_model(nodes, {"x": X}), ModelError)


def test_weights_that_do_not_fill_their_shape():
    model, _ = one_node("Add", X, [1.0])
    model.graph.initializer[0].dims[0] = 5
    assert "initializer 'in1' does not match its shape [5]" in refusal(model, ModelError)


def test_unsupported_operators_are_listed_together():
    nodes = [make_node("Odd", [f"v{i}"], [f"v{i + 1}"], f"odd{i}") for i in range(8)]
    nodes.append(make_node("Relu", ["v8"], ["y"], "last", domain="org.example"))
    assert refusal(make_model(nodes, {"v0": X}), UnsupportedError).splitlines()[1:3] == [
        "  Odd: nodes 'odd0', 'odd1', 'odd2', 'odd3', 'odd4' and 3 more",
        "  org.example.Relu: node 'last'",
    ]


def test_unbound_dimensions_come_with_the_remedy():
    text = refusal(OPEN, ShapeError)
    assert "input 'x'" in text and "dimension 0 ('batch') and dimension 2 unbound" in text
    assert "--shapes x:1x3x224x224" in text and 'shapes={"x": (1, 3, 224, 224)}' in text


def test_an_input_of_unknown_rank_needs_a_shape():
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": None})
    assert "input 'x' has no declared shape" in refusal(model, ShapeError)
    assert read_model(model, Binding({"x": (2, 3)})).outputs["y"].shape == (2, 3)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": (1,)}, "'z', which is not an input. The inputs are: 'x'"),
        ({"x": (1, 3)}, "needs 4 dimensions, not [1, 3]"),
        ({"x": (1, 4, 8, 224)}, "dimension 1 is fixed at 3 and cannot be 4"),
        ({"x": (-1, 3, 8, 224)}, "must be whole numbers"),
        ({"x": "1x3x8x224"}, "must be whole numbers"),
    ],
)
def test_wrong_shapes(shapes, message):
    assert message in refusal(OPEN, ShapeError, shapes)


def test_a_damaged_file_raises_only_input_errors():
    nodes = [
        make_node("Conv", ["x", "w"], ["a"], "conv", strides=[2, 2], auto_pad="SAME_UPPER"),
        make_node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2]),
        make_node("Reshape", ["b", "shape"], ["y"]),
    ]
    model = make_model(nodes, {"x": ["n", 1, 6, 6]}, {"w": floats(1, 1, 1, 1), "shape": [0, -1]})
    generator = random.Random(0)
    accepted = 0
    for _ in range(2000):
        data = bytearray(model.SerializeToString())
        data[generator.randrange(len(data))] = generator.randrange(256)
        with contextlib.suppress(InputError):
            read_model(bytes(data), generator.choice([None, Binding({"x": (1, 1, 6, 6)})]))
            accepted += 1
    assert 0 < accepted < 1000  # damage to a name or a weight is harmless, but half the tries leave "n" open
