"""Linux lets a process use AMX only after it has asked. Every kind of process asks, and copes with a refusal."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from c_programs import build, execute
from onnx import numpy_helper

import strop
from strop.targets import resolve_target

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif("amx-int8" not in resolve_target().extensions, reason="this processor has no AMX"),
]

LAYER = """
<ir_version: 8, opset_import: ["": 17]>
layer (uint8[64, 256] x) => (int32[64, 128] y) <uint8 zero = {3}> { y = MatMulInteger(x, w, zero) }
"""
FEEDS = {"x": np.full((64, 256), 255, np.uint8)}
SUM = (255 - 3) * -128 * 256

PYTHON = f"""
import ctypes, os, numpy as np

def is_right(model):
    return (model.run(None, {{"x": np.full((64, 256), 255, np.uint8)}})[0] == {SUM}).all()
"""
SMALL_STACK = """
stack = ctypes.create_string_buffer(4096)  # for signals; AMX's registers alone take 8 KB
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
import strop
assert is_right(strop.compile("layer.onnx"))
try:
    strop.load("layer.strop")
except strop.InputError as error:
    print(error)
"""
FORK = """
import strop
model = strop.load("layer.strop")
assert is_right(model)
if os.fork() == 0:
    os._exit(0 if is_right(model) else 1)
print(os.wait()[1])
"""

# With an argument it makes Linux refuse. Otherwise it acts as another library, with a configuration of its own.
PROGRAM = f"""
#define _GNU_SOURCE
#include <signal.h>
#include "m.h"
static uint8_t x[64 * 256], configuration[64];
static int32_t y[64 * 128];
static char stack[4096];

int main(int count, char **arguments) {{
    const void *inputs[] = {{x}};
    void *outputs[] = {{y}};
    stack_t small = {{stack, 0, sizeof stack}};
    m_handle *handle;
    (void)arguments;
    if (count > 1 && sigaltstack(&small, NULL)) return 100;
    int status = m_try_create(1, &handle);
    if (status) return status;
    for (size_t at = 0; at < sizeof x; at++) x[at] = 255;
    for (int run = 0; run < 2; run++) {{
        configuration[0] = configuration[48] = 1;
        configuration[16] = 4;
        __asm__ volatile("ldtilecfg %0" : : "m"(configuration));
        if (m_run(handle, inputs, outputs)) return 101;
        for (int at = 0; at < 64 * 128; at++) if (y[at] != {SUM}) return 102;
        __asm__ volatile("sttilecfg %0" : "=m"(configuration));
        if (configuration[0]) return 103; /* the registers were not released */
    }}
    return 0;
}}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the layer as an ONNX file, a saved model and a library."""
    folder = tmp_path_factory.mktemp("matrix")
    layer = onnx.parser.parse_model(LAYER)
    layer.graph.initializer.append(numpy_helper.from_array(np.full((256, 128), -128, np.int8), "w"))
    onnx.save(layer, folder / "layer.onnx")
    model = strop.compile(layer, threads=2)
    assert model.target == "avx512-amx"
    model.save(folder / "layer.strop")
    strop.save_library(model, folder / "m.o")
    return folder


def _python(folder, code):
    done = subprocess.run([sys.executable, "-c", PYTHON + code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_process_that_is_refused_compiles_without_the_unit_and_refuses_files_that_need_it(folder):
    said = _python(folder, SMALL_STACK)
    assert "or the system does not let this process use them" in said
    assert "Compile the model with --target avx512-bf16" in said


def test_a_new_process_and_its_forked_child_run_a_saved_model(folder):
    assert _python(folder, FORK) == "0\n"


def test_a_library_asks_and_shares_the_unit_with_other_code(folder):
    build(folder, PROGRAM, "m.o")
    execute(folder, "./program")
    execute(folder, "./program", "refuse", status=1)


def test_a_device_asks(folder):
    ((_, y),) = strop.run(folder / "layer.strop", FEEDS, device="exec:env {agent}")
    np.testing.assert_array_equal(y, SUM)


def test_a_tuning_worker_asks(folder, db):
    options = {"threads": 1, "db": db}
    strop.tune(folder / "layer.onnx", trials=2, **options)
    tuned = strop.compile(folder / "layer.onnx", strict=True, **options)
    assert tuned.target == "avx512-amx"
    np.testing.assert_array_equal(tuned.run(None, FEEDS)[0], SUM)
