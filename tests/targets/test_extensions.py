"""Extensions change the code of quantised models and nothing else: neither their answers, nor a float model."""

import platform
import sys

import numpy as np
import onnx
import pytest
from c_programs import build, execute, needs
from devices.on_agent import emulated_arm
from draws import draws
from onnx import numpy_helper
from quantized_models import QuantizedNetwork

import strop
from strop.targets import can_run, host, resolve_target
from strop.targets.target import FULL_NAMES

RUNNABLE = [
    target.full_name
    for target in map(resolve_target, FULL_NAMES)
    if can_run(target) and not host.missing_extensions(target.extensions)
]
NATIVE = resolve_target()
needs_extensions = pytest.mark.skipif(not NATIVE.extensions, reason="this processor has no extensions")

LAYER = """
<ir_version: 8, opset_import: ["": 17]>
layer (uint8[rows, 40] x) => (int32[rows, 24] y) <uint8 zero = {3}> { y = MatMulInteger(x, w, zero) }
"""
WEIGHTS = np.random.default_rng(0).integers(-128, 128, (40, 24), np.int8)
FEEDS = {"x": np.random.default_rng(1).integers(0, 256, (9, 40), np.uint8)}
SUMS = (FEEDS["x"].astype(np.int32) - 3) @ WEIGHTS
SHAPES = {"x": (9, 40)}
CREATE = """
#include <stdio.h>
#include "m.h"
int main(void) {
    m_handle *handle;
    int status = m_try_create(1, &handle);
    puts(m_error_text(status));
    m_destroy(handle);
    return status;
}
"""


@pytest.fixture(scope="module")
def layer():
    return quantized_layer()


def quantized_layer():
    model = onnx.parser.parse_model(LAYER)
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


@pytest.fixture
def plain_processor(monkeypatch):
    """Return a function that takes the extensions from this processor."""
    return lambda: monkeypatch.setattr(host, "_features", lambda: NATIVE.features)


@pytest.mark.system
@draws(1)
def test_a_quantised_model_gives_the_same_integers_on_every_target(seed):
    network = QuantizedNetwork(2_000_000 + seed)
    source = network.model()
    # Scales that are no powers of two make float32 round, so any other order of operations would show.
    for tensor in source.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and (tensor.dims or 0 < numpy_helper.to_array(tensor) < 1):
            is_scale = any(node.op_type.endswith("Linear") and tensor.name in node.input for node in source.graph.node)
            factor = np.float32(1.137 if is_scale else 1)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) * factor), tensor.name))
    feeds = network.feeds()
    answers = {name: strop.compile(source, target=name, threads=2).run(None, feeds) for name in RUNNABLE}
    with emulated_arm() as arm:
        for name in ("neon-i8mm", "neon-dotprod", "neon"):
            program = strop.compile(source, target=f"{name}-linux")._program
            answers[name] = arm.load_model(program, 1, feeds).run(is_checked=True)
    for name, outputs in answers.items():
        for got, wanted in zip(outputs, answers[RUNNABLE[0]], strict=True):
            np.testing.assert_array_equal(got, wanted, name, strict=True)


@needs_extensions
def test_a_float_model_is_the_same_with_and_without_extensions(tmp_path, plain_processor):
    for name in (NATIVE.name, NATIVE.full_name):
        strop.compile("zoo:tiny", target=name).save(tmp_path / f"{name}.strop")
    path = tmp_path / f"{NATIVE.full_name}.strop"
    assert path.read_bytes() == (tmp_path / f"{NATIVE.name}.strop").read_bytes()
    plain_processor()
    assert strop.load(path).target == NATIVE.name


@needs_extensions
def test_a_file_is_refused_where_an_extension_that_it_uses_is_missing(layer, tmp_path, plain_processor):
    path = tmp_path / "m.strop"
    strop.compile(layer).save(path)
    loaded = strop.load(path)
    np.testing.assert_array_equal(loaded.run(None, FEEDS)[0], SUMS)
    assert loaded.target.startswith(f"{NATIVE.name}-")
    with pytest.raises(strop.InputError, match=f"compiled for {loaded.target}, not for {NATIVE.name}[.]"):
        strop.load(path, target=NATIVE.name)

    plain_processor()
    refusal = f"cannot run kernels for {loaded.target}. Compile the model with --target {NATIVE.name}[.]"
    with pytest.raises(strop.InputError, match=refusal):
        strop.load(path)
    with pytest.raises(strop.InputError, match=refusal):
        strop.compile(layer, target=NATIVE.full_name).run(None, FEEDS)


@pytest.mark.system
@pytest.mark.skipif((platform.machine(), sys.platform) != ("x86_64", "linux"), reason="builds with this compiler")
@pytest.mark.parametrize(("name", "status"), [("avx2", 0), ("avx2-vnni", 1)])
def test_a_library_tests_for_the_extensions_that_it_uses(layer, tmp_path, name, status):
    needs("qemu-x86_64")
    strop.save_library(strop.compile(layer, target=name), tmp_path / "m.o")
    build(tmp_path, CREATE, "m.o")
    said = execute(tmp_path, "qemu-x86_64", "-cpu", "Haswell", "./program", status=status).stdout.decode()
    assert ("cannot run avx2-vnni code" in said) == bool(status)


@pytest.mark.system
@pytest.mark.skipif((platform.machine(), sys.platform) != ("x86_64", "linux"), reason="builds with this compiler")
def test_a_library_in_bfloat16_needs_its_instruction(tmp_path):
    source = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        product (float[9, 40] x, float[40, 24] w) => (float[9, 24] y) { y = MatMul(x, w) }
    """)
    model = strop.compile(source, target="znver4", pipeline=strop.Pipeline(precisions="bfloat16"))
    assert model.target == "avx512-bf16"
    strop.save_library(model, tmp_path / "m.o")
    build(tmp_path, CREATE, "m.o")
    execute(tmp_path, "./program", status=int("avx512-bf16" not in RUNNABLE))


@pytest.mark.system
def test_a_device_is_not_given_an_instruction_that_it_lacks(layer, db):
    needs("qemu-aarch64")
    device = "exec:qemu-aarch64 -cpu neoverse-n1"
    assert strop.compile(layer, device=device).target == "neon-dotprod"
    for command in (strop.profile, strop.tune):
        with pytest.raises(strop.InputError, match=r"lacks i8mm.* --target neon-fp16[.]$"):
            command(layer, device=device, target="neon-i8mm", shapes=SHAPES, time=5, db=db)


@pytest.mark.system
@needs_extensions
def test_records_and_reports_follow_the_instruction(layer, db):
    options = {"shapes": SHAPES, "threads": 1, "db": db}
    assert strop.tune(layer, trials=2, **options).device.target == NATIVE.integer_name
    strop.compile(layer, strict=True, **options)
    with pytest.raises(strop.NotTunedError, match=rf"another target \({NATIVE.integer_name}, not {NATIVE.name}\)"):
        strop.compile(layer, strict=True, target=NATIVE.name, **options)
    assert strop.compile(layer, strict=True, records_of="1 thread", **options).target != NATIVE.name

    profile = strop.profile(layer, time=0.01, target=NATIVE.name, **options)
    (kernel,) = profile.kernels
    (instruction,) = strop.explain(layer, kernel.name, target=NATIVE.name, **options).instructions
    assert kernel.description == "integer_matmul 9x40 * 40x24"
    assert instruction in ("pmaddwd", "smlal")
    assert kernel.limit_s >= 2 * SUMS.size * len(WEIGHTS) / profile.peaks.integer_ops[instruction]
