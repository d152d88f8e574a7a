"""Measure how compile time and memory grow with the size of a graph.

python benchmarks/scaling.py                        every family at every size
python benchmarks/scaling.py wide_sum --nodes 5000  one of them

Each compilation has a fresh process, an empty database and no kernel cache. Tensors are small, so that the cost is the
graph's and not the weights'. Time is the CPU time of `strop.compile`, and memory is the process's peak.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import strop

SHAPE = (1, 16, 8, 8)


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        return name

    def constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), name := f"c{len(self.constants)}"))
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(0.1 * self._random.standard_normal(shape, np.float32))


def residual(b: Builder, size: int) -> str:
    x = "x"
    while len(b.nodes) < size:
        inner = b.node("Relu", b.node("Conv", x, b.weight(16, 16, 3, 3), b.weight(16), pads=[1] * 4))
        scaled = b.node("Mul", b.node("Conv", inner, b.weight(16, 16, 1, 1)), b.weight(16, 1, 1))
        x = b.node("Tanh", b.node("Add", x, scaled))
    return x


def transformer(b: Builder, size: int) -> str:
    def dense(x: str, rows: int, columns: int) -> str:
        return b.node("Add", b.node("MatMul", x, b.weight(rows, columns)), b.weight(columns))

    def reshaped(x: str, *last: int) -> str:
        """As exporters do it for an open batch and sequence."""
        shape = b.node("Shape", x)
        first = [b.node("Unsqueeze", b.node("Gather", shape, b.constant(axis)), b.constant([0])) for axis in (0, 1)]
        return b.node("Reshape", x, b.node("Concat", *first, b.constant(last), axis=0))

    def normalized(x: str) -> str:
        return b.node("LayerNormalization", x, b.weight(64), b.weight(64))

    x = reshaped("x", 64)
    while len(b.nodes) < size:
        orders = [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)]
        q, k, v = (b.node("Transpose", reshaped(dense(x, 64, 64), 4, 16), perm=order) for order in orders)
        shares = b.node("Softmax", b.node("Div", b.node("MatMul", q, k), b.constant(np.float32(4))))
        mixed = reshaped(b.node("Transpose", b.node("MatMul", shares, v), perm=orders[0]), 64)
        x = normalized(b.node("Add", x, dense(mixed, 64, 64)))
        x = normalized(b.node("Add", x, dense(b.node("Gelu", dense(x, 64, 128)), 128, 64)))
    return x


def _branches(b: Builder, size: int) -> list[str]:
    return [b.node("Mul", "x", b.weight(*SHAPE)) for _ in range(size - 1)]


def wide_concat(b: Builder, size: int) -> str:
    return b.node("Concat", *_branches(b, size), axis=1)


def wide_sum(b: Builder, size: int) -> str:
    return b.node("Sum", *_branches(b, size))


def views(b: Builder, size: int) -> str:
    x = "x"
    while len(b.nodes) < size:
        x = b.node("Transpose", b.node("Reshape", x, b.constant([4, 4, 64])), perm=(1, 0, 2))
        x = b.node("Slice", b.node("Unsqueeze", x, b.constant([0])), *map(b.constant, ([-1], [-65], [3], [-1])))
    return x


FAMILIES: dict[str, Callable[[Builder, int], str]] = {
    family.__name__: family for family in (residual, transformer, wide_concat, wide_sum, views)
}


def make_model(family: str, size: int) -> onnx.ModelProto:
    builder = Builder()
    y = helper.make_empty_tensor_value_info(FAMILIES[family](builder, size))
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SHAPE)
    graph = helper.make_graph(builder.nodes, family, [x], [y], builder.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def measure(family: str, size: int) -> tuple[float, float]:
    """Seconds and megabytes."""
    model, compile_model = make_model(family, size), strop.compile  # naming it imports it
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        start = time.process_time()
        compile_model(model, threads=1, db=Path(folder) / "empty.db")
        seconds = time.process_time() - start
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 1000, 2000, 5000])
    args = parser.parse_args()
    if unknown := set(args.families) - set(FAMILIES):
        parser.error(f"there is no family {min(unknown)!r}. Choose from: {', '.join(FAMILIES)}")
    os.environ["STROP_CACHE"] = "off"
    print("| Graph | " + " | ".join(f"{size:,} nodes" for size in args.nodes) + " |")
    print("|---|" + "--:|" * len(args.nodes))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for family in args.families or FAMILIES:
            print(f"| {family} |", end="", flush=True)
            for size in args.nodes:
                seconds, megabytes = pool.submit(measure, family, size).result()
                print(f" {seconds:.1f} s, {megabytes:.0f} MB |", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
