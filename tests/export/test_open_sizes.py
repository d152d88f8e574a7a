"""Libraries whose callers give the sizes."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_programs import AARCH64_LINUX, QEMU_AARCH64, STRICT, build, execute, needs
from frontends.support import floats, make_model, run_onnxruntime
from onnx.helper import make_node

import strop
from strop.export.toolchain import find_toolchain
from strop.targets import resolve_target

pytestmark = [pytest.mark.system, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools")]
HERE = Path(__file__).parent
EXAMPLE = HERE.parent.parent / "examples/c/serve_encoder.c"

# y = (a @ b.T) @ a + 3 * b, for a and b of equal length
PAIRS = """
<ir_version: 8, opset_import: ["": 17]>
pairs (float[rows, 2] a, float[rows, 2] b) => (float[rows, 2] y) {
    scores = Gemm<transB = 1>(a, b)
    mixed = MatMul(scores, a)
    tripled = Sum(b, b, b)
    y = Add(mixed, tripled)
}
"""
WORDS, WIDTH, POSITIONS = 50, 24, 40
LENGTHS = [[3, 2], [1], [17, 40, 9, 1, 33], [8]]  # of the texts of each batch


def encoder():
    """Embeddings, and one head of masked attention."""
    nodes = [
        make_node("Gather", ["words", "input_ids"], ["embedded"], "embed"),
        make_node("Shape", ["input_ids"], ["length"], start=1),
        make_node("Slice", ["positions", "zero", "length", "zero"], ["placed"]),
        make_node("Add", ["embedded", "placed"], ["x"], "place"),
        make_node("MatMul", ["x", "w"], ["queries"]),
        make_node("Transpose", ["x"], ["keys"], perm=[0, 2, 1]),
        make_node("MatMul", ["queries", "keys"], ["scores"]),
        make_node("Unsqueeze", ["attention_mask", "one"], ["row"]),
        make_node("Cast", ["row"], ["is_token"], to=onnx.TensorProto.BOOL),
        make_node("Where", ["is_token", "scores", "lowest"], ["masked"]),
        make_node("Softmax", ["masked"], ["weights"]),
        make_node("MatMul", ["weights", "x"], ["y"]),
    ]
    constants = {"words": floats(WORDS, WIDTH), "positions": floats(POSITIONS, WIDTH), "w": floats(WIDTH, WIDTH) / 50}
    constants |= {"zero": [0], "one": [1], "lowest": np.float32(-1e9)}
    model = make_model(nodes, {"input_ids": ["batch", "length"], "attention_mask": ["batch", "length"]}, constants)
    for info in model.graph.input:
        info.type.tensor_type.elem_type = onnx.TensorProto.INT64
    return model


def assert_serves(folder, *command, source=None):
    """The batches in the middle are refused, for an unknown word and for a text that is too long."""
    batches = [[np.arange(length) * 7 % WORDS for length in lengths] for lengths in LENGTHS]
    given = [*batches[:2], [[WORDS]], [[1] * (POSITIONS + 1)], *batches[2:]]
    text = "\n\n".join("\n".join(" ".join(map(str, ids)) for ids in batch) for batch in given)
    done = execute(folder, *command, input=text.encode(), status=1)
    unknown, too_long = done.stderr.decode().splitlines()
    assert "'embed'" in unknown and "'place'" in too_long

    texts = [ids[None] for batch in batches for ids in batch]
    alone = [
        run_onnxruntime(source or encoder(), {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
        for ids in texts
    ]
    np.testing.assert_allclose(np.loadtxt(done.stdout.splitlines()), [y[0].mean(0) for y in alone], atol=1e-5)


@pytest.mark.parametrize("library", ["libmodel.a", "libmodel.so"])
def test_the_example_serves_any_batch(tmp_path, library):
    needs("cc")
    strop.compile(encoder(), threads=2).save(tmp_path / "m.strop")
    strop.save_library(tmp_path / "m.strop", tmp_path / library)
    build(tmp_path, EXAMPLE, "-L.", "-lmodel")
    assert_serves(tmp_path, "./program")


def test_the_example_serves_a_quantised_model(tmp_path):
    needs("cc")
    source = encoder()
    parameters = {"scale": np.float32(0.03), "middle": np.uint8(120), "w_scale": np.float32(0.001)}
    parameters["bytes"] = np.random.default_rng(0).integers(-128, 128, (WIDTH, WIDTH), np.int8)
    source.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in parameters.items())
    at, product = next((at, node) for at, node in enumerate(source.graph.node) if "w" in node.input)
    product.input[:] = "rounded", "weights_of_bytes"
    source.graph.node.insert(at, make_node("DequantizeLinear", ["bytes", "w_scale"], ["weights_of_bytes"]))
    source.graph.node.insert(at, make_node("DequantizeLinear", ["q", "scale", "middle"], ["rounded"]))
    source.graph.node.insert(at, make_node("QuantizeLinear", ["x", "scale", "middle"], ["q"]))
    assert any("integer_matmul" in kernel.description for kernel in strop.profile(source, time=0.01).kernels)

    strop.compile(source, threads=2).save(tmp_path / "m.strop")
    strop.save_library(tmp_path / "m.strop", tmp_path / "libmodel.a")
    build(tmp_path, EXAMPLE, "-L.", "-lmodel")
    assert_serves(tmp_path, "./program", source=source)


def test_the_example_on_aarch64(tmp_path):
    needs("qemu-aarch64", "/usr/aarch64-linux-gnu")
    pytest.importorskip("ziglang")
    strop.save_library(strop.compile(encoder(), target=AARCH64_LINUX, threads=2), tmp_path / "libmodel.o")
    shutil.copy(EXAMPLE, tmp_path / "main.c")
    program = find_toolchain(resolve_target(AARCH64_LINUX)).link(tmp_path, ["main.c", "libmodel.o"], [])
    assert_serves(tmp_path, *QEMU_AARCH64, program)


def test_misuse(tmp_path):
    source = onnx.parser.parse_model(PAIRS)
    source.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "rows*/"  # must not end a comment of the header
    strop.save_library(strop.compile(source, threads=2), tmp_path / "libmodel.a")
    build(tmp_path, HERE / "sized_misuse.c", "libmodel.a")
    execute(tmp_path, "./program")
    needs("c++")
    execute(tmp_path, "c++", *STRICT, "-fsyntax-only", "-x", "c++", "model.h")
