"""An operator bound to an ONNX type, behind a convolution. It reads whichever layout that is tuned to write.

python examples/operator_in_model.py [TRIALS]
strop tune MODEL --plugin examples/operator_in_model.py
"""

import sys

import numpy as np
import onnx

import strop
from strop import extend


@extend.operator(domain="com.example", op_type="SelfSimilarity")
def self_similarity(x, *, radius=1):
    """Each pixel's features times those of each neighbour, with one output channel for each neighbour."""
    (batch, channels, height, width), side = x.shape, 2 * radius + 1

    def product(n, shift, row, column, c):
        neighbour = (n, c, row + shift // side - radius, column + shift % side - radius)
        return x[n, c, row, column] * x.padded(neighbour, 0)

    return extend.reduce("sum", (batch, side * side, height, width), channels, product)


def make_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "com.example": 1]>
        matcher (float[1, 16, 20, 20] x) => (float[1, 9, 20, 20] y) {
            features = Conv<pads = [1, 1, 1, 1]>(x, weights)
            similarity = com.example.SelfSimilarity<radius = 1>(features)
            y = Relu(similarity)
        }
    """)
    weights = np.random.default_rng(0).standard_normal((32, 16, 3, 3), np.float32) / 12
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    return model


def main(trials=60):
    model = make_model()
    strop.tune(model, plugins=self_similarity, trials=trials)
    compiled = strop.compile(model, plugins=self_similarity, strict=True)
    (y,) = compiled.run(None, {"x": np.ones((1, 16, 20, 20), np.float32)})
    assert y.shape == (1, 9, 20, 20)
    for kernel in strop.profile(model, plugins=self_similarity, time=0.05).kernels:
        print(f"{kernel.name}: {kernel.description}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
