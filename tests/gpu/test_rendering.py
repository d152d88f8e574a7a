"""What can be told without a driver: default schedules for real GPUs, and refusals of what a device cannot run."""

from dataclasses import replace
from random import Random

import pytest
from draws import draws
from gpu.harness import drawn_variant

from strop import ops
from strop.codegen.gpu.back_end import GpuBackEnd
from strop.codegen.gpu.shader import stages_of
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.errors import UnsupportedError
from strop.graph.task import Operand, Task, Variant
from strop.ir.loops import dense_strides
from strop.ir.tensor import TensorType
from strop.ops.determinant import Determinant
from strop.targets.gpu import Gpu
from strop.targets.host_gpus import as_target
from strop.templates import Workload

LARGE = Gpu("opencl", "large", units=132, most_threads=1024, local_bytes=48 << 10, argument_bytes=1 << 40)
SMALL = Gpu("wgsl", "small", units=8, most_threads=1024, local_bytes=32 << 10)
each_gpu = pytest.mark.parametrize("gpu", [LARGE, SMALL], ids=lambda gpu: gpu.name)


def variant_of(op, *shapes, dtype="float32"):
    """Channels-last, with constant weights."""
    task = Task(op, tuple(TensorType(shape, dtype) for shape in shapes))
    first, output = (
        Operand(x.shape, x.dtype, dense_strides(x.shape, (0, 2, 3, 1) if len(x.shape) == 4 else None))
        for x in (task.inputs[0], task.output)
    )
    return Variant(task, (first, *(Operand.dense(x, constant=True) for x in task.inputs[1:])), output)


def default_of(variant, gpu):
    target = as_target("opencl" if gpu.language == "opencl" else "metal", gpu)
    schedule = default_schedule(Workload(variant, target))
    return schedule, stages_of(build(variant, schedule, target).code.decode())


def convolution(channels, size):
    return variant_of(ops.Conv((1, 1), (1, 1), (1,) * 4), (1, channels, size, size), (channels, channels, 3, 3))


@each_gpu
@pytest.mark.parametrize(
    "variant",
    [convolution(64, 56), convolution(512, 7), variant_of(ops.MatMul(), (128, 1536), (1536, 384))],
    ids=["wide", "deep", "product"],
)
def test_a_default_product_is_staged_and_fills_the_device(variant, gpu):
    schedule, ((launch, source), *_) = default_of(variant, gpu)
    assert schedule.stage and schedule.lanes * schedule.tile.rows * schedule.tile.vectors >= 8
    assert 64 <= launch.threads <= 256 and launch.groups >= gpu.units
    assert "*(__global const float4 *)" in source or "read_write> buffer1: array<vec4<f32>>" in source


@each_gpu
def test_a_small_output_is_split_and_a_row_has_a_team(gpu):
    assert default_of(variant_of(ops.MatMul(), (1, 2048), (2048, 1000)), gpu)[0].split > 1
    assert default_of(variant_of(ops.Softmax((1,)), (128, 384)), gpu)[0].team >= 16


@draws(3)
@pytest.mark.parametrize("template", GpuBackEnd.templates, ids=lambda template: template.template)
def test_a_large_devices_schedule_fits_a_small_one(template, seed):
    variant = drawn_variant(draw := Random(f"fits {template.template} {seed}"), template)
    workload = Workload(variant, as_target("opencl", LARGE))
    schedule = Space(workload, choices={template: template.choices(workload)}).draw(draw)
    build(variant, schedule, as_target("metal", replace(SMALL, most_threads=20, local_bytes=700, most_arguments=30)))


@pytest.mark.parametrize(
    ("variant", "gpu", "words"),
    [
        (variant_of(ops.Elementwise("neg"), (9,), dtype="float64"), SMALL, "needs float64, which WGSL lacks"),
        (variant_of(ops.Elementwise("neg"), (9,), dtype="float64"), LARGE, "needs float64, which large lacks"),
        (variant_of(ops.Elementwise("neg"), (1 << 26,)), SMALL, "an operand of 268,435,456 bytes"),
        (variant_of(ops.Elementwise("neg"), (3 << 30,)), LARGE, r"an index beyond 2\*\*31"),
        (variant_of(ops.Elementwise("clip"), (9,), (9,), (9,)), replace(SMALL, most_arguments=3), "it has 4 operands"),
        (variant_of(ops.Softmax((1,)), (8, 384)), replace(SMALL, local_bytes=8), "bytes of local memory"),
        (variant_of(Determinant(), (50, 50)), replace(SMALL, most_turns=65535), "stops after 65,535"),
        (variant_of(ops.Elementwise("div"), (9,), (9,), dtype="int64"), replace(SMALL, most_turns=60), "stops after"),
    ],
)
def test_what_a_device_cannot_run_is_refused(variant, gpu, words):
    with pytest.raises(UnsupportedError, match=words):
        default_of(variant, gpu)


def test_infinities_are_hidden_from_a_shaders_compiler():
    _, ((_, source),) = default_of(variant_of(ops.Softmax((1,)), (8, 384)), SMALL)
    assert "let zero = u32(starts[0][0]) >> 31u;" in source and f"bitcast<f32>({0xFF800000}u | zero)" in source
