"""A library's states, against Python's. They hold the same program, so they must give the same bits."""

import ctypes
import random
import re
import sys
from ctypes import byref, c_char_p, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from c_programs import AARCH64_LINUX, QEMU_AARCH64, STRICT, build, execute, needs
from decoders import POSITIONS, VOCABULARY, decoder, merged_decoder, remembering, restarting, stream, tokens
from manual.pages import command
from networks import saved

import strop
from strop.export.toolchain import find_toolchain
from strop.targets import can_run, resolve_target

pytestmark = [pytest.mark.system, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools")]
EXAMPLE = Path(__file__).parents[2] / "examples/c/generate.c"


class LibraryError(Exception):
    pass


class Library:
    def __init__(self, model, folder, pairs=None):
        needs("cc")
        header = strop.save_library(model, folder / "libm.so", name="net", pairs=pairs)
        execute(folder, "cc", "-std=c99", *STRICT, "-fsyntax-only", "-xc", header)
        rank = int(re.search(r"net_MAX_RANK (\d+)", header.read_text())[1])
        fields = [("data", c_void_p), ("bytes", c_size_t), ("rank", c_size_t), ("shape", c_int64 * rank)]
        self.Buffer = type("Buffer", (ctypes.Structure,), {"_fields_": fields})
        self.code = ctypes.CDLL(str(folder / "libm.so"))
        self.code.net_error_text.restype = c_char_p
        self.inputs = [entry.name for entry in model.get_inputs()]
        self.output_count = len(model.get_outputs())
        self.handle = c_void_p()
        self.call("try_create", 2, byref(self.handle))

    def call(self, function, *arguments):
        if status := getattr(self.code, f"net_{function}")(*arguments):
            raise LibraryError(self.code.net_error_text(status).decode())

    def new_state(self, room=0):
        state = CState(self)
        self.call("state_create", c_size_t(room), byref(state.address))
        return state


class CState:
    def __init__(self, library):
        self.library, self.address = library, c_void_p()

    def run(self, _, feeds, last_only=False):
        """The results are lent."""
        library = self.library
        inputs, results = (library.Buffer * len(library.inputs))(), (library.Buffer * library.output_count)()
        for name, array in feeds.items():
            inputs[library.inputs.index(name)] = (array.ctypes.data, array.nbytes, array.ndim, array.shape)
        library.call("state_run", library.handle, self.address, inputs, results, last_only)
        lent = [(x, (ctypes.c_char * x.bytes).from_address(x.data)) for x in results if x.data]
        return [np.frombuffer(memory, np.float32).reshape(x.shape[: x.rank]) for x, memory in lent]

    @property
    def length(self):
        return self.library.code.net_state_length(self.address)

    def reset(self):
        self.library.call("state_reset", self.address)

    def truncate(self, length):
        self.library.call("state_truncate", self.address, c_size_t(length))

    def fork(self):
        twin = CState(self.library)
        self.library.call("state_fork", self.address, byref(twin.address))
        return twin

    def __del__(self):
        self.library.code.net_state_destroy(self.address)


def assert_same_run(states, feeds, **options):
    (got,), (want,) = (state.run(None, feeds, **options) for state in states)
    assert got.shape == want.shape
    np.testing.assert_array_equal(got, want)


@cache
def model_of(kind):
    sources = {"grouped": decoder("grouped"), "copying": decoder(), "merged": merged_decoder()}
    sources["windowed"] = decoder("grouped", local_window_size=9, sliding_window_cache=1)
    target = "native,sse2" if kind == "grouped" and can_run(resolve_target("sse2")) else None
    return strop.compile(sources[kind], target=target, threads=2, opt_level=1 if kind == "copying" else None)


@pytest.mark.parametrize("kind", ["grouped", "windowed", "copying", "merged"])
def test_random_runs_cuts_forks_resets_and_failures(kind, tmp_path):
    model = model_of(kind)
    library = Library(model, tmp_path)
    draw = random.Random(1)
    twins = [(library.new_state(room or 0), model.new_state(room=room)) for room in (None, 5)]
    batches = {}
    for _ in range(200):
        states = draw.choice(twins)
        length = states[1].length
        action = draw.choices(["run", "cut", "fork", "reset", "fail"], [12, 3, 1, 1, 2])[0]
        batch = batches[states[0]] = batches[states[0]] if length else draw.randint(1, 3)
        # GroupQueryAttention takes several new positions after a past only for one sample.
        count = draw.choice([1, 1, 2, 17, 70]) if batch == 1 or not length else 1
        feeds = {"input_ids": tokens(batch, count, seed=draw.getrandbits(9))}
        if kind == "merged":
            feeds["encoder_hidden_states"] = np.random.default_rng(0).standard_normal((batch, 5, 16), np.float32)
        elif count > 2 and not length:
            mask = feeds["attention_mask"] = np.ones((batch, count), np.int64)
            mask[1:, slice(2) if kind == "copying" else slice(-2, None)] = 0

        if action == "run" and length + count <= POSITIONS:
            assert_same_run(states, feeds, last_only=draw.random() < 0.5)
        elif action == "fail":
            wrong = [tokens(batch, POSITIONS + 1), np.full((batch, 1), VOCABULARY), tokens(3)]
            with pytest.raises(LibraryError):
                states[0].run(None, {**feeds, "input_ids": draw.choice(wrong)})
        elif action == "fork":
            twins.append(tuple(state.fork() for state in states))
            batches[twins[-1][0]] = batch
        elif action in ("cut", "reset"):
            length = draw.randint(0, length)
            for state in states:
                state.truncate(length) if action == "cut" else state.reset()
        assert states[0].length == states[1].length


@pytest.mark.parametrize(("opt_level", "message"), [(None, "table of positions"), (1, "no more positions")])
def test_a_model_that_runs_on_beyond_its_positions_is_refused(tmp_path, opt_level, message):
    model = strop.compile(merged_decoder(), threads=2, opt_level=opt_level)
    encoded = {"encoder_hidden_states": np.ones((1, 5, 16), np.float32)}
    for state in (Library(model, tmp_path).new_state(), model.new_state()):
        state.run(None, {"input_ids": tokens(1, POSITIONS), **encoded})
        with pytest.raises((LibraryError, strop.ShapeError), match=message):
            state.run(None, {"input_ids": tokens(1, 1), **encoded})
        assert state.length == POSITIONS


def test_a_branch_that_would_change_the_batch_is_refused(tmp_path):
    state = Library(strop.compile(restarting(2), threads=1), tmp_path).new_state()
    with pytest.raises(LibraryError, match="batch is not that of the state"):
        state.run(None, {"x": np.ones((3, 5, 4), np.float32), "appends": np.array(False)})
    state.run(None, {"x": np.ones((2, 5, 4), np.float32), "appends": np.array(False)})
    assert state.length == 5


def test_the_last_position_alone_is_not_all_that_is_remembered(tmp_path):
    model = strop.compile(remembering(), threads=1)
    states = Library(model, tmp_path).new_state(), model.new_state()
    for count in (5, 3, 1):
        assert_same_run(states, {"x": np.ones((1, count, 4), np.float32)}, last_only=True)


def test_misuse_is_named(tmp_path):
    model = model_of("grouped")
    library = Library(model, tmp_path)
    states = (state := library.new_state()), model.new_state()
    ids = tokens(1, 2)
    assert_same_run(states, {"input_ids": ids})
    library.call("set_memory_limit", library.handle, c_size_t(100_000))
    faults = [
        (lambda: state.run(None, {"input_ids": tokens(2, 1)}), "batch is not that of the state"),
        (lambda: state.run(None, {"input_ids": ids, "attention_mask": ids}), "mask must cover"),
        (
            lambda: state.run(None, {"input_ids": ids, "attention_mask": np.zeros((1, state.length + 2), int)}),
            "padding",
        ),
        (lambda: state.run(None, {"input_ids": tokens(1, 390)}), "memory limit"),
        (lambda: state.run(None, {}), "'input_ids' must have rank 2"),
        (lambda: state.truncate(state.length + 1), "does not hold that many"),
        (lambda: state.truncate(-1), "does not hold that many"),
        (lambda: library.call("state_run", None, state.address, None, None, 0), "null"),
        (lambda: library.call("state_run", library.handle, state.address, None, None, 0), "null"),
        (lambda: library.call("state_fork", state.address, None), "null"),
        (lambda: library.call("state_reset", None), "null"),
        (lambda: library.new_state(room=-1).run(None, {"input_ids": ids}), "memory limit"),
    ]
    for fault, message in faults:
        with pytest.raises(LibraryError, match=message):
            fault()
        assert_same_run(states, {"input_ids": ids})


@pytest.mark.parametrize("batch", [None, 3])
def test_a_stream_with_open_or_fixed_shapes(tmp_path, batch):
    model = strop.compile(stream(("memory", "written"), batch), threads=2)
    pairs = {"memory": "written"}
    states = Library(model, tmp_path, pairs).new_state(), model.new_state(pairs)
    for turn, sound in enumerate(np.random.default_rng(0).standard_normal((6, 3, 8), np.float32)):
        assert_same_run(states, {"input": sound})
        if turn == 1:
            states = [state.fork() for state in states]
        for state in states if turn == 3 else ():
            state.reset()
    with pytest.raises(LibraryError, match="no row for each position"):
        states[0].truncate(0)
    with pytest.raises(LibraryError, match="lies in a result"):
        states[0].run(None, {"input": states[0].run(None, {"input": sound})[0]})


def test_the_command_takes_pairs(tmp_path):
    source = saved(stream(("memory", "written"), 1), tmp_path / "stream.onnx")
    arguments = ["compile", str(source), "-o", str(tmp_path / "libm.a"), "--pair"]
    command(*arguments, "memory = written")
    assert "m_state_run" in (tmp_path / "m.h").read_text()
    with pytest.raises(strop.InputError, match="INPUT=OUTPUT"):
        command(*arguments, "memory")


@pytest.mark.parametrize("target", [None, AARCH64_LINUX])
def test_the_example_generates_what_python_does(tmp_path, target):
    strop.save_library(strop.compile(decoder("grouped"), threads=2, target=target), tmp_path / "libmodel.a")
    if target:
        needs("qemu-aarch64", "/usr/aarch64-linux-gnu")
        pytest.importorskip("ziglang")
        (tmp_path / "main.c").write_text(EXAMPLE.read_text())
        program = [*QEMU_AARCH64, find_toolchain(resolve_target(target)).link(tmp_path, ["main.c", "libmodel.a"], [])]
    else:
        build(tmp_path, EXAMPLE, "libmodel.a")
        program = ["./program"]
    state, ids, expected = model_of("grouped").new_state(), np.array([[3, 1, 4]]), []
    for _ in range(100):
        ids = state.run(None, {"input_ids": ids}, last_only=True)[0].argmax(-1)
        expected.append(ids.item())
    assert list(map(int, execute(tmp_path, *program, 100, 3, 1, 4).stdout.split())) == expected
