"""Code is linked wherever the system finds room for it, for every processor and system."""

import ctypes
import subprocess
import sys
from dataclasses import replace

import llvmlite.binding as llvm
import onnx
import pytest
from mock_system import LIBC, macos_functions
from portable import posix_only

import strop
from strop.codegen.cpu.pool import POOL_FUNCTIONS
from strop.ir.host import MAIN
from strop.targets import resolve_target

# Its kernel has a pool of constants, which the code reaches by a short offset.
WITH_CONSTANTS = """
<ir_version: 8, opset_import: ["": 17]>
constants (float[37] x) => (float[37] y) { error = Erf(x)  y = Softmax(error) }
"""
# A few single pages are free above a large mapping, and all other room is below it. Some number of them takes
# the code and not its constants.
BESIDE_A_LARGE_MAPPING = """
import mmap, sys
import numpy as np
import strop

def address(mapping):
    return np.frombuffer(mapping, np.uint8).ctypes.data

load, kept = strop.load, []
for holes in range(8):
    pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(2 * holes)]
    large = mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    kept += [pages, large]
    for _ in range(4000):
        kept.append(filler := mmap.mmap(-1, mmap.PAGESIZE))
        if address(filler) < address(large):
            break
    for page in pages[::2]:
        page.close()
    kept.append(model := load(sys.argv[1]))
    (y,) = model.run(None, {"x": np.ones(37, np.float32)})
    np.testing.assert_allclose(y, 1 / 37, rtol=1e-6)
"""


@posix_only("maps that are laid out like these")
def test_loading_beside_a_large_array(tmp_path):
    strop.compile(onnx.parser.parse_model(WITH_CONSTANTS), threads=1).save(tmp_path / "m.strop")
    subprocess.run([sys.executable, "-c", BESIDE_A_LARGE_MAPPING, tmp_path / "m.strop"], check=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for the other systems")
@pytest.mark.parametrize("name", ["neon-linux", "neon-macos", "avx512-linux", "avx2-macos"])
def test_the_linker_takes_the_relocations_of_other_machines(name):
    """The code is linked here as it would be there, but is not run."""
    target = resolve_target(name)
    program = strop.compile(onnx.parser.parse_model(WITH_CONSTANTS), target=name)._program
    prefix = "_" if target.system == "darwin" else ""
    symbols = [prefix + symbol for symbol in (MAIN, *(function.name for function in POOL_FUNCTIONS))]

    builder = llvm.JITLibraryBuilder()
    for code in program.objects:
        builder.add_object_img(code)
    for imported, function in (macos_functions() | {"madvise": LIBC.madvise}).items():
        builder.import_symbol(prefix + imported, ctypes.cast(function, ctypes.c_void_p).value)
    for symbol in symbols:
        builder.export_symbol(symbol)
    # A linker for macOS starts only on a Mac. That for Linux reads Mach-O with the same code.
    machine = llvm.Target.from_triple(replace(target, system="linux").triple).create_target_machine()
    linked = builder.link(llvm.create_lljit_compiler(machine, use_jit_link=True), "model")
    assert len({linked[symbol] for symbol in symbols}) == len(set(symbols))
