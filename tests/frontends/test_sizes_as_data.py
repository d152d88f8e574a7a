"""Models that compute with their open sizes. Each is read once, and must agree with ONNX Runtime at many sizes."""

import itertools
import re

import numpy as np
import onnx.parser
import pytest
from frontends.support import assert_same, floats, run_onnxruntime

import strop
from strop.errors import InputError, OpenSizeError, ShapeError
from strop.frontends.onnx import Binding, read_model
from strop.graph.graph import Constant
from strop.ir.substitution import at_sizes

END = (1 << 63) - 1
SIZES = (0, 1, 2, 3, 6, 7)


def parse(inputs, body, opset=18):
    """A model from ONNX's text form. `y` and `z` are its outputs, and `#(1, 2)`, `#3` or `#0.5` is a constant.

    `rows` and `columns` hold the first two sizes of `x` as vectors, and `n` is its first size as a scalar.
    """
    constants = {}
    words = body.split("#")
    for number, word in enumerate(words[1:], 1):
        is_vector = word.startswith("(")
        length = word.index(")") + 1 if is_vector else min(word.index(mark) for mark in ",)" if mark in word)
        values = word[:length].strip("(,)")
        dtype = "float" if "." in values else "int64"
        shape = f"[{values.count(',') + 1}]" if is_vector else ""
        constants[f"c{number}"] = f"{dtype}{shape} c{number} = {{{values}}}"
        words[number] = f"c{number}{word[length:]}"
    outputs = ", ".join(name for name in "yz" if re.search(rf"\b{name}(, z)? =", body))
    sizes = "rows = Shape<end=1>(x) columns = Shape<start=1, end=2>(x) n = Squeeze(rows)"
    nodes = "".join(words).replace(";", "\n")
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> test ({inputs}) => ({outputs}) '
        f"<{', '.join(constants.values())}> {{ {sizes} {nodes} }}"
    )


def read_open(model):
    return read_model(model, Binding(is_open=True))


def evaluate(graph, feeds):
    """The outputs by the operators' definitions, or None if the graph refuses these inputs."""
    values = [feeds[axis.input].shape[axis.axis] for axis in graph.sizes.axes]
    if graph.sizes.unmet(values):
        return None
    arrays = {value: feeds[value.name] for value in graph.inputs}

    def array(value):
        return value.array if isinstance(value, Constant) else arrays[value]

    for node in graph.nodes:
        shape = at_sizes(node.shape, values)
        is_empty = 0 in shape
        op = at_sizes(node.op, values)
        arrays[node] = np.empty(shape, node.dtype) if is_empty else op.evaluate(*map(array, node.inputs))
        assert arrays[node].shape == shape
    return None if any(map(array, graph.checks.values())) else list(map(array, graph.outputs.values()))


def requests(model):
    """Inputs at every combination of sizes of the named dimensions."""
    shapes = {x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] for x in model.graph.input}
    names = sorted({dim for shape in shapes.values() for dim in shape if isinstance(dim, str)})
    for sizes in itertools.product(SIZES if len(names) < 3 else SIZES[:4], repeat=len(names)):
        chosen = dict(zip(names, sizes))
        yield {name: floats(*(chosen.get(dim, dim) for dim in shape)) for name, shape in shapes.items()}


def assert_agrees(model, run):
    """Strop may take more inputs than ONNX Runtime only if some are empty, and fewer only then, too."""
    compared = 0
    for feeds in requests(model):
        actual = run(feeds)
        has_empty = any(array.size == 0 for array in feeds.values())
        try:
            expected = run_onnxruntime(model, feeds)
        except Exception:  # ONNX Runtime's errors have no common base
            assert actual is None or has_empty, {name: array.shape for name, array in feeds.items()}
            continue
        if actual is None:
            assert has_empty, {name: array.shape for name, array in feeds.items()}
        else:
            assert_same(actual, expected)
            compared += 1
    assert compared


MATRIX = "float[a, b] x"
VECTOR = "float[a] x"
PAIR = "float[a, b] x, float[c, d] w"
AS_FLOAT = "f = Cast<to=1>(rows);"
BRANCH = "y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>"
MODELS = {
    "broadcast": (PAIR, "y = Add(x, w)"),
    "broadcast three ways": ("float[a] x, float[b] v, float[c] w", "t = Less(x, v); y = Where(t, w, x); z = Mul(v, w)"),
    "broadcast against a number": (VECTOR, "y = Add(x, #(1.0, 2.0, 3.0))"),
    "batch of products": ("float[a, 2, b] x, float[c, d, 3] w", "y = MatMul(x, w)"),
    "bias": ("float[a, 2] x, float[2, b] v, float[c, d] w", "y = Gemm(x, v, w)"),
    "slope": (PAIR, "t = Add(x, w); y = PRelu(t, w)"),
    "expand": (PAIR, "s = Shape(w); y = Expand(x, s)"),
    "expand as PyTorch does": (
        MATRIX,
        "m = Sub(rows, #1); r = Relu(m); s = Concat<axis=0>(r, #(-1), #(-1)); e = Equal(s, #-1); t = Where(e, #1, s);"
        "y = Expand(x, t)",
    ),
    "concat": (PAIR, "y = Concat<axis=0>(x, w)"),
    "reshape by -1": (MATRIX, "y = Reshape(x, #(-1, 3))"),
    "reshape by another input": (PAIR, "r = Shape<end=1>(w); s = Concat<axis=0>(r, #(-1)); y = Reshape(x, s)"),
    "reshape to another input": (PAIR, "s = Shape(w); y = Reshape<allowzero=1>(x, s)"),
    "reshape keeps an axis": ("float[a, b, 4] x", "y = Reshape(x, #(0, -1, 2)); z = Flatten<axis=2>(x)"),
    "squeeze": (MATRIX, "y = Squeeze(x, #(1))"),
    "tile": (MATRIX, "s = Concat<axis=0>(#(2), rows); y = Tile(x, s)"),
    "stride that is 0 at large sizes": (
        MATRIX,
        "m = Mod(columns, #4); p = Slice(x, #(0), m, #(1)); t = Softmax(p); r = Slice(t, #(-1), #(-99), #(0), #(-1));"
        "c = Slice(r, #(0), #(1), #(1)); y = Neg(c)",
    ),
    "stride that shrinks as a size grows": (
        MATRIX,
        "m = Sub(#(99), columns); s = Concat<axis=0>(rows, m); q = ReduceSum(x, #(1)); e = Expand(q, s);"
        "t = CumSum(e, #0); c = Slice(t, #(1), #(3), #(1)); y = Neg(c)",
    ),
    "split evenly": (VECTOR, "y, z = Split<num_outputs=2>(x)"),
    "split by sizes": (MATRIX, "r = Sub(rows, columns); s = Concat<axis=0>(columns, r); y, z = Split(x, s)"),
    "slice by sizes": (MATRIX, "s = Sub(columns, #3); y = Slice(x, s, columns); m = Neg(columns); z = Slice(x, m, s)"),
    "slice backward by sizes": (
        MATRIX,
        "s = Sub(columns, #3); e = Sub(#1, columns); y = Slice(x, s, e, #(0), #(-1)); z = Slice(x, e, s, #(0), #(-2))",
    ),
    "slice of weights": (VECTOR, "t = Slice(#(1.0, 2.0, 3.0), #(0), rows); y = Add(x, t)"),
    "pad to a multiple": (
        VECTOR,
        "r = Mod(rows, #4); m = Sub(#4, r); p = Mod(m, #4); s = Concat<axis=0>(#(0), p); t = Pad(x, s);"
        "y = Reshape(t, #(-1, 4))",
    ),
    "pad or crop": (VECTOR, "p = Sub(#3, rows); s = Concat<axis=0>(#(1), p); y = Pad(x, s)"),
    "pad by edges": (MATRIX, 'y = Pad<mode="edge">(x, #(2, 0, 1, 3))'),
    "gather by position": (MATRIX, "y = Gather(x, #-2); i = Sub(n, #3); z = Gather<axis=1>(x, i)"),
    "gather by constants": (MATRIX, "y = Gather(x, #(2, -2, 0))"),
    "gather by a range": (PAIR, "r = Range(#0, n, #1); y = Gather(w, r)"),
    "gather by data": (PAIR, "i = ArgMax<axis=1>(w); y = Gather(x, i); z = GatherElements<axis=1>(x, i)"),
    "scatter": (MATRIX, "i = ArgMax<axis=1>(x); u = ReduceMin(x, #(1)); y = ScatterElements<axis=1>(x, i, u)"),
    "ranges": (MATRIX, "m = Squeeze(columns); y = Range(m, n, #2); z = Range(n, m, #-1)"),
    "range by an open step": (VECTOR, "s = Add(n, #1); y = Range(#1, #9, s)"),
    "ranges of floats": (VECTOR, "f = Cast<to=1>(n); y = Range(#0.5, f, #0.3); z = Range(f, #0.0, #-0.5)"),
    "range from ones": (VECTOR, "o = ConstantOfShape<value=int64[1]{1}>(rows); y = NonZero(o)"),
    "top k": (MATRIX, "k = Min(columns, #3); y, z = TopK(x, k)"),
    "triangle": (MATRIX, "k = Sub(n, #2); y = Trilu<upper=0>(x, k); z = EyeLike<k=1>(x)"),
    "one hot": (MATRIX, "i = ArgMin<axis=1, keepdims=0>(x); y = OneHot(i, columns, #(0.0, 2.0))"),
    "reductions": (MATRIX, "y = ReduceSum(x, #(1)); z = CumSum<reverse=1>(x, #0)"),
    "mean": ("float[a, 2] x", "t = Pad(x, #(1, 0, 0, 0)); y = ReduceMean(t, #(0))"),
    "count": (MATRIX, "s = Shape(x); y = ReduceProd(s); z = Size(x)"),
    "division": (MATRIX, "m = Sub(rows, #4); y = Div(m, #3); d = Add(columns, #1); z = Div(m, d)"),
    "division by a negative": (MATRIX, "d = Sub(#-1, columns); y = Div(rows, d); z = Div(rows, #-2)"),
    "remainders": (VECTOR, "m = Sub(rows, #4); y = Mod(m, #3); z = Mod<fmod=1>(m, #3)"),
    "logic": (
        MATRIX,
        "p = Less(rows, columns); q = Equal(rows, #2); r = Not(q); y = Or(p, q); t = And(p, r); z = Where(t, rows, #9)",
    ),
    "scale": (MATRIX, AS_FLOAT + "r = Sqrt(f); s = Div(#1.0, r); y = Mul(x, s)"),
    "sizes through floats": (
        VECTOR,
        AS_FLOAT + "p = Mul(f, #0.7); q = Cast<to=7>(p); y = ConstantOfShape(q);"
        "r = Div(f, #3.0); s = Ceil(r); t = Cast<to=7>(s); z = ConstantOfShape(t)",
    ),
    "remainders through floats": (
        VECTOR,
        AS_FLOAT + "r = Mod<fmod=1>(f, #4.0); p = Less(r, #1.5); q = Where(p, f, #2.0); s = Cast<to=7>(q);"
        "y = ConstantOfShape(s); z = Neg(q)",
    ),
    "negative sizes through floats": (
        VECTOR,
        AS_FLOAT + "p = Sub(f, #4.0); q = Div(p, #3.0); r = Add(q, #1.0); s = Floor(r); y = Cast<to=7>(s);"
        "z = Cast<to=7>(q)",
    ),
    "decided branch": (VECTOR, "c = GreaterOrEqual(n, #0);" + BRANCH),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_graph_is_right_at_every_size(name):
    model = parse(*MODELS[name])
    graph = read_open(model)
    assert_agrees(model, lambda feeds: evaluate(graph, feeds))


@pytest.mark.parametrize("name", MODELS)
def test_one_program_is_right_at_every_size(name, tmp_path):
    model = parse(*MODELS[name])
    program = strop.compile(model, threads=1)
    program.save(tmp_path / "model.strop")  # which fails for a model that compiles for each shape

    def run(feeds):
        try:
            return program.run(None, feeds)
        except InputError:
            return None

    assert_agrees(model, run)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_are_clamped_as_with_fixed_sizes(step):
    for start, end in itertools.product((-END, -4, -1, 0, 2, END), repeat=2):
        model = parse(VECTOR, f"y = Slice(x, #({start}), #({end}), #(0), #({step}))")
        graph = read_open(model)
        for size in SIZES:
            x = floats(size)
            assert_same(evaluate(graph, {"x": x}), [x[max(start, -size) : end : step]])


def output_shape(inputs, body):
    return str(list(read_open(parse(inputs, body)).outputs["y"].shape))


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (AS_FLOAT + "p = Mul(f, #2.0); q = Floor(p); s = Cast<to=7>(q); y = ConstantOfShape(s)", "[2*n0]"),
        (AS_FLOAT + "p = Div(f, #32.0); q = Ceil(p); s = Cast<to=7>(q); y = ConstantOfShape(s)", "[((n0 + 31) // 32)]"),
        (f"y = Slice(x, #(-1), #({END}))", "[min(1, n0)]"),
        (f"y = Slice(x, #(1), #({END}), #(0), #(2))", "[(n0 // 2)]"),
        (f"y = Slice(x, #(0), #({(1 << 31) - 1}))", "[n0]"),
        ("t = Slice(#(1.0, 2.0, 3.0), #(0), rows); u = Add(x, t); y = Neg(t)", "[min(3, n0)]"),
        ("t = Slice(#(1.0, 2.0, 3.0), #(0), rows); z = Add(x, t); y = Neg(t)", "[n0]"),
    ],
)
def test_formulas_stay_short(body, shape):
    assert output_shape(VECTOR, body) == shape


def test_a_kernel_that_is_not_launched_takes_no_scratch():
    model = parse(MATRIX, "t = Transpose(x); u = Softmax(t); y = MatMul(x, u)")
    (y,) = strop.compile(model, threads=1).run(None, {"x": np.empty((0, 1 << 40), np.float32)})
    assert y.shape == (0, 0)


def test_sizes_are_found_for_an_image_of_few_pixels(tmp_path):
    model = parse("float[batch, 1, height, width] x", "t = MaxPool<kernel_shape=[3, 3]>(x); y = Reshape(t, #(1, 16))")
    program = strop.compile(model, threads=1)
    program.save(tmp_path / "model.strop")  # which fails for a model that compiles for each shape
    feeds = {"x": floats(1, 1, 4, 10)}
    assert_same(program.run(None, feeds), run_onnxruntime(model, feeds))


def test_a_size_that_is_used_as_data_is_one_node():
    graph = read_open(parse(*MODELS["scale"]))
    assert [node.op.kind for node in graph.nodes] == ["from_sizes", "elementwise"]


def test_sizes_that_must_be_equal_get_one_symbol():
    inputs = ", ".join(["float[a, b] x", *(f"float[a, b] w{number}" for number in range(20))])
    graph = read_open(parse(inputs, f"y = Concat<axis=0>({', '.join(f'w{number}' for number in range(20))}, x)"))
    assert len({value.shape[1] for value in graph.inputs}) == 1
    assert len({value.shape[0] for value in graph.inputs}) == 21
    assert len(graph.sizes.requirements) == 20


def test_weights_settle_a_size_that_an_earlier_node_needs_as_a_number():
    model = parse(MATRIX, f"c = Equal(columns, #2); {BRANCH}; z = MatMul(x, #(1.0, 2.0))")
    graph = read_open(model)
    assert graph.inputs[0].shape[1] == 2
    assert_agrees(model, lambda feeds: evaluate(graph, feeds))


def test_a_reshape_that_would_mix_samples_rules_out_the_broadcast():
    body = "t = Add(x, w); s = Concat<axis=0>(rows, #(-1, 2)); y = Reshape(t, s)"
    assert output_shape("float[a, 6] x, float[b, 6] w", body) == "[n0, 3, 2]"


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(x, #5); t = Slice(#(1.0, 2.0, 3.0), #(0), rows); z = Add(x, t)",
        "t = Gather(x, #0); u = Slice(#(1.0, 2.0), #(0), rows); y = Sum(x, t, u); z = Reshape(y, #(-1, 3))",
        "y = MatMul(x, #(1.0, 2.0)); z = MatMul(x, #(1.0, 2.0, 3.0))",
    ],
)
def test_a_model_that_no_size_fits_is_refused(body):
    with pytest.raises(ShapeError, match=r"node 'z'"):
        read_open(parse(VECTOR, body))


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        ("float[a, b, c, d, e, f] x", "y = Squeeze(x)", r"float32\[a,b,c,d,e,f\]"),
        ("float[?, b, c, d, e, f] x", "y = Squeeze(x)", r"float32\[x.shape\[0\],b,c,d,e,f\]"),
        ("float[] x", "y = Neg(x)", "number of axes"),
    ],
)
def test_what_needs_a_number_says_so(inputs, body, message):
    with pytest.raises(OpenSizeError, match=message):
        read_open(parse(inputs, body))
