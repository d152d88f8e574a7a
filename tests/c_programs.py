"""Building and running C programs around Strop's libraries."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import strop

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
AARCH64_LINUX = "llvm -mtriple=aarch64-linux-gnu"
QEMU_AARCH64 = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]

_RUN_FROM_FILES = r"""
#include <stdio.h>
#include <stdlib.h>

#define RUN(M) do { \
    const void *inputs[M##_INPUT_COUNT + 1]; \
    void *outputs[M##_OUTPUT_COUNT]; \
    for (int i = 0; i < M##_INPUT_COUNT; i++) { \
        void *data = malloc(M##_input(i)->bytes); \
        if (fread(data, 1, M##_input(i)->bytes, stdin) != M##_input(i)->bytes) return 100; \
        inputs[i] = data; \
    } \
    for (int i = 0; i < M##_OUTPUT_COUNT; i++) outputs[i] = malloc(M##_output(i)->bytes); \
    int status = M##_run(M##_alive, inputs, outputs); \
    if (status) return fputs(M##_error_text(status), stderr), status; \
    for (int i = 0; i < M##_OUTPUT_COUNT; i++) fwrite(outputs[i], 1, M##_output(i)->bytes, stdout); \
    M##_destroy(M##_alive); \
} while (0)
"""


def needs(*programs):
    if missing := [name for name in programs if not shutil.which(name) and not Path(name).exists()]:
        pytest.skip(f"{', '.join(missing)} not installed")


def execute(folder, *command, status=0, **options):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, timeout=600, **options)
    assert done.returncode == status, done.stderr.decode(errors="replace")
    return done


def build(folder, source, *libraries):
    """`source` is a path, or C itself. The program is `./program`."""
    needs("cc")
    if isinstance(source, str):
        (folder / "main.c").write_text(source)
        source = "main.c"
    execute(folder, "cc", "-std=c99", *STRICT, "-I.", source, *libraries, "-Wl,-rpath,.", "-pthread", "-o", "program")


def main_for(names):
    """C that creates all the models, and then runs each, from stdin to stdout."""
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    creations = "".join(f"{name}_handle *{name}_alive = {name}_create(2);\n" for name in names)
    runs = "".join(f"RUN({name});\n" for name in names)
    return f"{includes}{_RUN_FROM_FILES}\nint main(void) {{\n{creations}{runs}return 0;\n}}\n"


def answers(folder, command, models, feeds):
    """Each model's outputs by name, from a program that `main_for` wrote."""
    given = b"".join(own[x.name].tobytes() for model, own in zip(models, feeds) for x in model.get_inputs())
    data, start, results = execute(folder, *command, input=given).stdout, 0, []
    for model in models:
        results.append({})
        for x in model.get_outputs():
            array = np.frombuffer(data, x.dtype, int(np.prod(x.shape)), start).reshape(x.shape)
            results[-1][x.name], start = array, start + array.nbytes
    assert start == len(data)
    return results


def answers_on_aarch64(folder, sources, feeds, suffix=".o"):
    """All the models in one program, under qemu."""
    from strop.export.toolchain import find_toolchain
    from strop.targets import resolve_target

    needs("qemu-aarch64", "/usr/aarch64-linux-gnu")
    pytest.importorskip("ziglang")
    shapes = [{name: array.shape for name, array in own.items()} for own in feeds]
    models = [strop.compile(source, shapes=own, target=AARCH64_LINUX) for source, own in zip(sources, shapes)]
    names = [f"m{number}" for number in range(len(models))]
    for name, model in zip(names, models):
        strop.save_library(model, folder / f"lib{name}{suffix}")
    (folder / "main.c").write_text(main_for(names))
    inputs = ["main.c", *(f"lib{name}{suffix}" for name in names)]
    program = find_toolchain(resolve_target(AARCH64_LINUX)).link(folder, inputs, ["-Wl,-rpath,."])
    return answers(folder, [*QEMU_AARCH64, program], models, feeds)
