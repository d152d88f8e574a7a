"""Libraries of models with branches, loops, random numbers and sizes that data decides."""

import platform
import shutil
import sys
from ctypes import c_void_p
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_programs import AARCH64_LINUX, QEMU_AARCH64, STRICT, build, execute, needs
from flow_models import DOUBLING, NOISY, SERIES, parsed
from frontends.support import run_onnxruntime
from mock_system import load_object
from networks import cli, cli_json

import strop
from strop.export.toolchain import find_toolchain
from strop.targets import resolve_target

pytestmark = [pytest.mark.system, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools")]
HERE = Path(__file__).parent

# It has the inputs and the outputs of Silero VAD.
SPEECH = parsed("""(float[B, N] input, float[2, B, 128] state, int64 sr) => (float[B, 1] output, float[2, B, 128] next)
<int64 usual = {16000}, int64[1] one = {1}, int64[2] outer = {0, 2}> {
    is_usual = Equal(sr, usual)
    level = If(is_usual) <
        then_branch = a () => (float[B, 1] top) { top = ReduceMax(input, one) },
        else_branch = b () => (float[B, 1] mean) { mean = ReduceMean(input, one) }>
    next = Add(state, level)
    remembered = ReduceMean<keepdims = 0>(next, outer)
    output = Unsqueeze(remembered, one)
}""")


def test_late_outputs_and_faults_in_mid_run(tmp_path):
    onnx.save(SERIES, tmp_path / "m.onnx")
    said = cli("compile", tmp_path / "m.onnx", "-o", tmp_path / "m.strop").stdout
    assert "outputs: 'states', 'places', 'filled'." in said
    written = cli_json("compile", tmp_path / "m.strop", "-o", tmp_path / "libmodel.a")
    assert written["late_outputs"] == ["states", "places", "filled"]
    build(tmp_path, HERE / "late_outputs.c", "libmodel.a")
    execute(tmp_path, "./program")
    needs("c++")
    execute(tmp_path, "c++", *STRICT, "-fsyntax-only", "-x", "c++", "model.h")


def test_late_outputs_on_aarch64(tmp_path):
    needs("qemu-aarch64", "/usr/aarch64-linux-gnu")
    pytest.importorskip("ziglang")
    strop.save_library(strop.compile(SERIES, target=AARCH64_LINUX, threads=2), tmp_path / "libmodel.o")
    shutil.copy(HERE / "late_outputs.c", tmp_path / "main.c")
    program = find_toolchain(resolve_target(AARCH64_LINUX)).link(tmp_path, ["main.c", "libmodel.o"], ["-UNDEBUG"])
    execute(tmp_path, *QEMU_AARCH64, program)


def test_stopping_and_the_same_random_numbers_as_in_python(tmp_path):
    noisy = strop.compile(NOISY, threads=2)
    strop.save_library(noisy, tmp_path / "libnoisy.a")
    strop.save_library(strop.compile(DOUBLING, threads=2), tmp_path / "libdoubling.so")
    build(tmp_path, HERE / "stopping.c", "libnoisy.a", "-L.", "-ldoubling")
    noisy.seed(7)
    draws = [noisy.run(None, {"x": np.float32([0, 0, 0, 4])})[0] for _ in range(2)]
    assert execute(tmp_path, "./program").stdout == np.stack(draws).tobytes()


def test_the_example_carries_a_state(tmp_path):
    strop.save_library(strop.compile(SPEECH, threads=1), tmp_path / "libmodel.a")
    build(tmp_path, HERE.parents[1] / "examples/c/detect_speech.c", "libmodel.a")
    sound = np.random.default_rng(0).standard_normal(1024, "float32")
    for rate, fresh in [(8000, 256), (16000, 512)]:
        padded = np.pad(sound, (fresh // 8, 0))
        state, expected = np.zeros((2, 1, 128), np.float32), []
        for start in range(0, sound.size, fresh):
            feeds = {"input": padded[None, start : start + fresh + fresh // 8], "state": state, "sr": np.array(rate)}
            speech, state = run_onnxruntime(SPEECH, feeds)
            expected.append(speech.item())
        printed = execute(tmp_path, "./program", rate, input=sound.tobytes()).stdout
        np.testing.assert_allclose(np.loadtxt(printed.splitlines()), expected, atol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="stands in for macOS")
def test_a_loop_in_mach_o(tmp_path):
    strop.save_library(strop.compile(DOUBLING, target="sse4-macos"), tmp_path / "m.o")
    library = load_object(tmp_path / "m.o", "darwin", {})
    x, y = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
    handle = library.create(2)
    assert library.run(handle, *((c_void_p * 1)(array.ctypes.data) for array in (x, y))) == 0
    library.destroy(handle)
    assert y.tolist() == [32, 64, 96, 128]
