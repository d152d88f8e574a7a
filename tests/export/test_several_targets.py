"""Libraries with code for several targets, on this processor and on emulated older ones."""

import platform
import sys
from ctypes import c_void_p
from pathlib import Path

import numpy as np
import pytest
from c_programs import QEMU_AARCH64, answers, build, execute, main_for, needs
from flow_models import SERIES
from mock_system import load_object
from networks import cli, convolutions, saved
from targets.test_extensions import FEEDS, SHAPES, SUMS, quantized_layer

import strop
from strop.api.compiling import seeded_feeds
from strop.export.toolchain import find_toolchain
from strop.targets import can_run, resolve_target

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="emulates from x86-64 Linux"),
]
MODEL = convolutions((16, 3))
WHICH = """
#include <stdio.h>
#include "m.h"
int main(void) {
    m_handle *handle;
    int status = m_try_create(1, &handle);
    printf("%s", m_target() ? m_target() : m_error_text(status));
    m_destroy(handle);
    return status;
}
"""


def test_each_processor_runs_its_best_target(tmp_path):
    needs("qemu-x86_64")
    stored, source = tmp_path / "m.strop", saved(MODEL, tmp_path / "m.onnx")
    assert "for avx2, sse4." in cli("compile", source, "--target", "sse4,avx2", "-o", stored).stdout
    strop.save_library(stored, tmp_path / "libm.so")
    build(tmp_path, WHICH, "libm.so")
    for cpu, name in (("Haswell", b"avx2"), ("IvyBridge", b"sse4")):
        assert execute(tmp_path, "qemu-x86_64", "-cpu", cpu, "./program").stdout == name
    refusal = execute(tmp_path, "qemu-x86_64", "-cpu", "qemu64", "./program", status=1).stdout
    assert b"cannot run avx2 or sse4 code" in refusal

    build(tmp_path, main_for(["m"]), "libm.so")
    for cpu, name in (("Haswell", "avx2"), ("IvyBridge", "sse4")):
        if can_run(resolve_target(name)):
            model = strop.load(stored, target=name)
            feeds = seeded_feeds(model, 0)
            (got,) = answers(tmp_path, ["qemu-x86_64", "-cpu", cpu, "./program"], [model], [feeds])
            np.testing.assert_array_equal(*got.values(), *model.run(None, feeds))


def test_each_arm_processor_gets_its_extensions(tmp_path):
    needs("qemu-aarch64", "/usr/aarch64-linux-gnu")
    pytest.importorskip("ziglang")
    model = strop.compile(quantized_layer(), shapes=SHAPES, target="neon,neon-i8mm,neon-dotprod")
    strop.save_library(model, tmp_path / "m.o")
    source = main_for(["m"]).replace("RUN(m);", "RUN(m); fputs(m_target(), stderr);")
    (tmp_path / "main.c").write_text(source)
    program = find_toolchain(resolve_target("neon")).link(tmp_path, ["main.c", "m.o"], [])
    for cpu, name in (("cortex-a53", b"neon"), ("neoverse-n1", b"neon-dotprod"), ("max", b"neon-i8mm")):
        done = execute(tmp_path, *QEMU_AARCH64, "-cpu", cpu, program, input=FEEDS["x"].tobytes())
        assert (done.stderr, done.stdout) == (name, SUMS.astype(np.int32).tobytes())


def test_open_sizes_and_late_outputs_with_each_target(tmp_path):
    needs("qemu-x86_64")
    strop.save_library(strop.compile(SERIES, target="sse2,sse4", threads=2), tmp_path / "libmodel.a")
    build(tmp_path, Path(__file__).with_name("late_outputs.c"), "libmodel.a")
    for cpu in ("qemu64", "Nehalem"):
        execute(tmp_path, "qemu-x86_64", "-cpu", cpu, "./program")


def test_an_object_for_macos(tmp_path):
    strop.save_library(strop.compile(MODEL, target="sse2-macos,sse4-macos"), tmp_path / "m.o")
    library = load_object(tmp_path / "m.o", "darwin", {})
    here = strop.compile(MODEL, target="sse4")
    feeds = seeded_feeds(here, 0)
    (want,) = here.run(None, feeds)
    got = np.zeros_like(want)
    handle = library.create(1)
    assert library.run(handle, *((c_void_p * 1)(array.ctypes.data) for array in (feeds["x"], got))) == 0
    library.destroy(handle)
    np.testing.assert_allclose(got, want, atol=1e-5)
