"""Models of one or two nodes, which compile at once."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SCALES = np.array([1, 2, 3], np.float32)


def scaling(scales=SCALES, is_overridable=False):
    """y = x * scales, and z = -y."""
    width = len(scales)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "?", None, width])
    x.type.tensor_type.shape.dim[2].denotation = "DATA_TIME"
    inputs = [x, helper.make_tensor_value_info("scales", TensorProto.FLOAT, [width])] if is_overridable else [x]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "?", "t", width]) for name in "yz"]
    nodes = [helper.make_node("Mul", ["x", "scales"], ["y"]), helper.make_node("Neg", ["y"], ["z"])]
    graph = helper.make_graph(nodes, "scaling", inputs, outputs, [numpy_helper.from_array(scales, "scales")], "A graph")
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8, producer_name="tests", doc_string="A model"
    )
    helper.set_model_props(model, {"character": "a\nb\n文"})
    return model


def request(batch=2, width=3):
    return {"x": np.arange(batch * 2 * width, dtype=np.float32).reshape(batch, 1, 2, width)}
