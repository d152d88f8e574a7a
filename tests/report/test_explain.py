"""Explaining sources that are not models, and the sketch of a kernel's loops."""

import json
import runpy
from dataclasses import replace
from random import Random

import pytest
from draws import draws
from gpu.harness import drawn_case
from manual.pages import ROOT, command
from networks import convolutions
from templates import cases

import strop
from strop.api.tasks import as_sources
from strop.codegen.gpu.back_end import GpuBackEnd
from strop.codegen.space import default_schedule
from strop.compiler.build import code_digest, generator_of
from strop.compiler.options import Options
from strop.graph.catalog import ModelTraits
from strop.ir.builder import KernelBuilder
from strop.ir.expr import apply, constant, maximum, minimum
from strop.ir.sketch import sketch
from strop.records import Measurement, RecordStore, Trial
from strop.targets import TARGETS
from strop.targets.gpu import Gpu
from strop.targets.host_gpus import as_target

CONV = {"op": "conv", "inputs": [[1, 8, 12, 12], [16, 8, 1, 1]]}
PRODUCT = {"op": "matmul", "inputs": [[13, 64], [64, 50]]}


def task_file(path, *tasks):
    path.write_text(json.dumps({"version": 1, "tasks": tasks}))
    return path


def only_variant(source):
    ((entry,),) = as_sources(strop.tasks(source))
    return entry.variant


def test_a_file_of_one_task_explains_its_best_trial(tmp_path, db):
    path, options = task_file(tmp_path / "one.json", CONV), Options.of(threads=1)
    variant = only_variant(path)
    workload = options.workload(variant, ModelTraits())
    best = replace(default_schedule(workload), prefetch=not default_schedule(workload).prefetch)
    code = code_digest(variant, best, options.target)
    identity = variant.task.id, variant.id, options.device, best.to_json(), "ok", code, generator_of(best)
    with RecordStore(db, writable=True) as store:
        store.add_variant(variant)
        store.add_trial(Trial(*identity, 1, measurements=(Measurement(1e-5, "warm", 1),)))
    for source in (path, strop.tasks(path), strop.tasks(path)[0]):
        explained = strop.explain(source, db=db, threads=1)
        assert (explained.task, explained.schedule, explained.seconds) == (
            variant.task.id,
            str(best),
            pytest.approx(1e-5),
        )
    said = command("explain", str(path), "--db", str(db), "--threads", "1")
    assert explained.sketch in said and explained.loops not in said
    assert explained.loops in command("explain", str(path), "--db", str(db), "--threads", "1", "-v")
    assert "define " in command("explain", str(path), "--llvm")


def test_a_file_of_several_tasks(tmp_path):
    path = task_file(tmp_path / "two.json", CONV, PRODUCT)
    assert strop.explain(path).unchanged == {"not tuned, because there are no trials": 2}
    for task in strop.tasks(path):
        assert strop.explain(path, task.id[:6]).description == str(task)


def test_a_name_that_two_models_of_a_task_file_share(tmp_path):
    strop.tasks([convolutions((16, 3)), convolutions((8, 1))]).save(path := tmp_path / "tasks.json")
    with pytest.raises(strop.InputError, match=r"matches 2 kernels: 'conv0' \(task \w+\), 'conv0' \(task"):
        strop.explain(path, "conv0")


def tvm_log(path):
    tensors = [["TENSOR", shape, "float32"] for shape in CONV["inputs"]]
    arguments = [*tensors, [1, 1], [0, 0, 0, 0], [1, 1], "NCHW", "NCHW", "float32"]
    record = {"input": ["llvm", "conv2d_NCHWc.x86", arguments, {}], "result": [[0.001], 0, 1, 1], "version": 0.2}
    path.write_text(json.dumps(record) + "\n")
    return path


def test_a_tvm_log(tmp_path):
    assert strop.explain(tvm_log(tmp_path / "tvm.log")).description == "conv 1x8x12x12 * 16x8x1x1"


def test_a_task_file_is_not_taken_for_records(tmp_path, db):
    strop.tasks(task_file(tmp_path / "one.json", CONV)).save(tmp_path / "saved.json")
    for path in (tmp_path / "one.json", tmp_path / "saved.json"):
        with pytest.raises(strop.InputError, match="is a task file, which holds no trials"):
            strop.Database(db).merge(path)
        with pytest.raises(strop.InputError, match="is a task file, which holds no trials"):
            strop.explain(path, db=path)


def test_the_sketch_of_a_users_template(tmp_path):
    template = runpy.run_path(str(ROOT / "examples/custom_template.py"))["OuterProducts"]
    variant = only_variant(task_file(tmp_path / "one.json", PRODUCT))
    assert sketch(template(rows=4, vectors=1).lower(variant, Options.of(target="avx2").target)).splitlines() == [
        "parallel for item in range(4):",
        "  for tile in range(6):  # and likewise for edges or other parts",
        "    for i in range(64):",
        "      acc[4 vectors of 8] += input0 * input1  # in registers",
        "    output[4 vectors of 8] = f(acc, input2)  # add",
    ]


def test_the_sketch_keeps_different_work_apart_and_finds_the_lengths_of_loops():
    k = KernelBuilder(2)
    x, y = k.argument(0, "float32", "x"), k.argument(1, "float32", "y")
    for row, block in k.parallel(3, 4):
        first = k.let(block * 6)
        peak, total = k.register(constant(0, "float32"), "peak"), k.register(constant(0, "float32"), "total")
        for column in k.loop(minimum(first + 6, 20), first, "column"):
            k.assign(peak, maximum(peak, (x + column).load()))
        for column in k.loop(first + 6, first, "column"):
            k.assign(total, total + (x + column).load())
        k.store(y + row, apply("sqrt", peak / total))
    assert sketch(k.finish()).splitlines() == [
        "parallel for item in range(12):  # 3 x 4",
        "  for column in range(up to 6):",
        "    peak[1 value] = max(peak, x)  # in registers",
        "  for column in range(6):",
        "    total[1 value] += x  # in registers",
        "  y[1 value] = f(peak, total)  # div, sqrt",
    ]


@draws(6)
@pytest.mark.parametrize("template", cases.TASKS, ids=lambda t: t.template)
def test_any_schedule_has_a_sketch(template, seed):
    draw, target = Random(f"sketch {template.template} {seed}"), TARGETS["avx2"]
    variant = cases.variant(draw, template)
    check_sketch(cases.schedule(draw, template, variant, target).lower(variant, target))


@draws(3)
@pytest.mark.parametrize("template", GpuBackEnd.templates, ids=lambda t: t.template)
def test_any_schedule_for_a_gpu_has_a_sketch(template, seed):
    target = as_target("opencl", Gpu("opencl", "large", units=132, most_threads=1024, local_bytes=48 << 10))
    variant, schedule, _ = drawn_case(template, target, seed)
    check_sketch(schedule.lower(variant, target))


def check_sketch(kernel):
    lines = sketch(kernel).splitlines()
    stages = [line.partition("  #")[0] for line in lines if not line.startswith(" ")]
    assert stages == [f"parallel for item in range({stage.items}):" for stage in kernel.stages]
    assert not stages or any(line.lstrip().startswith("output[") for line in lines)
    assert len(lines) <= 60, "\n".join(lines)
