"""Small models for the tests of tuning, and a way to run the command."""

import hashlib
import json
import subprocess
import sys
import time

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

QUICK = {"repeat": 1, "min_repeat_ms": 0.1, "threads": 1}


def convolutions(*layers, size=12, channels=8, activation="Relu", seed=0, batch=1, prefix="conv"):
    """A chain of convolutions, each given as (output channels, kernel size) and named conv0, conv1..."""
    random, nodes, weights, name, depth = np.random.default_rng(seed), [], [], "x", channels
    for number, (filters, kernel) in enumerate(layers):
        values = random.standard_normal((filters, depth, kernel, kernel)) / np.sqrt(depth * kernel**2)
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"w{number}"))
        nodes.append(
            helper.make_node("Conv", [name, f"w{number}"], [f"c{number}"], f"{prefix}{number}", pads=[kernel // 2] * 4)
        )
        name, depth = f"a{number}", filters
        nodes.append(helper.make_node(activation, [f"c{number}"], [name], f"activation{number}"))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, channels, size, size])
    y = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def saved(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def fingerprint(path):
    """To compare files by: pytest takes minutes to show how two long strings of bytes differ."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def error_against_onnxruntime(compiled, model, feeds=None):
    import onnxruntime

    shape = compiled.get_inputs()[0].shape
    feeds = feeds or {"x": np.random.default_rng(1).standard_normal(shape).astype(np.float32)}
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    (got,) = compiled.run(None, feeds)
    return np.abs(got - want).max() / np.abs(want).max()


def command(*args):
    return [sys.executable, "-m", "strop", *map(str, args)]


def cli(*args, status=0):
    result = subprocess.run(command(*args), capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def cli_json(*args, status=0):
    return json.loads(cli(*args, "--json", status=status).stdout)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result
