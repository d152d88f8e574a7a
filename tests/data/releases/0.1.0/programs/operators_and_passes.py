"""The language of operators, and passes that read and build graphs."""

import json
import math
from pathlib import Path

import numpy as np
import onnx

import strop
from strop import extend


@extend.operator
def functions(x):
    assert x.rank == 1 and x.shape == (5,) and x.dtype == "float32"
    assert x.dtype in {"float32", "float64"} and x.dtype.startswith("float") and f"{x.dtype}" == "float32"
    assert isinstance(x.dtype, str) and json.dumps(x.dtype) == '"float32"' and np.dtype(x.dtype) == np.float32

    def element(i):
        v = x[i]
        total = extend.exp(v) + extend.log(v) + extend.sqrt(v) + extend.power(v, 1.5) + extend.sin(v) - extend.cos(v)
        total += extend.tanh(v) * extend.erf(v) / extend.sigmoid(v) + extend.floor(v) + extend.ceil(v) + extend.rint(v)
        total += extend.fma(v, v, extend.clamp(v, 1, 2)) + extend.abs(-v) + extend.minimum(v, 1) + v**2 + i / 2
        return extend.where((v > 1) & ~(v >= 3) | (i == 0), total, extend.maximum(v, 2))

    return extend.compute(x.shape, element)


x = np.array([0.3, 0.8, 1.4, 2.6, 3.2], np.float32)
total = np.exp(x) + np.log(x) + np.sqrt(x) + x**1.5 + np.sin(x) - np.cos(x) + np.floor(x) + np.ceil(x) + np.rint(x)
total += np.tanh(x) * np.array([math.erf(v) for v in x]) * (1 + np.exp(-x))
total += 2 * x * x + x.clip(1, 2) + x + np.minimum(x, 1) + np.arange(5) / 2
np.testing.assert_allclose(functions(x), np.where([1, 0, 1, 1, 0], total, np.maximum(x, 2)), rtol=1e-5)


@extend.operator(name="looked_up")
def look_up(table, at, *, shift=0):
    rows = extend.compute((at.shape[0], table.shape[1]), lambda i, j: table[at[i], j])
    peaks = extend.reduce("max", at.shape, table.shape[1], lambda i, r: rows.padded((i + shift, r), -1))
    return peaks, extend.compute(at.shape, lambda i: extend.cast(at[i] // 2 + at[i] % 2, "int32"))


table, at = np.arange(12, dtype=np.float32).reshape(4, 3), np.array([3, 0, 9])
compiled = look_up.compile(table, at, constants=[0], threads=1, shift=1)
assert isinstance(look_up, extend.Operator) and isinstance(compiled, extend.CompiledOperator)
peaks, halves = compiled(at)
assert peaks.tolist() == [2, 11, -1] and halves.tolist() == [2, 0, 5] and halves.dtype == np.int32
compiled.model.save("look_up.strop")
assert strop.load("look_up.strop").get_inputs()[0].type == "tensor(int64)"


@extend.operator(domain="com.example", op_type="Scale")
def scale(x, bias=None, *, factor):
    assert bias is None
    return extend.compute(x.shape, lambda *index: x[index] * factor)


@extend.operator
def swish(x):
    return extend.compute(x.shape, lambda *index: x[index] * extend.sigmoid(x[index]))


@extend.graph_pass(name="own_swish", after="fold_constants", level=1)
def replace_swish(graph):
    assert isinstance(graph.inputs[0], extend.Input) and graph.inputs[0].name == "x" and list(graph.outputs) == ["y"]
    (conv,) = (node for node in graph.nodes if isinstance(node.op, extend.Conv))
    assert conv.op == extend.Conv((1, 1), (1, 1), (1, 1, 1, 1)) and conv.op.groups == 1 and conv.origins == ("c",)
    assert conv.shape == (1, 4, 6, 6) and all(type(size) is int for size in conv.shape) and conv.dtype == "float32"
    assert isinstance(conv.inputs[1], extend.Constant) and conv.inputs[1].array.sum() == 27
    assert len(graph.consumers()[conv]) == 2 and conv.type.nbytes == 4 * conv.type.size
    assert [node.op.name for node in graph.nodes if isinstance(node.op, extend.Custom)] == ["scale"]

    def rule(node, original):
        for match in extend.matches(("mul", "x", [("tanh", "x"), ("sigmoid", "x")]), node):
            return swish.node(match.values["x"], origins=match.origins)
        return node

    return graph.rewrite(rule)


def spell_out_softmax(graph):
    def rule(node, original):
        if not isinstance(node.op, extend.Softmax):
            return node

        def make(op, *inputs):
            return extend.Node.of(op, inputs, node.origins)

        turned = make(extend.Transpose((0, 2, 3, 1)), node.inputs[0])
        rows = make(extend.Reshape((36, 4)), turned)
        halves = [make(extend.Slice((start, 0), (1, 1), (18, 4)), rows) for start in (0, 18)]
        mixed = make(extend.MatMul(), make(extend.Concat(0), *halves), extend.Constant.of(np.eye(4, dtype="float32")))
        powers = make(extend.Elementwise("exp"), mixed)
        shares = make(extend.Elementwise("div"), powers, make(extend.Reduce("sum", (1,)), powers))
        return make(extend.Transpose((0, 3, 1, 2)), make(extend.Reshape((1, 6, 6, 4)), shares))

    return graph.rewrite(rule)


model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "com.example": 1]>
    net (float[1, 3, 6, 6] x) => (float[1, 4, 6, 6] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, weights)
        gate = Sigmoid(c)
        gated = Mul(c, gate)
        scaled = com.example.Scale<factor = 0.5>(gated)
        y = Softmax<axis = 1>(scaled)
    }
""")
weights = np.ones((4, 3, 3, 3), np.float32) * np.float32([0, 0.25, 0.25, 0.5])[:, None, None, None]
model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
feeds = {"x": np.random.default_rng(0).standard_normal((1, 3, 6, 6), np.float32)}

own = extend.graph_pass(before="fuse")(spell_out_softmax)
assert isinstance(own, extend.Pass)
pipeline = extend.Pipeline(passes=[own], disabled=["fold_batch_norm"], layouts={"c": "planar"}, dump="graphs")
options = {"plugins": [scale, replace_swish], "pipeline": pipeline}
assert len(strop.tasks(model, ops="custom", **options)) == 2
assert "swish(" in next(Path("graphs").glob("*own_swish*")).read_text()
(y,) = strop.compile(model, **options).run(None, feeds)
np.testing.assert_allclose(y, dict(strop.run(model, feeds, plugins=scale, opt_level=0))["y"], atol=1e-5)

# Every name of a pass or a layout in the manual is accepted.
NAMES = """fold_constants merge_views merge_repeats recognise_log_partition recognise_gelu delay_views
recognise_normalization put_queries_first fuse_attention fold_batch_norm nest_concats fuse channels_last strips
layout_search""".split()
usual = [task.id for task in strop.tasks("zoo:tiny")]
assert [task.id for task in strop.tasks("zoo:tiny", pipeline=strop.Pipeline(0, NAMES))] == usual
assert len(strop.tasks("zoo:tiny", pipeline=strop.Pipeline(disabled=NAMES))) > len(usual)
for layout in ("channels_last", "planar", "blocked"):
    assert set(usual) <= {task.id for task in strop.tasks("zoo:tiny", pipeline=strop.Pipeline(layouts=layout))}
