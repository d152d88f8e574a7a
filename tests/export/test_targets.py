"""Libraries for other processors and systems. Zig links for just two, since its first link for each is slow."""

import platform
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_programs import QEMU_AARCH64, answers_on_aarch64, build, execute, needs
from networks import fingerprint
from onnx import numpy_helper

import strop
from strop.api.compiling import seeded_feeds
from strop.export.toolchain import find_toolchain
from strop.targets import TARGETS, can_run, resolve_target

pytestmark = [pytest.mark.system, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools")]
CASES = sorted(path.parent for path in (Path(__file__).parent.parent / "data/cases").glob("*/model.onnx"))
CASES = [case for case in CASES if not case.name.startswith("flow-")]  # most have late outputs: see `test_flow.py`
FUNCTIONS = ("create", "try_create", "run", "destroy", "input", "output", "error_text", "target")
EXPORTS = {f"m_{name}" for name in FUNCTIONS}
THREADS = "create join mutex_init mutex_destroy mutex_lock mutex_unlock cond_init cond_destroy cond_wait cond_broadcast"
COMMON = {"memcpy", "mmap", "munmap", "sched_yield", "clock_gettime", *(f"pthread_{name}" for name in THREADS.split())}
READING = {"fopen", "fclose", "fgets", "fscanf", "sscanf", "snprintf", "strlen", "strncmp", "strrchr", "strstr"}
IMPORTS = {
    "linux": COMMON | READING | {"madvise", "sched_getaffinity"},
    "darwin": COMMON | {"sysctlbyname", "snprintf", "strcmp"},
}
# Operators that LLVM turns into calls where an instruction is missing.
AWKWARD = """
<ir_version: 8, opset_import: ["": 17]>
awkward (float[37] x, float16[37] half, double[37] wide) => (float[37] y, float16[37] narrow, double[37] z) {
    floor = Floor(x)
    round = Round(x)
    rest = Mod<fmod = 1>(floor, round)
    power = Pow(x, rest)
    widened = Cast<to = 1>(half)
    erf = Erf(widened)
    y = Max(power, erf)
    narrow = Cast<to = 10>(wide)
    z = Ceil(wide)
}
"""
SUPPORT = """
#include <stdio.h>
#include "m.h"
int main(void) {
    m_handle *handle;
    int64_t index[] = {1, 2}, total;
    float found[2];
    const void *inputs[] = {index, NULL};
    void *outputs[] = {found, &total};
    int status = m_try_create(2, &handle);
    if (!status) status = m_run(handle, inputs, outputs);
    else if (m_create(1)) return 100;
    puts(m_error_text(status));
    m_destroy(handle);
    return status;
}
"""


def spelt(name, system):
    target = TARGETS[name]
    triple = f"{target.architecture}-{'apple-darwin' if system == 'darwin' else 'linux-gnu'}"
    return f"llvm -mtriple={triple} -mcpu={target.cpu}"


def symbols(path, system, *flags):
    lines = execute(path.parent, "llvm-nm", "--just-symbol-name", *flags, path).stdout.decode().split()
    return {line.removeprefix("_" * (system == "darwin")) for line in lines if not line.endswith(":")}


@pytest.mark.parametrize("system", IMPORTS)
@pytest.mark.parametrize("name", TARGETS)
def test_symbols_are_few(tmp_path, name, system):
    needs("llvm-nm")
    for source in ("zoo:tiny", onnx.parser.parse_model(AWKWARD)):
        strop.save_library(strop.compile(source, target=spelt(name, system)), path := tmp_path / "libm.a")
        assert symbols(path, system, "--undefined-only") == IMPORTS[system]
    assert symbols(path, system, "--defined-only", "--extern-only") == EXPORTS
    assert execute(tmp_path, "llvm-nm", "--print-armap", path).stdout.count(b" in model.o") == len(EXPORTS)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="builds with this machine's compiler")
@pytest.mark.parametrize(
    ("name", "able", "unable"),
    [
        ("sse2", ["qemu64"], []),
        ("sse4", ["Nehalem"], ["qemu64", "core2duo", "Nehalem,-popcnt"]),
        (
            "avx2",
            ["Haswell"],
            ["qemu64", "IvyBridge", *(f"Haswell,{x}" for x in ("-xsave", "-fma", "-abm", "level=6"))],
        ),
        ("avx512", [], ["qemu64", "Haswell"]),
    ],
)
def test_a_processor_that_lacks_instructions_gets_an_error(lookup_proto, tmp_path, name, able, unable):
    needs("qemu-x86_64")
    model = strop.compile(lookup_proto, target=name)
    strop.save_library(model, tmp_path / "m.o")
    build(tmp_path, SUPPORT, "m.o")
    for cpu in able:
        execute(tmp_path, "qemu-x86_64", "-cpu", cpu, "./program")
    for cpu in unable:
        said = execute(tmp_path, "qemu-x86_64", "-cpu", cpu, "./program", status=1).stdout
        assert f"cannot run {name} code" in said.decode()
    execute(tmp_path, "./program", status=0 if can_run(TARGETS[name]) else 1)
    if not can_run(TARGETS[name]):
        model.save(tmp_path / "m.strop")
        with pytest.raises(strop.InputError, match=f"cannot run code for {name}"):
            strop.load(tmp_path / "m.strop")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="builds with this machine's compiler")
@pytest.mark.parametrize("feature", ["avx512vnni", "avxvnni", "amx-int8"])
def test_a_library_tests_for_any_feature_of_x86(lookup_proto, tmp_path, monkeypatch, feature):
    """Each of these is in a word of `cpuid` that the usual targets do not read."""
    needs("qemu-x86_64")
    monkeypatch.setitem(TARGETS, "sse2", TARGETS["sse2"].with_features("sse2", feature))
    strop.save_library(strop.compile(lookup_proto, target="sse2"), tmp_path / "m.o")
    build(tmp_path, SUPPORT, "m.o")
    execute(tmp_path, "./program", status=0 if can_run(TARGETS["sse2"]) else 1)
    execute(tmp_path, "qemu-x86_64", "-cpu", "Haswell", "./program", status=1)


def test_a_library_tests_for_features_of_arm(lookup_proto, tmp_path, monkeypatch):
    needs("qemu-aarch64", "/usr/aarch64-linux-gnu", "llvm-nm")
    pytest.importorskip("ziglang")
    monkeypatch.setitem(TARGETS, "neon", TARGETS["neon"].with_features("neon", "dotprod", "i8mm"))
    strop.save_library(strop.compile(lookup_proto, target="neon-linux"), tmp_path / "m.o")
    (tmp_path / "main.c").write_text(SUPPORT)
    program = find_toolchain(resolve_target("neon-linux")).link(tmp_path, ["main.c", "m.o"], [])
    for cpu, status in (("cortex-a53", 1), ("neoverse-n1", 1), ("max", 0)):
        execute(tmp_path, *QEMU_AARCH64, "-cpu", cpu, program, status=status)

    strop.save_library(strop.compile(lookup_proto, target="neon-macos"), tmp_path / "mac.o")
    assert b"hw.optional.arm.FEAT_I8MM" in (tmp_path / "mac.o").read_bytes()


def test_macos_links(tmp_path):
    needs("llvm-nm")
    pytest.importorskip("ziglang")
    model, path, seen = strop.compile("zoo:tiny", target=spelt("neon", "darwin")), tmp_path / "libm.dylib", set()
    for _ in range(2):
        strop.save_library(model, path)
        seen.add(fingerprint(path))
    assert len(seen) == 1 and b"@rpath/libm.dylib" in path.read_bytes()
    assert symbols(path, "darwin", "--undefined-only") - {"dyld_stub_binder"} == IMPORTS["darwin"]
    assert {name for name in symbols(path, "darwin", "--defined-only", "--extern-only") if name[0] != "_"} == EXPORTS


def test_a_shared_library_runs_on_aarch64(tiny, tmp_path):
    feeds = seeded_feeds(tiny, 0)
    (got,), (want,) = answers_on_aarch64(tmp_path, ["zoo:tiny"], [feeds], ".so"), tiny.run(None, feeds)
    np.testing.assert_allclose(got["y"], want, atol=2e-5 * np.abs(want).max())


@pytest.mark.parametrize(("target", "emulator"), [("native", []), ("aarch64-linux", QEMU_AARCH64)])
def test_a_waiting_thread_spins_by_the_clock(tmp_path, target, emulator):
    needs("cc", *emulator[::2])
    if emulator:
        pytest.importorskip("ziglang")
    strop.save_library(strop.compile("zoo:tiny", target=target, threads=2), tmp_path / "m.o")
    inputs = [str(Path(__file__).with_name("spinning.c")), "m.o"]
    program = find_toolchain(resolve_target(target)).link(tmp_path, inputs, ["-I."])
    assert 20_000 <= int(execute(tmp_path, *emulator, program).stdout) <= 25_000


def stored(case, prefix):
    tensors = map(onnx.load_tensor, sorted(case.glob(f"test_data_set_0/{prefix}_*.pb")))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def test_the_cases_on_aarch64(tmp_path):
    feeds = [stored(case, "input") for case in CASES]
    results = answers_on_aarch64(tmp_path, [case / "model.onnx" for case in CASES], feeds, ".a")
    assert len(results) >= 30
    for case, got in zip(CASES, results):
        for name, want in stored(case, "output").items():
            share = max(2e-4, 2 * np.finfo(want.dtype).eps) if want.dtype.kind == "f" else 0
            limit = 1e-6 + share * np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got[name], want, rtol=0, atol=limit, err_msg=case.name, strict=True)
