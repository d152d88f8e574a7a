"""Libraries for Windows. Programs that use them run under Wine, if `make test-wine` has set it up."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_programs import STRICT, answers, execute, main_for, needs
from decoders import decoder
from flow_models import SERIES
from networks import cli, convolutions, fingerprint
from windows_programs import TARGET, ZIG, ZIG_CC, build, compiled, launcher, linked

import strop
from strop.api.compiling import seeded_feeds
from strop.export import library
from strop.system import shell
from strop.targets import can_run, resolve_target

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples/c"
FUNCTIONS = ("create", "try_create", "run", "destroy", "input", "output", "error_text", "target")
BYTES = """
<ir_version: 8, opset_import: ["": 17]>
bytes (float[5, 40] x, float[40, 24] w) => (float[5, 24] y)
<float scale = {0.05}, uint8 middle = {120}, int8 zero = {0}> {
    left = QuantizeLinear(x, scale, middle)
    right = QuantizeLinear(w, scale, zero)
    sums = MatMulInteger(left, right, middle)
    y = Cast<to = 1>(sums)
}
"""


@pytest.fixture(scope="module")
def small(lookup_proto):
    return strop.compile(lookup_proto, target=TARGET, threads=8)


@pytest.fixture(scope="module")
def network():
    return strop.compile("zoo:tiny", target=TARGET, threads=2, exact=True)


def test_each_system_has_its_own_kinds_of_file(small, lookup_proto, tmp_path):
    for_linux = strop.compile(lookup_proto, target="avx2-linux")
    refusals = [
        (for_linux, "m.dll", "Write a .so, or compile the model with --target avx2-windows"),
        (for_linux, "m.lib", "Write a .a, or"),
        (for_linux, "m.obj", "Write a .o, or"),
        (small, "m.so", "Write a .dll, or compile the model with --target avx2-linux"),
        (small, "m.dylib", "is for macOS"),
        (small, "modèle.dll", "could not find a DLL named"),
    ]
    for model, name, message in refusals:
        with pytest.raises(strop.InputError, match=message):
            strop.save_library(model, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_an_import_library_replaces_no_other_library(small, tmp_path):
    (tmp_path / "m.lib").write_bytes(b"!<arch>\nmine")
    with pytest.raises(strop.InputError, match=r"m\.lib was not written by Strop"):
        strop.save_library(small, tmp_path / "m.dll")


def test_weights_that_windows_could_not_load_are_refused(small, tmp_path, monkeypatch):
    monkeypatch.setitem(library._MOST_WEIGHTS, "windows", 1)
    with pytest.raises(strop.InputError, match="a library for Windows holds up to"):
        strop.save_library(small, tmp_path / "m.obj")
    assert not list(tmp_path.iterdir())


def listed(path, flag, label):
    lines = execute(path.parent, "llvm-readobj", flag, path.name).stdout.decode().splitlines()
    return {line.split()[1] for line in lines if line.strip().startswith(label)}


@pytest.mark.system
@pytest.mark.parametrize("linker", [ZIG_CC, ["x86_64-w64-mingw32-gcc"]], ids=["zig", "gcc"])
def test_a_dll_exports_the_model_and_needs_only_windows(small, tmp_path, linker):
    needs("llvm-readobj", linker[0])
    pytest.importorskip("ziglang")
    path = tmp_path / "m.dll"
    strop.save_library(small, path, cc=shell.join(linker))
    assert listed(path, "--coff-exports", "Name:") == {f"m_{name}" for name in FUNCTIONS}
    assert listed(path, "--coff-imports", "Name:") == {"KERNEL32.dll", "ucrtbase.dll"}
    assert listed(path, "--file-headers", "TimeDateStamp:") == {"1970-01-01"}
    assert len(listed(path, "--unwind", "StartAddress:")) > len(FUNCTIONS)
    first = [fingerprint(file) for file in sorted(tmp_path.iterdir())]
    strop.save_library(small, path, cc=shell.join(linker))
    assert [fingerprint(file) for file in sorted(tmp_path.iterdir())] == first and len(first) == 3


@pytest.mark.system
def test_the_header_suits_both_kinds_of_compiler(tmp_path):
    pytest.importorskip("ziglang")
    strop.save_library(strop.compile(SERIES, target=TARGET), tmp_path / "m.obj")
    includes = Path(pytest.importorskip("ziglang").__file__).parent / "lib/include"
    for flavour in ("msvc", "gnu"):
        for language in (["-xc", "-std=c99"], ["-xc++", "-std=c++11"]):
            flags = ["-target", f"x86_64-pc-windows-{flavour}", "-ffreestanding", "-isystem", includes, *language]
            execute(tmp_path, *ZIG, "clang", *flags, *STRICT, "-fsyntax-only", "m.h")


@pytest.mark.system
def test_the_example_uses_a_dll_that_the_command_wrote(network, tmp_path):
    launcher()
    folder = tmp_path / "my café"
    folder.mkdir()
    network.save(folder / "m.strop")
    said = json.loads(
        cli("compile", folder / "m.strop", "-o", folder / "my net.dll", "--name", "model", "--json").stdout
    )
    assert said["import_library"] == str(folder / "my net.lib")
    here = strop.compile("zoo:tiny", target="avx2", exact=True)
    feeds = seeded_feeds(here, 0)
    next(iter(feeds.values())).tofile(folder / "in")
    execute(folder, *build(folder, EXAMPLES / "run_model.c", "my net.lib"), 2, 3, "in", "out")
    assert (folder / "out").read_bytes() == here.run(None, feeds)[0].tobytes()


@pytest.mark.system
def test_models_of_each_kind_of_file_share_a_program(tmp_path):
    launcher()
    sources = {
        "first.dll": convolutions((8, 3), seed=0),
        "second.dll": convolutions((8, 3), seed=1),
        "third.lib": convolutions((8, 3), seed=2),
        "bytes.obj": onnx.parser.parse_model(BYTES),
    }
    # Without `exact`, this machine's caches might favour another algorithm than the usual ones of TARGET do.
    for name, source in sources.items():
        strop.save_library(strop.compile(source, target=TARGET, threads=2, exact=True), tmp_path / name)
    libraries = [name.replace(".dll", ".lib") for name in sources]
    command = build(tmp_path, main_for([Path(name).stem for name in sources]), *libraries)
    models = [strop.compile(source, target="avx2", threads=2, exact=True) for source in sources.values()]
    feeds = [seeded_feeds(model, 0) for model in models]
    for model, own, got in zip(models, feeds, answers(tmp_path, command, models, feeds), strict=True):
        np.testing.assert_array_equal(*got.values(), *model.run(None, own))


@pytest.mark.system
def test_open_sizes_loops_and_late_outputs(tmp_path):
    launcher()
    strop.save_library(strop.compile(SERIES, target=TARGET, threads=2), tmp_path / "model.dll")
    execute(tmp_path, *build(tmp_path, HERE / "late_outputs.c", "model.lib"))


@pytest.mark.system
def test_a_dll_runs_the_best_of_its_targets(tmp_path):
    launcher()
    source = convolutions((16, 3))
    program = main_for(["m"]).replace("RUN(m);", "RUN(m); fputs(m_target(), stderr);")
    strop.save_library(strop.compile(source, target=f"sse4-windows,{TARGET},avx512-windows"), tmp_path / "m.dll")
    best = "avx512" if can_run(resolve_target("avx512")) else "avx2"
    here = strop.compile(source, target=best)
    feeds = seeded_feeds(here, 0)
    done = execute(tmp_path, *build(tmp_path, program, "m.lib"), input=feeds["x"].tobytes())
    assert done.stderr.decode().endswith(best)
    np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), here.run(None, feeds)[0].ravel(), atol=1e-5)


@pytest.mark.system
def test_a_state_generates_what_python_does(tmp_path):
    launcher()
    strop.save_library(strop.compile(decoder("grouped"), target=TARGET, threads=2), tmp_path / "model.dll")
    state, ids, expected = strop.compile(decoder("grouped"), threads=2).new_state(), np.array([[3, 1, 4]]), []
    for _ in range(40):
        ids = state.run(None, {"input_ids": ids}, last_only=True)[0].argmax(-1)
        expected.append(ids.item())
    said = execute(tmp_path, *build(tmp_path, EXAMPLES / "generate.c", "model.lib"), 40, 3, 1, 4).stdout
    assert list(map(int, said.split())) == expected


@pytest.mark.system
def test_unloading_neither_crashes_nor_hangs_nor_leaks(network, tmp_path):
    launcher()
    strop.save_library(network, tmp_path / "model.dll")
    source = HERE / "unloading.c"
    plugin = compiled(tmp_path, f"#define PLUGIN\n{source.read_text()}")
    linked(tmp_path, "plugin.dll", "-shared", plugin, "model.lib")
    execute(tmp_path, *build(tmp_path, source))


@pytest.mark.system
def test_threads_follow_groups_affinity_and_quotas(small, tmp_path):
    launcher()
    strop.save_library(small, tmp_path / "model.obj")
    # See the C file for the arguments.
    cases = {
        "0 15 0 0 0": "+1:f +0:3f +0:3f +0:3f",
        "2 15 0 0 0": "+1:f",
        "8 15 0 0 0": "+1:f +0:3f +0:3f +0:3f +1:f +1:f +0:3f",
        "0 15 1 0 0": "+ + + +",  # Windows 11 spreads them itself
        "0 3 0 0 0": "",  # two hardware threads of one core
        "0 6 0 0 0": "+",
        "0 15 1 5 2500": "+ +",  # a quarter of ten processors
        "0 15 1 17 0x07D00001": "+",  # at most a fifth
        "0 15 1 3 5": "+ + + +",  # a weight is no limit
    }
    command = build(tmp_path, HERE / "processor_groups.c", "model.obj")
    lines = execute(tmp_path, *command, *" ".join(cases).split()).stdout.decode().splitlines()
    assert dict(zip(cases, map(str.strip, lines))) == cases
