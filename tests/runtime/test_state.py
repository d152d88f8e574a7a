"""A state against the plain loop in ONNX Runtime, both where it appends in place and where it copies."""

import copy
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from decoders import POSITIONS, VOCABULARY, PlainLoop, decoder, merged_decoder, remembering, stream, tokens
from runtime.flow_models import compiled
from runtime.test_stopping import FOREVER, Impatient

import strop
from strop.graph import limits

WINDOW = 9
SOURCES = {
    "grouped": lambda: decoder("grouped"),
    "windowed": lambda: decoder("grouped", local_window_size=WINDOW, sliding_window_cache=1),
    "masked": lambda: decoder("grouped", local_window_size=WINDOW),  # the same, with a whole cache
    "plain": decoder,
    "standard": lambda: decoder("standard"),
    "multi_head": lambda: decoder("multi_head", kv_heads=4),
    "merged": merged_decoder,
    "stream": stream,
}
SLOW = pytest.mark.system
DECODERS = [
    "grouped",
    *(pytest.param(x, marks=SLOW) for x in ("windowed", "plain", "standard", "multi_head", "copying")),
]


@cache
def source(name):
    return SOURCES["plain" if name == "copying" else name]()


@cache
def model_of(name):
    return strop.compile(source(name), threads=2, opt_level=1 if name == "copying" else None)


@cache
def peer_of(name):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(source("masked" if name == "windowed" else name).SerializeToString(), options)


def step(state, ids, **options):
    return state.run(None, {"input_ids": ids}, **options)[0]


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, atol=1e-4)


def assert_continues(state, name, history):
    """Check one more step against a run of the whole history. The step joins the history."""
    history.append(len(history) % VOCABULARY)
    assert_close(step(state, [history[-1:]]), PlainLoop(peer_of(name)).step(np.array([history]))[:, -1:])


@pytest.mark.parametrize("name", DECODERS)
def test_random_runs_cuts_forks_and_resets_agree_with_a_run_of_the_whole_history(name):
    draw = random.Random(0)
    states = [(model_of(name).new_state(room=draw.choice([None, 3])), []) for _ in range(3)]
    assert len(states[0][0].in_place) == (0 if name == "copying" else 2)
    for _ in range(150):
        state, history = draw.choice(states)
        action = draw.choices(["run", "cut", "fork", "reset"], [12, 3, 1, 1])[0]
        if action == "run":
            ids = tokens(1, min(draw.choice([1, 1, 2, 17, 70]), POSITIONS - len(history)), seed=draw.getrandbits(9))
            if ids.size:
                last_only = draw.random() < 0.5
                history += ids[0].tolist()
                want = PlainLoop(peer_of(name)).step(np.array([history]))
                assert_close(step(state, ids, last_only=last_only), want[:, -1 if last_only else -ids.size :])
        elif action == "cut":
            del history[draw.randint(0, len(history)) :]
            state.truncate(len(history))
        elif action == "fork":
            states.append((draw.choice([strop.State.fork, copy.copy, copy.deepcopy])(state), history.copy()))
        else:
            state.reset()
            history.clear()
        assert state.length == len(history)


@pytest.mark.parametrize("name", DECODERS)
def test_a_padded_batch_remembers_its_mask(name):
    state, loop = model_of(name).new_state(), PlainLoop(peer_of(name))
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0] if name in ("grouped", "windowed") else [0, 0, 1, 1]])
    (logits,) = state.run(None, {"input_ids": tokens(2, 4), "attention_mask": mask})
    assert_close(logits[mask == 1], loop.step(tokens(2, 4), mask)[mask == 1])
    step(state, tokens(2, 1))
    state.truncate(4)
    for seed in range(90):  # which outgrows the first room
        assert_close(step(state, tokens(2, 1, seed=seed)), loop.step(tokens(2, 1, seed=seed)))
    state.reset()
    assert step(state, tokens(3, 2)).shape == (3, 2, VOCABULARY)


@pytest.mark.parametrize("name", DECODERS)
def test_a_run_that_fails_leaves_the_state_as_it_was(name):
    state, history = model_of(name).new_state(), [1, 2, 3]
    step(state, [history])
    ids = tokens(1, 2)
    huge = np.broadcast_to(np.int64(1), (1, 1 << 40))
    faults = [
        ({"input_ids": tokens(1, POSITIONS)}, f"holds {{}} positions, and could not take {POSITIONS} more"),
        ({"input_ids": [[VOCABULARY]]}, "index is out of range"),
        ({"input_ids": huge}, "beyond memory"),
        ({"input_ids": tokens(2, 1)}, "has a batch of 2, and the state of 1"),
        ({"input_ids": ids[0]}, r"'input_ids' has shape \[batch_size, sequence_length\]"),
        ({"input_ids": ids.astype(np.int32)}, "^input 'input_ids' is int32"),
        ({"input_ids": ids, "attention_mask": np.ones_like(ids)}, "must cover the state's {} positions and 2 new"),
        ({"input_ids": ids, "past_key_values.0.key": ids}, "the state keeps input 'past_key_values.0.key'"),
        ({"input_ids": ids, "tokens": ids}, r"^there is no input 'tokens'. Give exactly 'input_ids' \(\S+\).$"),
        ({}, "'input_ids' is missing"),
        ([ids], "must be a dict"),
    ]
    for feeds, message in faults:
        with pytest.raises(strop.InputError, match=message.format(len(history))):
            state.run(None, feeds)
        assert_continues(state, name, history)
    with pytest.raises(strop.StoppedError):
        state.run(None, {"input_ids": ids}, SimpleNamespace(terminate=True))
    for names, message in [(["present.0.key"], "state.tensors"), (["logit"], "no output 'logit'"), ("logits", "list")]:
        with pytest.raises(strop.InputError, match=message):
            state.run(names, {"input_ids": ids})
    for length in (-1, len(history) + 1, 1.5, None):
        with pytest.raises(strop.InputError, match=f"from 0 to {len(history)}"):
            state.truncate(length)
    assert_continues(state, name, history)


def test_padding_that_would_write_over_the_past_is_refused():
    state, loop = model_of("grouped").new_state(), PlainLoop(peer_of("grouped"))
    assert_close(step(state, tokens(2, 3)), loop.step(tokens(2, 3)))
    with pytest.raises(strop.InputError, match="padding only in its first run"):
        state.run(None, {"input_ids": tokens(2, 2), "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]]})
    assert_close(step(state, tokens(2, 1)), loop.step(tokens(2, 1)))


@SLOW
def test_the_plain_loop_keeps_a_window_for_each_sample():
    ours, theirs = PlainLoop(model_of("windowed")), PlainLoop(peer_of("windowed"))
    mask = np.array([[1] * 12, [1] * 4 + [0] * 8])
    assert_close(*(loop.step(tokens(2, 12), mask)[mask == 1] for loop in (ours, theirs)))
    for seed in range(12):
        past = ours.past.copy()
        before = copy.deepcopy(past)
        assert_close(*(loop.step(tokens(2, 1, seed=seed)) for loop in (ours, theirs)))
        assert all(x.shape[2] == WINDOW for x in ours.past.values())
        np.testing.assert_equal(past, before)


class Interrupting(Impatient):
    """Options that press Ctrl-C when they are read in the middle of a run."""

    @property
    def terminate(self):
        if super().terminate:
            signal.default_int_handler(signal.SIGINT, None)


@pytest.mark.parametrize(("options", "error"), [(Impatient, strop.StoppedError), (Interrupting, KeyboardInterrupt)])
def test_a_run_that_is_stopped_after_it_has_written_leaves_the_state_as_it_was(options, error):
    state = compiled("""
        g (float[2, n] x, int64 count, float[2, p] past, float[2, 1] h)
        => (float[2, 1] y, float[2, ?] present, float[2, 1] hn) {
            present = Concat<axis = 1>(past, x)
            axes = Constant<value_ints = [1]>()
            sums = ReduceSum(present, axes)
            hn = Add(h, sums)
            y = Loop(count, "", hn) <body = turn (int64 i, bool on, float[2, 1] old) => (bool next, float[2, 1] new) {
                next = Identity(on)
                new = Neg(old)
            }>
        }
    """).new_state()
    assert state.in_place == ("past",)
    state.run(None, {"x": [[1, 2], [3, 4]], "count": 0})
    for rows in (1, 500):  # which outgrow the room
        with pytest.raises(error):
            state.run(None, {"x": np.full((2, rows), np.nan, np.float32), "count": FOREVER}, options(patience=2))
        assert state.length == 2
    assert state.run(None, {"x": [[10], [20]], "count": 2})[0].tolist() == [[3 + 13], [7 + 27]]


def test_the_last_position_alone_is_not_all_that_is_remembered():
    model = strop.compile(remembering(), threads=1)
    state, whole = model.new_state(), model.new_state()
    assert state.in_place == ("past",)
    for count in (5, 3, 1):
        feeds = {"x": np.random.default_rng(count).standard_normal((1, count, 4), np.float32)}
        assert_close(*state.run(None, feeds, last_only=True), whole.run(None, feeds)[0][:, -1:])
        assert state.tensors()["memory"].shape == (1, count, 4)


def test_a_cache_beyond_memory_is_refused(monkeypatch):
    weights = model_of("grouped")._program.weights.size
    monkeypatch.setattr(limits, "MOST_BYTES", weights + 100_000)
    state, history = copy.deepcopy(model_of("grouped")).new_state(), [1]
    step(state, [history])
    with pytest.raises(strop.ShapeError, match=r"could not take 390 more: .* bytes"):
        step(state, tokens(1, 390))
    assert_continues(state, "grouped", history)


def test_tensors_go_into_a_new_state_and_a_pickle():
    state, loop = model_of("grouped").new_state(), PlainLoop(peer_of("grouped"))
    assert state.tensors() == {}
    history = tokens(5).tolist()
    step(state, [history])
    loop.step(np.array([history]))
    tensors = state.tensors()
    assert state.pairs == {name: name.replace("past_key_values", "present") for name in tensors}
    for name, tensor in tensors.items():
        assert_close(tensor, loop.past[name])

    restored = model_of("grouped").new_state(initial=tensors)
    for tensor in tensors.values():
        tensor[:] = np.nan  # which must reach no state
    for each in (state, restored, pickle.loads(pickle.dumps(state))):
        assert each.length == 5
        assert_continues(each, "grouped", history.copy())
    restored.truncate(2)
    assert_continues(restored, "grouped", history[:2])
    restored.reset()
    assert_continues(restored, "grouped", history)


def test_threads_fork_one_state_and_run_beside_plain_runs():
    prefix = model_of("grouped").new_state()
    step(prefix, [[1, 2, 3]])

    def continue_with(token):
        state, history = prefix.fork(), [1, 2, 3, token]
        step(state, [[token]])
        for _ in range(10):
            assert_continues(state, "grouped", history)
            assert_close(*(PlainLoop(x("grouped")).step(tokens(1, 3)) for x in (model_of, peer_of)))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(continue_with, range(6)))
    assert prefix.length == 3


def test_the_caches_of_plain_runs_are_the_callers():
    """At these lengths they are large enough for their memory to be used again."""
    ours, theirs = PlainLoop(model_of("grouped")), PlainLoop(peer_of("grouped"))
    kept = []
    for turn, count in enumerate([300, *[1] * 12]):
        assert_close(*(loop.step(tokens(2, count, seed=turn)) for loop in (ours, theirs)))
        if turn % 4 == 0:
            kept.append([loop.past["past_key_values.0.value"][1] for loop in (ours, theirs)])
    for got, want in kept:
        assert got.flags.writeable and got.flags.c_contiguous
        assert_close(got, want)


@SLOW
def test_a_merged_decoder_keeps_its_encoders_keys():
    state = model_of("merged").new_state()
    for batch, frames in [(1, 5), (2, 3)]:
        encoded = {"encoder_hidden_states": np.random.default_rng(0).standard_normal((batch, frames, 16), np.float32)}
        loop = PlainLoop(peer_of("merged"))
        state.reset()
        state.run(None, {"input_ids": tokens(batch, 4), **encoded})
        state.truncate(2)
        loop.step(tokens(batch, 4)[:, :2], **encoded)
        for seed in range(90):
            ids = tokens(batch, 1 + (seed == 3), seed=seed)
            (logits,) = state.run(None, {"input_ids": ids, **encoded}, last_only=True)
            assert_close(logits, loop.step(ids, **encoded)[:, -1:])
            state = state.fork() if seed == 5 else state
    with pytest.raises(strop.InputError, match="ignores the state"):
        state.run(None, {"input_ids": ids, "use_cache_branch": [False], **encoded})
    with pytest.raises(strop.InputError, match="holds 93 positions, and could not take 400 more"):
        state.run(None, {"input_ids": tokens(2, POSITIONS), **encoded})
    assert_close(state.run(None, {"input_ids": ids, **encoded})[0], loop.step(ids, **encoded))
    state.run(None, {"input_ids": tokens(2, POSITIONS - 1 - state.length), **encoded})
    for left in (1, 0):  # The model itself would give one position to both tokens, and then no logits.
        with pytest.raises(strop.ShapeError, match=f"table of positions .* at most {POSITIONS}"):
            state.run(None, {"input_ids": tokens(2, 2), **encoded})
        assert state.length == POSITIONS - left
        if left:
            state.run(None, {"input_ids": ids, **encoded})


def test_a_stream_starts_with_zeros_and_cannot_be_cut():
    sounds = np.random.default_rng(0).standard_normal((4, 3, 8), np.float32)
    state = model_of("stream").new_state()
    memory = np.zeros((2, 3, 4), np.float32)
    for sound in sounds:
        want, memory = peer_of("stream").run(None, {"input": sound, "state": memory})
        twin = state.fork()
        assert_close(*state.run(None, {"input": sound}), want)
        assert_close(*twin.run(None, {"input": sound}), want)
    assert (state.length, state.in_place) == (0, ())
    assert_close(state.tensors()["state"], memory)
    with pytest.raises(strop.InputError, match="'state' does not have a row for each position"):
        state.truncate(0)
    with pytest.raises(strop.ShapeError, match="has a batch of 1, and the state of 3"):
        state.run(None, {"input": sounds[0, :1]})


def summing(past, present):
    signature = f"g (float[2] x, float[2] {past}) => (float[2] y, float[2] {present})"
    return compiled(f"{signature} {{ {present} = Add(x, {past}) y = Neg({present}) }}")


@pytest.mark.parametrize(
    "names", ["h0 hn", "c cn", "state_in state_out", "in_cache0 out_cache0", "lens new_lens", "past_0 present_0"]
)
def test_usual_names_are_paired(names):
    past, present = names.split()
    assert summing(past, present).new_state().pairs == {past: present}


def test_other_names_are_the_users_to_pair():
    model = summing("image_in", "image_out")
    state = model.new_state({"image_in": "image_out"}, initial={"image_in": [10, 20]})
    assert [state.run(None, {"x": [1, 2]})[0].tolist() for _ in range(2)] == [[-11, -22], [-12, -24]]
    faults = [
        ({}, "no input that is known to take an output"),
        ({"pairs": {"image": "y"}}, "Did you mean 'image_in'"),
        ({"pairs": {"image_in": "x"}}, "no output 'x'"),
        ({"pairs": {"image_in": "y", "x": "y"}}, "paired with several inputs"),
        ({"pairs": [("image_in", "y")]}, "must be a dict"),
        ({"pairs": state.pairs, "initial": {"x": [1, 2]}}, "does not keep 'x'"),
        ({"pairs": state.pairs, "initial": {"image_in": [1]}}, r"has shape \[2\]"),
        ({"pairs": state.pairs, "room": 0}, "room must be"),
    ]
    for arguments, message in faults:
        with pytest.raises(strop.InputError, match=message):
            model.new_state(**arguments)
    with pytest.raises(strop.InputError, match="cannot become input 'input'"):
        model_of("stream").new_state({"input": "output"})
    with pytest.raises(strop.InputError, match="no input that is known"):
        model_of("stream").new_state({"state": None})


def test_caches_of_any_name_shape_and_axis_are_found_by_what_the_model_does():
    model = compiled("""
        g (float[2, n, 3] x, float[2, p, 3] a, float[2, 3, q] b)
        => (float[2, ?, 3] A, float[2, n, 3] y, float[2, 3, ?] B) {
            A = Concat<axis = 1>(a, x)
            turned = Transpose<perm = [0, 2, 1]>(x)
            B = Concat<axis = 2>(b, turned)
            sums = MatMul(B, A)
            y = MatMul(x, sums)
        }
    """)
    state = model.new_state()
    assert state.in_place == ("a", "b")
    plain = {"a": np.zeros((2, 0, 3), np.float32), "b": np.zeros((2, 3, 0), np.float32)}
    for count in (3, 1, 100, 4000, 1):
        x = np.random.default_rng(count).integers(-2, 3, (2, count, 3)).astype(np.float32)
        whole = np.concatenate([plain["a"], x], 1)
        plain["a"], y, plain["b"] = model.run(None, {"x": x, **plain})
        assert_close(y, x @ (whole.mT @ whole))
        assert_close(*state.run(None, {"x": x}, last_only=True), y[:, -1:])
        for tensors in (plain, state.tensors()):
            assert_close(tensors["a"], whole)
            assert_close(tensors["b"], whole.mT)
    state.truncate(2)
    assert_close(state.tensors()["b"], whole[:, :2].mT)


@SLOW
def test_a_model_that_is_compiled_for_each_shape_behaves_the_same():
    """As for a GPU. Only the operators tell the width of a head, which the model leaves open."""
    model = strop.compile(source("grouped"), pipeline=strop.Pipeline(passes=lambda graph: graph))
    state, history = model.new_state(), [1, 2]
    assert state.in_place == ()
    step(state, [history])
    assert_continues(state.fork(), "grouped", history.copy())
    assert_continues(state, "grouped", history)
    state.truncate(2)
    assert_continues(state, "grouped", history[:2])
