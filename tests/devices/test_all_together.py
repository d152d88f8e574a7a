"""A quantised model with open sizes and branches: tuned over SSH, killed, saved, and run from threads at any size.

`make soak-faults` draws ten such models.
"""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from draws import draws
from networks import command, saved, wait_until
from onnx import TensorProto, helper
from quantized_models import QuantizedNetwork

import strop

pytestmark = pytest.mark.system

CHANNELS = 16
USUAL_SIDE = 12
EXPECTED = {"batch": (1, 2), "size0": (4, USUAL_SIDE), "size1": (4, USUAL_SIDE)}


def branch(seed, name):
    """A random quantised network on the outer graph's `x`. Every right engine gives it the same bits."""
    network = QuantizedNetwork(seed, is_open=True)
    network.rank = 2
    network.input_shape = (1, CHANNELS, USUAL_SIDE, USUAL_SIDE)
    graph = onnx.compose.add_prefix_graph(network.model().graph, f"{name}/", name_map={})
    graph.node.insert(0, helper.make_node("Identity", ["x"], [graph.input[0].name]))
    result = helper.make_tensor_value_info(graph.output[-1].name, TensorProto.FLOAT, [None] * 4)
    return helper.make_graph(graph.node, name, [], [result], graph.initializer)


def branching_model(seed):
    """The sign of the input's sum picks a network, and the result's values decide the size of `places`."""
    nodes = [
        helper.make_node("Constant", [], ["zero"], value_float=0.0),
        helper.make_node("ReduceSum", ["x"], ["total"], keepdims=0),
        helper.make_node("Greater", ["total", "zero"], ["is_bright"]),
        helper.make_node(
            "If", ["is_bright"], ["y"], then_branch=branch(2 * seed, "bright"), else_branch=branch(2 * seed + 1, "dark")
        ),
        helper.make_node("Greater", ["y", "zero"], ["is_active"]),
        helper.make_node("NonZero", ["is_active"], ["places"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", CHANNELS, "size0", "size1"])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * 4)
    places = helper.make_tensor_value_info("places", TensorProto.INT64, [4, None])
    graph = helper.make_graph(nodes, "branching", [x], [y, places])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def requests(seed):
    """Both branches at the least, the usual and ten times the usual size, in a random order."""
    random = np.random.default_rng(seed)
    sizes = [(1, 1, 1), (2, 7, USUAL_SIDE), (20, USUAL_SIDE, 5), (1, 10 * USUAL_SIDE, 10 * USUAL_SIDE + 1)]
    made = []
    for batch, height, width in random.permutation(sizes):
        for sign in (1, -1):
            steps = random.integers(-100, 400, (batch, CHANNELS, height, width))
            made.append({"x": (sign * steps / 128).astype(np.float32)})
    return made


def literal_answers(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return [session.run(None, request) for request in feeds]


def stored(db):
    return {(trial.variant, str(trial.schedule)) for trial in strop.Database(db).trials()}


def kill_a_tuner(path, db, address):
    dims = [f"--dim={name}={low}:{high}" for name, (low, high) in EXPECTED.items()]
    arguments = command("tune", path, "--db", db, "--device", address, "--threads", 2, "--time", "5m", *dims)
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as tuner:
        try:
            wait_until(lambda: tuner.poll() is not None or (db.exists() and len(stored(db)) > 3))
            assert tuner.poll() is None, tuner.stderr.read()
        finally:
            tuner.kill()


@draws(1)
def test_nothing_is_lost_and_every_bit_is_right(sshd, db, tmp_path, seed):
    path = saved(branching_model(seed), tmp_path / "model.onnx")
    options = {"db": db, "device": sshd.address(), "threads": 2, "dims": EXPECTED}

    kill_a_tuner(path, db, sshd.address())
    wait_until(lambda: not sshd.sessions())
    before = stored(db)
    result = strop.tune(path, trials=24, **options)
    after = stored(db)
    assert not result.failed and result.models[0].checked
    assert len(after) == len(before) + result.trials and before < after

    strop.compile(path, **options).save(tmp_path / "model.strop")
    model = strop.load(tmp_path / "model.strop")
    feeds = requests(seed)
    expected = literal_answers(path, feeds)
    with ThreadPoolExecutor(4) as callers:
        here = list(callers.map(lambda request: model.run(None, request), 3 * feeds))
    there = strop.run(tmp_path / "model.strop", feeds, device=sshd.address())
    np.testing.assert_equal(here, 3 * expected)
    np.testing.assert_equal([[array for _, array in outputs] for outputs in there], expected)
