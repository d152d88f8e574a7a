"""Run one kernel on a GPU's driver so that stray accesses show.

Whatever holds no data is poisoned, and everything but the output and the scratch must be as it was afterwards.
"""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import HUGE, NAN, plain_variant
from numpy.lib.stride_tricks import as_strided
from templates import cases, reference

from strop.codegen.gpu.drivers.driver import Dispatch
from strop.codegen.gpu.drivers.opening import driver_of
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.errors import InputError
from strop.ir.loops import ALIGNMENT, round_up, unfolded
from strop.targets.host_gpus import as_target, gpu_target
from strop.templates import Workload
from strop.templates.auto import Auto
from strop.templates.cpu.attention import BlockedAttention
from strop.templates.cpu.attention_weights import SoftmaxOfProduct
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.cpu.rows import Rows
from strop.templates.cpu.sliding import DepthwiseConv

each_api = pytest.mark.parametrize("api", ["vulkan", "opencl"])
_LIKE = {
    "gpu_conv": DirectConv,
    "gpu_depthwise": DepthwiseConv,
    "gpu_matmul": TiledMatMul,
    "gpu_attention": BlockedAttention,
    "gpu_rows": Rows,
    "gpu_auto": Auto,
}
_MARGIN = 256  # bytes
_KEPT = []  # oclgrind loses track of what was written to a buffer that has a freed one's address


def target_for(api, **facts):
    """This machine's device, or a lesser one that it can stand in for."""
    try:
        return as_target(api, replace(gpu_target(api).gpu, **facts))
    except InputError as error:
        pytest.skip(str(error))


def _elements(raw, operand):
    shape, strides = unfolded(operand.shape, operand.strides, operand.block)
    width = np.dtype(operand.dtype).itemsize
    return as_strided(raw[operand.reach[0] :].view(operand.dtype), shape, [stride * width for stride in strides])


def _contents(variant, built, arrays, poison):
    """For the inputs, the output and the scratch: bytes, where among them the address lies, and its alignment."""
    for number, operand in enumerate((*variant.inputs, variant.output)):
        if number in built.packings:
            yield built.packings[number](arrays[number]).reshape(-1).view(np.uint8), 0, ALIGNMENT
            continue
        raw = np.full(operand.reach[1], poison, np.uint8)
        if number < len(arrays):
            view = _elements(raw, operand)
            view[...] = np.broadcast_to(arrays[number], operand.shape).reshape(view.shape)
        yield raw, operand.reach[0], np.dtype(operand.dtype).itemsize
    yield np.full(built.shared_bytes, poison, np.uint8), 0, ALIGNMENT


def _run_in_one_buffer(driver, kernels, variant, contents, poison):
    """As in a model's arena. Tensors lie off every boundary that they are not promised."""
    starts, end = [], 0
    for raw, _, alignment in contents:
        starts.append(round_up(end + _MARGIN, _MARGIN) + alignment)
        end = starts[-1] + raw.size
    before = np.full(round_up(end + _MARGIN, 16), poison, np.uint8)
    for start, (raw, *_) in zip(starts, contents):
        before[start : start + raw.size] = raw
    driver.write(memory := driver.allocate(before.size), 0, before)
    arguments = [(memory, start + offset) for start, (_, offset, _) in zip(starts, contents)]
    driver.batch([Dispatch(kernel, arguments) for kernel in kernels]).submit()
    driver.read(memory, 0, after := np.empty_like(before))

    written, poisoned = (_elements(raw[starts[-2] : starts[-1]], variant.output) for raw in (after, before))
    result = written.copy().reshape(variant.output.shape)
    written.view(f"u{written.itemsize}")[...] = poisoned.view(f"u{written.itemsize}")
    after[starts[-1] : end] = poison
    assert (after == before).all(), "the kernel wrote outside its output and its scratch"
    return result


def run_kernel(variant, schedule, target, arrays):
    """The kernel's output, which must not depend on the poison."""
    built, driver = build(variant, schedule, target), driver_of(target)
    kernels = driver.compile(built.code.decode()) if built.stages else []
    first, second = (
        _run_in_one_buffer(driver, kernels, variant, list(_contents(variant, built, arrays, poison)), poison)
        for poison in (NAN, HUGE)
    )
    assert first.tobytes() == second.tobytes(), "two runs of the kernel differ"
    return first


def run_in_own_buffers(variant, schedule, target, arrays):
    """For a simulator that watches memory: each argument ends with its buffer, and only inputs are filled."""
    built, driver, arguments = build(variant, schedule, target), driver_of(target), []
    for number, (raw, offset, alignment) in enumerate(_contents(variant, built, arrays, NAN)):
        before = -raw.size % 16 * (alignment < 16)
        arguments.append((memory := driver.allocate(raw.size), before + offset))
        _KEPT.append(memory)
        if number < len(arrays):
            driver.write(memory, 0, np.pad(raw, (before, 0)))
    driver.batch([Dispatch(kernel, arguments) for kernel in driver.compile(built.code.decode())]).submit()
    (memory, start), (before, length) = arguments[-2], variant.output.reach
    driver.read(memory, 0, raw := np.empty(start - before + length, np.uint8))
    return _elements(raw[start - before :], variant.output).reshape(variant.output.shape)


def run_op(api, op, *arrays):
    variant, target = plain_variant(op, *arrays), target_for(api)
    return run_kernel(variant, default_schedule(Workload(variant, target)), target, arrays)


def drawn_variant(draw, template, most_flops=4e7):
    while True:
        like = _LIKE[template.template]
        variant = cases.variant(draw, SoftmaxOfProduct if like is BlockedAttention and draw.random() < 0.3 else like)
        if template.applies(variant) and variant.task.flops <= most_flops:
            return variant


def drawn_case(template, target, seed, most_flops=4e7):
    """A variant, a schedule and inputs. The schedule is the default, one of the space, or one of another task's."""
    draw = Random(f"{template.template} {target.name} {seed}")
    variant = drawn_variant(draw, template, most_flops)
    workload = Workload(drawn_variant(draw, template) if seed % 4 == 3 else variant, target)
    space = Space(workload, choices={template: template.choices(workload)})
    schedule = space.promising[0] if seed % 8 == 4 else space.draw(draw)
    return variant, schedule, cases.arrays(draw, variant)


def assert_right(variant, schedule, target, arrays, run=run_kernel):
    print(variant, schedule, target, sep="\n")
    results = cases.expected(variant, arrays)
    largest = [np.abs(result[np.isfinite(result)]).max(initial=1) for result in results]
    error = reference.error(run(variant, schedule, target, arrays), results[-1])
    assert error < 1e-5 * max(largest) / largest[-1]
