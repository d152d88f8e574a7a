"""List and tune a hundred models that share layers, then compile each of them with --strict.

    python benchmarks/many_models.py [--models 100] [--time 60]

The models are ResNet-18s cut short after a varying block, each with a classifier of its own size.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

import strop
from strop.frontends.onnx import load_proto


def write_models(folder: Path, count: int) -> list[Path]:
    whole = load_proto("zoo:resnet18")
    weights = {tensor.name: tensor for tensor in whole.graph.initializer}
    ends = [at for at, node in enumerate(whole.graph.node) if node.op_type == "Add"]
    for number in range(count):
        nodes = list(whole.graph.node[: ends[number % len(ends)] + 2])
        used = [weights[name] for node in nodes for name in node.input if name in weights]
        head = np.random.default_rng(number).standard_normal((used[-1].dims[0], 10 + number), np.float32)
        nodes += [
            helper.make_node("GlobalAveragePool", [nodes[-1].output[0]], ["pooled"], "pool"),
            helper.make_node("Flatten", ["pooled"], ["flat"], "flatten"),
            helper.make_node("MatMul", ["flat", "head"], ["y"], "head"),
        ]
        y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(nodes, "cut", whole.graph.input, [y], [*used, numpy_helper.from_array(head, "head")])
        onnx.save(helper.make_model(graph, opset_imports=whole.opset_import), folder / f"model{number:03}.onnx")
    return sorted(folder.glob("*.onnx"))


def peak_memory(*args: object) -> int:
    """Of one `strop` command. A small process starts it, since a child's count begins at its parent's size."""
    watcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL)"
    watcher += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    return int(subprocess.check_output([sys.executable, "-c", watcher, sys.executable, "-m", "strop", *map(str, args)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--time", type=float, default=60)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        paths = write_models(folder, arguments.models)
        largest = max(paths, key=os.path.getsize)
        alone = peak_memory("tasks", largest)
        start = time.monotonic()
        together = peak_memory("tasks", folder, "-o", folder / "tasks.json")
        seconds, found = time.monotonic() - start, strop.tasks(folder / "tasks.json")
        print(f"{len(paths)} models, {sum(map(os.path.getsize, paths)) / 1e6:.0f} MB, listed in {seconds:.0f} s.")
        print(f"{found.summary.kernels} kernels in {len(found)} tasks; {found.summary.tunable_tasks} are tunable.")
        print(f"Peak memory is {together / alone:.2f} times that for the largest model alone.", flush=True)

        result = strop.tune(folder / "tasks.json", time=arguments.time, db=folder / "tuning.db")
        for path in paths:
            strop.compile(path, db=folder / "tuning.db", strict=True)
        print(f"After {result.trials} trials from the task file, each model compiles with --strict.")


if __name__ == "__main__":
    main()
