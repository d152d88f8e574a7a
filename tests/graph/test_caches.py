"""Caches in place: which outputs are found to be one, what runs write to them, and the last rows of the others."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_built
from decoders import FLOAT, _Writer, decoder, merged_decoder, restarting
from draws import draws
from frontends.support import assert_same, floats, run_onnxruntime
from onnx import TensorProto, helper

import strop
from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.graph.pipeline import ResolvedPipeline
from strop.graph.symbols import with_own_symbols
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol, value_of
from strop.ir.tensor import TensorType
from strop.ops.cache import WriteRows
from strop.templates import Workload

ROWS = "rows"  # in a past's shape; the new rows are always (batch, 2, count, 4)


def keys_last(w, past, new):
    joined = w.Concat(w.Transpose(past, perm=[0, 1, 3, 2]), w.Transpose(new, perm=[0, 1, 3, 2]), axis=3)
    return w.Transpose(joined, perm=[0, 1, 3, 2])


def merged_heads(w, past, new):
    apart = w.Reshape(past, w.Concat([3, 2], w.Shape(past, start=1), axis=0), allowzero=1)
    return w.Reshape(w.Concat(apart, new, axis=2), [6, -1, 4])


def stacked(*order):
    def write(w, past, new):
        halves = (w.Concat(w.Gather(past, half), x, axis=2) for half, x in zip(order, (new, w.Neg(new))))
        return w.Concat(*(w.Unsqueeze(half, [0]) for half in halves), axis=0)

    return write


def heads_swapped(w, past, new):
    return w.Concat(w.Slice(past, [1], [-3], [1], [-1]), new, axis=2)


USUAL = [3, 2, ROWS, 4]
# Each has the past's shape, what makes the present of it, and whether the two can share a buffer.
SPELLINGS = {
    "concat": (USUAL, lambda w, past, new: w.Concat(past, w.Relu(new), axis=2), True),
    "rows last": ([3, 2, 4, ROWS], lambda w, x, y: w.Concat(x, w.Transpose(y, perm=[0, 1, 3, 2]), axis=3), True),
    "rows first": ([ROWS, 3, 2, 4], lambda w, x, y: w.Concat(x, w.Transpose(y, perm=[2, 0, 1, 3]), axis=0), True),
    "transposed": (USUAL, keys_last, True),
    "merged heads": ([6, ROWS, 4], merged_heads, True),
    "stacked": ([2, *USUAL], stacked(0, 1), True),
    "twice": (USUAL, lambda w, past, new: w.Concat(w.Concat(past, new, axis=2), w.Neg(new), axis=2), True),
    "from the past": (USUAL, lambda w, past, new: w.Concat(past, new, w.Slice(past, [0], [1], [2]), axis=2), True),
    "new rows first": (USUAL, lambda w, past, new: w.Concat(w.Relu(new), past, axis=2), False),
    "halves swapped": ([2, *USUAL], stacked(1, 0), False),
    "heads swapped": (USUAL, heads_swapped, False),
    "decaying": (USUAL, lambda w, past, new: w.Concat(w.Mul(past, 0.5), new, axis=2), False),
    "window": (USUAL, lambda w, past, new: w.Concat(w.Slice(past, [-2], [999], [2]), new, axis=2), False),
}


def appending(names):
    """A model with a past, a present and the present's sum for each of these spellings."""
    w = _Writer(0)
    new = w.input("new", FLOAT, [3, 2, "count", 4])
    for name in names:
        shape, write, _ = SPELLINGS[name]
        past = w.input(f"past {name}", FLOAT, [f"rows of {name}" if size == ROWS else size for size in shape])
        present = w.Identity(write(w, past, new), out=w.output(f"present {name}", None))
        w.ReduceSum(present, keepdims=0, out=w.output(f"sum {name}", []))
    return w.model()


def kernels_of(model, **options):
    return prepare(model, Options.of(threads=1, **options)).graph


def test_caches_are_found_by_their_structure():
    found = {cache.present: cache for cache in kernels_of(appending(SPELLINGS)).caches}
    for name, (shape, _, is_cache) in SPELLINGS.items():
        cache = found.get(f"present {name}")
        assert (cache and (cache.past, cache.axis)) == ((f"past {name}", shape.index(ROWS)) if is_cache else None), name


def test_a_model_without_caches_has_no_settings():
    assert kernels_of(appending(["new rows first", "window"])).sizes.settings == ()
    assert kernels_of(appending(["concat"]), dims={"rows of concat": 5}).sizes.settings == ()


@pytest.mark.system
def test_a_chain_of_very_many_concatenations_is_no_cache():
    w = _Writer(0)
    x = w.input("past", FLOAT, [ROWS])
    for _ in range(600):
        x = w.Concat(x, [1.0], axis=0)
    w.output(x, None)
    assert kernels_of(w.model()).caches == ()


@pytest.mark.parametrize("names", [["transposed", "stacked"], pytest.param(SPELLINGS, marks=pytest.mark.system)])
def test_plain_runs_and_runs_in_place_agree_with_onnxruntime(names):
    source = appending(names)
    model = strop.compile(source, threads=2)
    pasts = {f"past {x}": floats(*(2 if size == ROWS else size for size in SPELLINGS[x][0])) for x in names}
    state = model.new_state(initial=pasts)
    assert set(state.in_place) == {f"past {name}" for name in names if SPELLINGS[name][2]}
    for count in (3, 1, 0, 70):
        feeds = {"new": floats(3, 2, count, 4)}
        expected = run_onnxruntime(source, feeds | pasts)
        results = model.run(None, feeds | pasts)
        assert_same(results[::2], expected[::2])
        sums = state.run(None, feeds)
        np.testing.assert_allclose([sums, results[1::2]], [expected[1::2]] * 2, atol=1e-3)
        pasts = dict(zip(pasts, expected[::2]))
        assert_same(state.tensors().values(), pasts.values())


def test_a_cache_of_float16_stays_in_place():
    w = _Writer(0)
    past = w.input("past", TensorProto.FLOAT16, [2, ROWS, 20])
    new = w.Mul(w.input("new", TensorProto.FLOAT16, [2, "count", 20]), np.float16(0.3))
    w.ReduceMax(w.Concat(past, new, axis=1, out="present"), [1], out="peak")
    w.outputs += map(helper.make_empty_tensor_value_info, ("peak", "present"))
    state = strop.compile(w.model(), threads=1).new_state()
    assert state.in_place == ("past",)
    rows = floats(2, 5, 20).astype(np.float16)
    state.run(None, {"new": rows[:, :3]})
    (peak,) = state.run(None, {"new": rows[:, 3:]})
    np.testing.assert_array_equal(state.tensors()["past"], rows * np.float16(0.3), strict=True)
    np.testing.assert_array_equal(peak, (rows * np.float16(0.3)).max(1, keepdims=True), strict=True)


def grouped_attention(dtype=FLOAT, reads_past=False, **attributes):
    """The lengths are inputs, so only a run tells how long the presents are."""
    w = _Writer(0)
    x = w.input("x", dtype, [2, "count", 16])
    pasts = [w.input(f"past_{part}", dtype, [2, 2, ROWS, 8]) for part in "kv"]
    lengths = [w.input("last", TensorProto.INT32, [2]), w.input("total", TensorProto.INT32, [])]
    names = ["y", "present_k", "present_v"]
    attributes |= {"domain": "com.microsoft", "num_heads": 2, "kv_num_heads": 2}
    w.GroupQueryAttention(x, x, w.Neg(x), *pasts, *lengths, out=names, **attributes)
    w.outputs += map(helper.make_empty_tensor_value_info, [*names, *([w.Neg(pasts[0])] if reads_past else [])])
    return w.model()


def test_a_past_that_is_written_over_stays_apart_if_something_else_reads_it():
    assert [cache.past for cache in kernels_of(grouped_attention(reads_past=True)).caches] == ["past_v"]


@pytest.mark.system
@pytest.mark.parametrize("dtype", [FLOAT, TensorProto.FLOAT16])
def test_rows_go_to_each_samples_start_in_a_longer_past(dtype):
    source = grouped_attention(dtype)
    model = strop.compile(source, threads=2)
    own = helper.tensor_dtype_to_np_dtype(dtype)
    pasts = {"past_k": floats(2, 2, 9, 8).astype(own), "past_v": -floats(2, 2, 9, 8).astype(own)}
    state = model.new_state(initial=pasts)
    assert state.in_place == ("past_k", "past_v")
    for last in ([4, 2], [5, 3]):
        total = max(last) + 1
        feeds = {"x": floats(2, 1, 16).astype(own) * total, "last": np.int32(last), "total": np.array(total, np.int32)}
        y, *presents = run_onnxruntime(source, feeds | pasts)
        results = model.run(None, feeds | pasts)
        np.testing.assert_allclose([results[0], *state.run(None, feeds)], [y, y], atol=1e-5 if own == "f" else 1e-2)
        for present, plain, kept in zip(presents, results[1:], state.tensors().values(), strict=True):
            np.testing.assert_array_equal(plain, present, strict=True)
            np.testing.assert_array_equal(kept[:, :, :total], present[:, :, :total], strict=True)
        pasts = dict(zip(pasts, presents))

    before = state.tensors()
    for last in ([-3, 3], [5, 7], [5, 2**31 - 1]):
        with pytest.raises(strop.InputError, match="sequence length"):
            state.run(None, feeds | {"last": np.int32(last)})
        for name, tensor in state.tensors().items():
            wrong = int(last[0] >= 0)
            np.testing.assert_array_equal(tensor[wrong], before[name][wrong])


@pytest.mark.system
@pytest.mark.parametrize("dtype", [FLOAT, TensorProto.FLOAT16])
def test_a_window_sized_cache_keeps_all_its_tokens_in_place_and_must_have_them(dtype):
    model = strop.compile(grouped_attention(dtype, local_window_size=3, sliding_window_cache=1), threads=2)
    x = floats(2, 8, 16).astype(helper.tensor_dtype_to_np_dtype(dtype))
    keys = x.reshape(2, 8, 2, 8).transpose(0, 2, 1, 3)

    def feeds(start, end):
        return {"x": x[:, start:end], "last": np.int32([end - 1] * 2), "total": np.array(end, np.int32)}

    state = model.new_state()
    pasts = {"past_k": keys[:, :, :0], "past_v": keys[:, :, :0]}
    for start, end in [(0, 2), (2, 3), (3, 4), (4, 5), (5, 7)]:
        y, pasts["past_k"], pasts["past_v"] = model.run(None, feeds(start, end) | pasts)
        np.testing.assert_allclose(*state.run(None, feeds(start, end)), y, atol=1e-5 if dtype == FLOAT else 1e-2)
        np.testing.assert_array_equal(pasts["past_k"], keys[:, :, max(end - 3, 0) : end])
        np.testing.assert_array_equal(state.tensors()["past_v"], -keys[:, :, :end])

    state = model.new_state(initial=pasts)
    with pytest.raises(strop.InputError, match="in a state it must hold all"):
        state.run(None, feeds(7, 8))
    np.testing.assert_equal(state.tensors(), pasts)


def test_a_step_copies_a_window_sized_cache_once_and_a_state_never():
    graph = kernels_of(grouped_attention(local_window_size=50, sliding_window_cache=1))
    copies = [
        kernel.output.operand.shape[2] for kernel in graph.kernels if kernel.variant.task.op.kind == "latest_rows"
    ]

    def second_copies(count, stored, total, room):
        return [value_of(rows, (count, stored, stored, total, room)) for rows in copies]

    assert second_copies(count=5, stored=50, total=200, room=0) == [50, 50]
    assert second_copies(count=1, stored=50, total=200, room=0) == [0, 0]
    assert second_copies(count=5, stored=195, total=200, room=256) == [0, 0]


@draws(2)
def test_written_rows_are_those_of_the_definition(seed):
    draw = Random(seed)
    batch, stored, count, total, width = map(symbol, range(5))
    size = draw.choice((3, 16, 40, width))
    types = (TensorType((batch, 2, stored, size)), TensorType((batch, 2, count, size)), TensorType((batch,), "int64"))
    types += types[2:] * (seed % 2)  # the rows to drop
    task = Task(WriteRows(total), types)
    operands = tuple(Operand.dense(x, draw.sample(range(len(x.shape)), len(x.shape))) for x in types)
    variant, meanings = with_own_symbols(Variant(task, operands, Operand.dense(task.output)))
    target = draw.choice(RUNNABLE)
    built = build(
        variant, default_schedule(Workload(variant, target, 1, expected=(((2,) * len(meanings), 1.0),))), target
    )
    for _ in range(12):
        stored, count = draw.choice((0, 1, 5, 130)), draw.choice((0, 1, 1, 33))
        total = max(stored + count + draw.choice((0, 0, -3, 2)), count, 1)
        sizes = (draw.randint(1, 3), stored, count, total, draw.randint(1, 20))
        values = tuple(value_of(meaning, sizes) for meaning in meanings)
        fixed = variant.at(values)
        starts = np.array([draw.choice((stored, 0, draw.randint(-1, stored + 1), 2**62)) for _ in range(sizes[0])])
        inputs = [floats(*fixed.inputs[0].shape), floats(*fixed.inputs[1].shape) + 9, starts]
        if len(types) > 3:
            inputs.append(np.array([draw.choice((stored - x, (stored - x) // 2, -1, 1)) for x in starts.tolist()]))
        got = run_built(fixed, built.at(values), target, inputs)
        np.testing.assert_array_equal(got, fixed.task.op.evaluate(*inputs), strict=True)


def rows_by_kernel(graph, sizes):
    """The rows of each kernel's output in a run with these sizes that asks for the last row."""
    values = (*graph.sizes.completed(sizes)[:-1], 1)
    return {kernel.name: value_of(kernel.output.operand.shape[1], values) for kernel in graph.kernels}


def test_the_last_row_is_taken_as_early_as_nothing_else_needs_the_others():
    w = _Writer(0)
    x = w.Tanh(w.MatMul(w.input("x", FLOAT, [1, "count", 8]), w.weights(8, 8), name="cached"))
    w.Concat(w.input("past", FLOAT, [1, ROWS, 8]), x, axis=1, out=w.output("present", None))
    mixed = w.CumSum(w.MatMul(x, w.weights(8, 8), name="before mixing"), 1, name="mixing")
    hidden = w.Add(w.MatMul(w.Relu(mixed), w.weights(8, 8), name="after mixing"), x)
    normed = w.LayerNormalization(w.Reshape(hidden, [1, -1, 2, 4]), np.ones(4), name="norm")
    w.MatMul(w.Reshape(normed, [1, -1, 8]), w.weights(8, 3), name="head", out=w.output("logits", None))
    source = w.model()
    rows = rows_by_kernel(kernels_of(source), (7, 0))
    assert [rows[name] for name in ("cached", "before mixing", "mixing")] == [7, 7, 7]
    assert [rows[name] for name in ("after mixing", "norm", "head")] == [1, 1, 1]

    model = strop.compile(source, threads=1)
    assert [value.name for value in model.get_inputs()] == ["x", "past"]
    assert dict(model._program.manifest.outputs)["logits"].shape == (1, symbol(0), 3)
    feeds = {"x": floats(1, 7, 8)}
    expected = run_onnxruntime(source, feeds | {"past": floats(1, 0, 8)})
    assert_same(model.run(None, feeds | {"past": floats(1, 0, 8)}), expected)
    assert_same(model.new_state().run(None, feeds, last_only=True), [expected[1][:, -1:]])


@pytest.mark.parametrize(
    "mix",
    [
        lambda w, x: w.Softmax(x, axis=1),
        lambda w, x: w.Slice(x, [-1], [-(2**62)], [1], [-1]),
        lambda w, x: w.Div(x, w.ReduceMax(x)),
        lambda w, x: w.Transpose(
            w.Conv(w.Transpose(x, perm=[0, 2, 1]), w.weights(8, 8, 3), pads=[2, 0]), perm=[0, 2, 1]
        ),
    ],
)
def test_a_node_that_mixes_rows_gets_all_of_them(mix):
    w = _Writer(0)
    x = w.input("x", FLOAT, [1, "count", 8])
    w.Concat(w.input("past", FLOAT, [1, ROWS, 8]), x, axis=1, out=w.output("present", None))
    mixed = mix(w, w.MatMul(x, w.weights(8, 8), name="first"))
    w.MatMul(mixed, w.weights(8, 3), name="head", out=w.output("logits", None))
    kernels = {kernel.name: kernel.output.operand.shape for kernel in kernels_of(w.model()).kernels}
    assert kernels["first"][1] == symbol(0) != kernels["head"][1]


@pytest.mark.system
@pytest.mark.parametrize("source", [lambda: decoder("grouped", layers=2), merged_decoder])
def test_a_decoder_has_both_settings_and_its_last_layer_shares_the_kernels_of_the_others(source):
    graph = kernels_of(source())
    assert graph.sizes.settings == ("room", "last_rows")
    pipeline = ResolvedPipeline.of(strop.Pipeline(disabled="caches"))
    without = prepare(source(), replace(Options.of(threads=1), pipeline=pipeline)).graph
    assert without.sizes.settings == ()
    products = [[x for x in own.variants() if x.task.op.kind == "matmul"] for own in (graph, without)]
    assert len(products[0]) == len(products[1])


@pytest.mark.system
def test_a_branch_that_starts_a_cache_anew_stays_inside_its_buffer():
    model = strop.compile(restarting("old batch"), threads=1)
    state = model.new_state(initial={"past": floats(2, 1, 4)})
    assert state.in_place == ("past",)

    anew = {"x": floats(50, 300, 4), "appends": np.array(False)}
    assert_same(model.run(None, anew | {"past": floats(2, 1, 4)}), [-anew["x"]])
    with pytest.raises(strop.InputError, match="batch"):
        state.run(None, anew)
    assert_same(state.tensors().values(), [floats(2, 1, 4)])
    state.run(None, anew | {"x": floats(2, 300, 4)})
    state.run(None, {"x": floats(2, 900, 4), "appends": np.array(True)})
    assert_same(state.tensors().values(), [np.concatenate([-floats(2, 300, 4), floats(2, 900, 4)], 1)])
