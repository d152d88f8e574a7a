"""Compiling, running and saving models, the ONNX back end, and the errors."""

import json

import numpy as np
import onnx

import strop
import strop.backend

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    twice (float[batch, 3] x) => (float[batch, 3] y) {
        positive = Relu(x)
        y = Add(positive, positive)
    }
""")
x = np.float32([[1, -2, 3], [-4, 5, 6]])
expected = 2 * np.maximum(x, 0)

open_model = strop.compile(model.SerializeToString(), max_shapes=2, threads=1)
(info,) = open_model.get_inputs()
assert isinstance(open_model, strop.Model) and isinstance(info, strop.TensorInfo)
assert (info.name, list(info.shape), info.type, info.dtype) == ("x", ["batch", 3], "tensor(float)", "float32")
assert json.dumps(info.dtype) == '"float32"' and np.zeros(1, info.dtype).dtype == np.float32
for rows in (1, 2):
    np.testing.assert_array_equal(open_model.run(["y"], {"x": x[:rows]})[0], expected[:rows])

fixed = strop.compile(model, dims={"batch": 2}, outputs=["positive"], exact=True, threads=2)
fixed.save("fixed.strop")
loaded = strop.load("fixed.strop", threads=1)
assert (loaded.threads, loaded.target) == (1, fixed.target) and isinstance(loaded.target, str)
assert list(loaded.get_outputs()[0].shape) == [2, 3]
np.testing.assert_array_equal(loaded.run(output_names=None, input_feed={"x": x})[0], expected / 2)
np.testing.assert_array_equal(dict(strop.run("fixed.strop", {"x": x}))["positive"], expected / 2)
assert "own_run(" in open(strop.save_library("fixed.strop", "libfixed.a", name="own")).read()

assert strop.backend.supports_device("CPU") and strop.backend.is_compatible(model)
np.testing.assert_array_equal(strop.backend.prepare(model, threads=1).run([x])[0], expected)
np.testing.assert_array_equal(strop.backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x])[0], -x)

task = strop.task("conv", (1, 32, 14, 14), (32, 1, 3, 3), groups=32, strides=2, pads=1)
assert (task.op, task.attributes["groups"], task.tunable) == ("conv", 32, True)
strop.tasks([task, "zoo:tiny"], ops="conv").save("tasks.json")
assert task.id in [stored.id for stored in strop.tasks("tasks.json")]
assert "define" in strop.explain("zoo:tiny", "conv", target="neon").llvm


def raised(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except strop.StropError as error:
        return error


unknown = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "other": 1]> g (float[1] x) => (float[1] y) { y = other.Op(x) }
""")
assert isinstance(raised(loaded.run, None, {"x": x[:1]}), strop.ShapeError)
assert isinstance(raised(strop.compile, unknown), strop.UnsupportedError)
assert isinstance(raised(strop.compile, b"not a model"), strop.ModelError)
assert isinstance(raised(strop.compile, "zoo:tiny", strict=True), strop.NotTunedError)
assert isinstance(raised(strop.compile, "zoo:tiny", plugins=3), strop.InputError)
assert issubclass(strop.UnsupportedError, strop.ModelError) and issubclass(strop.DatabaseError, strop.StropError)
assert all(issubclass(kind, strop.InputError) for kind in (strop.ModelError, strop.PluginError, strop.ShapeError))
