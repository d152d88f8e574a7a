"""Write small ONNX models as expressions, and draw random ones."""

from itertools import count

import numpy as np
from frontends.support import make_model, run_onnxruntime
from onnx import helper
from templates import cases, reference

import strop
from strop.codegen.cpu.back_end import CpuBackEnd
from strop.frontends.onnx import read_model
from strop.graph.dump import Dump
from strop.graph.fused import run_passes
from strop.graph.pipeline import ResolvedPipeline


def to_kernels(graph):
    return run_passes(graph, ResolvedPipeline().without(CpuBackEnd.skipped_passes), Dump(None)).kernels()


class Net:
    """`net.Relu(x)` adds a node and returns its output's name. Operands other than names are constants."""

    def __init__(self, seed=0):
        self.nodes, self.feeds, self.constants = [], {}, {}
        self._noise, self._numbers = np.random.default_rng(seed), count()

    def noise(self, *shape):
        return np.asarray(self._noise.standard_normal(shape), "float32")

    def input(self, *shape):
        self.feeds[name := f"x{next(self._numbers)}"] = self.noise(*shape)
        return name

    def constant(self, value):
        array = np.asarray(value)
        self.constants[name := f"c{next(self._numbers)}"] = array.astype("float32") if array.dtype == float else array
        return name

    def __getattr__(self, op):
        def add(*operands, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in operands]
            self.nodes.append(helper.make_node(op, names, [name := f"v{next(self._numbers)}"], **attributes))
            return name

        return add

    def conv(self, x, channels, filters, kernel=3, **attributes):
        weights = self.noise(filters, channels, kernel, kernel) / (kernel * channels**0.5)
        return self.Conv(x, weights, self.noise(filters), pads=[kernel // 2] * 4, **attributes)

    def twins(self, x, channels, kernel):
        """Two convolutions that share their weights, and scale them differently."""
        weights = self.constant(self.noise(channels, channels, kernel, kernel) / (kernel * channels**0.5))
        for _ in range(2):
            x = self.norm(self.Conv(x, weights, pads=[kernel // 2] * 4), channels)
        return x

    def norm(self, x, channels):
        return self.BatchNormalization(x, *self.noise(3, channels), np.abs(self.noise(channels)) + 0.5)

    def model(self, *outputs):
        return make_model(self.nodes, self.feeds, self.constants, outputs)

    def kernels(self, *outputs):
        return to_kernels(read_model(self.model(*outputs))).kernels

    def check(self, *outputs, threads=1, levels=(3,)):
        model = self.model(*outputs)
        expected = run_onnxruntime(model, self.feeds)
        for level in levels:
            compiled = strop.compile(model, threads=threads, opt_level=level)
            compiled.run(None, {name: x * np.float32("nan") for name, x in self.feeds.items()})  # poisons the arena
            for got, want in zip(compiled.run(None, self.feeds), expected, strict=True):
                assert got.dtype == want.dtype
                assert reference.error(got.astype(float), want.astype(float)) < 1e-4, f"at level {level}"


def random_net(draw):
    """A net, and the names of its outputs."""
    net, shapes = Net(draw.getrandbits(32)), {}
    for _ in range(draw.randint(1, 2)):
        shape = (draw.choice((1, 1, 2)), draw.choice(cases.COUNTS[:12]), draw.randint(1, 8), draw.randint(1, 8))
        shapes[net.input(*shape)] = shape
    for _ in range(draw.randint(3, 16)):
        small = [name for name, shape in shapes.items() if np.prod(shape) < 5000]
        x = draw.choice(small if draw.random() < 0.3 else small[-1:])
        name, shape = draw.choice((_elementwise, _elementwise, _layer, _layer, random_movement))(draw, net, x, shapes)
        shapes[name] = tuple(shape)
    return net, list(dict.fromkeys([name, *draw.sample(list(shapes), draw.randint(0, 3))]))


def _elementwise(draw, net, x, shapes):
    shape = shapes[x]
    if draw.random() < 0.3:
        return getattr(net, draw.choice(("Relu", "Sigmoid", "Tanh", "Neg", "HardSwish", "Identity")))(x), shape
    fitting = [name for name, other in shapes.items() if all(a in (1, b) for a, b in zip(other, shape))]
    options = [draw.choice(fitting)] * 3 + [net.noise(*cases.broadcastable(draw, shape)), net.noise(shape[1], 1, 1)]
    op = getattr(net, draw.choice(("Add", "Add", "Mul", "Mul", "Sub", "Max")))
    return op(*draw.sample([x, draw.choice(options)], 2)), shape


def _layer(draw, net, x, shapes):
    n, c, h, w = shape = shapes[x]
    filters, kernel, stride = draw.choice(cases.COUNTS[:12]), draw.choice((1, 3)), draw.choice((1, 1, 2))
    strided, strides = (-(-h // stride), -(-w // stride)), [stride] * 2
    match draw.randrange(14):
        case 9:
            return net.twins(x, c, kernel), shape
        case 10:
            axes = draw.sample(range(4), draw.randint(1, 3))
            deviation = net.Sub(x, net.ReduceMean(x, axes=axes))
            return net.Div(deviation, net.Sqrt(net.Add(net.ReduceMean(net.Pow(deviation, 2.0), axes=axes), 0.5))), shape
        case 11:
            bounded = net.Tanh(x)
            scores = net.MatMul(net.Mul(bounded, 0.5), net.Transpose(bounded, perm=[0, 1, 3, 2]))
            masked = net.Add(scores, net.noise(*cases.broadcastable(draw, (n, c, h, h))))
            return net.MatMul(net.Softmax(masked), x), shape
        case 12:
            return net.Mul(net.Mul(x, 0.5), net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), shape
        case 13:
            wide = net.Relu(net.conv(x, c, filters, 1))
            narrow = net.conv(net.Relu(net.conv(wide, 1, filters, 3, strides=strides, group=filters)), filters, c, 1)
            return narrow, (n, c, *strided)
        case 0 | 1:
            return net.conv(x, c, filters, kernel, strides=strides), (n, filters, *strided)
        case 2:
            return net.conv(x, 1, c, kernel, strides=strides, group=c), (n, c, *strided)
        case 3:
            weights = net.noise(c, filters, 2, 2) / c**0.5
            return net.ConvTranspose(x, weights, strides=[2, 2]), (n, filters, 2 * h, 2 * w)
        case 4:
            pool = draw.choice((net.MaxPool, net.AveragePool))
            return pool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=strides), (n, c, *strided)
        case 5:
            return net.norm(x, c), shape
        case 6:
            if draw.random() < 0.5:
                return net.MatMul(x, net.Tanh(net.Transpose(x, perm=[0, 1, 3, 2]))), (n, c, h, h)
            return net.MatMul(x, net.noise(w, filters) / w**0.5), (n, c, h, filters)
        case 7:
            return net.Softmax(net.Tanh(x), axis=draw.randrange(4)), shape
    axes = draw.sample(range(4), draw.randint(1, 3))
    reduction = draw.choice((net.ReduceMean, net.ReduceMax))
    return reduction(x, axes=axes), [1 if axis in axes else size for axis, size in enumerate(shape)]


def random_movement(draw, net, x, shapes):
    shape, axis = shapes[x], draw.randrange(4)

    def resized(size, old=shape):
        return (*old[:axis], size, *old[axis + 1 :])

    match draw.randrange(6):
        case 0:
            order = draw.sample(range(4), 4)
            return net.Transpose(x, perm=order), [shape[at] for at in order]
        case 1:
            *rest, a, b, c = (1, 1, 1, *cases.regrouped(draw, shape))
            return net.Reshape(x, [-1, a, b, c]), (int(np.prod(rest)), a, b, c)
        case 2:
            start, step = draw.randrange(shape[axis]), draw.choice((1, 2, -1))
            sliced = net.Slice(x, [start], [step * 10**6], [axis], [step])
            return sliced, resized(len(range(shape[axis])[start::step]))
        case 3:
            grown = [size if size > 1 else draw.choice((1, 3, 9)) for size in shape]
            return net.Expand(x, grown), grown
        case 4:
            pads = [*resized(1, [0] * 4), *resized(2, [0] * 4)]
            return net.Pad(x, pads, mode=draw.choice(("constant", "edge"))), resized(shape[axis] + 3)
    fitting = [name for name, other in shapes.items() if resized(0, other) == resized(0)]
    parts = [x, *draw.choices(fitting, k=draw.randint(0, 2))]
    return net.Concat(*parts, axis=axis), resized(sum(shapes[part][axis] for part in parts))
