"""ONNX Runtime's own quantised operators, against its kernels."""

import numpy as np
import pytest
from codegen.harness import plain_variant, run_kernel
from frontends.support import assert_same, floats, run_onnxruntime, run_strop
from frontends.test_microsoft import ints, microsoft
from frontends.test_quantization import codes, scales
from onnx import helper

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.ops.recurrent import IntegerLstm
from strop.targets import can_run, resolve_target
from strop.templates import Workload
from strop.templates.cpu.recurrent import SharedRecurrence, Split
from strop.templates.register_tile import RegisterTile


def parameters(scale, zero, dtype="uint8"):
    return np.float32(scale), np.dtype(dtype).type(zero)


def weights(dtype, *shape):
    """As a list, which makes them a constant. They are so small that no processor's 8-bit products saturate."""
    return list(codes(dtype, *shape) // 2)


def softmax(opset, operands=(), **attributes):
    model, feeds = microsoft("QLinearSoftmax", *(operands or (*IMAGE, *SHARES)), **attributes)
    model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    return model, feeds


def products_of(model):
    tasks = (kernel.variant.task for kernel in prepare(model, Options.of()).graph.kernels)
    return [task.op.kind for task in tasks if task.op.kind.endswith(("conv", "matmul", "lstm"))]


IMAGE = codes("uint8", 2, 6, 7, 8), *parameters(0.0317, 121)
SIGNED = codes("int8", 2, 6, 7, 8), *parameters(0.0317, -7, "int8")
ROW = codes("uint8", 8), *parameters(0.0113, 30)
RESULT = parameters(0.0431, 110)
SHARES = parameters(1 / 256, 0)
FILTERS = weights("int8", 5, 8, 3, 3), list(scales(5)), list(np.zeros(5, "int8"))
MATRIX = codes("uint8", 9, 12), *parameters(0.02, 130)
COLUMNS = list(scales(7)), list(codes("int8", 7) // 16)
BIAS = list(np.arange(7, dtype="int32") * 300)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}

ROUNDING = {
    "add": microsoft("QLinearAdd", *IMAGE, *ROW, *RESULT),
    "mul": microsoft("QLinearMul", *ROW, *IMAGE, *RESULT),
    "sigmoid": microsoft("QLinearSigmoid", *SIGNED, *parameters(1 / 256, -128, "int8")),
    "leaky relu": microsoft("QLinearLeakyRelu", *IMAGE, *RESULT, alpha=0.3),
    "softmax": softmax(13, axis=1),
    "old softmax": softmax(11, axis=2),
    "softmax with no axis": softmax(11),
    "where": microsoft("QLinearWhere", floats(7, 8) > 0, *IMAGE, *ROW, *RESULT),
    "concat": microsoft("QLinearConcat", *RESULT, *IMAGE, IMAGE[0], *RESULT, axis=-3),
    "pool": microsoft("QLinearAveragePool", *IMAGE, *RESULT, **WINDOW, count_include_pad=1),
    "pool of pixels": microsoft(
        "QLinearAveragePool", *SIGNED, *parameters(0.0271, 3, "int8"), **WINDOW, channels_last=1
    ),
    "global pool": microsoft("QLinearGlobalAveragePool", *IMAGE, *RESULT),
    "global pool of pixels": microsoft("QLinearGlobalAveragePool", *IMAGE, *RESULT, channels_last=1),
    "maxima of pixels": microsoft("NhwcMaxPool", SIGNED[0], **WINDOW, ceil_mode=1),
    "conv of pixels": microsoft("QLinearConv", *IMAGE, *FILTERS, *RESULT, BIAS[:5], pads=[1] * 4, channels_last=1),
    "gemm": microsoft("QGemm", *MATRIX, weights("int8", 7, 12), *COLUMNS, BIAS, *RESULT, transB=1, alpha=0.7),
    "quantize": microsoft("QuantizeLinear", floats(4, 7), list(scales(7) / 50), list(codes("int16", 7))),
}

TOKENS = codes("uint8", 2, 3, 8)
PROJECTION = TOKENS, weights("int8", 8, 24), list(floats(24)), np.float32(0.01)
TABLES = [weights("uint8", *shape) for shape in ((11, 8), (5, 8), (2, 8), (8,), (8,))]
IDS = ints([3, 10, 0], [7, 7, 1])
MASK = ints([1, 1, 0], [1, 1, 1])


def embedding(has_segments):
    def listed(values):
        return [value if has_segments or number != 2 else None for number, value in enumerate(values)]

    operands = *listed(TABLES), MASK, *listed(scales(5)), *listed(codes("uint8", 5))
    return microsoft("QEmbedLayerNormalization", IDS, IDS % 2 if has_segments else None, *operands, outputs=("y", "m"))


def lstm(dtype, shape, batch, peepholes=None, lengths=None, kept=list, **attributes):
    """Five steps of 20 units. `shape` is that of the scales."""
    directions = shape[0]
    matrices = (kept(weights(dtype, directions, depth, 80)) for depth in (6, 20))
    states = floats(directions, batch, 20) / 2, floats(directions, batch, 20)
    steps = list(scales(*shape)), list(np.full(shape, 0 if dtype == "int8" else 61, dtype))
    operands = floats(5, batch, 6), *matrices, list(floats(directions, 160)), lengths, *states, peepholes, *steps * 2
    return microsoft("DynamicQuantizeLSTM", *operands, outputs=("y", "h", "c"), hidden_size=20, **attributes)


IN_FLOATS = {
    "gemm": microsoft(
        "QGemm", *MATRIX, weights("uint8", 9, 7), *parameters(0.01, 60), list(ints(*[[40]] * 12)), transA=1
    ),
    "dequantize": microsoft(
        "DequantizeLinear", codes("uint16", 4, 7), list(scales(4)), list(codes("uint16", 4)), axis=0
    ),
    "attention": microsoft("QAttention", *PROJECTION, list(scales(24)), MASK, np.uint8(120), num_heads=2),
    "attention with a past": microsoft(
        "QAttention",
        *(*PROJECTION, np.float32(0.01), ints(7, 6), np.uint8(120), np.int8(3), floats(2, 2, 2, 4, 4)),
        num_heads=2,
        unidirectional=1,
        outputs=("y", "present"),
    ),
    "lstm": lstm("int8", (1,), 1),
    "lstm with zero points": lstm("uint8", (2,), 3, list(floats(2, 60)), direction="bidirectional", clip=2.0),
    "lstm by column": lstm("int8", (1, 80), 1, lengths=ints(3), direction="reverse"),
    "lstm with given weights": lstm("uint8", (1,), 2, kept=np.array),
    "embedding": embedding(has_segments=True),
    "embedding with no segments": embedding(has_segments=False),
}


@pytest.mark.system
@pytest.mark.parametrize("name", ROUNDING)
def test_integer_results_are_within_one_step(name):
    (got,), (want,) = run_strop(*ROUNDING[name]), run_onnxruntime(*ROUNDING[name])
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert abs(got.astype(int) - want).max() <= 1
    assert (got != want).mean() < 0.01


@pytest.mark.system
@pytest.mark.parametrize("name", IN_FLOATS)
def test_float_results_agree(name):
    assert_same(run_strop(*IN_FLOATS[name]), run_onnxruntime(*IN_FLOATS[name]))


@pytest.mark.system
@pytest.mark.parametrize(("split", "target"), [(Split(3, 1), None), (Split(2, 2), "sse2")])
def test_threads_that_share_an_lstm_use_the_range_of_all_samples(split, target):
    target = resolve_target(target)
    if not can_run(target):
        pytest.skip("this processor is of another family")
    op = IntegerLstm((("sigmoid", ()), ("tanh", ()), ("tanh", ())), has_zero_points=True)
    initial = floats(2, 3, 37) * np.float32([[1], [0.5], [0.1]])
    arrays = floats(4, 3, 148), codes("int8", 37, 148), initial, floats(4, 3) < 1
    arrays += scales(148) / 4, codes("int8", 148) // 8
    variant = plain_variant(op, *arrays, constants=[1])
    got = run_kernel(variant, SharedRecurrence(RegisterTile(2, 1), split), target, arrays, threads=2)
    assert_same([got], [op.evaluate(*arrays)])


def test_zero_points_that_are_left_out_are_zero():
    """The schema allows that, but ONNX Runtime refuses such a node or aborts."""
    zero = np.int8(0)
    got = run_strop(*microsoft("QLinearLeakyRelu", *SIGNED[:2], None, RESULT[0]))
    assert_same(got, run_onnxruntime(*microsoft("QLinearLeakyRelu", *SIGNED[:2], zero, RESULT[0], zero)))


def test_a_softmax_divides_by_its_whole_scale():
    """The reciprocal of this scale is just under 255 in float32, and ONNX Runtime takes it for 254."""
    x, scale, _ = MATRIX
    shares = parameters(1 / 255, 0)
    (got,) = run_strop(*softmax(13, (*MATRIX, *shares)))
    powers = np.exp(x * np.float64(scale))
    np.testing.assert_array_equal(got, np.rint(powers / powers.sum(1, keepdims=True) / shares[0]))


def test_an_lstm_is_limited_by_the_instruction_for_bytes_and_recorded_under_it():
    options = Options.of(target="avx512-vnni")
    model, _ = IN_FLOATS["lstm"]
    (variant,) = (x for x in prepare(model, options).graph.variants() if isinstance(x.task.op, IntegerLstm))
    schedule = SharedRecurrence(RegisterTile(1, 1), Split(1, 1))
    assert schedule.instruction(Workload(variant, options.target)).name == "vpdpbusd"
    assert options.device_for(variant.task).target == "avx512-vnni"


def test_a_mean_follows_its_schema():
    """ONNX Runtime has no kernel for it."""
    x, scale, zero = IMAGE
    (got,) = run_strop(*microsoft("QLinearReduceMean", *IMAGE, *RESULT, axes=[1, -1], keepdims=0))
    want = np.rint((x.mean((1, 3)) - int(zero)) * scale / RESULT[0]) + int(RESULT[1])
    np.testing.assert_array_equal(got, want.astype("uint8"), strict=True)


@pytest.mark.parametrize(
    "case", [ROUNDING["conv of pixels"], ROUNDING["gemm"], IN_FLOATS["attention"], IN_FLOATS["lstm with zero points"]]
)
def test_products_run_on_integers(case):
    assert {kind.split("_")[0] for kind in products_of(case[0])} == {"integer"}


@pytest.mark.parametrize(
    ("problem", "case"),
    [
        ("must be one value", microsoft("QLinearAdd", IMAGE[0], list(scales(8)), IMAGE[2], *ROW, *RESULT)),
        ("has a zero point of int8", microsoft("QLinearSigmoid", *IMAGE, *SIGNED[1:])),
        ("float32", microsoft("QLinearSigmoid", floats(3), *IMAGE[1:], *RESULT)),
        ("each of its parts needs", microsoft("QLinearConcat", *RESULT, *IMAGE[:2], axis=0)),
        ("'opset' is missing", microsoft("QLinearSoftmax", *IMAGE, *SHARES)),
        ("attribute 'beta'", microsoft("QLinearLeakyRelu", *IMAGE, *RESULT, beta=0.1)),
        ("must be a matrix", microsoft("QGemm", *IMAGE, *MATRIX)),
        ("input 8 is missing", microsoft("QGemm", *MATRIX, *MATRIX, None, RESULT[0], transB=1)),
        ("no spatial axes", microsoft("QLinearGlobalAveragePool", *MATRIX, *RESULT, channels_last=1)),
    ],
)
def test_bad_nodes_are_refused(problem, case):
    with pytest.raises(strop.InputError, match=f"node 'n'.*{problem}"):
        strop.tasks(case[0])
