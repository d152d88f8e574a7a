"""Sequences and optionals, in the patterns that exporters write, against ONNX Runtime."""

import pickle
import random
from itertools import count, pairwise

import numpy as np
import onnx.parser
import pytest
from draws import draws
from frontends.support import assert_same, floats, onnxruntime, run_onnxruntime

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.graph.flow import STRAIGHT, LoopStep, all_steps

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1}, bool yes = {1}, float none = {0},
    int64[1] zeros = {0}, int64[1] ones = {1}, int64[1] threes = {3}>"""


def model_of(signature, nodes, functions=""):
    header = '<ir_version: 8, opset_import: ["": 18, "local": 1]>'
    return onnx.parser.parse_model(f"{header} test {signature} {CONSTANTS} {{ {nodes} }} {functions}")


def loop(result, turns, first, nodes, name="", kind="seq(float[])"):
    """The nodes take `turn` and `old`, and make `new`. Those names end in `name`."""
    return f"""{result} = Loop({turns}, yes, {first}) <body = body (int64 turn{name}, bool on{name}, {kind} old{name})
        => (bool still{name}, new{name}) {{ still{name} = Identity(on{name}) {nodes} }}>"""


def choice(result, condition, then, otherwise):
    """The nodes make `result` with `_then` and `_else` after it."""
    return f"""{result} = If({condition}) <then_branch = then () => ({result}_then) {{ {then} }},
        else_branch = else () => ({result}_else) {{ {otherwise} }}>"""


def assert_alike(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        if wanted is None:
            assert got is None
        elif isinstance(wanted, list):
            assert isinstance(got, list)
            assert_same(got, wanted)
        else:
            assert_same([got], [wanted])


def assert_agrees(model, requests):
    compiled = strop.compile(model, threads=1)
    assert type(compiled) is strop.Model  # one program serves every request
    for feeds in requests:
        assert_alike(compiled.run(None, feeds), run_onnxruntime(model, feeds))
    return compiled


def loops_of(model):
    return [step for step in all_steps(prepare(model, Options.of()).graph.flow) if isinstance(step, LoopStep)]


ROWS = "shape = Shape(x) rows = Gather(shape, zero) empty = SequenceEmpty()"
MATRICES = [{"x": floats(rows, 3)} for rows in (5, 1, 40, 2)]


def test_a_sequence_of_known_length_costs_nothing():
    model = model_of(
        "(float[4, 3] x, float[2, 3] z) => (y, length)",
        """parts = SplitToSequence(x)
        longer = SequenceInsert(parts, z, two)
        shorter = SequenceErase(longer, zero)
        same = local.Same(shorter)
        mapped = SequenceMap(same) <body = body (float[?, 3] part) => (float[?, 3] out) { out = Identity(part) }>
        wrapped = Optional(mapped)
        unwrapped = OptionalGetElement(wrapped)
        part = SequenceAt(unwrapped, one)
        y = Relu(part)
        length = SequenceLength(unwrapped)""",
        '<domain: "local", opset_import: ["": 18]> Same (a) => (b) { b = Identity(a) }',
    )
    assert_agrees(model, [{"x": floats(4, 3), "z": floats(2, 3)}])
    graph = prepare(model, Options.of()).graph
    assert graph.flow == STRAIGHT
    assert len(graph.kernels) == 2  # one for each output


@pytest.mark.parametrize("axis", [0, 1])
def test_repeat_interleave_as_pytorch_writes_it(axis):
    target = ["count, threes", "threes, count"][axis]
    model = model_of(
        f"(float[{['n, 3', '3, n'][axis]}] x, int64[n] repeats) => (y)",
        f"""length = Shape(repeats)
        sizes = ConstantOfShape(length) <value = int64[1] {{1}}>
        counts = SplitToSequence(repeats, sizes)
        slices = SplitToSequence(x, sizes) <axis = {axis}>
        empty = SequenceEmpty()
        turns = Squeeze(length, zeros)"""
        + loop(
            "parts",
            "turns",
            "empty",
            f"""count = SequenceAt(counts, turn)
            slice = SequenceAt(slices, turn)
            target = Concat({target}) <axis = 0>
            part = Expand(slice, target)
            new = SequenceInsert(old, part)""",
        )
        + f"y = ConcatFromSequence(parts) <axis = {axis}>",
    )
    rng = np.random.default_rng(axis)
    shapes = [(length, 3) if axis == 0 else (3, length) for length in (6, 1, 300)]
    assert_agrees(model, [{"x": floats(*shape), "repeats": rng.integers(0, 5, shape[axis])} for shape in shapes])


APPENDS = {
    "always": "row = Gather(x, turn) new = SequenceInsert(old, row)",
    "reading the last": """row = Gather(x, turn) before = SequenceAt(old, last) sum = Add(before, row)
        new = SequenceInsert(old, sum)""",
    "in a branch": "row = Gather(x, turn) sum = ReduceSum(row) <keepdims = 0> is_large = Greater(sum, none)"
    + choice("new", "is_large", "new_then = SequenceInsert(old, row)", "new_else = Identity(old)"),
    "in an inner loop": loop("new", "turn", "old", "row = Gather(x, turn2) new2 = SequenceInsert(old2, row)", "2"),
}


@pytest.mark.parametrize("way", APPENDS)
def test_a_loop_that_appends_never_copies_the_earlier_parts(way):
    model = model_of(
        "(float[n, 3] x) => (y)",
        f"""{ROWS} head = Gather(x, zero) first = SequenceConstruct(head) {loop("parts", "rows", "first", APPENDS[way])}
        y = ConcatFromSequence(parts) <axis = 1, new_axis = 1>""",
    )
    assert_agrees(model, MATRICES)
    for step in loops_of(model):
        assert step.stacked
        assert not step.carried


def test_an_open_axis_is_split_and_read_in_a_loop():
    model = model_of(
        "(float[n, 3] x) => (total, row, joined)",
        "pairs = SplitToSequence(x, two) turns = SequenceLength(pairs)"
        + loop(
            "total",
            "turns",
            "none",
            "pair = SequenceAt(pairs, turn) top = ReduceMax(pair) <keepdims = 0> new = Add(old, top)",
            kind="float",
        )
        + """rows = SplitToSequence(x, one) <keepdims = 0>
        row = SequenceAt(rows, last)
        joined = ConcatFromSequence(rows) <axis = 0>""",
    )
    assert_agrees(model, MATRICES)


@pytest.fixture(scope="module")
def picker():
    model = model_of(
        "(float[2, n] x, int64[k] sizes, int64 position) => (y)",
        "parts = SplitToSequence(x, sizes) <axis = 1> [pick] y = SequenceAt(parts, position)",
    )
    return assert_agrees(model, [picked([2, 0, 3], position) for position in range(-3, 3)])


def picked(sizes, position):
    return {"x": floats(2, 5), "sizes": np.array(sizes, "int64"), "position": np.array(position)}


@pytest.mark.parametrize(
    "sizes, position, words",
    [
        ([2, 3], 2, "'pick'.*position is out of range"),
        ([2, 3], -3, "'pick'.*position is out of range"),
        ([], 0, "out of range|must add up"),
        ([2, 2], 0, "must add up to the size of axis 1"),
        ([2, 9], 1, "must add up to the size of axis 1"),
        ([-1, 6], 1, "none may be negative"),
    ],
)
def test_wrong_sizes_and_positions_are_refused(picker, sizes, position, words):
    with pytest.raises(strop.StropError, match=words):
        picker.run(None, picked(sizes, position))
    assert picker.run(None, picked([1, 4], 1))[0].shape == (2, 4)


@pytest.mark.parametrize(
    "nodes, words",
    [
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", "out of range for the sequence, whose length is 1"),
        ("s = SequenceEmpty() y = SequenceErase(s)", "out of range"),
        ("s = SequenceEmpty() y = ConcatFromSequence(s) <axis = 0>", "an empty sequence"),
        ("s = SequenceConstruct(x) y = SequenceInsert(s, one)", "float32 cannot take a part of int64"),
        ("s = SequenceConstruct(x) y = Relu(s)", "must be a tensor, not a sequence"),
        ("y = SequenceLength(x)", "must be a sequence"),
        ("o = Optional() <type = float[3]> y = OptionalGetElement(o)", "holds no element"),
    ],
)
def test_what_no_run_can_do_is_refused_while_compiling(nodes, words):
    with pytest.raises(strop.ShapeError, match=words):
        strop.compile(model_of("(float[3] x) => (y)", nodes))


def test_an_optional_state_starts_empty():
    step = choice(
        "state", "has_state", "before = OptionalGetElement(old) state_then = Mul(before, row)", "state_else = Neg(row)"
    )
    nodes = f"row = Gather(x, turn) has_state = OptionalHasElement(old) {step} new = Optional(state)"
    model = model_of(
        "(float[n, 3] x) => (y)",
        f"""{ROWS} first = Optional() <type = float[3]>
        {loop("final", "rows", "first", nodes, kind="optional(float[3])")}
        [get] y = OptionalGetElement(final)""",
    )
    compiled = assert_agrees(model, MATRICES)
    with pytest.raises(strop.ShapeError, match=r"'get'.*the optional holds no element"):
        compiled.run(None, {"x": floats(0, 3)})


@pytest.fixture(scope="module")
def interface():
    return model_of(
        "(seq(float16[n, 2]) parts, optional(float16[m, 2]) extra) => (seq(float16[?, 2]) longer, added)",
        """doubled = SequenceMap(parts) <body = body (float16[?, 2] a) => (float16[?, 2] b) { b = Add(a, a) }>
        has_extra = OptionalHasElement(extra)"""
        + choice(
            "longer",
            "has_extra",
            "part = OptionalGetElement(extra) longer_then = SequenceInsert(doubled, part, zero)",
            "longer_else = Identity(doubled)",
        )
        + "added = Identity(extra)",
    )


def test_python_gives_and_gets_lists_and_none(interface, tmp_path):
    parts = [floats(rows, 2).astype("float16") for rows in (3, 0, 1)]
    requests = [{"parts": parts, "extra": parts[0]}, {"parts": parts[:1], "extra": None}, {"parts": [], "extra": None}]
    compiled = assert_agrees(interface, requests)
    compiled.save(tmp_path / "model.strop")
    for model in (strop.load(tmp_path / "model.strop"), pickle.loads(pickle.dumps(compiled))):
        described = [(x.name, x.type) for x in (*model.get_inputs(), *model.get_outputs())]
        sequence, optional = "seq(tensor(float16))", "optional(tensor(float16))"
        assert described == [("parts", sequence), ("extra", optional), ("longer", sequence), ("added", optional)]
        assert_alike(model.run(["added", "longer"], {"parts": parts}), [None, [2 * part for part in parts]])
    for feeds, words in [
        ({}, "'parts' is missing"),
        ({"parts": parts[0]}, "Give a list of float16 arrays"),
        ({"parts": [parts[0], floats(1, 2)]}, r"'parts\[1\]' is float32"),
        ({"parts": [parts[0].T]}, r"'parts\[0\]' has shape \[n, 2\]"),
    ]:
        with pytest.raises(strop.StropError, match=words):
            compiled.run(None, feeds)
    with pytest.raises(strop.InputError, match=r"no output 'longer\.shapes'"):
        compiled.run(["longer.shapes"], requests[0])


def test_parts_that_do_not_fit_cannot_be_joined():
    model = model_of("(seq(float[?, ?]) parts) => (y)", "y = ConcatFromSequence(parts) <axis = -1>")
    compiled = assert_agrees(model, [{"parts": [floats(2, 3), floats(2, 0), floats(2, 1)]}])
    for parts, words in [([floats(2, 3), floats(3, 2)], "differ along axis 0"), ([], "an empty sequence")]:
        with pytest.raises(strop.ShapeError, match=words):
            compiled.run(None, {"parts": parts})
    table = np.ones((2, 18), "int64")
    table[:, 2:4] = 1000
    with pytest.raises(strop.ShapeError):  # a table that claims more elements than there are
        compiled.run(None, {"parts.elements": floats(4), "parts.shapes": table})


def test_a_session_records_lists_as_tensors_that_commands_take(interface, tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_RECORD", str(tmp_path))
    session = strop.InferenceSession(interface.SerializeToString())
    reference = onnxruntime.InferenceSession(interface.SerializeToString())
    assert [(x.type, x.shape) for x in session.get_inputs()] == [(x.type, x.shape) for x in reference.get_inputs()]
    part = floats(3, 2).astype("float16")
    session.run(None, {"parts": [part]})
    (request,) = tmp_path.rglob("*.npz")
    outputs = dict(strop.run(interface, [dict(np.load(request))])[0])
    assert list(outputs) == ["longer.elements", "longer.shapes", "added", "added.present"]
    assert outputs["longer.elements"].tolist() == (2 * part).ravel().tolist()
    assert outputs["longer.shapes"].tolist() == [[0, 2, 3, 2, *[1] * 14]]
    assert not outputs["added.present"]


def test_a_saved_model_takes_one_request_as_tensors(tmp_path):
    path = tmp_path / "model.strop"
    strop.compile(model_of("(seq(float[?, 3]) parts) => (y)", "y = ConcatFromSequence(parts) <axis = 0>")).save(path)
    part = floats(2, 3)
    feeds = {"parts.elements": part.ravel(), "parts.shapes": np.array([[0, 2, 2, 3, *[1] * 14]])}
    np.testing.assert_array_equal(dict(strop.run(path, feeds))["y"], part)
    with pytest.raises(strop.InputError, match=r"parts differ in shape.*'parts\.elements'"):
        strop.run(path, {"parts": [part, part[:1]]})
    with pytest.raises(strop.ShapeError, match="cannot run on made-up inputs"):
        strop.run(path)


def test_chunks_of_a_size_from_data_along_an_inner_axis():
    model = model_of("(float[3, 6] x, int64 size) => (parts)", "parts = SplitToSequence(x, size) <axis = 1>")
    assert_agrees(model, [{"x": floats(3, 6), "size": np.array(size)} for size in (1, 2, 4, 9)])


def test_maps_are_refused():
    with pytest.raises(strop.UnsupportedError, match="'x' holds values of map type"):
        strop.compile(model_of("(seq(map(int64, float)) x) => (y)", "y = Identity(x)"))


class RandomEdits:
    """Writes nodes that change a sequence of matrices, which have 3 entries across `axis`. It never becomes empty."""

    KINDS = ("append", "insert", "replace", "pop", "keep", "map", "cut anew", "optional")

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.numbers = count()
        self.is_ragged = seed % 2
        self.axis = seed // 2 % 2

    def position(self, name, sequence, integers):
        if self.rng.random() < 0.4:
            return f"{name} = Identity({self.rng.choice(['zero', 'last'])})"
        return f"{name}_length = SequenceLength({sequence}) {name} = Mod({self.rng.choice(integers)}, {name}_length)"

    def part(self, name, sequence, integers):
        kind = self.rng.choice(["read", "one", *["head", "tail"] * self.is_ragged])
        if kind == "read":
            position = self.position(f"{name}_at", sequence, integers)
            return f"{position} {name}_old = SequenceAt({sequence}, {name}_at) {name} = Sin({name}_old)"
        start = f"{name}_at = Mod({self.rng.choice(integers)}, length) {name}_start = Unsqueeze({name}_at, zeros)"
        taken = {
            "one": f"Gather(x, {name}_start) <axis = {self.axis}>",
            "head": f"Slice(x, zeros, {name}_start, axes)",
            "tail": f"Slice(x, {name}_start, threes, axes)",
        }
        return f"{start} {name} = {taken[kind]}"

    def is_even(self, name, integers):
        return f"{name}_rest = Mod({self.rng.choice(integers)}, two) {name} = Equal({name}_rest, zero)"

    def edits(self, old, new, integers, depth):
        names = [old, *(f"s{next(self.numbers)}" for _ in range(self.rng.randrange(2))), new]
        return " ".join(self.edit(*pair, integers, depth) for pair in pairwise(names))

    def edit(self, old, new, integers, depth):
        name = f"v{next(self.numbers)}"
        kind = self.rng.choice([*self.KINDS, *["if", "loop"] * 4 * (depth > 0)])
        unchanged = f"{new}_else = Identity({old})"
        match kind:
            case "keep":
                return f"{new} = Identity({old})"
            case "if":
                sides = [self.edits(old, f"{new}_{side}", integers, depth - 1) for side in ("then", "else")]
                return f"{self.is_even(name, integers)} {choice(new, name, *sides)}"
            case "loop":
                nodes = self.edits(f"old{name}", f"new{name}", [*integers, f"turn{name}"], depth - 1)
                return loop(new, self.rng.choice(integers), old, nodes, name)
            case "pop":
                is_long = f"{name}_length = SequenceLength({old}) {name} = Greater({name}_length, one)"
                return is_long + choice(new, name, f"{new}_then = SequenceErase({old})", unchanged)
            case "map":
                return f"""{new} = SequenceMap({old}) <body = body (float[?, ?] {name}) => (float[?, ?] {name}_out)
                    {{ {name}_out = Cos({name}) }}>"""
            case "cut anew":
                return f"""{name}_all = SequenceInsert({old}, head)
                    {name} = ConcatFromSequence({name}_all) <axis = {self.axis}>
                    {new} = SplitToSequence({name}, {"two" if self.is_ragged else "one"}) <axis = {self.axis}>"""
            case "optional":
                changed = f"{self.edit(old, f'{name}_new', integers, 0)} {name}_then = Optional({name}_new)"
                maybe = choice(name, f"{name}_is", changed, f"{name}_else = Optional() <type = seq(float[])>")
                taken = choice(new, f"{name}_has", f"{new}_then = OptionalGetElement({name})", unchanged)
                return f"{self.is_even(f'{name}_is', integers)} {maybe} {name}_has = OptionalHasElement({name}) {taken}"
        part = self.part(name, old, integers)
        if kind == "append":
            return f"{part} {new} = SequenceInsert({old}, {name})"
        position = self.position(f"{name}_to", old, integers)
        if kind == "insert":
            return f"{part} {position} {new} = SequenceInsert({old}, {name}, {name}_to)"
        longer = f"{name}_more = SequenceInsert({old}, {name})"
        return f"{part} {position} {longer} {new} = SequenceErase({name}_more, {name}_to)"


@pytest.mark.system
@draws(6)
def test_random_edits_in_branches_and_loops(seed):
    writer = RandomEdits(seed)
    axis = writer.axis
    splits = ["x", *["x, two", "x, sizes"] * writer.is_ragged]
    starts = ["SequenceConstruct(head, head)", *(f"SplitToSequence({split}) <axis = {axis}>" for split in splits)]
    length = writer.rng.choice(["n", "n", 4])
    model = model_of(
        f"(float[{length if axis == 0 else 3}, {3 if axis == 0 else length}] x, int64 k, int64[m] sizes) => (parts, y)",
        f"""axes = Constant <value_ints = [{axis}]> () shape = Shape(x)
        length = Gather(shape, {"one" if axis else "zero"})
        head = Gather(x, zeros) <axis = {axis}>
        first = {writer.rng.choice(starts)}
        {writer.edits("first", "parts", ["k", "length", "two"], depth=2)}
        y = ConcatFromSequence(parts) <axis = {axis}>""",
    )
    requests = []
    for n, k in [(1, 0), (4, 1), (4, 2), (3, 4), (4, 3)]:
        x = floats(n, 3) if axis == 0 else floats(3, n)
        requests += [{"x": x, "k": np.array(k), "sizes": np.array([1, 0, n - 1])}] * (length in ("n", n))
    assert_agrees(model, requests)
