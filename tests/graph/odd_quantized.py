"""Random quantised graphs with what quantisers seldom write, such as negative scales and zero points that are inputs.

Scales are powers of two and sums are short, so every right engine gives the same answer.
"""

from random import Random

import numpy as np
from frontends.support import make_model
from graph.models import Net, random_movement


class OddNet(Net):
    def __init__(self, seed):
        super().__init__(seed)
        self.draw = Random(seed)
        self.shapes = {}  # of the dequantised tensors so far
        self.integer_tensors = []
        self.dtypes = self.draw.choice((["uint8"], ["int8"], ["uint8", "int8"], ["uint8", "int8", "int16", "uint16"]))
        self.usual = self.parameters((), self.draw.choice(self.dtypes))

    def integers(self, dtype, shape):
        """Values of 16 bits stay near the middle of their range, or sums would round in float32."""
        limits = np.iinfo(dtype)
        middle = (limits.min + limits.max) // 2
        return self._noise.integers(max(limits.min, middle - 300), min(limits.max, middle + 300), shape, dtype, True)

    def given(self, array):
        """Make a constant, or sometimes an input."""
        if self.draw.random() < 0.85:
            return self.constant(array)
        name = self.input()
        self.feeds[name] = np.asarray(array)
        return name

    def parameters(self, each, dtype):
        signs = self._noise.choice([1, -1], each) if self.draw.random() < 0.15 else 1
        scale = np.asarray(signs * 2.0 ** self._noise.integers(-6, -4, each), "float32")
        zero = self.integers(dtype, each)
        if self.draw.random() < 0.3 and dtype != "uint16":
            zero = np.full(each, self.draw.choice((0, -128)) if dtype == "int8" else 0, dtype)
        return self.given(scale), self.given(zero)

    def rounded(self, x, shape):
        axis = self.draw.randrange(len(shape))
        parameters = self.usual
        if self.draw.random() < 0.5:
            parameters = self.parameters(self.draw.choice(((), (), (shape[axis] or 1,))), self.draw.choice(self.dtypes))
        integers = self.QuantizeLinear(x, *parameters, axis=axis)
        self.integer_tensors.append(integers)
        return self.DequantizeLinear(integers, *parameters, axis=axis)

    def weights(self, *shape):
        dtype = self.draw.choice(self.dtypes)
        axis = self.draw.randrange(len(shape))
        parameters = self.parameters(self.draw.choice(((), (shape[axis] or 1,))), dtype)
        return self.DequantizeLinear(self.given(self.integers(dtype, shape)), *parameters, axis=axis)

    def other(self, shape):
        """Return a tensor that broadcasts to `shape`."""
        own = [self.draw.choice((1, size)) for size in shape]
        fitting = [name for name, other in self.shapes.items() if all(a in (1, b) for a, b in zip(other, shape))]
        return self.draw.choice([*fitting, self.weights(*own), self.constant(self.integers("int8", own) / 64)])

    # Steps. Each takes a dequantised tensor and its shape, and returns a result and its shape.

    def moved(self, x, shape):
        for _ in range(self.draw.randint(1, 3)):
            x, shape = random_movement(self.draw, self, x, self.shapes | {x: tuple(shape)})
        return x, shape

    def gathered(self, x, shape):
        axis = self.draw.randrange(4)
        indices = self.given(self._noise.integers(-shape[axis], shape[axis], 3))
        x = self.draw.choice((x, self.weights(*shape)))
        return self.Gather(x, indices, axis=axis), (*shape[:axis], 3, *shape[axis + 1 :])

    def combined(self, x, shape):
        shape = [size if size > 1 else self.draw.choice((1, 2)) for size in shape]
        operands = self.draw.sample([x, self.other(shape)], 2)
        y = getattr(self, self.draw.choice(("Add", "Sub", "Mul", "Max", "Min")))(*operands)
        return self.Add(y, self.integers("int8", shape) / 64), shape

    def activated(self, x, shape):
        low, high = (self.given(np.float32(self.draw.choice((-9, -0.5, 0, 0.5, 9)))) for _ in range(2))
        options = [self.Relu(x), self.Neg(x), self.Abs(x), self.Clip(x, low, high), self.LeakyRelu(x, alpha=-0.5)]
        return self.draw.choice(options), shape

    def pooled(self, x, shape):
        x = self.draw.choice((x, self.Relu(x)))
        geometry = {"kernel_shape": [2, 2], "pads": self.draw.choice(([0, 1, 1, 0], [1, 0, 0, 1]))}
        pool = self.draw.choice((self.MaxPool, self.AveragePool))
        return pool(x, **geometry), shape

    def reduced(self, x, shape):
        axis = self.draw.randrange(4)
        reduction = self.draw.choice((self.ReduceMax, self.ReduceMin, self.ReduceSum))
        return reduction(x, [axis]), (*shape[:axis], 1, *shape[axis + 1 :])

    def multiplied(self, x, shape):
        n, c, h, w = shape
        match self.draw.randrange(5):
            case 0:
                return self.MatMul(x, self.Transpose(self.rounded(x, shape), perm=[0, 1, 3, 2])), (n, c, h, h)
            case 1:
                return self.MatMul(self.weights(3, h), x), (n, c, 3, w)
            case 2:
                return self.MatMul(x, self.Transpose(self.weights(5, w))), (n, c, h, 5)
            case 3:
                return self.Unsqueeze(self.MatMul(x, self.weights(w)), [3]), (n, c, h, 1)
        return self.MatMul(self.draw.choice((x, self.Neg(x))), self.weights(c, w, 4)), (n, c, h, 4)

    def convolved(self, x, shape):
        n, c, h, w = shape
        x = self.draw.choice((x, self.Relu(x)))
        groups = self.draw.choice((1, c))
        each = self.draw.choice((1, 2))
        if self.draw.random() < 0.3:
            return self.ConvTranspose(x, self.weights(c, each, 2, 1), group=groups), (n, groups * each, h + 1, w)
        operands = (x, self.weights(groups * each, c // groups, 2, 1), self.weights(groups * each))
        return self.Conv(*operands, group=groups, pads=[1, 0, 0, 0]), (n, groups * each, h, w)

    def random_model(self):
        draw = self.draw
        shape = (draw.choice((1, 2)), draw.choice((1, 3, 4, 16)), draw.randint(1, 4), draw.randint(1, 4))
        y = self.input()
        self.feeds[y] = (self._noise.integers(-400, 400, shape) / 128).astype("float32")
        steps = [self.moved, self.gathered, self.combined, self.activated, self.pooled, self.reduced]
        steps += [self.moved, self.multiplied, self.convolved]
        results = []
        for _ in range(draw.randint(2, 5)):
            self.shapes[self.rounded(y, shape)] = tuple(shape)
            x = draw.choice(list(self.shapes)[-2:])
            y, shape = draw.choice(steps)(x, self.shapes[x])
            results.append(y)
            if max(shape) > 32:
                break
        extra = draw.sample([*self.shapes, *results, *self.integer_tensors], draw.randint(0, 2))
        outputs = dict.fromkeys([self.rounded(y, shape), *extra])
        model = make_model(self.nodes, self.feeds, self.constants, outputs, opset=21)
        model.ir_version = 10
        return model
