"""Well-known architectures with seeded weights, for trying Strop without a download.

Their outputs mean nothing, but their layers, and so their speed, are those of the real networks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from strop.errors import ModelError
from strop.ir.loops import Array
from strop.ir.tensor import Shape


@dataclass(frozen=True)
class _Features:
    name: str
    channels: int


class _Network:
    """Adds layers to a model, with weights scaled to keep activations near 1."""

    def __init__(self, name: str) -> None:
        self.model = onnx.ModelProto(ir_version=8, producer_name="strop.zoo")
        self.model.opset_import.add(domain="", version=17)
        self.model.graph.name = name
        self._random = np.random.default_rng(0)

    def input(self, shape: Shape) -> _Features:
        self.model.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
        return _Features("x", shape[1])

    def output(self, shape: Sequence[int | str]) -> None:
        """Make the last layer's result the output."""
        self.model.graph.node[-1].output[0] = "y"
        self.model.graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, shape))

    def store(self, name: str, array: Array) -> str:
        self.model.graph.initializer.add(
            name=name, data_type=onnx.TensorProto.FLOAT, dims=array.shape, raw_data=array.astype("<f4").tobytes()
        )
        return name

    def integers(self, name: str, *values: int) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def uniform(self, name: str, shape: Shape, centre: float, radius: float) -> str:
        array = self._random.random(shape, np.float32)
        array *= 2 * radius
        array += centre - radius
        return self.store(name, array)

    def weights(self, name: str, shape: Shape, fan_in: int) -> str:
        """He's initialisation, whose variance of 2 / fan_in makes up for a ReLU."""
        return self.uniform(f"{name}.weight", shape, 0, math.sqrt(6 / fan_in))

    def bias(self, name: str, channels: int) -> str:
        return self.uniform(f"{name}.bias", (channels,), 0, 0.1)

    def layer(self, op: str, name: str, x: _Features, *others: str, channels: int = 0, **attributes: Any) -> _Features:
        self.model.graph.node.append(helper.make_node(op, [x.name, *others], [name], name, **attributes))
        return _Features(name, channels or x.channels)

    def conv(self, name: str, x: _Features, channels: int, size: int, stride: int = 1, groups: int = 1) -> _Features:
        depth = x.channels // groups
        weights = self.weights(name, (channels, depth, size, size), depth * size * size)
        return self.layer("Conv", name, x, weights, channels=channels, group=groups, **_window(size, stride))

    def norm(self, name: str, x: _Features, gain: float = 1) -> _Features:
        shape = (x.channels,)
        scale = self.uniform(f"{name}.weight", shape, gain, 0.2 * gain)
        mean = self.uniform(f"{name}.running_mean", shape, 0, 0.1)
        variance = self.uniform(f"{name}.running_var", shape, 1, 0.2)
        return self.layer("BatchNormalization", name, x, scale, self.bias(name, x.channels), mean, variance)

    def norm_relu(self, name: str, x: _Features) -> _Features:
        return self.layer("Relu", f"{name}.relu", self.norm(f"{name}.bn", x))

    def norm_relu6(self, name: str, x: _Features) -> _Features:
        bounds = self.store(f"{name}.min", np.array(0)), self.store(f"{name}.max", np.array(6))
        return self.layer("Clip", f"{name}.relu6", self.norm(f"{name}.bn", x), *bounds)

    def max_pool(self, name: str, x: _Features, size: int) -> _Features:
        return self.layer("MaxPool", name, x, **_window(size, 2))

    def linear(self, name: str, x: _Features, channels: int) -> _Features:
        weights = self.weights(name, (x.channels, channels), 2 * x.channels)  # no ReLU to make up for
        product = self.layer("MatMul", name, x, weights, channels=channels)
        return self.layer("Add", f"{name}.add", product, self.bias(name, channels))

    def layer_norm(self, name: str, x: _Features) -> _Features:
        scale = self.uniform(f"{name}.weight", (x.channels,), 1, 0.2)
        return self.layer("LayerNormalization", name, x, scale, self.bias(name, x.channels))

    def with_number(self, op: str, name: str, x: _Features, number: float) -> _Features:
        return self.layer(op, name, x, self.store(f"{name}.number", np.array(number)))

    def classify(self, x: _Features, classes: int) -> None:
        x = self.layer("Flatten", "flatten", self.layer("GlobalAveragePool", "avgpool", x))
        weights = self.weights("fc", (classes, x.channels), x.channels)
        self.layer("Gemm", "fc", x, weights, self.bias("fc", classes), transB=1)
        self.output((1, classes))


def _window(size: int, stride: int) -> dict[str, Any]:
    return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [(size - 1) // 2] * 4}


def _residual_block(net: _Network, name: str, x: _Features, convs: Sequence[tuple[int, int, int]]) -> _Features:
    """`convs` holds the channels, size and stride of each convolution on the branch."""
    y = x
    for number, (channels, size, stride) in enumerate(convs, 1):
        y = net.conv(f"{name}.conv{number}", y, channels, size, stride)
        if number < len(convs):
            y = net.norm_relu(y.name, y)
    y = net.norm(f"{y.name}.bn", y, gain=0.25)  # so that the sums do not grow with depth
    if y.channels != x.channels:
        x = net.conv(f"{name}.downsample", x, y.channels, 1, max(stride for _, _, stride in convs))
        x = net.norm(f"{x.name}.bn", x, gain=0.7)
    return net.layer("Relu", f"{name}.relu", net.layer("Add", f"{name}.add", y, x.name))


def _resnet(net: _Network, depths: Shape, bottleneck: bool) -> None:
    x = net.norm_relu("conv1", net.conv("conv1", net.input((1, 3, 224, 224)), 64, 7, 2))
    x = net.max_pool("maxpool", x, 3)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if bottleneck:
                convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                convs = [(width, 3, stride), (width, 3, 1)]
            x = _residual_block(net, f"layer{stage + 1}.{block}", x, convs)
    net.classify(x, 1000)


def _inverted_residual(net: _Network, name: str, x: _Features, channels: int, stride: int) -> _Features:
    y = x
    if channels > 16:  # only the first block has no expansion
        y = net.norm_relu6(f"{name}.expand", net.conv(f"{name}.expand", y, 6 * x.channels, 1))
    y = net.conv(f"{name}.depthwise", y, y.channels, 3, stride, groups=y.channels)
    y = net.conv(f"{name}.project", net.norm_relu6(y.name, y), channels, 1)
    if channels != x.channels:
        return net.norm(f"{y.name}.bn", y, gain=0.7)
    return net.layer("Add", f"{name}.add", net.norm(f"{y.name}.bn", y, gain=0.25), x.name)


def _mobilenet_v2(net: _Network) -> None:
    x = net.norm_relu6("stem", net.conv("stem", net.input((1, 3, 224, 224)), 32, 3, 2))
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for stage, (channels, depth, stride) in enumerate(stages, 1):
        for block in range(depth):
            x = _inverted_residual(net, f"stage{stage}.{block}", x, channels, 1 if block else stride)
    net.classify(net.norm_relu6("head", net.conv("head", x, 1280, 1)), 1000)


def _unet(net: _Network) -> None:
    """An encoder-decoder with the odd channel counts that pruning leaves."""

    def conv(name: str, x: _Features, channels: int) -> _Features:
        return net.norm_relu(name, net.conv(name, x, channels, 3))

    x = net.input((1, 3, 128, 128))
    skips = []
    for level, channels in enumerate((19, 37, 61), 1):
        skips.append(conv(f"down{level}.conv2", conv(f"down{level}.conv1", x, channels), channels))
        x = net.max_pool(f"down{level}.pool", skips[-1], 2)
    x = conv("middle", x, 127)
    for level, skip in enumerate(reversed(skips), 1):
        name = f"up{level}.deconv"
        channels = skip.channels
        # With stride 2, each output sees a quarter of the 16 taps.
        parameters = net.weights(name, (x.channels, channels, 4, 4), 4 * x.channels), net.bias(name, channels)
        x = net.norm_relu(name, net.layer("ConvTranspose", name, x, *parameters, channels=channels, **_window(4, 2)))
        x = net.conv(f"up{level}.conv", net.layer("Add", f"up{level}.add", x, skip.name), channels, 3)
        x = net.layer("Relu", f"{x.name}.relu", net.norm(f"{x.name}.bn", x, gain=0.5))
    net.conv("head", x, 3, 1)
    net.output((1, 3, 128, 128))


def _narrow_layer(
    net: _Network, name: str, x: _Features, channels: int, kernel: Shape, strides: Shape = ()
) -> _Features:
    """A convolution of any rank, with a bias."""
    weights = net.weights(name, (channels, x.channels, *kernel), x.channels * math.prod(kernel))
    window = {"strides": strides or (1,) * len(kernel), "pads": [(size - 1) // 2 for size in kernel] * 2}
    return net.layer("Conv", name, x, weights, net.bias(name, channels), channels=channels, **window)


def _spectrogram(net: _Network) -> None:
    """A note detector: long filters on audio, then wide ones on a picture of time by pitch."""
    frames = 172
    bins = 264
    x = _narrow_layer(net, "lowpass", net.input((1, 1, 2 * frames * bins)), 1, (255,), (2,))
    x = net.layer("Abs", "magnitude", _narrow_layer(net, "bank", x, 4, (511,), (4,)))
    x = net.layer("Reshape", "picture", x, net.integers("picture.shape", 1, 1, frames, bins), channels=1)
    x = net.norm_relu("harmonics", _narrow_layer(net, "harmonics", x, 8, (5, 5)))
    x = net.norm_relu("contours", _narrow_layer(net, "contours", x, 8, (3, 39)))
    x = net.layer("Sigmoid", "salience.sigmoid", _narrow_layer(net, "salience", x, 1, (5, 5)))
    x = net.layer("Relu", "onsets.relu", _narrow_layer(net, "onsets", x, 8, (7, 7), (1, 3)))
    _narrow_layer(net, "notes", x, 1, (7, 3))
    net.output((1, 1, frames, bins // 3))


def _image_filter(net: _Network) -> None:
    """A denoiser that never leaves full resolution."""
    x = image = net.input((1, 3, 720, 1280))
    for number, (channels, size) in enumerate(((8, 5), (8, 3), (4, 3)), 1):
        x = net.layer("Relu", f"relu{number}", _narrow_layer(net, f"conv{number}", x, channels, (size, size)))
    x = net.conv("smooth", x, 4, 3, groups=4)
    net.layer("Add", "residual", _narrow_layer(net, "head", x, 3, (3, 3)), image.name)
    net.output((1, 3, 720, 1280))


def _attention(net: _Network, name: str, x: _Features, heads: int) -> _Features:
    head_size = x.channels // heads
    by_head = net.integers(f"{name}.by_head", 0, 0, heads, head_size)

    def project(role: str, order: Shape) -> _Features:
        projected = net.linear(f"{name}.{role}", x, x.channels)
        split = net.layer("Reshape", f"{name}.{role}.split", projected, by_head)
        return net.layer("Transpose", f"{name}.{role}.heads", split, perm=order)

    queries = project("query", (0, 2, 1, 3))
    keys = project("key", (0, 2, 3, 1))
    values = project("value", (0, 2, 1, 3))
    scores = net.layer("MatMul", f"{name}.scores", queries, keys.name)
    scores = net.with_number("Div", f"{name}.scale", scores, math.sqrt(head_size))
    y = net.layer("MatMul", f"{name}.mix", net.layer("Softmax", f"{name}.softmax", scores), values.name)
    y = net.layer("Transpose", f"{name}.tokens", y, perm=(0, 2, 1, 3))
    y = net.layer("Reshape", f"{name}.join", y, net.integers(f"{name}.joined", 0, 0, x.channels))
    return net.linear(f"{name}.output", y, x.channels)


def _feed_forward(net: _Network, name: str, x: _Features) -> _Features:
    """GELU is spelt out, as PyTorch exports it at this opset."""
    wide = net.linear(f"{name}.up", x, 4 * x.channels)
    y = net.layer("Erf", f"{name}.erf", net.with_number("Div", f"{name}.scale", wide, math.sqrt(2)))
    y = net.layer("Mul", f"{name}.gate", wide, net.with_number("Add", f"{name}.shift", y, 1).name)
    return net.linear(f"{name}.down", net.with_number("Mul", f"{name}.gelu", y, 0.5), x.channels)


def _text_encoder(net: _Network) -> None:
    """The six layers of MiniLM, which turn any batch of token ids into one embedding for each text."""
    width = 384
    vocabulary = 4096
    net.model.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.INT64, ["batch", "sequence"]))
    table = _Features(net.uniform("words.weight", (vocabulary, width), 0, 1), width)
    x = net.layer_norm("words.norm", net.layer("Gather", "words", table, "x"))
    for number in range(6):
        name = f"layer{number}.attention"
        y = _attention(net, name, x, heads=12)
        x = net.layer_norm(f"{name}.norm", net.layer("Add", f"{name}.add", y, x.name))
        name = f"layer{number}.feed_forward"
        y = _feed_forward(net, name, x)
        x = net.layer_norm(f"{name}.norm", net.layer("Add", f"{name}.add", y, x.name))
    net.layer("ReduceMean", "pool", x, axes=[1], keepdims=0)
    net.output(["batch", width])


def _tiny(net: _Network) -> None:
    x = net.norm_relu("conv", net.conv("conv", net.input((1, 3, 32, 32)), 16, 3))
    x = net.max_pool("pool", x, 2)
    x = net.norm_relu6("depthwise", net.conv("depthwise", x, 16, 3, groups=16))
    net.classify(net.norm_relu("pointwise", net.conv("pointwise", x, 24, 1)), 10)


ARCHITECTURES: dict[str, Callable[[_Network], None]] = {
    "resnet18": partial(_resnet, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet50": partial(_resnet, depths=(3, 4, 6, 3), bottleneck=True),
    "mobilenet_v2": _mobilenet_v2,
    "unet": _unet,
    "spectrogram": _spectrogram,
    "image_filter": _image_filter,
    "text_encoder": _text_encoder,
    "tiny": _tiny,
}


def build(name: str) -> onnx.ModelProto:
    """Return a built-in model, with input "x" and output "y". It is the same on every call."""
    if name not in ARCHITECTURES:
        known = ", ".join(f"zoo:{known}" for known in ARCHITECTURES)
        raise ModelError(f"there is no built-in model called {name!r}. Choose one of: {known}")
    net = _Network(name)
    ARCHITECTURES[name](net)
    return net.model
