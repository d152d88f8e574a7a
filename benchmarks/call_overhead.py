#!/usr/bin/env python3
"""What one call costs on a model with next to no work, one Relu on 8 floats, beside ONNX Runtime."""

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from onnx import TensorProto, helper

import strop
from strop.report.peers.engines import EngineSetup, import_engine

CALLS, ROUNDS = 2000, 50


def relu(size: int | str) -> bytes:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [size]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    return bytes(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    )


def main() -> None:
    feeds = {"x": np.ones(8, np.float32)}
    with NamedTemporaryFile(suffix=".onnx") as file:
        Path(file.name).write_bytes(relu(8))
        peer = import_engine("onnxruntime")(EngineSetup(file.name, feeds, 1))
    calls: dict[str, Callable[[], object]] = {
        "onnxruntime": peer.bind(feeds),
        "strop": partial(strop.compile(relu(8), threads=1).run, None, feeds),
        "strop, open shape": partial(strop.compile(relu("n"), threads=1).run, None, feeds),
    }
    rounds = [[timeit.timeit(call, number=CALLS) for call in calls.values()] for _ in range(ROUNDS)]
    best = np.min(rounds, axis=0) / CALLS
    for name, seconds in zip(calls, best):
        print(f"{name:20}{seconds * 1e6:6.2f} us{seconds / best[0]:6.2f}x")


if __name__ == "__main__":
    main()
