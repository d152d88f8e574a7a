"""Libraries in C programs, on this machine."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_programs import STRICT, answers, build, execute, main_for, needs
from networks import cli, convolutions, error_against_onnxruntime, fingerprint
from onnx import TensorProto, helper

import strop
from strop.api.compiling import seeded_feeds
from strop.frontends.onnx.source import load_proto

pytestmark = [pytest.mark.system, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools")]
HERE = Path(__file__).parent
EXAMPLE = HERE.parent.parent / "examples/c/run_model.c"


def test_the_example_gives_resnet18s_answers(tmp_path):
    needs("cc", "readelf")
    model = strop.compile("zoo:resnet18", threads=2)
    model.save(tmp_path / "m.strop")
    said = json.loads(cli("compile", tmp_path / "m.strop", "-o", tmp_path / "libmodel.so", "--json").stdout)
    assert said == {"output": str(tmp_path / "libmodel.so"), "header": str(tmp_path / "model.h"), "name": "model"}
    build(tmp_path, EXAMPLE, "-L.", "-lmodel")
    feeds = seeded_feeds(model, 0)
    (image,) = feeds.values()
    image.tofile(tmp_path / "in")
    execute(tmp_path, "./program", 2, 3, "in", "out", env={})
    assert (tmp_path / "out").read_bytes() == model.run(None, feeds)[0].tobytes()
    assert error_against_onnxruntime(model, load_proto("zoo:resnet18"), feeds) < 2e-4
    assert b"float32[1,3,224,224]" in execute(tmp_path, "./program", status=2).stderr

    facts = execute(tmp_path, "readelf", "-dlW", "libmodel.so").stdout.decode().splitlines()
    assert {line.split()[-1] for line in facts if "NEEDED" in line} <= {"[libc.so.6]", "[libpthread.so.0]"}
    assert not [line for line in facts if "TEXTREL" in line or " RWE " in line]
    assert all(int(line.split()[5], 16) < 1 << 20 for line in facts if "LOAD" in line and " RW " in line)


def run_as_typed(folder, commands):
    """The library has to be found with no help from the environment."""
    needs("cc", "bash")
    onnx.save(load_proto("zoo:tiny"), folder / "model.onnx")
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    prelude = f'set -e; strop() {{ {shlex.quote(sys.executable)} -m strop "$@"; }}\n'
    return execute(folder, "bash", "-c", prelude + commands, env=environment)


def test_the_example_starts_as_its_comment_types_it(tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    commands = re.findall(r"^ \*     (.*)", EXAMPLE.read_text("utf-8"), re.MULTILINE)
    run_as_typed(tmp_path, "\n".join(commands))
    assert (tmp_path / "scores.raw").stat().st_size == 1000 * 4


def test_the_command_line(tmp_path):
    needs("cc")
    odd = tmp_path / "a b,c;$d"
    odd.mkdir()
    said = cli(
        "compile", "zoo:tiny", "-o", odd / "lib-x,y.so", "--name", "tiny", "--cc", "cc -Wl,-z,now", "--threads", 1
    )
    assert "tiny.h" in said.stdout and "Tuned: 0 of" in said.stdout
    model = strop.compile("zoo:tiny", threads=1)
    strop.save_library(model, tmp_path / "lib-x,y.so", name="tiny", cc="cc -Wl,-z,now")
    assert [fingerprint(tmp_path / x) == fingerprint(odd / x) for x in ("lib-x,y.so", "tiny.h")] == [True, True]
    model.save(stored := tmp_path / "m.strop")
    assert "already compiled" in cli("compile", stored, "-o", odd / "m.a", "--exact", status=2).stderr
    assert "for C libraries" in cli("compile", "zoo:tiny", "-o", stored, "--name", "m", status=2).stderr


def test_a_thousand_lifetimes_leak_nothing(tiny, tmp_path):
    strop.save_library(tiny, tmp_path / "libmodel.a")
    build(tmp_path, HERE / "lifetime.c", "libmodel.a")
    assert execute(tmp_path, "./program", 1000).stdout.split() == [b"0"] * 3


def test_valgrind_finds_nothing(tmp_path):
    needs("valgrind")
    target = "sse4" if strop.compile(convolutions((4, 1))).target == "avx512" else None  # which valgrind lacks
    strop.save_library(strop.compile(convolutions((8, 3), (5, 1)), target=target), tmp_path / "model.o")
    build(tmp_path, HERE / "lifetime.c", "model.o")
    execute(tmp_path, "valgrind", "--fair-sched=yes", "--error-exitcode=9", "--leak-check=full", "./program", 5)


def test_mistakes_have_codes(lookup, tmp_path):
    strop.save_library(lookup, tmp_path / "model.o")
    build(tmp_path, HERE / "misuse.c", "model.o")
    with pytest.raises(strop.InputError) as raised:
        lookup.run(None, {"index": np.array([1, 4]), "nothing": np.zeros(0, np.float32)})
    assert execute(tmp_path, "./program").stdout.decode() == str(raised.value)


@pytest.mark.parametrize("suffix", [".so", ".a", ".o"])
def test_models_share_a_program(tiny, tmp_path, suffix):
    """Two have the same kernels, one has neither kernel nor weight, and one is named like Strop's own symbols."""
    needs("cc")
    constant = '<ir_version: 8, opset_import: ["": 17]> g (float[0] x) => (float[0] y) { y = Relu(x) }'
    twins = [strop.compile(convolutions((8, 3), seed=seed)) for seed in (0, 1)]
    models = dict(zip(("strop", "a", "A", "b"), [tiny, *twins, strop.compile(onnx.parser.parse_model(constant))]))
    for name, model in models.items():
        strop.save_library(model, tmp_path / f"lib{name}{suffix}")
    build(tmp_path, main_for(models), *(f"lib{name}{suffix}" for name in models))
    feeds = [seeded_feeds(model, 0) for model in models.values()]
    for model, own, got in zip(models.values(), feeds, answers(tmp_path, ["./program"], [*models.values()], feeds)):
        np.testing.assert_array_equal(*got.values(), *model.run(None, own))


@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-std=c++11", "-x", "c++"]], ids=["c", "c++"])
def test_names_stay_text(tmp_path, compiler):
    needs(compiler[0])
    names = ['a"b\\', "*/ int x; /*", "??/", "line\nbreak\r#error", "größe😀7", "$NAME %s ${x}"]
    tensors = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in names]
    graph = helper.make_graph([helper.make_node("Sum", names[:-1], names[-1:])], "*/", tensors[:-1], tensors[-1:])
    strop.save_library(strop.compile(helper.make_model(graph)), tmp_path / "m.o")
    places = [*(("input", at) for at in range(len(names) - 1)), ("output", 0)]
    prints = "".join(f'printf("%s|%s|", m_{x.upper()}_{at}_NAME, m_{x}({at})->name);' for x, at in places)
    (tmp_path / "main.c").write_text(
        f'#include <stdio.h>\n#include "m.h"\n#include "m.h"\nint main(void) {{{prints}}}\n'
    )
    execute(tmp_path, *compiler, *STRICT, "main.c", "-x", "none", "m.o", "-pthread", "-o", "program")
    assert execute(tmp_path, "./program").stdout.decode() == "".join(f"{name}|{name}|" for name in names)
