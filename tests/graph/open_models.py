"""Random models with open sizes, and running them kernel by kernel between guard pages.

A size here is an array with its value in each of a few requests, so nothing relies on Strop's own algebra.
"""

import numpy as np
from frontends.support import make_model, run_onnxruntime
from graph.models import Net
from numpy.lib.stride_tricks import as_strided
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
from templates import reference
from templates.open_cases import EDGES

from strop.compiler.driver import build_all, plan_on_record
from strop.ir.sizes import value_of

REQUESTS = 6
CHANNELS = (1, 2, 3, 8, 16, 17, 32)
_MOST_ELEMENTS = 40_000


def fixed(number):
    return np.full(REQUESTS, number)


def is_fixed(size):
    return len(set(size)) == 1


class OpenNet(Net):
    """Every tensor has four axes. `is_judged` is false for a request that the model has no defined answer for."""

    def __init__(self, draw):
        super().__init__(draw.getrandbits(32))
        self.draw, self.shapes, self.declared = draw, {}, {}
        self.is_judged = np.ones(REQUESTS, bool)

    def open_input(self, shape):
        name = self.input()
        names = [self.draw.choice((None, "size", f"axis{axis}")) for axis in range(4)]  # hints that may mislead
        self.declared[name] = [int(n[0]) if is_fixed(n) else label for n, label in zip(shape, names)]
        self.shapes[name] = shape
        return name

    def size_of(self, x, axis):
        """As exporters spell it: a vector of one int64."""
        if self.draw.random() < 0.5:
            return self.Shape(x, start=axis, end=axis + 1)
        return self.Unsqueeze(self.Gather(self.Shape(x), axis), [0])

    def needs(self, condition):
        self.is_judged &= condition

    def requests(self):
        for at in np.flatnonzero(self.is_judged):
            yield at, {name: self.noise(*(size[at] for size in self.shapes[name])) for name in self.declared}


def random_open_net(draw):
    """A net, its ONNX model, and the names of its outputs."""
    while True:
        net = OpenNet(draw)
        batch = _sizes(draw, (0, 1, 1, 2, 3))
        height, width = _sizes(draw, EDGES[:14]), _sizes(draw, EDGES)
        net.open_input([batch, fixed(draw.choice(CHANNELS)), height, width])
        for _ in range(draw.randint(2, 9)):
            small = [name for name, shape in net.shapes.items() if np.prod(shape, axis=0).max() < _MOST_ELEMENTS]
            x = draw.choice(small if draw.random() < 0.3 else small[-1:]) if small else None
            found = x and draw.choice(_STEPS)(draw, net, x, list(net.shapes[x]))
            if found:
                name, shape = found
                net.shapes[name] = [np.maximum(size, 0) for size in shape]
        computed = [name for name in net.shapes if name not in net.declared]
        is_open = any(not isinstance(size, int) for dims in net.declared.values() for size in dims)
        if computed and is_open and net.is_judged.sum() >= 3:
            outputs = list(dict.fromkeys([computed[-1], *draw.choices(computed, k=draw.randint(0, 2))]))
            return net, make_model(net.nodes, net.declared, net.constants, outputs), outputs


def _sizes(draw, choices):
    if draw.random() < 0.2:
        return fixed(draw.choice([size for size in choices if size]))
    return np.array([draw.choice(choices) for _ in range(REQUESTS)])


def _elementwise(draw, net, x, shape):
    if draw.random() < 0.25:
        return getattr(net, draw.choice(("Relu", "Sigmoid", "Tanh", "HardSwish")))(x), shape
    fitting = [name for name, other in net.shapes.items() if all(map(_broadcasts, other, shape))]
    match draw.randrange(4):
        case 0:  # in some requests, an axis of this input is 1
            other = net.open_input([np.where([draw.random() < 0.2 for _ in size], 1, size) for size in shape])
        case 1 if is_fixed(shape[1]):
            other = net.constant(net.noise(shape[1][0], 1, 1))
        case _:
            other = draw.choice(fitting)
    sizes = net.shapes.get(other, shape)
    op = getattr(net, draw.choice(("Add", "Add", "Mul", "Sub", "Max")))
    return op(*draw.sample([x, other], 2)), [np.where(own == 1, new, own) for own, new in zip(shape, sizes)]


def _broadcasts(size, other):
    return np.all((size == other) | (size == 1) | (other == 1))


def _window(draw, net, x, shape):
    n, channels, h, w = shape
    if not is_fixed(channels) or not channels[0]:
        return None
    c, filters = int(channels[0]), draw.choice(CHANNELS)
    kernel, stride = draw.choice((1, 3, 3, 5)), draw.choice((1, 1, 2))
    strides, strided = [stride] * 2, [-(-h // stride), -(-w // stride)]
    net.needs((h > 0) & (w > 0))
    match draw.randrange(9):
        case 0 | 1 | 2:
            return net.conv(x, c, filters, kernel, strides=strides), [n, fixed(filters), *strided]
        case 3:
            return net.conv(x, 1, c, kernel, strides=strides, group=c), [n, channels, *strided]
        case 4:
            weights = net.noise(filters, c, 3, 3) / (3 * c**0.5)
            padding = draw.choice(("SAME_UPPER", "SAME_LOWER"))
            return net.Conv(x, weights, strides=strides, auto_pad=padding), [n, fixed(filters), *strided]
        case 5:
            weights = net.noise(c, filters, 2, 2) / c**0.5
            return net.ConvTranspose(x, weights, strides=[2, 2]), [n, fixed(filters), 2 * h, 2 * w]
        case 6:
            pool = draw.choice((net.MaxPool, net.AveragePool))
            return pool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=strides), [n, channels, *strided]
        case 7:
            return net.Mul(x, net.Sigmoid(net.conv(net.GlobalAveragePool(x), c, c, 1))), shape
    scale = draw.choice((2.0, 1.5))
    grown = [np.floor(size * scale).astype(int) for size in (h, w)]
    net.needs(n > 0)
    return net.Resize(x, "", [1.0, 1.0, scale, scale], mode=draw.choice(("nearest", "linear"))), [n, channels, *grown]


def _product(draw, net, x, shape):
    n, c, h, w = shape
    bounded = net.Tanh(x)
    transposed = net.Transpose(bounded, perm=[0, 1, 3, 2])
    match draw.randrange(4):
        case 0 if is_fixed(w) and w[0]:
            columns = draw.choice(CHANNELS)
            return net.MatMul(x, net.noise(w[0], columns) / w[0] ** 0.5), [n, c, h, fixed(columns)]
        case 1:
            return net.MatMul(bounded, transposed), [n, c, h, h]
        case 2 if is_fixed(c) and c[0]:
            rows = net.Transpose(x, perm=[0, 2, 3, 1])
            return net.Relu(net.MatMul(rows, net.noise(c[0], 24) / c[0] ** 0.5)), [n, h, w, fixed(24)]
    mask = net.open_input([np.where([draw.random() < 0.2 for _ in n], 1, n), fixed(1), fixed(1), h])
    scores = net.Add(net.Mul(net.MatMul(bounded, transposed), 0.5), mask)
    return net.MatMul(net.Softmax(scores), x), shape


def _reduction(draw, net, x, shape):
    axes = sorted(draw.sample(range(4), draw.randint(1, 2)))
    reduced = [fixed(1) if axis in axes else size for axis, size in enumerate(shape)]
    kind = draw.randrange(5)
    if kind == 0:
        return net.Softmax(net.Tanh(x), axis=axes[0]), shape
    if kind == 1:
        return net.ReduceSum(net.Tanh(x), axes), reduced
    net.needs(np.prod([shape[axis] for axis in axes], axis=0) > 0)  # the mean of nothing is not defined
    if kind == 2:
        deviation = net.Sub(x, net.ReduceMean(x, axes=axes))
        return net.Div(deviation, net.Sqrt(net.Add(net.ReduceMean(net.Pow(deviation, 2.0), axes=axes), 0.5))), shape
    return draw.choice((net.ReduceMean, net.ReduceMax))(x, axes=axes), reduced


def _movement(draw, net, x, shape):
    axis = draw.randrange(4)

    def resized(size, old=shape):
        return [*old[:axis], size, *old[axis + 1 :]]

    match draw.randrange(7):
        case 0:
            order = draw.sample(range(4), 4)
            return net.Transpose(x, perm=order), [shape[at] for at in order]
        case 1:
            first = draw.randrange(3)
            merged = net.Mul(net.size_of(x, first), net.size_of(x, first + 1))
            sizes = [net.size_of(x, at) for at in range(4)]
            target = net.Concat(*sizes[:first], merged, [1], *sizes[first + 2 :], axis=0)
            new = [*shape[:first], shape[first] * shape[first + 1], fixed(1), *shape[first + 2 :]]
            return net.Reshape(x, target, allowzero=1), new
        case 2:
            start, end = draw.choice((0, 1, 2, -3)), draw.choice((10**6, -1, 5))
            start, end, step = draw.choice(((start, end, 1), (start, end, 2), (-1, -(10**6), -1)))
            lengths = [len(range(size)[start:end:step]) for size in shape[axis]]
            return net.Slice(x, [start], [end], [axis], [step]), resized(np.array(lengths))
        case 3:
            mode = draw.choice(("constant", "edge"))
            net.needs(mode == "constant" or np.prod(shape, axis=0) > 0)
            return net.Pad(x, [*resized(1, [0] * 4), *resized(2, [0] * 4)], mode=mode), resized(shape[axis] + 3)
        case 4:  # pad to a multiple of 4, as detectors do
            size = net.size_of(x, axis)
            multiple = net.Mul(net.Cast(net.Ceil(net.Div(net.Cast(size, to=1), 4.0)), to=7), 4)
            pads = net.Concat([0] * (4 + axis), net.Sub(multiple, size), np.zeros(3 - axis, "int64"), axis=0)
            return net.Pad(x, pads), resized(-(-shape[axis] // 4) * 4)
        case 5:
            positions = net.Cast(net.Range(0, net.Gather(net.Shape(x), 3), 1), to=1)
            return net.Add(x, net.Sin(positions)), shape
    others = [
        name
        for name, other in net.shapes.items()
        if np.array_equal(resized(0 * other[0], other), resized(0 * shape[0]))
    ]
    parts = [x, *draw.choices(others, k=draw.randint(1, 2))]
    return net.Concat(*parts, axis=axis), resized(sum(net.shapes[part][axis] for part in parts))


_STEPS = (_elementwise, _elementwise, _window, _window, _product, _reduction, _movement, _movement)


def check_answers(net, model, outputs, runs, limit=1e-4):
    """Each of `runs` takes the inputs and returns the outputs."""
    for at, feeds in net.requests():
        print({name: x.shape for name, x in feeds.items()})
        shapes = [tuple(size[at] for size in net.shapes[name]) for name in outputs]
        expected = _reference(model, feeds, shapes)
        for run in runs:
            got = run(feeds)
            assert [x.shape for x in got] == shapes
            for array, want in zip(got, expected):
                assert reference.error(array.astype(float), want.astype(float)) < limit


def _reference(model, feeds, shapes):
    """ONNX Runtime refuses some empty tensors, and gives others a wrong shape. ONNX's own evaluator then decides."""
    try:
        expected = run_onnxruntime(model, feeds)
        if [x.shape for x in expected] == shapes:
            return expected
    except (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException):
        pass
    return [np.zeros(shape) for shape in shapes] if not any(map(np.prod, shapes)) else _evaluated(model, feeds)


def _evaluated(model, feeds):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, feeds)


def kernel_by_kernel(prepared, options, run_built):
    """Return a function that runs a model with each kernel's operands in guarded buffers of their own."""
    plan = plan_on_record(prepared, options, None)
    graph = plan.joined
    built = build_all(graph, {variant: plan.schedules[variant] for variant in graph.variants()}, options.target)

    def run(feeds):
        request = [feeds[entry.input].shape[entry.axis] for entry in graph.sizes.axes]
        assert graph.sizes.unmet(request) is None
        request = graph.sizes.completed(request)
        results = [_poisoned(tensor, request) for tensor in graph.outputs.values()]
        memory = {}

        def contents(storage):
            if storage.role == "input":
                return feeds[list(graph.inputs)[storage.number]].reshape(-1)
            if storage.role == "constant":
                return storage.constant.array.reshape(-1)
            if storage.role == "output" and storage.number < len(results):
                return results[storage.number].reshape(-1)
            return memory.setdefault(storage, _poisoned(storage.type, request).reshape(-1))

        for kernel in graph.kernels:
            values = kernel.symbol_values(request)
            variant = kernel.variant.at(values)
            if variant.output.type.size:
                places = zip((*kernel.inputs, kernel.output), (*variant.inputs, variant.output))
                *inputs, output = (_view(contents(x.storage), value_of(x.offset, request), y) for x, y in places)
                output[...] = run_built(variant, built[kernel.variant].at(values), options.target, inputs)
        return results

    return run


def _poisoned(tensor, request):
    shape = [value_of(size, request) for size in tensor.shape]
    return np.full(shape, np.nan if tensor.dtype.is_float else 1, tensor.dtype)


def _view(flat, offset, operand):
    if not operand.type.size:
        return np.empty(operand.shape, operand.dtype)
    before, span = operand.reach
    assert 0 <= offset * flat.itemsize - before <= flat.nbytes - span, "a view reaches outside its storage"
    return as_strided(flat[offset:], operand.shape, [stride * flat.itemsize for stride in operand.strides])
