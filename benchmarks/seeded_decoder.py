"""Write a language model with seeded weights of a few bits, in the operators that onnxruntime-genai exports.

    python benchmarks/seeded_decoder.py FOLDER

By default it has the sizes of Llama 3.2 1B: 1.24 billion weights of 4 bits. Its text is nonsense, but it takes as much
time and memory as a trained model.
"""

import argparse
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

DATA_FILE = "model.onnx.data"
DEFAULTS = {
    "layers": 16,
    "width": 2048,
    "hidden": 8192,
    "heads": 32,
    "key_heads": 8,
    "vocabulary": 128256,
    "positions": 4096,
    "bits": 4,
    "block": 32,
}
ROTARY_BASE = 10000


class Decoder:
    """Collects the nodes. Each weight goes to the data file as soon as it is drawn."""

    def __init__(self, sizes: argparse.Namespace, data: BinaryIO) -> None:
        self.sizes = sizes
        self.data = data
        self.head_size = sizes.width // sizes.heads
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self.inputs = [
            helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "length"]),
            helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        ]
        self.outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "length", None])]

    def stored(self, array: NDArray[Any]) -> str:
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=f"weight{len(self.tensors)}", data_type=dtype, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": DATA_FILE, "offset": self.data.tell(), "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(array.data)
        self.tensors.append(tensor)
        return tensor.name

    def node(self, op: str, *inputs: str, outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        """Return the name of its first output. Any further `outputs` follow that."""
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name, *outputs], name, **attributes))
        return name

    def microsoft(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.node(op, *inputs, domain="com.microsoft", **attributes)

    def integers(self, values: Any) -> str:
        return self.node("Constant", value=onnx.numpy_helper.from_array(np.array(values, np.int64)))

    def weights(self, depth: int, columns: int) -> tuple[str, str]:
        """Return codes and scales with which a product keeps the size of its input."""
        bits, block = self.sizes.bits, self.sizes.block
        codes = self.random.integers(256, size=(columns, depth // block, block * bits // 8), dtype=np.uint8)
        scales = self.random.standard_normal((columns, depth // block), np.float32) * (3 / 2**bits / depth**0.5)
        return self.stored(codes), self.stored(scales)

    def product(self, x: str, depth: int, columns: int, weights: tuple[str, str] | None = None) -> str:
        form = {"K": depth, "N": columns, "bits": self.sizes.bits, "block_size": self.sizes.block}
        return self.microsoft("MatMulNBits", x, *(weights or self.weights(depth, columns)), accuracy_level=4, **form)

    def gains(self) -> str:
        return self.stored(self.random.uniform(0.5, 1.5, self.sizes.width).astype(np.float32))

    def add_and_normalize(self, residual: str, x: str) -> tuple[str, str]:
        """Return the sum, and the sum normalised."""
        total = f"sum{len(self.nodes)}"
        op = "SkipSimplifiedLayerNormalization"
        return total, self.microsoft(op, residual, x, self.gains(), outputs=("", "", total), epsilon=1e-5)

    def shared_attention_inputs(self) -> list[str]:
        """Return each sample's last position, the total length, and the rotary embedding's cosines and sines."""
        ones = self.node("ReduceSum", "attention_mask", self.integers([1]), keepdims=0)
        last = self.node("Sub", ones, self.integers([1]))
        total = self.node("Gather", self.node("Shape", "attention_mask"), self.integers(1))
        speeds = float(ROTARY_BASE) ** -np.linspace(0, 1, self.head_size // 2, endpoint=False)
        angles = np.outer(np.arange(self.sizes.positions), speeds).astype(np.float32)
        lengths = [self.node("Cast", x, to=TensorProto.INT32) for x in (last, total)]
        return [*lengths, self.stored(np.cos(angles)), self.stored(np.sin(angles))]

    def attention(self, x: str, layer: int, shared: list[str]) -> str:
        sizes = self.sizes
        pasts = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        presents = tuple(f"present.{layer}.{part}" for part in ("key", "value"))
        for names, length, declared in ((pasts, "past", self.inputs), (presents, "total", self.outputs)):
            shape = ["batch", sizes.key_heads, length, self.head_size]
            declared += [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]
        projected = self.product(x, sizes.width, (sizes.heads + 2 * sizes.key_heads) * self.head_size)
        heads = {"num_heads": sizes.heads, "kv_num_heads": sizes.key_heads, "do_rotary": 1}
        mixed = self.microsoft("GroupQueryAttention", projected, "", "", *pasts, *shared, outputs=presents, **heads)
        return self.product(mixed, sizes.width, sizes.width)

    def feed_forward(self, x: str) -> str:
        gate = self.product(x, self.sizes.width, self.sizes.hidden)
        up = self.product(x, self.sizes.width, self.sizes.hidden)
        gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.product(gated, self.sizes.hidden, self.sizes.width)

    def model(self) -> onnx.ModelProto:
        sizes = self.sizes
        shared = self.shared_attention_inputs()
        codes, scales = self.weights(sizes.width, sizes.vocabulary)
        table = self.node("Reshape", codes, self.integers([sizes.vocabulary, -1]))
        form = {"bits": sizes.bits, "block_size": sizes.block}
        residual = self.microsoft("GatherBlockQuantized", table, "input_ids", scales, **form)
        x = self.node("SimplifiedLayerNormalization", residual, self.gains(), epsilon=1e-5)
        for layer in range(sizes.layers):
            residual, x = self.add_and_normalize(residual, self.attention(x, layer, shared))
            residual, x = self.add_and_normalize(residual, self.feed_forward(x))
        self.product(x, sizes.width, sizes.vocabulary, (codes, scales))
        self.nodes[-1].output[0] = "logits"
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.tensors)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help=f"default {default}")
    sizes = parser.parse_args()
    sizes.folder.mkdir(parents=True, exist_ok=True)
    with (sizes.folder / DATA_FILE).open("wb") as data:
        model = Decoder(sizes, data).model()
    (sizes.folder / "model.onnx").write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main()
