"""Whole models on GPUs: running, saving, the device's limits, and the refusals."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random

import numpy as np
import onnx.parser
import pytest
from draws import draws
from gpu.harness import each_api, target_for
from networks import cli, convolutions, error_against_onnxruntime, saved

import strop
from strop.codegen.gpu.back_end import GpuBackEnd
from strop.codegen.gpu.regions import ByteRange, pieces
from strop.compiler.arena import Lifetime, allocate_arena
from strop.compiler.driver import compile_model
from strop.compiler.options import Options
from strop.runtime import Model, read_program, write_programs
from strop.targets import host_gpus

pytestmark = pytest.mark.system

NETWORK = convolutions((8, 3), (8, 3), (8, 3), (8, 3))


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> g {text}')


LOOKUP = parsed("""(int64[N] ids, float[2] unused) => (float[N,2] y) <float[3,2] table = {0, 1, 2, 3, 4, 5}> {
    [lookup] y = Gather(table, ids) }""")
TABLE = np.arange(6, dtype=np.float32).reshape(3, 2)


def looked_up(model, *ids):
    return model.run(None, {"ids": np.array(ids, np.int64), "unused": np.zeros(2, np.float32)})[0]


def compiled_for(target, model):
    return compile_model(model, Options(target, 1), None, strict=False)[0]


def script(text, *args, **environment):
    command = [sys.executable, "-c", text, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result


@each_api
def test_a_model_runs_and_survives_a_file(api, tmp_path):
    name = target_for(api).gpu.name
    model = strop.compile(NETWORK, target=api)
    assert model.target == api and error_against_onnxruntime(model, NETWORK) < 1e-5
    model.save(path := tmp_path / "model.strop")
    for target in (None, f"{api}:0", f"{api}:{name[:6].upper()}", f"{api} -max_num_threads=256"):
        assert error_against_onnxruntime(strop.load(path, target=target), NETWORK) < 1e-5


def test_a_file_falls_back_on_the_processor(tmp_path, monkeypatch):
    target_for("opencl")
    model = strop.compile(NETWORK, target="sse2,neon,opencl")
    model.save(path := tmp_path / "model.strop")
    assert model.targets == ("opencl", "sse2", "neon")
    assert error_against_onnxruntime(strop.load(path, target="opencl"), NETWORK) < 1e-5
    assert strop.load(path, target="native").target != "opencl"
    for is_software in (True, False):
        monkeypatch.setattr(GpuBackEnd, "is_simulated", is_software)
        assert (strop.load(path).target == "opencl") != is_software
    monkeypatch.setattr(host_gpus, "devices", lambda api: [])
    loaded = strop.load(path)
    assert loaded.target != "opencl" and error_against_onnxruntime(loaded, NETWORK) < 1e-5
    with pytest.raises(strop.InputError, match="opencl: this machine has no opencl device"):
        strop.load(path, target="opencl")


def test_a_cpu_model_cannot_move_to_a_gpu(tmp_path):
    target_for("opencl")
    strop.compile(NETWORK).save(path := tmp_path / "model.strop")
    with pytest.raises(strop.InputError, match="not for opencl"):
        strop.load(path, target="opencl")


def test_a_file_for_metal_loads_on_vulkan_and_nowhere_else(tmp_path):
    target_for("opencl")
    vulkan = target_for("vulkan")
    metal = replace(vulkan, name="metal", system="darwin", gpu=replace(vulkan.gpu, name="Apple M2"))
    write_programs([compiled_for(metal, NETWORK)], path := tmp_path / "model.strop")
    assert strop.load(path).target == "vulkan"
    assert error_against_onnxruntime(strop.load(path), NETWORK) < 1e-5
    for other in ("opencl", "native"):
        with pytest.raises(strop.InputError, match="is compiled for metal"):
            strop.load(path, target=other)


def test_limits_are_checked_again_on_load(tmp_path):
    gpu, path = target_for("vulkan").gpu, tmp_path / "model.strop"
    if gpu.argument_bytes > 1 << 28 or not gpu.most_turns:
        pytest.skip("it needs llvmpipe's limits")
    large = parsed("(float[80000000] x) => (float[80000000] y) { y = Relu(x) }")
    write_programs([compiled_for(target_for("vulkan", argument_bytes=1 << 30), large)], path)
    with pytest.raises(strop.InputError, match=r"320,000,000 bytes in an operand, and it allows .* Compile it again"):
        strop.load(path)
    write_programs([compiled_for(target_for("vulkan", most_turns=None, name="Radeon"), NETWORK)], path)
    with pytest.raises(strop.InputError, match="leaves loops after 65,535 turns"):
        strop.load(path)


@each_api
def test_open_shapes_checks_and_threads(api):
    target_for(api)
    model = strop.compile(LOOKUP, target=api)
    jobs = [[n % 3, -1, 0][: 1 + n % 2 * 2] for n in range(60)]
    with ThreadPoolExecutor(4) as threads:
        for ids, got in zip(jobs, threads.map(lambda ids: looked_up(model, *ids), jobs)):
            np.testing.assert_array_equal(got, TABLE[ids])
    with pytest.raises(strop.InputError, match=r"'lookup'.*out of range"):
        looked_up(model, 3)
    np.testing.assert_array_equal(looked_up(model, 2), TABLE[[2]])
    assert looked_up(model).shape == (0, 2)


@each_api
def test_weights_and_arena_are_spread_over_buffers(api):
    program = compiled_for(target_for(api, buffer_bytes=5000, argument_bytes=5000), NETWORK)
    assert min(program.manifest.arena_bytes, program.weights.size) > 5000
    assert error_against_onnxruntime(Model(program, 1), NETWORK) < 1e-5


@draws(50)
def test_an_arena_can_always_be_cut(seed):
    random = Random(seed)
    most = random.randint(64, 3000)
    lives = {
        n: Lifetime(first := random.randrange(20), first + random.randrange(6), random.randint(1, most // 64 * 64))
        for n in range(30)
    }
    offsets, _ = allocate_arena(lives, most)
    blocks = [ByteRange(offsets[n], offsets[n] + life.nbytes) for n, life in lives.items()]
    cut = pieces(blocks, most)
    assert all(end - start <= most for start, end in cut)
    assert all(sum(start <= x.start and x.end <= end for start, end in cut) == 1 for x in blocks)


def test_a_default_that_exceeds_a_limit_gives_way():
    product = parsed("(float[4,2048] a, float[2048,4] b) => (float[4,4] y) { y = MatMul(a, b) }")
    (usual,) = compiled_for(target_for("vulkan"), product).manifest.calls
    program = compiled_for(target_for("vulkan", argument_bytes=4 * 4 * 2048, most_turns=100), product)
    assert program.manifest.calls[0].schedule != usual.schedule
    a, b = np.ones((4, 2048), np.float32), np.ones((2048, 4), np.float32)
    np.testing.assert_array_equal(Model(program, 1).run(None, {"a": a, "b": b})[0], a @ b)


def test_what_a_device_lacks_is_refused_by_node(db):
    target_for("vulkan")
    model = parsed("(double[4] x) => (double[4] y) { [wide] y = Mul(x, x) }")
    for call in (strop.compile, strop.tune):
        with pytest.raises(strop.UnsupportedError, match=r"vulkan cannot run the kernel of node 'wide'.*float64"):
            call(model, target="vulkan", db=db)


def test_commands_that_cannot_use_a_gpu(tmp_path):
    target_for("opencl")
    path = saved(NETWORK, tmp_path / "model.onnx")
    assert "write a .strop file" in cli("compile", path, "--target", "opencl", "-o", tmp_path / "m.so", status=2).stderr
    for call in (strop.run, strop.tune):
        with pytest.raises(strop.InputError, match="--device reaches only processors"):
            call(path, target="opencl", device="exec:sh")
    with pytest.raises(strop.InputError, match="Choose from opencl:0"):
        strop.compile(path, target="opencl:99")


_REFUSAL = """
import sys, strop
sys.modules.update(dict.fromkeys(sys.argv[3:]))
try:
    strop.compile(sys.argv[1], target=sys.argv[2])
except strop.InputError as error:
    print(error)
"""


def test_a_missing_extra_or_driver_says_what_to_install(tmp_path):
    target_for("opencl")
    path = saved(NETWORK, tmp_path / "model.onnx")
    assert "pip install 'wgpu>=" in script(_REFUSAL, path, "vulkan", "wgpu").stdout
    (empty := tmp_path / "vendors").mkdir()
    assert "apt install pocl-opencl-icd" in script(_REFUSAL, path, "opencl", OCL_ICD_VENDORS=str(empty)).stdout


_NEIGHBOUR = """
import os, sys, numpy, strop, wgpu
os.environ["NODEVICE_SELECT"] = "1"
wgpu.gpu.request_adapter_sync()
model, feeds = strop.compile(sys.argv[1], target="vulkan"), {"x": numpy.zeros((1, 8, 12, 12), "float32")}
model.run(None, feeds)
if not os.fork():
    try:
        model.run(None, feeds)
    except strop.StropError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
model.run(None, feeds)
"""


def test_in_a_program_that_has_used_wgpu_and_then_forks(tmp_path):
    target_for("vulkan")
    assert "'spawn'" in script(_NEIGHBOUR, saved(NETWORK, tmp_path / "model.onnx")).stdout


def test_run_is_quiet_and_takes_a_file(tmp_path, monkeypatch):
    target_for("vulkan")
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    strop.compile(NETWORK, target="vulkan").save(path := tmp_path / "model.strop")
    assert read_program(path).manifest.gpu
    assert cli("run", path, "--target", "vulkan:0").stderr == ""
