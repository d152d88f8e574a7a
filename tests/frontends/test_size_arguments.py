"""Sizes that a model takes from data. Each model is compiled once, and then serves many values."""

from contextlib import suppress

import numpy as np
import pytest
from draws import draws
from frontends.support import assert_same, floats, make_model, onnxruntime
from onnx import TensorProto
from onnx.helper import make_empty_tensor_value_info, make_graph, make_node, make_opsetid

import strop
from strop.frontends.onnx.inputs import Binding
from strop.frontends.onnx.reader import read_model

LARGEST = np.iinfo("int64").max
RUNS = 40


def ints(*values, dtype="int64"):
    return np.array(values, dtype)


def scalar(value, dtype="int64"):
    return np.array(value, dtype)


def _session(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


class Pair:
    """One model in both engines."""

    def __init__(self, nodes, inputs, constants=None, outputs=("y",), opset=19, domains=()):
        self.proto = make_model(nodes, inputs, constants, outputs, opset)
        self.proto.opset_import.extend(make_opsetid(domain, 1) for domain in domains)
        self.names = list(inputs)
        self.model = strop.compile(self.proto, threads=1)
        assert isinstance(self.model, strop.Model)
        self.session = _session(self.proto)

    @classmethod
    def of(cls, op, inputs, constants=None, order=None, outputs=("y",), opset=19, **attributes):
        node = make_node(op, order or list(inputs), outputs, "n", **attributes)
        return cls([node], inputs, constants, outputs, opset)

    def run(self, *arrays):
        return self.model.run(None, dict(zip(self.names, arrays, strict=True)))

    def agree(self, *arrays):
        expected = self.session.run(None, dict(zip(self.names, arrays, strict=True)))
        try:
            assert_same(self.run(*arrays), expected)
        except (AssertionError, strop.StropError) as error:
            raise AssertionError(f"for {[x if x.size < 10 else x.shape for x in arrays]}: {error}") from error

    def refuses(self, words, *arrays):
        with pytest.raises(strop.StropError, match=words):
            self.run(*arrays)


# Each operator


@draws(1)
@pytest.mark.parametrize("dtype", ["int64", "int32", "float32"])
def test_range(seed, dtype):
    rng = np.random.default_rng(seed)
    pair = Pair.of("Range", {name: scalar(1, dtype) for name in ("start", "limit", "delta")})
    unit = 0.25 if dtype == "float32" else 1
    pair.refuses("'n' .* step of 0", *(scalar(x, dtype) for x in (0, 5, 0)))
    for _ in range(RUNS):
        values = (*rng.integers(-20, 20, 2), rng.choice([-7, -2, -1, 1, 2, 5]))
        pair.agree(*(scalar(x * unit, dtype) for x in values))
    if dtype == "int64":
        pair.agree(*map(scalar, (1 << 50, (1 << 50) + 3, 1)))
        pair.agree(*map(scalar, (0, 1 << 50, 1 << 48)))
        pair.refuses("length of 'n' .* memory", *map(scalar, (0, LARGEST, 1)))


def test_range_up_to_a_limit():
    pair = Pair.of("Range", {"limit": scalar(1)}, {"two": scalar(2), "one": scalar(1)}, ["two", "limit", "one"])
    pair.refuses("length of 'n' .* memory", scalar(1 << 39))
    for limit in (9, 3, 2, 0, -4, -(1 << 62), 1000):
        pair.agree(scalar(limit))


def _slice_end(rng):
    return rng.choice([*range(-9, 10), LARGEST - 1, -LARGEST - 1, 1 << 45, -(1 << 45)])


@draws(1)
def test_slice(seed):
    rng = np.random.default_rng(seed)
    inputs = {"x": ("n", 3, 7), "starts": ints(0, 0), "ends": ints(0, 0), "steps": ints(0, 0)}
    pair = Pair.of("Slice", inputs, {"axes": ints(0, -1)}, ["x", "starts", "ends", "axes", "steps"])
    pair.refuses("'n' .* step cannot be 0", floats(4, 3, 7), ints(0, 0), ints(2, 2), ints(1, 0))
    for _ in range(5 * RUNS):
        starts, ends = (ints(_slice_end(rng), _slice_end(rng)) for _ in range(2))
        steps = rng.choice([-3, -1, -1, 1, 1, 2, 1 << 50, -(1 << 50)], 2)
        pair.agree(floats(rng.integers(1, 9), 3, 7), starts, ends, steps)


@draws(1)
@pytest.mark.parametrize("step", [1, -2])
def test_slices_of_slices(seed, step):
    rng = np.random.default_rng(seed)
    nodes = [make_node("Slice", [a, "starts", "ends", "axes", "steps"], [b]) for a, b in ("xa", "ab", "bc", "cy")]
    pair = Pair(nodes, {"x": ("n", 3), "starts": ints(0), "ends": ints(0)}, {"axes": ints(0), "steps": ints(step)})
    for _ in range(5 * RUNS):
        pair.agree(floats(rng.integers(1, 90), 3), ints(_slice_end(rng)), ints(_slice_end(rng)))


@pytest.mark.parametrize("allowzero", [0, 1])
def test_reshape(allowzero):
    pair = Pair.of("Reshape", {"x": ("n", 6), "shape": ints(0, 0, 0)}, allowzero=allowzero)
    for shape in ((5, 5, 1), (-1, -1, 24), (-2, 2, 6), (5, -1, 1), (1 << 62, 4, 1)):
        pair.refuses("'n'", floats(4, 6), ints(*shape))
    for shape in ((2, 3, 4), (-1, 1, 2), (4, -1, 3), (1, 1, -1), *(() if allowzero else ((0, 0, 1), (0, -1, 2)))):
        pair.agree(floats(4, 6), ints(*shape))
    pair.agree(floats(0, 6), ints(0, 7, 2))
    pair.agree(floats(0, 6), ints(3, 0, -1 + allowzero))


def test_reshape_by_one_size_that_the_others_imply():
    nodes = [make_node("Concat", ["size", "six"], ["shape"], axis=0), make_node("Reshape", ["x", "shape"], ["y"], "n")]
    pair = Pair(nodes, {"x": (4, 3, 2), "size": ints(0)}, {"six": ints(6)})
    assert pair.model.get_outputs()[0].shape == [4, 6]
    pair.refuses(r"cannot be reshaped to \[\?, 6\]", floats(4, 3, 2), ints(3))
    for size in (4, 0, -1):
        pair.agree(floats(4, 3, 2), ints(size))


def test_reshape_by_a_size_that_is_minus_one_in_some_runs():
    nodes = [
        make_node("Shape", ["other"], ["length"]),
        make_node("Sub", ["length", "two"], ["size"]),
        make_node("Concat", ["size", "two"], ["shape"], axis=0),
        make_node("Reshape", ["x", "shape"], ["y"]),
    ]
    pair = Pair(nodes, {"x": ("n",), "other": ("m",)}, {"two": ints(2)})
    pair.agree(floats(6), floats(5))
    pair.agree(floats(8), floats(1))


@draws(1)
def test_expand_tile_and_constant_of_shape(seed):
    rng = np.random.default_rng(seed)
    nodes = [
        make_node("Expand", ["x", "shape"], ["y"], "expand"),
        make_node("Tile", ["x", "repeats"], ["tiled"], "tile"),
        make_node("ConstantOfShape", ["shape"], ["zeros"]),
    ]
    pair = Pair(nodes, {"x": ("n", 1), "shape": ints(0, 0, 0), "repeats": ints(0, 0)}, None, ("y", "tiled", "zeros"))
    pair.refuses("shape of 'expand' is -2", floats(2, 1), ints(-2, 2, 2), ints(1, 1))
    pair.refuses("'expand'", floats(2, 1), ints(1, 3, 2), ints(1, 1))
    pair.refuses("memory", floats(2, 1), ints(1 << 30, 2, 1 << 30), ints(1, 1))
    pair.refuses("memory", floats(2, 1), ints(1, 2, 1), ints(1 << 20, 1 << 20))
    for _ in range(RUNS):
        rows = rng.integers(1, 4)
        shape = ints(rng.integers(4), rng.choice([1, rows if rows > 1 else 5]), rng.integers(20))
        pair.agree(floats(rows, 1), shape, rng.integers(0, 4, 2))


@draws(1)
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(seed, mode):
    rng = np.random.default_rng(seed)
    pair = Pair.of("Pad", {"x": ("n", 9), "pads": ints(0, 0, 0, 0)}, mode=mode)
    pair.refuses("'n'", floats(8, 9), ints(-5, 0, -5, 0))
    pair.refuses("pads of 'n' .* memory", floats(8, 9), ints(1 << 50, 0, -(1 << 50), 0))
    for _ in range(RUNS):
        x = floats(rng.integers(8, 12), 9)
        pads = rng.integers(-2, 4, 4)
        kept = x[tuple(slice(max(-a, 0), size + min(b, 0)) for size, a, b in zip(x.shape, pads, pads[2:]))]
        assert_same(pair.run(x, pads), [np.pad(kept, pads.clip(0).reshape(2, 2).T, mode)])


@draws(1)
def test_top_k_split_and_one_hot(seed):
    rng = np.random.default_rng(seed)
    nodes = [
        make_node("TopK", ["x", "k"], ["y", "indices"], "top"),
        make_node("Split", ["x", "parts"], ["a", "b"], "split", axis=1),
        make_node("OneHot", ["indices", "depth", "values"], ["hot"]),
    ]
    inputs = {"x": (2, "n"), "k": ints(0), "parts": ints(0, 0), "depth": scalar(0, "float32")}
    pair = Pair(nodes, inputs, {"values": ints(0, 1, dtype="float32")}, ("y", "a", "b", "hot"))
    pair.refuses("'top' .* at most", floats(2, 5), ints(6), ints(2, 3), scalar(5, "float32"))
    pair.refuses("'split'", floats(2, 5), ints(1), ints(2, 2), scalar(5, "float32"))
    for _ in range(RUNS):
        size = rng.integers(1, 30)
        cut = rng.integers(size + 1)
        pair.agree(floats(2, size), ints(rng.integers(size + 1)), ints(cut, size - cut), scalar(size + 0.5, "float32"))


RESIZES = [
    {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    pytest.param({"mode": "nearest"}, marks=pytest.mark.system),
    pytest.param({"mode": "cubic", "exclude_outside": 1}, marks=pytest.mark.system),
    pytest.param({"mode": "linear", "antialias": 1}, marks=pytest.mark.system),
]


@draws(1)
@pytest.mark.parametrize("by", ["scales", "sizes"])
@pytest.mark.parametrize("attributes", RESIZES, ids=lambda attributes: "-".join(map(str, attributes.values())))
def test_resize(seed, by, attributes):
    rng = np.random.default_rng(seed)
    example = np.ones(4, "float32" if by == "scales" else "int64")
    order = ["x", "", "to"] if by == "scales" else ["x", "", "", "to"]
    pair = Pair.of("Resize", {"x": (2, 3, "h", 8), "to": example}, None, order, **attributes)
    pair.refuses("'n'", floats(2, 3, 5, 8), example * ints(1, 1, -1, 1, dtype=example.dtype))
    for _ in range(RUNS):
        x = floats(2, 3, rng.integers(4, 12), 8)
        x[1, 0] = np.nan  # which must not reach another sample or channel
        to = (1, 1, *rng.choice([0.5, 0.75, 1.5, 2, 3], 2)) if by == "scales" else (2, 3, *rng.integers(2, 20, 2))
        pair.agree(x, np.array(to, example.dtype))


@draws(1)
def test_resize_of_a_region(seed):
    rng = np.random.default_rng(seed)
    inputs = {"x": (1, 2, 7, 8), "roi": floats(4), "sizes": ints(0, 0)}
    attributes = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "axes": [2, 3]}
    pair = Pair.of("Resize", inputs, None, ["x", "roi", "", "sizes"], extrapolation_value=9.0, **attributes)
    for _ in range(RUNS):
        roi = np.concatenate([rng.uniform(-0.2, 0.4, 2), rng.uniform(0.6, 1.2, 2)]).astype("float32")
        pair.agree(floats(1, 2, 7, 8), roi, rng.integers(9, 14, 2))


@pytest.mark.system
def test_grouped_attention_takes_its_total_length_from_data():
    caches = dict.fromkeys(("past_k", "past_v"), (1, 2, "past", 16))
    lengths = {"lengths": ints(0, dtype="int32"), "total": scalar(0, "int32")}
    inputs = {"q": (1, 1, 64), "k": (1, 1, 32), "v": (1, 1, 32), **caches, **lengths}
    outputs = ("y", "keys", "values")
    node = make_node("GroupQueryAttention", inputs, outputs, domain="com.microsoft", num_heads=4, kv_num_heads=2)
    pair = Pair([node], inputs, None, outputs, domains=["com.microsoft"])
    for past in (3, 8):
        tensors = (
            floats(1, 1, 64),
            floats(1, 1, 32),
            -floats(1, 1, 32),
            floats(1, 2, past, 16),
            -floats(1, 2, past, 16),
        )
        pair.agree(*tensors, ints(past, dtype="int32"), scalar(past + 1, "int32"))


# Several operators, whose arguments follow from the same few numbers


class Chain:
    """Random operators on a tensor of rank 3, one after the other."""

    def __init__(self, rng):
        self.rng = rng
        self.nodes = []
        self.constants = {}

    def add(self, op, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants[name] = array
        return name

    def ints(self, *values):
        return self.constant(ints(*values))

    def size(self, x, axis):
        return self.add("Shape", x, start=axis, end=axis + 1)

    def number(self, x, depth=2):
        """One integer, from the inputs `a` and `b`, constants and the sizes of `x`."""
        kind = self.rng.choice(["input", "input", "size", "constant", *["unary", "binary", "binary"] * depth])
        if kind == "input":
            return str(self.rng.choice(["a", "b"]))
        if kind == "size":
            return self.size(x, int(self.rng.integers(3)))
        if kind == "constant":
            return self.ints(self.rng.integers(-1, 4))
        if kind == "unary":
            return self.add(str(self.rng.choice(["Abs", "Neg"])), self.number(x, depth - 1))
        op = str(self.rng.choice(["Add", "Sub", "Mul", "Min", "Max"]))
        return self.add(op, self.number(x, depth - 1), self.number(x, depth - 1))

    def vector(self, *parts):
        return self.add("Concat", *parts, axis=0)

    def step(self, x):
        one = self.ints(1)
        zero = self.ints(0)
        number = self.number(x)
        match self.rng.choice(["slice", "pad", "tile", "reshape", "range", "expand", "conv"]):
            case "slice":
                step = self.number(x, 0) if self.rng.random() < 0.3 else one
                return self.add(
                    "Slice", x, number, self.rng.choice([self.number(x), self.ints(99)]), self.ints(2), step
                )
            case "pad":
                return self.add("Pad", x, self.vector(zero, zero, number, zero, zero, self.number(x, 0)))
            case "tile":
                return self.add("Tile", x, self.vector(one, one, self.add("Min", number, self.ints(3))))
            case "reshape":
                parts = self.vector(zero, zero, number, self.rng.choice([self.ints(-1), self.number(x, 0)]))
                return self.add("ReduceSum", self.add("Reshape", x, parts), self.ints(3), keepdims=0)
            case "range":
                start, limit, delta = (self.add("Squeeze", each) for each in (self.number(x, 0), number, one))
                ramp = self.add("Cast", self.add("Range", start, limit, delta), to=TensorProto.FLOAT)
                return self.add("Add", self.add("ReduceSum", x, self.ints(2)), ramp)
            case "expand":
                return self.add("Expand", self.add("ReduceSum", x, self.ints(2)), self.vector(one, one, number))
        return self.add("Relu", self.add("Conv", x, self.constant(floats(2, 2, 3) / 4), pads=[1, 1]))


@draws(3)
def test_random_chains(seed):
    rng = np.random.default_rng(seed)
    x = floats(1, 2, 12)
    requests = [(x, ints(a), ints(b)) for a in range(-3, 7) for b in range(-3, 7)]
    inputs = {"x": (1, 2, rng.choice(["n", None]) or 12), "a": ints(0), "b": ints(0)}
    valid = []
    while len(valid) < 10:
        chain = Chain(rng)
        y = "x"
        for _ in range(3):
            y = chain.step(y)
        valid = _valid_requests(make_model(chain.nodes, inputs, chain.constants, [y], 19), requests)
    pair = Pair(chain.nodes, inputs, chain.constants, [y])
    for request in valid:
        pair.agree(*request)


def _valid_requests(proto, requests):
    """Return those for which ONNX Runtime has an answer that is not empty."""
    state = onnxruntime.capi.onnxruntime_pybind11_state
    errors = (state.Fail, state.InvalidArgument, state.RuntimeException)
    valid = []
    with suppress(*errors):
        session = _session(proto)
        for request in requests:
            with suppress(*errors):
                if session.run(None, dict(zip("xab", request)))[0].size:
                    valid.append(request)
    return valid


# What is read


def _graph(nodes, inputs, constants=None, outputs=("y",)):
    return read_model(make_model(nodes, inputs, constants, outputs), Binding(is_open=True))


def _types(graph):
    return [[str(size) for size in value.shape] for value in graph.outputs.values()]


def test_only_the_part_of_a_shape_that_data_decides_is_read():
    nodes = [
        make_node("Shape", ["x"], ["batch"], end=1),
        make_node("Mul", ["length", "two"], ["double"]),
        make_node("Concat", ["batch", "double", "channels"], ["shape"], axis=0),
        make_node("ConstantOfShape", ["shape"], ["y"]),
        make_node("ConstantOfShape", ["length"], ["z"]),
    ]
    graph = _graph(nodes, {"x": ("n", 3), "length": ints(0)}, {"two": ints(2), "channels": ints(64)}, ("y", "z"))
    assert _types(graph) == [["n0", "2*n1", "64"], ["n1"]]
    assert len(graph.sizes.decided) == 1


def test_a_repeated_computation_is_read_once_even_in_a_branch():
    def filled(name):
        return [
            make_node("Abs", ["x"], [f"{name}_abs"]),
            make_node("ReduceSum", [f"{name}_abs"], [f"{name}_sum"]),
            make_node("Cast", [f"{name}_sum"], [f"{name}_size"], to=TensorProto.INT64),
            make_node("ConstantOfShape", [f"{name}_size"], [name]),
        ]

    bodies = {
        f"{name}_branch": make_graph(filled(name), name, [], [make_empty_tensor_value_info(name)])
        for name in ("then", "else")
    }
    nodes = [*filled("y"), *filled("z"), make_node("If", ["flag"], ["w"], **bodies)]
    graph = _graph(nodes, {"x": ("n",), "flag": scalar(True, bool)}, None, ("y", "z", "w"))
    assert _types(graph) == [["n1"]] * 3
    assert [str(size.usual) for size in graph.sizes.decided] == ["4*n0", "1"]


def test_a_signed_limit_leaves_a_plain_size():
    nodes = [make_node("Range", ["zero", "limit", "one"], ["y"]), make_node("ConstantOfShape", ["shape"], ["z"])]
    nodes.insert(0, make_node("Squeeze", ["shape"], ["limit"]))
    constants = {"zero": scalar(0), "one": scalar(1)}
    assert _types(_graph(nodes, {"shape": ints(0)}, constants)) == [["n2"]]
    assert _types(_graph(nodes, {"shape": ints(0)}, constants, ("y", "z"))) == [["n0"], ["n0"]]


def test_upsample_by_scales_of_which_some_are_constants():
    nodes = [make_node("Concat", ["ones", "to"], ["scales"], axis=0), make_node("Upsample", ["x", "scales"], ["y"])]
    pair = Pair(nodes, {"x": (1, 3, 4, 5), "to": floats(2)}, {"ones": np.ones(2, "float32")}, opset=9)
    assert _types(read_model(pair.proto)) == [["1", "3", "n0", "n1"]]
    for scales in ((1, 1), (2, 3), (1.5, 1)):
        pair.agree(floats(1, 3, 4, 5), np.array(scales, "float32"))


def test_a_range_of_known_length_may_start_anywhere():
    nodes = [make_node("Add", ["start", "five"], ["limit"]), make_node("Range", ["start", "limit", "one"], ["y"])]
    pair = Pair(nodes, {"start": scalar(0)}, {"five": scalar(5), "one": scalar(1)})
    assert pair.model.get_outputs()[0].shape == [5]
    pair.agree(scalar(-(1 << 55)))


def test_arithmetic_on_sizes_wraps_as_the_model_says():
    nodes = [
        make_node("Add", ["end", "one"], ["after"]),
        make_node("Slice", ["x", "zero", "end"], ["y"]),
        make_node("Slice", ["x", "zero", "after"], ["z"]),
        make_node("Cast", ["end"], ["narrow"], to=TensorProto.INT32),
        make_node("Slice", ["x", "narrow_zero", "narrow"], ["w"]),
    ]
    constants = {"zero": ints(0), "one": ints(1), "narrow_zero": ints(0, dtype="int32")}
    pair = Pair(nodes, {"x": (9,), "end": ints(0)}, constants, ("y", "z", "w"))
    for end in (3, -1, (1 << 32) + 2, (1 << 50) + 4, LARGEST, -LARGEST - 1):
        pair.agree(floats(9), ints(end))


def test_a_number_that_a_slice_clamps_is_exact_for_other_nodes():
    nodes = [make_node("Slice", ["x", "zero", "end"], ["y"]), make_node("ConstantOfShape", ["end"], ["z"], "fill")]
    pair = Pair(nodes, {"x": (9,), "end": ints(0)}, {"zero": ints(0)}, ("y", "z"))
    pair.refuses("'fill'", floats(9), ints(-3))
    pair.refuses("'fill'", floats(9), ints(LARGEST))
    pair.agree(floats(9), ints(12))


def test_a_shape_of_open_length_is_refused_by_name():
    nodes = [make_node("Compress", ["sizes", "keep"], ["shape"]), make_node("Reshape", ["x", "shape"], ["y"], "n")]
    with pytest.raises(strop.UnsupportedError, match=r"'n' .* length of its 'shape' input is open"):
        strop.compile(make_model(nodes, {"x": (6,), "sizes": ints(0, 0), "keep": np.ones(2, bool)}))
