"""Random models with nested branches, loops and scans, compiled once and compared with ONNX Runtime."""

import random
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import pytest
from draws import draws
from frontends.support import make_model, onnxruntime
from onnx import TensorProto, helper

import strop
from strop.frontends.binding import Binding
from strop.frontends.onnx import read_model
from strop.graph.graph import Constant
from strop.graph.straighten import straightened

HEIGHT = 2
DEEPEST = 3


class Image(NamedTuple):
    """A tensor of shape (batch, channels, HEIGHT, width). Equal labels mean equal widths, and no width is 0."""

    name: str
    width: object


@dataclass
class Scope:
    """One graph, with the values that it can read."""

    images: list
    turns: list = field(default_factory=list)  # the counters of the loops around it
    depth: int = 0
    nodes: list = field(default_factory=list)

    def inner(self, images=(), turns=()):
        return Scope([*self.images, *images], [*self.turns, *turns], self.depth + 1)


def declared(name, dtype=TensorProto.FLOAT, rank=4):
    return helper.make_tensor_value_info(name, dtype, [None] * rank)


class RandomModel:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.arrays = np.random.default_rng(seed)
        self.numbers = count()
        self.constants = {}
        self.channels = self.random.choice([4, 4, 32])  # whole blocks, or not
        self.batch = self.random.choice([1, 2, "batch"])
        self.widths = {"x": self.random.choice([3, 5, "w", "w"]), "z": self.random.choice([1, 4, "v"])}

        scope = Scope([Image("x", "x"), Image("z", "z")])
        self.grow(scope, 1)
        for _ in range(2):
            self.random.choice([self.branch, self.loop, self.loop, self.scan])(scope)
            self.grow(scope, 1)
        outputs = [x.name for x in scope.images[2:] if x in scope.images[-2:] or self.random.random() < 0.5]
        inputs = {name: (self.batch, self.channels, HEIGHT, width) for name, width in self.widths.items()}
        inputs |= {"flag": np.array(True), "x_is_3_wide": np.array(True), "trips": np.array(0)}
        self.proto = make_model(scope.nodes, inputs, self.constants, outputs)

    def request(self):
        batch = self.random.randint(1, 3) if self.batch == "batch" else self.batch
        feeds = {}
        for name, width in self.widths.items():
            width = self.random.choice([1, 2, 3, 3, 6, 17]) if isinstance(width, str) else width
            feeds[name] = self.arrays.standard_normal((batch, self.channels, HEIGHT, width), np.float32)
        return feeds | {
            "flag": np.array(self.random.random() < 0.5),
            "x_is_3_wide": np.array(feeds["x"].shape[3] == 3),
            "trips": np.array(self.random.choice([0, 1, 2, 3, 5])),
        }

    @cached_property
    def session(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False  # its plan takes a shape that one branch infers for that of both
        return onnxruntime.InferenceSession(self.proto.SerializeToString(), options)

    def assert_gives(self, feeds, outputs):
        for got, wanted in zip(outputs, self.session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3, strict=True)

    # Pieces

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def add(self, scope, op, *operands, outputs=None, **attributes):
        """Add a node. An operand that is no name becomes a constant."""
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else self.name("c"))
            if not isinstance(operand, str):
                self.constants[names[-1]] = np.asarray(operand)
        outputs = outputs or [self.name(op.lower())]
        scope.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs[0]

    def weights(self, *shape):
        return self.arrays.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)

    def pick(self, scope, width=None):
        """Prefer the latest values, so that most nodes are needed."""
        images = [x for x in scope.images if width in (None, x.width)]
        return self.random.choice(images[-3:] if self.random.random() < 0.7 else images)

    def width_of(self, scope, x):
        return self.add(scope, "Gather", self.add(scope, "Shape", x.name), 3)

    def total(self, scope, name):
        """Return a scalar that depends on each element of a tensor, and on their order."""
        flat = self.add(scope, "Reshape", name, [-1])
        sums = self.add(scope, "CumSum", self.add(scope, "Concat", np.float32([0]), flat, axis=0), 0)
        return self.add(
            scope, "Tanh", self.add(scope, "Div", self.add(scope, "ReduceMean", sums, keepdims=0), np.float32(9))
        )

    def mix_in(self, scope, scalar):
        x = self.pick(scope)
        scope.images.append(Image(self.add(scope, "Add", x.name, scalar), x.width))

    def condition(self, scope):
        kind = self.random.choice(["flag", "data", "width", *["turn"] * 2 * bool(scope.turns)])
        if kind == "data":
            return self.add(scope, "Greater", self.total(scope, self.pick(scope).name), np.float32(0.0123))
        if kind == "width":
            comparison = self.random.choice(["Less", "Equal", "Greater"])
            return self.add(scope, comparison, self.width_of(scope, self.pick(scope)), self.random.randint(1, 5))
        if kind == "turn":
            remainder = self.add(scope, "Mod", self.random.choice(scope.turns), self.random.choice([2, 3]))
            return self.add(scope, self.random.choice(["Less", "Equal"]), remainder, 1)
        return self.add(scope, "Identity", "flag")

    def graph(self, scope, inputs, outputs):
        """`outputs` are (name, dtype, rank). ONNX Runtime needs a node of the graph's own for each."""
        infos = [declared(self.add(scope, "Identity", name), dtype, rank) for name, dtype, rank in outputs]
        return helper.make_graph(scope.nodes, self.name("graph"), inputs, infos)

    def grow(self, scope, most):
        plain = [self.elementwise, self.convolution, self.product, self.concat, self.slice, self.reshape]
        plain += [self.entry] * 2 * bool(scope.turns)
        nested = [self.branch, self.loop, self.scan, self.squeeze, self.guarded] * (scope.depth < DEEPEST)
        for _ in range(self.random.randint(most // 3, most)):
            is_nested = nested and self.random.random() < 0.35
            before = scope.images[-1]
            self.random.choice(nested if is_nested else plain)(scope)
            if self.random.random() < 0.3:  # so that a value must outlast whatever came after it
                self.mix_in(scope, self.total(scope, before.name))

    # Plain nodes

    def elementwise(self, scope):
        a = self.pick(scope)
        b = self.pick(scope, self.random.choice([a.width, 1]) if any(x.width == 1 for x in scope.images) else a.width)
        joined = self.add(scope, self.random.choice(["Add", "Sub", "Max"]), a.name, b.name)
        scope.images.append(Image(self.add(scope, "Sin", joined), a.width))

    def convolution(self, scope):
        x = self.pick(scope)
        name, channels = x.name, self.channels
        if self.random.random() < 0.3:
            name, channels = self.add(scope, "Concat", name, self.pick(scope, x.width).name, axis=1), 2 * self.channels
        side = self.random.choice([1, 3])
        stride = self.random.choice([1, 1, 2])
        weights = self.weights(self.channels, channels, side, side)
        y = self.add(scope, "Conv", name, weights, pads=[side // 2] * 4, strides=[1, stride])
        scope.images.append(Image(self.add(scope, "Tanh", y), x.width if stride == 1 else y))

    def product(self, scope):
        x = self.pick(scope)
        rows = self.add(scope, "Transpose", x.name, perm=[0, 2, 3, 1])
        y = self.add(scope, "Tanh", self.add(scope, "MatMul", rows, self.weights(self.channels, self.channels)))
        scope.images.append(Image(self.add(scope, "Transpose", y, perm=[0, 3, 1, 2]), x.width))

    def concat(self, scope):
        other = self.random.choice([self.pick(scope).name, "z"])
        y = self.add(scope, "Concat", *self.random.sample([self.pick(scope).name, other], 2), axis=3)
        if other != "z" or scope.depth > 1:  # or else widths could double in each turn
            y = self.add(scope, "Slice", y, [0], [9], [3])
        scope.images.append(Image(y, y))

    def slice(self, scope):
        x = self.pick(scope)
        start, end, step, width = self.random.choice(
            [(-1, -(2**62), -1, x.width), (0, 2**62, 2, None), (-1, 2**62, 1, 1)]
        )
        y = self.add(scope, "Slice", x.name, [start], [end], [3], [step])
        scope.images.append(Image(y, width or y))

    def reshape(self, scope):
        x = self.pick(scope)
        swapped = self.add(scope, "Transpose", x.name, perm=self.random.choice([[0, 1, 2, 3], [0, 2, 1, 3]]))
        scope.images.append(Image(self.add(scope, "Reshape", swapped, [0, self.channels, HEIGHT, -1]), x.width))

    def entry(self, scope):
        x = self.pick(scope)
        position = self.add(scope, "Mod", self.random.choice(scope.turns), self.width_of(scope, x))
        column = self.add(scope, "Gather", x.name, position, axis=3)
        scope.images.append(Image(self.add(scope, "Unsqueeze", column, [3]), 1))

    # Nodes with sub-graphs

    def branch(self, scope, condition=None, start=None):
        condition = condition or self.condition(scope)
        widths = [self.random.choice([None, self.pick(scope).width]) for _ in range(self.random.randint(1, 3))]
        bodies = {}
        for attribute in ("then_branch", "else_branch"):
            inner = scope.inner()
            if start and attribute == "then_branch":
                start(inner)
            self.grow(inner, 3)
            bodies[attribute] = self.graph(
                inner, [], [(self.pick(inner, w).name, TensorProto.FLOAT, 4) for w in widths]
            )
        names = [self.name("if") for _ in widths]
        self.add(scope, "If", condition, outputs=names, **bodies)
        scope.images += [Image(name, width or name) for name, width in zip(names, widths)]

    def guarded(self, scope):
        """A branch that needs a width which the model as a whole does not."""

        def add_three_columns(inner):
            three = self.add(inner, "Concat", "x", self.add(inner, "Neg", "x"), axis=2)
            three = self.add(inner, "Reshape", three, [0, self.channels, HEIGHT, 6])
            inner.images.append(Image(self.add(inner, "Mul", three, self.weights(6)), 6))

        by_shape = self.add(scope, "Equal", self.width_of(scope, scope.images[0]), 3)
        self.branch(scope, self.random.choice([by_shape, "x_is_3_wide"]), add_three_columns)

    def squeeze(self, scope):
        x = self.pick(scope)
        squeezed = scope.inner()
        axes = self.add(squeezed, "Abs", [3])  # or else ONNX's shape inference refuses a width that is fixed
        then = self.graph(squeezed, [], [(self.add(squeezed, "Squeeze", x.name, axes), TensorProto.FLOAT, 3)])
        otherwise = self.graph(scope.inner(), [], [(x.name, TensorProto.FLOAT, 4)])
        is_one = self.add(scope, "Equal", self.width_of(scope, x), 1)
        y = self.add(scope, "If", is_one, then_branch=then, else_branch=otherwise)
        self.grow(scope, 1)
        y = self.add(scope, "Add", self.add(scope, "Softmax", y), self.total(scope, self.pick(scope).name))
        scope.images.append(Image(self.add(scope, "Reshape", y, [0, self.channels, HEIGHT, -1]), x.width))

    def loop(self, scope):
        first = [self.pick(scope, self.random.choice([None, "x"])) for _ in range(self.random.randint(1, 3))]
        kept_widths = [self.random.choice([x.width, None]) for x in first]
        carried = [Image(self.name("carried"), width or self.name("width")) for width in kept_widths]
        turn, goes_on, counter, log = map(self.name, ("turn", "goes_on", "counter", "log"))
        inner = scope.inner(carried, [turn, counter])
        self.grow(inner, 4)
        stops = self.random.random() < 0.3
        following = [self.pick(inner, width).name for width in kept_widths]
        if self.random.random() < 0.6:  # a delay line: each value takes the place of the one before it, if that fits
            added = self.add(inner, "Add", carried[-1].name, self.total(inner, following[-1]))
            following[-1] = self.add(inner, "Cos", added)
            inner.images.append(Image(following[-1], carried[-1].width))
            for position, x in enumerate(carried[1:]):
                if kept_widths[position] in (None, x.width):
                    following[position] = x.name
        part = self.pick(inner, self.pick(scope).width)
        self.mix_in(inner, self.total(inner, carried[0].name))  # which reads it after the next values are written
        entry = self.add(inner, "Unsqueeze", self.total(inner, self.pick(inner).name), [0])
        outputs = [
            (self.condition(inner) if stops else goes_on, TensorProto.BOOL, 0),
            (self.add(inner, "Add", counter, self.random.choice([0, 2, turn])), TensorProto.INT64, 0),
            (self.add(inner, "Concat", *self.random.sample([log, entry], 2), axis=0), TensorProto.FLOAT, 1),
            *((name, TensorProto.FLOAT, 4) for name in following),
            (part.name, TensorProto.FLOAT, 4),
        ]
        scalars = [(turn, TensorProto.INT64), (goes_on, TensorProto.BOOL), (counter, TensorProto.INT64)]
        inputs = [*(declared(name, dtype, 0) for name, dtype in scalars), declared(log, rank=1)]
        body = self.graph(inner, [*inputs, *(declared(x.name) for x in carried)], outputs)

        width = self.add(scope, "Min", self.width_of(scope, self.pick(scope)), 4)
        trips = self.random.choice([0, 1, 4, 4, "trips", "trips", "trips", width, *scope.turns[:1]])
        starts = self.random.choice(["", True, True, None])
        starts = self.condition(scope) if starts is None else starts
        names = [self.name("loop") for _ in outputs[1:]]
        initial = [self.random.choice([1, "trips"]), np.float32([]), *(x.name for x in first)]
        self.add(scope, "Loop", trips, starts, *initial, outputs=names, body=body)
        scope.images += [Image(name, width or name) for name, width in zip(names[2:], kept_widths)]
        if self.random.random() < 0.3:
            self.mix_in(scope, self.add(scope, "Sin", self.add(scope, "Cast", names[0], to=TensorProto.FLOAT)))
        for name in names[1:]:
            if self.random.random() < 0.5:
                self.mix_in(scope, self.total(scope, name))

    def scan(self, scope):
        state, x = self.pick(scope), self.pick(scope)
        short = self.add(scope, "Slice", x.name, [0], [4], [3])
        carried, column = self.name("state"), self.name("column")
        inner = scope.inner([Image(carried, state.width)])
        inner.images.append(Image(self.add(inner, "Unsqueeze", column, [3]), 1))
        self.grow(inner, 3)
        part = self.add(inner, "Squeeze", self.pick(inner, 1).name, [3])
        outputs = [(self.pick(inner, state.width).name, TensorProto.FLOAT, 4), (part, TensorProto.FLOAT, 3)]
        names = [self.name("scan"), self.name("scan")]
        self.add(
            scope,
            "Scan",
            state.name,
            short,
            outputs=names,
            body=self.graph(inner, [declared(carried), declared(column, rank=3)], outputs),
            num_scan_inputs=1,
            scan_input_axes=[-1],
            scan_output_axes=[3],
            scan_input_directions=[self.random.randint(0, 1)],
            scan_output_directions=[self.random.randint(0, 1)],
        )
        scope.images += [Image(names[0], state.width), Image(names[1], names[1])]


@pytest.mark.filterwarnings("error")  # one program must serve every request
@draws(3)
def test_a_random_model_agrees_with_onnx_runtime(seed):
    model = RandomModel(seed)
    layouts = model.random.choice([None, None, "planar", "blocked"])
    pipeline = strop.Pipeline(opt_level=0) if seed % 7 == 6 else strop.Pipeline(layouts=layouts)
    compiled = strop.compile(model.proto, threads=1 + seed % 2, pipeline=pipeline)
    for _ in range(12):
        feeds = model.request()
        model.assert_gives(feeds, compiled.run(None, feeds))


def evaluated(graph, feeds):
    """Compute a graph without branches or loops in NumPy. No check may fail."""
    arrays = {value: feeds[value.name] for value in graph.inputs}

    def array_of(value):
        return value.array if isinstance(value, Constant) else arrays[value]

    for node in graph.nodes:
        arrays[node] = node.op.evaluate(*map(array_of, node.inputs))
    assert not any(map(array_of, graph.checks.values()))
    return list(map(array_of, graph.outputs.values()))


@draws(8)
def test_a_random_model_is_the_same_in_a_straight_line(seed):
    for attempt in count():  # until data decides none of its sizes
        model = RandomModel(1000 * seed + attempt)
        feeds = model.request()
        binding = Binding({name: feeds[name].shape for name in model.widths}, values={"trips": feeds["trips"]})
        graph = read_model(model.proto, binding)
        with suppress(strop.UnsupportedError):
            straight = straightened(graph, "sizes must be fixed")
            break
    for flag in (True, False):
        feeds["flag"] = np.array(flag)
        model.assert_gives(feeds, evaluated(straight, feeds))
