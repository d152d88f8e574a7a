"""Branches and loops where sizes must be fixed: what becomes a straight line, and what is refused."""

import numpy as np
import pytest
from flow_models import NOISY, parsed
from frontends.support import assert_same, run_onnxruntime
from gpu.harness import each_api, target_for

import strop
from strop.graph import straighten


def in_a_straight_line(model):
    """Compile for the processor, as for a GPU: the pass does not declare `handles_open_sizes`."""
    return strop.compile(model, pipeline=strop.Pipeline(passes=[unchanged]), threads=1)


def unchanged(graph):
    return graph


CHOICE = parsed("""(bool c, int64[2] ids, float[2] x) => (float[2] y) <float[3] table = {5, 6, 7}> {
    [choice] y = If(c) <
        then_branch = a () => (float[2] found) { [lookup] found = Gather(table, ids) },
        else_branch = b () => (float[2] root) { root = Sqrt(x) }>
}""")

# Its counter is carried, as Keras writes it. One value grows, and a branch on data lies inside.
COUNTED = parsed("""(float[T, 3] x) => (float[3] last, float[M] grown, float[S, 3] states)
<int64 zero = {0}, int64 one = {1}, float[3] start = {0, 0, 0}, float none = {0},
 float[3, 3] w = {0.1, 0.2, -0.3, 0.4, 0.5, 0.6, -0.7, 0.8, 0.9}> {
    shape = Shape(x)
    rows = Gather(shape, zero)
    length = Sub(rows, one)
    begins = Less(zero, length)
    [steps] count, last, grown, states = Loop("", begins, zero, start, start) <body = step
        (int64 turn, bool on, int64 i, float[3] h, float[K] seen)
        => (bool more, int64 j, float[3] n, float[L] longer, float[3] out) {
        row = Gather(x, i)
        wt = Transpose(w)
        mixed = MatMul(h, wt)
        sum = Add(mixed, row)
        total = ReduceSum<keepdims = 0>(sum)
        is_positive = Greater(total, none)
        n = If(is_positive) <
            then_branch = a () => (float[3] p) { p = Tanh(sum) },
            else_branch = b () => (float[3] q) { q = Neg(sum) }>
        longer = Concat<axis = 0>(seen, n)
        out = Identity(n)
        j = Add(i, one)
        more = Less(j, length)
    }>
}""")

DECIDED = """(bool c, int64 trips, float[{}] x) => (float[A] y, float[B] z, float[C] w)
<float ten = {{10}}, bool yes = {{1}}> {{
    [choice] y = If(c) <
        then_branch = a () => (float[1] p) {{ p = ReduceSum(x) }},
        else_branch = b () => (float[2] q) {{ q = Constant<value = float[2] {{1, 2}}>() }}>
    [counted] z = Loop(trips, "", x) <body = b (int64 i, bool on, float[N] v) => (bool more, float[N] u) {{
        more = Identity(on)
        u = Neg(v)
    }}>
    w = If(c) <
        then_branch = a () => (float[N] same) {{ same = Identity(x) }},
        else_branch = b () => (float[N] large) {{
            [until] large = Loop("", yes, x) <body = b (int64 i, bool on, float[N] v) => (bool more, float[N] u) {{
                u = Add(v, v)
                top = ReduceMax<keepdims = 0>(u)
                more = Less(top, ten)
            }}>
        }}>
}}"""


def check_choice(model):
    x = np.float32([-1, 4])
    for c, ids in [(True, [2, 0]), (False, [9, 9])]:
        feeds = {"c": np.array(c), "ids": np.array(ids), "x": x}
        assert_same(model.run(None, feeds), run_onnxruntime(CHOICE, feeds))
    with pytest.raises(strop.InputError, match=r"'lookup'.*out of range"):
        model.run(None, {"c": np.array(True), "ids": np.array([9, 9]), "x": x})


def check_counted(model, lengths):
    for length in lengths:
        feeds = {"x": np.random.default_rng(length).standard_normal((length, 3), "float32")}
        assert_same(model.run(None, feeds), run_onnxruntime(COUNTED, feeds))


def test_both_sides_are_computed_and_only_one_is_checked():
    model = in_a_straight_line(CHOICE)
    assert not model._program.manifest.is_open
    check_choice(model)


def test_a_loop_is_unrolled_for_each_shape():
    model = in_a_straight_line(COUNTED)
    check_counted(model, [4])
    assert [y.shape for y in model.run(None, {"x": np.zeros((1, 3), np.float32)})] == [(3,), (3,), (0, 3)]


def test_a_loop_that_is_too_long_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(straighten, "MOST_UNROLLED_NODES", 100)
    with pytest.raises(strop.UnsupportedError, match=r"'steps'.*more than 100 operators"):
        in_a_straight_line(COUNTED).run(None, {"x": np.zeros((50, 3), np.float32)})


@pytest.mark.parametrize("size", ["4", "N"])
def test_compile_names_each_size_that_data_decides(size):
    with pytest.raises(strop.UnsupportedError, match="only a run decides") as refusal:
        in_a_straight_line(parsed(DECIDED.format(size)))
    assert all(f"'{name}'" in str(refusal.value) for name in ("choice", "counted", "until"))


def test_sides_that_agree_only_on_empty_inputs_are_refused_at_once():
    text = """(bool c, float[N] x, float[M] past) => (float[K] y) {{ [choice] y = If(c) <
        then_branch = a () => (float[K] p) {{ p = {} }}, else_branch = b () => (float[K] q) {{ q = Neg(x) }}> }}"""
    with pytest.raises(strop.UnsupportedError, match="the output size of 'choice'"):
        in_a_straight_line(parsed(text.format("Concat<axis = 0>(past, x)")))

    model = in_a_straight_line(parsed(text.format("Abs(past)")))
    feeds = {"c": np.array(True), "x": np.float32([1, 2]), "past": np.float32([-3, 4])}
    assert model.run(None, feeds)[0].tolist() == [3, 4]
    with pytest.raises(strop.UnsupportedError, match="the output size of 'choice'"):
        model.run(None, feeds | {"past": np.float32([1])})


def test_random_numbers_are_refused_by_name():
    with pytest.raises(strop.UnsupportedError, match="the random numbers of 'noise'"):
        in_a_straight_line(NOISY)


@pytest.mark.system
@each_api
def test_on_a_gpu(api):
    target_for(api)
    check_choice(strop.compile(CHOICE, target=api))
    check_counted(strop.compile(COUNTED, target=api), [40])
    with pytest.raises(strop.UnsupportedError, match=f"(?s)code for {api} needs fixed shapes.*'until'.*--outputs"):
        strop.compile(parsed(DECIDED.format("N")), target=api)
