"""Write the nine architectures of the onnx package's `light` test data, with seeded weights.

python benchmarks/light_models.py FOLDER

As shipped, each large weight is one value repeated, which would hide a channel in the wrong place. The weights
written here keep activations near unit size. A final softmax shrinks errors, so its logits are an output too.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def seeded(
    shape: tuple[int, ...], name: str, readers: dict[str, onnx.NodeProto], random: np.random.Generator
) -> NDArray[np.float32]:
    """A weight that suits the node that reads it."""
    reader, seen_as = readers[name], shape
    while reader.op_type in ("Reshape", "Unsqueeze"):
        reader = readers[name := reader.output[0]]
        seen_as = tuple(size for size in shape if size > 1)
    role = (reader.op_type, list(reader.input).index(name))
    if role in (("Conv", 1), ("Gemm", 1)):  # each Gemm has transB, so outputs come first in both
        weights = random.standard_normal(seen_as, np.float32) * math.sqrt(2 / math.prod(seen_as[1:]))
        return weights.reshape(shape)
    if role in (("BatchNormalization", 1), ("BatchNormalization", 4), ("Mul", 1)):  # scales and variances
        # A residual branch is kept small, or each block would double the variance.
        is_last = role[1] == 1 and readers[reader.output[0]].op_type == "Sum"
        return random.uniform(0.7, 1.3, shape).astype(np.float32) * np.float32(0.3 if is_last else 1)
    return random.standard_normal(shape, np.float32) * np.float32(0.1)


def with_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    graph, random = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    readers = {name: node for node in nodes for name in node.input}
    # Small weights are stored, but were trained for pixels from 0 to 255, so they are replaced too.
    shapes = {name: array.shape for name, array in stored.items() if array.dtype.kind == "f"}
    shapes |= {n.output[0]: tuple(stored[n.input[0]].tolist()) for n in graph.node if n.op_type == "ConstantOfShape"}
    arrays = stored | {name: seeded(shape, name, readers, random) for name, shape in shapes.items() if name in readers}
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name in readers]
    outputs = list(graph.output)
    if nodes[-1].op_type == "Softmax":
        outputs.append(helper.make_value_info(nodes[-1].input[0], outputs[0].type))
    inputs = [value for value in graph.input if value.name not in arrays]
    graph = helper.make_graph(nodes, graph.name, inputs, outputs, weights)
    return helper.make_model(graph, ir_version=4, opset_imports=model.opset_import)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    if not (sources := sorted(LIGHT.glob("*.onnx"))):
        parser.error(f"this onnx package has no models in {LIGHT}. Install the version in constraints.txt")
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        onnx.save(with_weights(onnx.load(source)), path := folder / source.name.removeprefix("light_"))
        print(f"Wrote {path}.")


if __name__ == "__main__":
    main()
