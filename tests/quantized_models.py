"""Random quantised networks in QDQ form, on which every right engine gives the same answer.

All scales are powers of two and all sums are short, so float32 makes no rounding error. Many values are then ties.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class QuantizedNetwork:
    """A chain of random layers with skip connections."""

    def __init__(self, seed, is_open=False):
        self.random = np.random.default_rng(seed)
        self.nodes = []
        self.constants = []
        self.dtype = self.pick(np.uint8, np.uint8, np.int8)
        self.rank = self.pick(1, 2, 2, 2, 3)
        self.is_open = is_open
        spatial = [int(self.random.integers(3, 30 // self.rank)) for _ in range(self.rank)]
        self.input_shape = (self.pick(1, 2), self.pick(1, 3, 5, 16, 24, 64), *spatial)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def integers(self, dtype, shape=()):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def activation_parameters(self):
        limits = np.iinfo(self.dtype)
        middle = (int(limits.min) + int(limits.max)) // 2
        zero = self.pick(limits.min, middle + 1, middle + int(self.random.integers(-60, 60)))
        return np.float32(2.0 ** self.pick(-4, -5, -6)), self.dtype(zero)

    def rounded(self, x, parameters=None):
        names = [self.constant(value) for value in parameters or self.activation_parameters()]
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *names), *names)

    def weights(self, shape, axis, depth):
        dtype = self.pick(np.int8, np.int8, np.uint8)
        each = self.pick((), (shape[axis],))
        exponents = -7 - round(np.log2(depth) / 2) + self.random.integers(0, 2, each)
        zero = np.full(each, 0 if dtype == np.int8 else 128, dtype)
        if self.pick(False, False, True):
            zero = (zero + self.random.integers(-9, 9, each)).astype(dtype)
        operands = (self.integers(dtype, shape), np.asarray(2.0**exponents, np.float32), zero)
        return self.node("DequantizeLinear", *map(self.constant, operands), axis=axis)

    def bias(self, count):
        sixty_fourths = self.random.integers(-64, 64, count, np.int32)
        return self.node("DequantizeLinear", self.constant(sixty_fourths), self.constant(np.float32(1 / 64)))

    # Layers. Each takes a tensor and its channels, and returns the same for its result.

    def convolution(self, x, channels):
        groups = self.pick(1, 1, 1, channels, 2 if channels % 2 == 0 else 1)
        filters = channels if groups == channels > 1 else groups * self.pick(1, 5, 16, 19, 32)
        size = self.pick(1, 3) if self.rank == 3 else self.pick(1, 1, 3, 3, 5)
        if channels // groups * size**self.rank > 600:
            size = 1
        dilation = self.pick(1, 1, 2)
        shape = (filters, channels // groups, *[size] * self.rank)
        operands = [x, self.weights(shape, 0, np.prod(shape[1:])), self.bias(filters)][: self.pick(2, 3, 3)]
        pads = [dilation * (size // 2)] * 2 * self.rank
        return self.node("Conv", *operands, group=groups, pads=pads, dilations=[dilation] * self.rank), filters

    def down_and_up(self, x, channels):
        """A stride of 2, and a transposed convolution that doubles the size again."""
        shape = (self.pick(4, 7, 16), channels, *[1] * self.rank)
        x = self.rounded(self.node("Conv", x, self.weights(shape, 0, channels), strides=[2] * self.rank))
        size = self.pick(2, 4) if self.rank < 3 else 2
        groups = self.pick(1, 2) if shape[0] % 2 == 0 else 1
        filters = self.pick(3, 16)
        weights = self.weights((shape[0], filters, *[size] * self.rank), 1, shape[0] * 2**self.rank)
        geometry = {"strides": [2] * self.rank, "pads": [size // 2 - 1] * 2 * self.rank}
        return self.node("ConvTranspose", x, weights, group=groups, **geometry), filters * groups

    def linear(self, x, channels):
        last = [0, *range(2, self.rank + 2), 1]
        columns = self.pick(1, 7, 32, 40)
        product = self.node(
            "MatMul", self.node("Transpose", x, perm=last), self.weights((channels, columns), 1, channels)
        )
        biased = self.node("Add", product, self.bias(columns))
        return self.node("Transpose", biased, perm=np.argsort(last).tolist()), columns

    def residual(self, x, channels):
        shape = (channels, channels, *[1] * self.rank)
        branch = self.rounded(self.node("Conv", x, self.weights(shape, 0, channels)))
        return self.node(self.pick("Add", "Add", "Sub", "Mul", "Max"), *self.pick((x, branch), (branch, x))), channels

    def concatenation(self, x, channels):
        branch, more = self.convolution(x, channels)
        return self.node("Concat", x, self.pick(self.rounded, str)(branch), axis=1), channels + more

    def pooling(self, x, channels):
        geometry = {"kernel_shape": [3] * self.rank, "pads": [1] * 2 * self.rank}
        return self.node("MaxPool", x, strides=[self.pick(1, 2)] * self.rank, **geometry), channels

    def padding(self, x, channels):
        pads = self.constant(np.array([0, 0, *[1] * self.rank, 0, 0, *[0] * self.rank]))
        fill = self.constant(np.float32(self.pick(0, 0, 0.25, 0.001953125)))
        return self.node("Pad", x, pads, fill, mode=self.pick("constant", "constant", "edge")), channels

    def upsampling(self, x, channels):
        scales = self.constant(np.array([1, 1, 2, *[1] * (self.rank - 1)], np.float32))
        return self.node("Resize", x, "", scales, mode="nearest"), channels

    def gate(self, x, channels):
        """Like SiLU, as quantisers write it."""
        factor = self.rounded(self.node("HardSigmoid", x, alpha=0.25, beta=0.5))
        return self.node("Mul", x, factor), channels

    def excitation(self, x, channels):
        summary = self.rounded(self.node("GlobalMaxPool", x))
        shape = (channels, channels, *[1] * self.rank)
        return self.node("Mul", x, self.rounded(self.node("Conv", summary, self.weights(shape, 0, channels)))), channels

    def activation(self, x):
        match self.pick("none", "none", "Relu", "Clip", "LeakyRelu"):
            case "Relu":
                return self.node("Relu", x)
            case "Clip":
                return self.node("Clip", x, self.constant(np.float32(0)), self.constant(np.float32(self.pick(1, 6))))
            case "LeakyRelu":
                return self.node("LeakyRelu", x, alpha=0.125)
        return x

    def model(self):
        layers = [self.convolution] * 4 + [self.down_and_up, self.linear, self.residual, self.concatenation]
        layers += [self.pooling, self.padding, self.upsampling, self.gate, self.excitation]
        parameters = self.activation_parameters()
        x = self.rounded("x", parameters)
        channels = self.input_shape[1]
        outputs = []
        for _ in range(self.pick(2, 3, 4)):
            if self.pick(False, False, False, True):
                outputs.append(x)
            y, channels = self.pick(*layers)(x, channels)
            parameters = self.pick(parameters, self.activation_parameters())
            x = self.rounded(self.activation(y), parameters)
        dims = list(self.input_shape)
        if self.is_open:
            dims = ["batch", dims[1], *(f"size{axis}" for axis in range(self.rank))]
        graph = helper.make_graph(
            self.nodes,
            "quantized",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, dims)],
            [helper.make_empty_tensor_value_info(name) for name in (*outputs, x)],
            self.constants,
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    def feeds(self):
        shape = self.input_shape
        if self.is_open:
            shape = (self.pick(1, 2, 3), shape[1], *self.random.integers(1, 40 // self.rank, self.rank))
        return {"x": (self.random.integers(-400, 400, shape) / 128).astype(np.float32)}
