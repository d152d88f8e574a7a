import numpy as np
import pytest
from frontends.support import make_model
from graph.models import Net
from onnx import helper

import strop


@pytest.fixture(scope="session")
def adder():
    """sum = a + b, and twice = 2 * n."""
    nodes = [helper.make_node("Add", ["a", "b"], ["sum"]), helper.make_node("Add", ["n", "n"], ["twice"])]
    inputs = {"a": (2, 3), "b": (3,), "n": np.zeros(2, "uint8")}
    return strop.compile(make_model(nodes, inputs, outputs=("sum", "twice")), threads=1)


@pytest.fixture(scope="session")
def convnet(tmp_path_factory):
    """A saved model whose stages have many work items, its feeds, and its output on one thread."""
    net, path = Net(), tmp_path_factory.mktemp("models") / "convnet.strop"
    y = net.input(1, 16, 40, 40)
    for kernel in (3, 1, 3):
        y = net.MaxPool(net.Relu(net.conv(y, 16, 16, kernel)), kernel_shape=[3, 3], pads=[1] * 4)
    strop.compile(net.model(y), threads=3).save(path)
    return path, net.feeds, strop.load(path, threads=1).run(None, net.feeds)[0]
