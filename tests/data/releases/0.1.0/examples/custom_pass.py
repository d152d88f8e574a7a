"""A pass that rewrites the graph. Tuning and compiling take the same pipeline, so they see the same tasks.

python examples/custom_pass.py [TRIALS]
strop tasks MODEL --plugin examples/custom_pass.py --pass fold_output_scale --dump graphs
"""

import sys

import numpy as np
import onnx

import strop
from strop import extend


@extend.graph_pass(after="fold_constants")
def fold_output_scale(graph):
    """div(matmul(x, W), c)  ->  matmul(x, W / c)"""
    consumers = graph.consumers()

    def fold(node, original):
        for match in extend.matches(("div", "product", "divisor"), node):
            product, divisor = match.values["product"], match.values["divisor"]
            if not isinstance(product, extend.Node) or not isinstance(product.op, extend.MatMul):
                continue
            x, weights = product.inputs
            are_constant = isinstance(weights, extend.Constant) and isinstance(divisor, extend.Constant)
            is_float_scalar = divisor.shape == () and divisor.dtype == "float32"
            if are_constant and is_float_scalar and len(consumers[original.inputs[0]]) == 1:
                scaled = extend.Constant.of(weights.array / divisor.array)
                return extend.Node.of(product.op, [x, scaled], [*product.origins, *node.origins])
        return node

    return graph.rewrite(fold)


def make_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        classifier (float[8, 32] x) => (float[8, 24] y) <float temperature = {4}> {
            logits = MatMul(x, weights)
            y = Div(logits, temperature)
        }
    """)
    weights = np.random.default_rng(0).standard_normal((32, 24), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    return model


def main(trials=20):
    model, pipeline = make_model(), strop.Pipeline(passes=[fold_output_scale])
    print("without:", strop.tasks(model)[0].variants[0].description)
    print("with:", strop.tasks(model, pipeline=pipeline)[0].variants[0].description)
    strop.tune(model, pipeline=pipeline, trials=trials)
    feeds = {"x": np.ones((8, 32), np.float32)}
    (y,) = strop.compile(model, pipeline=pipeline, strict=True).run(None, feeds)
    np.testing.assert_allclose(y, strop.compile(model).run(None, feeds)[0], atol=1e-5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
