"""Each kernel runs on as many threads as its estimate at the run's sizes, or its tuned schedule, calls for."""

import ctypes
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest
from networks import QUICK, cli, saved
from onnx import TensorProto, helper

import strop
from strop import extend
from strop.codegen.cpu.pool.layout import Pool
from strop.codegen.space import default_schedule, schedule_from_json
from strop.compiler.driver import compile_plan, plan_on_record
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.measure import trial as steps
from strop.runtime import Model
from strop.templates.threads import thread_counts, with_other_counts


def model_of(nodes, **inputs):
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()]
    graph = helper.make_graph(nodes, "model", values, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def softmax(rows):
    return model_of([helper.make_node("Softmax", ["x"], ["y"], "softmax")], x=[rows, 64])


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def widest_stage(model, **feeds):
    """Run a model, and return the most threads that were let into one of its stages."""
    model.run(None, feeds)
    pool = model._workspaces.idle[-1].pool
    return ctypes.c_int64.from_address(pool.address + vars(Pool)["widest"]._offset).value


def planned(source, threads, change):
    """Return the program in which each kernel has the schedule `change(workload, default)`."""
    options = replace(Options.of(), threads=threads)
    model = prepare(source, options)
    plan = plan_on_record(model, options, None)
    changes = {w.variant: change(w, plan.schedules[w.variant]) for w in options.workloads(plan.graph)}
    return compile_plan(model, plan.with_schedules(changes), options)


def test_the_sizes_of_a_run_decide_also_in_a_file_for_one_thread(tmp_path):
    strop.compile(softmax("rows"), threads=1).save(tmp_path / "m.strop")
    model = strop.load(tmp_path / "m.strop", threads=48)
    widths = [widest_stage(model, x=noise(rows, 64)) for rows in (1, 2, 8, 1000, 20_000, 1)]
    assert widths[:3] == [1, 1, 1]
    assert 1 < widths[3] < widths[4] == 48
    assert widths[5] == 1


def test_explain_tells_the_threads_that_a_run_may_use():
    model = softmax(200)
    used = widest_stage(strop.compile(model, threads=48), x=noise(200, 64))
    (allowed,) = strop.explain(model, "softmax", threads=48).threads
    assert 1 < used <= allowed < 48  # it may have fewer work items


@pytest.mark.parametrize(("count", "loaded_with", "used"), [(1, 8, 1), (2, 8, 2), (4, 8, 8), (3, 2, 2)])
def test_a_tuned_count_holds_unless_it_was_all_the_threads(count, loaded_with, used):
    program = planned(softmax(20_000), 4, lambda _, schedule: replace(schedule, launch_threads=count))
    assert widest_stage(Model(program, loaded_with), x=noise(20_000, 64)) == used


def test_a_count_that_was_tuned_for_small_calls_does_not_hold_back_large_ones():
    def on_one_thread(workload, schedule):
        (alone,) = (s for s in with_other_counts(workload, schedule) if thread_counts(workload, s)[0] == 1)
        assert schedule_from_json(alone.to_json()) == alone
        return alone

    options = replace(Options.of(dims={"rows": (150, 250)}), threads=4)
    model = prepare(softmax("rows"), options)
    plan = plan_on_record(model, options, None)
    (workload,) = options.workloads(plan.graph)
    plan = plan.with_schedules({workload.variant: on_one_thread(workload, plan.schedules[workload.variant])})
    compiled = Model(compile_plan(model, plan, options), 4)
    assert [widest_stage(compiled, x=noise(rows, 64)) for rows in (150, 20_000)] == [1, 4]


def test_stored_schedules_name_a_count_only_if_they_have_one():
    options = Options.of()
    (workload,) = options.workloads(prepare(softmax(8), options).graph)
    usual = default_schedule(workload)
    stored = replace(usual, launch_threads=3).to_json()
    assert stored["knobs"] == usual.to_json()["knobs"] | {"launch_threads": 3}
    assert "launch_threads" not in {*usual.to_json()["knobs"], *usual.knobs}
    assert schedule_from_json(stored).launch_threads == 3
    for damaged in (-1, 1 << 70, "all"):
        assert schedule_from_json(stored | {"knobs": stored["knobs"] | {"launch_threads": damaged}}) is None


@dataclass(frozen=True)
class Hungry(extend.Template):
    """Copies each row through the far end of 16 MiB of scratch."""

    template: ClassVar[str] = "hungry"

    @classmethod
    def applies(cls, variant):
        return True

    def emit(self, k, io):
        floats = 4 << 20
        last = k.scratch("large", floats, "private") + (floats - 1)
        for row, column in k.parallel(*io.output.shape):
            k.store(last, io.inputs[0].at(row, column).load())
            k.store(io.output.at(row, column), last.load())


def test_a_kernel_with_much_scratch_gets_fewer_threads_and_the_others_get_all():
    x = noise(40_000, 64)
    alone = Model(planned(softmax(40_000), 128, lambda *_: Hungry()), 128)
    assert widest_stage(alone, x=x) == 16
    np.testing.assert_array_equal(alone.run(None, {"x": x})[0], x)

    nodes = [helper.make_node("Softmax", ["x"], ["h"]), helper.make_node("ReduceMax", ["h"], ["y"], axes=[1])]
    first_is_hungry = lambda workload, usual: Hungry() if workload.task.output.shape == x.shape else usual  # noqa: E731
    both = Model(planned(model_of(nodes, x=x.shape), 128, first_is_hungry), 128)
    assert widest_stage(both, x=x) > 16
    np.testing.assert_array_equal(both.run(None, {"x": x})[0].ravel(), x.max(axis=1))


@pytest.mark.system
@pytest.mark.parametrize("rows", [64, "rows"])
def test_tuning_finds_a_count_and_the_records_keep_it(monkeypatch, db, tmp_path, rows):
    """On this pretended machine, a call of up to 64 rows is far quicker on one thread."""
    time_together = steps.time_together

    @dataclass
    class Device:
        round: object
        outcomes: list

        def call(self, timeout, function, point, built, timer):
            place = [known for known, _ in self.round.workload.points].index(point)
            counts = [thread_counts(self.round.workload, outcome.schedule)[place] for outcome in self.outcomes]
            assert all(kernel.cycles > 0 for kernel in built)
            return [1e-5 if count == 1 else 1e-4 for count in counts]

    monkeypatch.setattr(steps, "time_together", lambda _, round, all: time_together(Device(round, all), round, all))
    model = saved(softmax(rows), tmp_path / "m.onnx")
    options = {"db": db, "threads": 2, "dims": {"rows": (50, 70)} if rows == "rows" else None}
    assert strop.explain(model, "softmax", **options).threads[0] == 2
    strop.tune(strop.tasks(model, dims=options["dims"]), trials=12, db=db, **QUICK | {"threads": 2})

    explained = strop.explain(model, "softmax", **options)
    assert explained.threads[0] == 1
    assert "launch_threads=1" in explained.schedule
    assert widest_stage(strop.compile(model, **options), x=noise(50 if rows == "rows" else rows, 64)) == 1
    if rows == 64:
        assert "threads by estimate -> 1" in explained.default.differences
        assert "Threads:  1 of 2" in cli("explain", model, "softmax", "--threads", 2, "--db", db).stdout
        assert strop.profile(model, time=0.01, **options).kernels[0].threads == (1,)
