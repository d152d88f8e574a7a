"""Each converter against ONNX Runtime or, for the forms that it lacks, NumPy."""

import numpy as np
import pytest
from frontends.support import assert_same, floats, one_node, run_onnxruntime, run_strop

from strop.ops import Gather

X = floats(2, 3, 5, 7)
INTS = (floats(4, 6) * 20).astype("int32")
BOOLS = X > 0
FAR = 2**63 - 1


def case(op, *operands, **settings):
    return pytest.param(op, operands, settings, id=op)


def assert_agrees(op, *operands, **settings):
    model, feeds = one_node(op, *operands, **settings)
    assert_same(run_strop(model, feeds), run_onnxruntime(model, feeds))


UNARY = "Abs Ceil Erf Exp Floor HardSwish Neg Reciprocal Relu Round Sigmoid Tanh Identity Dropout Shape Size"
BINARY = "Add Sub Mul Div Less LessOrEqual Greater GreaterOrEqual Equal PRelu"
REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
CASES = [
    *(case(op, X) for op in UNARY.split()),
    *(case(op, X, floats(3, 1, 7)) for op in BINARY.split()),
    *(case(op, BOOLS, floats(7) > 0) for op in ("And", "Or", "Xor")),
    *(case(op, X, floats(7), floats(5, 1)) for op in ("Sum", "Mean", "Min", "Max")),
    *(case(op, X, axes=[-1, 1], keepdims=0, opset=11) for op in REDUCTIONS),
    *(case(op, X, [2], opset=18) for op in REDUCTIONS),
    case("ReduceSum", X),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("GlobalAveragePool", X),
    case("GlobalMaxPool", floats(2, 3, 5)),
    case("Softmax", X, opset=11),
    case("Softmax", X, axis=1),
    case("Sqrt", abs(X)),
    case("Not", BOOLS),
    case("Div", INTS, np.int32(-7)),
    case("Where", BOOLS, X, 2.0),
    case("LeakyRelu", X, alpha=0.3),
    case("HardSigmoid", X, alpha=0.4, beta=0.1),
    case("Clip", X, min=-0.5, opset=10),
    case("Clip", X, 1.0, -1.0),
    case("Clip", INTS, None, np.int32(3)),
    case("Cast", X * 9, to=7),
    case("Cast", INTS, to=9),
    case("CastLike", INTS, 1.0),
    case("Constant", value_ints=[1, 2]),
    case("Constant", value_float=2.5),
    case("ConstantOfShape", [2, 3]),
    case("Shape", X, start=1, end=-1),
    case("MatMul", X, floats(3, 7, 4)),
    case("MatMul", X, floats(7)),
    case("MatMul", floats(5), X),
    case("MatMul", floats(5), floats(5)),
    case("Gemm", floats(4, 3), floats(5, 4), floats(5), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Gemm", floats(3, 4), floats(4, 5), floats(3, 1)),
    case("BatchNormalization", X, floats(3), -floats(3), floats(3) + 1, abs(floats(3)), epsilon=0.1),
    case("Conv", X, floats(6, 1, 3, 2), floats(6), group=3, strides=[2, 1], dilations=[1, 2], pads=[0, 1, 2, 0]),
    *(case("Conv", X, floats(4, 3, 2, 4), auto_pad=f"SAME_{end}", strides=[2, 3]) for end in ("UPPER", "LOWER")),
    case("Conv", X, floats(4, 3, 2, 4), auto_pad="VALID"),
    case("ConvTranspose", X, floats(3, 2, 3, 3), strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2]),
    case("ConvTranspose", X, floats(3, 2, 3, 3), strides=[2, 2], output_shape=[10, 16]),
    case("ConvTranspose", X, floats(3, 2, 3, 4), strides=[2, 2], auto_pad="SAME_LOWER"),
    case("MaxPool", X, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    case("MaxPool", X, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("AveragePool", X, kernel_shape=[2, 4], strides=[2, 2], ceil_mode=1, count_include_pad=1, opset=19),
    case("AveragePool", X, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    case("Reshape", X, [0, -1, 7]),
    case("Reshape", floats(0, 3), [3, 0], allowzero=1),
    case("Flatten", X, axis=-1),
    case("Squeeze", floats(1, 3, 1)),
    case("Squeeze", floats(1, 3, 1), axes=[-1], opset=11),
    case("Unsqueeze", X, [-1, 0]),
    case("Transpose", X),
    case("Transpose", X, perm=[0, 2, 3, 1]),
    case("Expand", floats(3, 1), [2, 1, 4]),
    case("Concat", X, floats(2, 3, 0, 7), floats(2, 3, 2, 7), axis=-2),
    case("Slice", X, starts=[1], ends=[-1], axes=[3], opset=9),
    case("Slice", X, [-1, 1], [-FAR, FAR], [3, 2], [-2, 3]),
    case("Slice", X, [-100], [-FAR], [3], [-1]),
    case("Slice", X, [4], [2], [2]),
    case("Split", X, [2, 0, 5], axis=3, outputs=("a", "b", "c")),
    case("Split", X, axis=3, num_outputs=3, outputs=("a", "b", "c"), opset=18),
    case("Split", X, outputs=("a", "b"), opset=11),
    case("Gather", X, -1, axis=2),
    case("Gather", X, [[0, -2], [6, 3]], axis=-1),
    case("Pad", X, pads=[0, 0, 1, 2, 0, 0, 3, 0], value=1.5, opset=10),
    case("Pad", INTS, [1, -2, -1, 3], np.int32(9)),
    *(case("Pad", X, [3, 1, 2, 4], None, [-1, 2], mode=mode, opset=19) for mode in ("reflect", "edge", "wrap")),
    case("Upsample", X, [1.0, 1.0, 2.0, 1.5], mode="linear", opset=9),
    case("Resize", X, [1.0, 1.0, 0.6, 2.5], opset=10),
    *(
        case("Resize", X, None, None, [8, 9], axes=[2, 3], keep_aspect_ratio_policy=policy, opset=18)
        for policy in ("not_larger", "not_smaller")
    ),
]


@pytest.mark.parametrize(("op", "operands", "settings"), CASES)
def test_agrees_with_onnxruntime(op, operands, settings):
    assert_agrees(op, *operands, **settings)


@pytest.mark.parametrize("rounding", ["linear", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(coordinates, rounding):
    mode = {"mode": "linear"} if rounding == "linear" else {"nearest_mode": rounding}
    for target in (([1.0, 1.0, 1.7, 0.6],), (None, [2, 3, 1, 14])):
        assert_agrees("Resize", X, None, *target, coordinate_transformation_mode=coordinates, opset=19, **mode)


@pytest.mark.parametrize(
    ("built", "expected"),
    [
        (one_node("Add", X, floats(3, 5), broadcast=1, axis=1, opset=6), X + floats(3, 5)[..., None]),
        (one_node("Mul", X, floats(7), broadcast=1, opset=6), X * floats(7)),
        (one_node("PRelu", X, floats(3), opset=6), np.where(X < 0, X * floats(3)[:, None, None], X)),
        (one_node("Gemm", X, floats(5, 4), floats(4), transA=1, opset=29), X.mT @ floats(5, 4) + floats(4)),
        (one_node("Pad", floats(3), [-4, 3], 7.0), np.full(2, 7, "float32")),
        (one_node("Pad", floats(3), [7, 8], mode="reflect"), np.pad(floats(3), (7, 8), "reflect")),
    ],
)
def test_agrees_with_numpy(built, expected):
    assert_same(run_strop(*built), [expected])


def test_gather_never_reads_outside_its_input():
    assert Gather(0).evaluate(np.arange(3), np.array([-9, 1, 9])).tolist() == [0, 1, 2]
