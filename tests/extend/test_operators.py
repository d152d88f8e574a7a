"""Custom operators: their language, their definitions as data, and their place in models."""

import json
import math
import random

import numpy as np
import onnx
import pytest
from draws import draws

import strop
from strop import extend
from strop.extend import compute, reduce
from strop.frontends.onnx import Binding, read_model
from strop.graph.task import Task
from strop.ir.substitution import at_sizes

X = np.random.default_rng(0).standard_normal((5, 7), np.float32)


@extend.operator
def matmul(a, b):
    return reduce("sum", (a.shape[0], b.shape[1]), a.shape[1], lambda i, j, r: a[i, r] * b[r, j])


@extend.operator(domain="com.example", op_type="Moments")
def moments(x, weights=None, *, scale=1.0, mode="plain", shift=(0,)):
    rows, columns = x.shape
    total = reduce("sum", rows, columns, lambda i, r: x.padded((i, r + shift[0])) * (weights[r] if weights else 1))
    spread = compute(x.shape, lambda i, j: extend.where(x[i, j] > 0, x[i, j] - total[i] / columns, -math.inf) * scale)
    return total, spread if mode == "plain" else x


def model_of(body, outputs="y"):
    header = '<ir_version: 10, opset_import: ["": 18, "com.example": 1]>'
    return onnx.parser.parse_model(f"{header} g (float[5, 7] x) => (float[] {outputs}) {{ {body} }}")


MOMENTS = model_of("total, y = com.example.Moments<scale = 2.0, shift = [1]>(x)")


def task_of(function, **settings):
    bound = extend.operator(op_type="Relu", name="f", **settings)(function)
    return strop.tasks(model_of("y = Relu(x)"), plugins=bound)[0]


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda x, i, j: x * 0.5 * i + j / 2 + (i + 0.25), None),
        (lambda x, i, j: abs(x) ** 1.5 - x**2 + 2**x + x // 0.3 + x % 2, None),
        (lambda x, i, j: (i == j) + (i != 2) * x + ((x > 0) & ~(j < 2.5)) + (i - j) // 2 + i * j % 3, None),
        (
            lambda x, i, j: np.float32(2) * extend.exp(-x) + extend.maximum(x, i),
            lambda x, i, j: 2 * np.exp(-x) + np.maximum(x, i),
        ),
        (lambda x, i, j: extend.cast(x * 9, "int32") // -2 % 3 + i, lambda x, i, j: (x * 9).astype(int) // -2 % 3 + i),
    ],
)
def test_arithmetic_is_numpys(element, expected):
    got = extend.operator(lambda x: compute(x.shape, lambda i, j: element(x[i, j], i, j)))(X)
    np.testing.assert_allclose(got, (expected or element)(X, *np.indices(X.shape)), rtol=1e-5, atol=1e-5)


def test_indices_from_data_are_clamped():
    take = extend.operator(lambda x, at: compute(at.shape, lambda i: x[at[i] + 1, at[i] * i % 7]))
    at = np.array([0, 2, -9, 2**62, -(2**63)])
    got = take(X, at)
    assert got[:3].tolist() == [X[1, 0], X[3, 2], X[0, -18 % 7]] and got[3] in X[4] and got[4] in X[0]


def test_constants_outputs_and_composition():
    by_weights = matmul.compile(X, X.T, constants=[1], threads=1)
    np.testing.assert_allclose(by_weights(2 * X), 2 * X @ X.T, atol=1e-5)
    with pytest.raises(strop.InputError, match="Leave out constants"):
        by_weights(X, X.T)
    total, same = moments(X, X[0], mode="copy", shift=[0])
    np.testing.assert_allclose(total, X @ X[0], atol=1e-5)
    assert (same == X).all()
    cubed = extend.operator(lambda a: matmul(matmul(a, a), a))
    assert cubed(np.int32([[1, 2], [3, 4]])).tolist() == [[37, 54], [81, 118]]
    assert matmul(X.astype("float16"), X.T.astype("float16")).dtype == "float16"


def test_it_is_traced_once_for_each_shape():
    traced = []
    double = extend.operator(lambda x: traced.append(x.shape) or compute(x.shape, lambda *i: x[i] * 2))
    for x in (X, X[0], X + 1, X[1]):
        assert (double(x) == 2 * x).all()
    assert traced == [(5, 7), (7,)]


def test_attributes_come_from_the_node_and_a_binding_wins():
    (y,) = strop.compile(MOMENTS, plugins=moments).run(None, {"x": X})
    np.testing.assert_allclose(y, np.where(X > 0, 2 * (X - X[:, 1:].sum(1, keepdims=True) / 7), -np.inf), atol=1e-5)
    negate = extend.operator(op_type="Relu")(lambda x: compute(x.shape, lambda *i: -x[i]))
    assert (strop.compile(model_of("y = Relu(x)"), plugins=negate).run(None, {"x": X})[0] == -X).all()
    with pytest.raises(strop.UnsupportedError, match="--plugin"):
        strop.compile(MOMENTS)
    with pytest.raises(strop.PluginError, match=r"node 'y'.*'moments'.*'bogus'"):
        strop.compile(model_of("y = com.example.Moments<bogus = 1>(x)"), plugins=moments)


def test_the_id_follows_the_definition_alone():
    def scaled(factor):
        return task_of(lambda x: compute(x.shape, lambda i, j: x[i, j] * factor)).id

    assert scaled(0.0) == task_of(lambda t: compute((5, 7), lambda *at: t[at] * 0)).id
    assert len({scaled(0.0), scaled(-0.0), scaled(1.5), scaled(math.nan)}) == 4
    task = task_of(lambda x: reduce("sum", 5, 7, lambda i, r: x[i, r] * x.padded((i, r + 1))))
    assert str(task) == "f 5x7" and task._entries[0].variant.task.flops == 2 * 5 * 7


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: compute(7, lambda i: x[0, i + 1]), r"test_operators.py, line \d+: .* from 1 to 7.*\.padded"),
        (lambda x: compute(7, lambda i: x[-1, i]), "padded"),
        (lambda x: compute(7, lambda i: x[i]), "has 2 axes"),
        (lambda x: compute(7, lambda i: x[0, i / 2]), "whole number"),
        (lambda x: compute(7, lambda i: max(x[0, i], 0)), "maximum"),
        (lambda x: compute(7, lambda i: math.exp(x[0, i])), "strop.extend"),
        (lambda x: compute(7, lambda i: x), "Index each tensor"),
        (lambda x: compute(5, lambda i: reduce("sum", (), 7, lambda r: x[i, r])[()]), "index of another stage"),
        (lambda x: compute(-1, lambda i: 0), "not a shape"),
        (lambda x: reduce("mean", 5, 7, lambda i, r: x[i, r]), "no reducer"),
        (lambda x: compute(5, lambda i: sum(x[i, 0] * n for n in range(3000))), "nested too deeply"),
        (lambda x: x[0, 0], "returned Element"),
        (lambda x: 1 / 0, r"'f' failed at .*test_operators.py, line \d+: ZeroDivisionError"),
    ],
)
def test_a_faulty_operator_is_refused(function, message):
    with pytest.raises(strop.PluginError, match=message):
        task_of(function)


def test_a_task_file_needs_no_plugin(tmp_path):
    found = strop.tasks(MOMENTS, plugins=moments, ops="custom")
    found.save(path := tmp_path / "tasks.json")
    assert list(strop.tasks(path)) == list(found) != []
    document = json.loads(path.read_text())
    document["tasks"][0]["attributes"]["definition"]["stages"][-1]["shape"] = [6, 7]
    path.write_text(json.dumps(document))
    with pytest.raises(strop.InputError, match="a read can leave"):
        strop.tasks(path)


@draws(3)
def test_a_damaged_definition_is_refused_or_stays_in_bounds(seed):
    (task,) = strop.tasks(MOMENTS, plugins=moments)
    draw = random.Random(seed)
    junk = [
        -1,
        0,
        1,
        2,
        3,
        9,
        2**62,
        1.5,
        None,
        "index",
        "bool",
        "int8",
        "mod",
        "mul",
        "read",
        "select",
        "iota",
        "%x\n",
    ]
    whole = strop.task("custom", X.shape, **json.loads(json.dumps(task.attributes)))
    assert whole.id == task.id
    accepted = 0
    for _ in range(1000):
        attributes = json.loads(json.dumps(task.attributes))
        stage = draw.choice(attributes["definition"]["stages"])
        part = draw.choice([*stage["terms"], stage["shape"]])
        part[draw.randrange(len(part))] = draw.choice(junk)
        try:
            damaged = strop.task("custom", X.shape, **attributes)
        except strop.InputError:
            continue
        op = damaged._entries[0].variant.task.op
        result = op.evaluate(X)  # raises IndexError if it leaves a tensor
        assert result.shape == damaged._entries[0].variant.task.output.shape
        accepted += 1
    assert 5 <= accepted < 500  # a little of the damage is harmless, and only that reaches the check of bounds


@pytest.mark.parametrize(
    ("x", "element"),
    [
        (np.int64([2**50, -(2**50)]), lambda x, i: x + i),
        (np.int32([2**30, 2**30]), lambda x, i: x * (i * 5000)),
        (np.uint64([2**63, 2**63]), lambda x, i: x + i),
        (np.zeros(2000, "int64"), lambda x, i: i**5 + x),
        (np.int64([-3, 0, 7]), lambda x, i: x**21 + x**0),
        (np.float32([1, 2, -1, 0.3]), lambda x, i: x // 0.1),
    ],
    ids=["sum with an index", "product with an index", "unsigned", "power of an index", "whole power", "quotient"],
)
def test_arithmetic_is_exact_where_numpys_is(x, element):
    got = extend.operator(lambda x: extend.compute(x.shape, lambda i: element(x[i], i)))(x)
    expected = element(x, np.arange(len(x), dtype="uint64" if x.dtype == "uint64" else "int64"))
    np.testing.assert_array_equal(got, expected, strict=True)


# Open sizes


def open_model_of(body, inputs="float[rows, columns] x"):
    header = '<ir_version: 10, opset_import: ["": 18, "com.example": 1]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) {{ {body} }}")


def open_operator(function):
    return extend.operator(domain="com.example", op_type="F", name="f", handles_open_sizes=True)(function)


def smoothed(x):
    rows, columns = x.shape
    mean = reduce("sum", rows, columns, lambda i, r: x[i, r] / columns)
    return compute((rows, columns + 1), lambda i, j: x.padded((i, j - 1), 2) + x.padded((i, j)) - mean[i])


def flattened(x):
    rows, columns = x.shape
    return compute(rows * columns, lambda i: x[i // columns, i % columns] / extend.sqrt(columns) - x[0, 0])


def differences(x):
    rows, columns = x.shape
    shape = (extend.least(rows, 3), extend.greatest(columns - 1, 0))
    return compute(shape, lambda i, j: x[i, j + 1] - x[i, j] + (j < columns // 2))


@pytest.mark.parametrize(
    ("function", "in_numpy"),
    [
        (smoothed, None),
        (differences, None),
        (flattened, lambda x: (x / np.float32(x.shape[1] ** 0.5) - x[:1, :1]).ravel()),
    ],
)
def test_an_operator_that_handles_open_sizes_is_compiled_once(function, in_numpy, tmp_path):
    operator = open_operator(function)
    source = open_model_of("h = Concat<axis = 0>(x, x) f = com.example.F(h) y = Abs(f)")
    strop.compile(source, plugins=operator).save(tmp_path / "model.strop")
    model = strop.load(tmp_path / "model.strop")
    for rows, columns in [(5, 7), (1, 1), (0, 3), (2, 0), (3, 33)]:
        x = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
        (got,) = model.run(None, {"x": x})
        expected = abs((in_numpy or operator)(np.concatenate([x, x])))
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_an_open_task_holds_its_definition_for_every_size():
    (value,) = read_model(
        open_model_of("y = com.example.F(x)"), Binding(is_open=True), {"com.example.F": open_operator(smoothed).tracer}
    ).outputs.values()
    task = Task(value.op, tuple(x.type for x in value.inputs))
    restored = Task.from_json(json.loads(json.dumps(task.to_json())))
    assert restored == task
    np.testing.assert_allclose(at_sizes(restored, X.shape).op.evaluate(X), extend.operator(smoothed)(X), atol=1e-6)


def test_each_run_checks_what_an_operator_needs_of_open_sizes():
    @open_operator
    def weighted(x, weights):
        extend.require(extend.equals(x.shape[0] % 2, 0), "the rows must come in pairs")
        return compute(x.shape, lambda i, j: x[i, j] * weights[j])

    source = open_model_of("[weigh] y = com.example.F(x, w)", "float[rows, columns] x, float[count] w")
    model = strop.compile(source, plugins=weighted)
    np.testing.assert_array_equal(model.run(None, {"x": X[:4, :5], "w": X[0]})[0], X[:4, :5] * X[0, :5])
    for x, weights in [(X, X[0]), (X[:4], X[0, :6])]:
        with pytest.raises(strop.ShapeError, match="weigh"):
            model.run(None, {"x": x, "w": weights})


@pytest.mark.parametrize(
    ("operator", "reason"),
    [
        (extend.operator(domain="com.example", op_type="F")(smoothed), "'smoothed' needs.*handles_open_sizes=True"),
        (open_operator(lambda x: moments(x)[1]), "'moments' needs.*handles_open_sizes=True"),
        (open_operator(lambda x: smoothed(x) if x.shape[0] > 2 else x), r"test_operators.py, line \d+: whether"),
    ],
)
def test_an_operator_that_needs_numbers_is_compiled_for_each_shape(operator, reason):
    with pytest.warns(UserWarning, match=reason):
        model = strop.compile(open_model_of("y = com.example.F(x)"), plugins=operator)
    np.testing.assert_array_equal(model.run(None, {"x": X})[0], operator(X))


def test_a_read_that_is_outside_at_every_size_is_refused():
    operator = open_operator(lambda x: compute(x.shape, lambda i, j: x[i, j + 1]))
    with pytest.raises(strop.PluginError, match=r"index 1 of .* runs from 1 to"):
        strop.compile(open_model_of("y = com.example.F(x)"), plugins=operator)


def test_each_run_checks_what_a_pass_needs_of_open_sizes():
    third_column = open_operator(lambda x: compute(x.shape, lambda i, j: x[i, 2]))

    @extend.graph_pass(level=0, handles_open_sizes=True)
    def replace_nodes(graph):
        return graph.rewrite(lambda node, _: third_column.node(*node.inputs, origins=node.origins))

    model = strop.compile(open_model_of("[only] y = Abs(x)"), plugins=replace_nodes)
    np.testing.assert_array_equal(model.run(None, {"x": X})[0], X[:, [2] * 7])
    with pytest.raises(strop.ShapeError, match="only"):
        model.run(None, {"x": X[:, :2]})


@pytest.mark.system
def test_an_open_operator_is_tuned_once_for_every_size(tmp_path):
    settings = {"plugins": open_operator(smoothed), "db": tmp_path / "tuning.db", "threads": 1}
    source = open_model_of("y = com.example.F(x)")
    strop.tune(source, trials=3, **settings)
    model = strop.compile(source, strict=True, **settings)
    np.testing.assert_allclose(model.run(None, {"x": X})[0], extend.operator(smoothed)(X), atol=1e-5)
