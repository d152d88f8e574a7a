"""Tuning on GPUs, and the commands that read its records."""

import os
from contextlib import closing
from dataclasses import dataclass

import msgspec
import onnx.parser
import pytest
from gpu.harness import each_api, target_for
from networks import QUICK, cli, convolutions, error_against_onnxruntime, saved

import strop
from strop import extend
from strop.codegen.interface import DriverError
from strop.codegen.space import Space
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.measure.process import Crashed, Worker
from strop.records.exchange import open_records, open_to_write
from strop.targets import Device
from strop.tuning.strategies.cost_model import CostModel

pytestmark = pytest.mark.system

NETWORK = convolutions((8, 3))
FAULTS = {
    "none": "ok",
    "wrong_value": "wrong",
    "writes_nothing": "wrong",
    "writes_input": "wrong",
    "writes_past_output": "wrong",
    "hangs": "timeout",
}


def trials_in(db):
    with open_records(db) as store:
        return list(store.trials())


@each_api
def test_tune_then_every_report(api, db, tmp_path):
    gpu, path = target_for(api).gpu, saved(NETWORK, tmp_path / "model.onnx")
    result = strop.tune(path, target=api, trials=4, db=db, **QUICK)
    assert (result.device, result.trials, result.failed) == (Device(gpu.name, api, 1), 4, {})
    assert result.models[0].checked and result.spent_s["build"] > 0
    assert all(trial.cost_s > 0 and trial.measurements[0].seconds > 0 for trial in trials_in(db))

    settings = {"target": api, "db": db, "threads": 3}  # the threads make no other device
    assert error_against_onnxruntime(strop.compile(path, strict=True, **settings), NETWORK) < 1e-5
    profile = strop.profile(path, time=0.05, **settings)
    *rates, integer_rates = msgspec.structs.astuple(profile.peaks)
    assert all(kernel.tuned for kernel in profile.kernels) and min(rates) > 0 and not integer_rates
    explained = strop.explain(path, "conv0", **settings)
    assert ("const int item" if api == "opencl" else "@compute") in explained.shader and not explained.asm
    assert strop.explain(path, **settings).device == result.device


def test_the_other_commands(db, tmp_path):
    gpu, path = target_for("opencl").gpu, saved(NETWORK, tmp_path / "model.onnx")
    assert "const int item" in cli("explain", path, "conv0", "--target", "opencl", "--shader").stdout
    forecast = strop.forecast(path, target="opencl", db=db)
    assert 0 < forecast.floor_s <= forecast.current_s
    (match,) = strop.bench(path, target="opencl", vs="onnxruntime", time=0.1, db=db).matches
    assert match.within_budget
    diagnosis = strop.doctor(target="opencl", db=db)
    assert any(x.name == "opencl:0" and gpu.name in x.value for x in diagnosis.installation)
    assert diagnosis.ok and diagnosis.devices[0].kind == "gpu"


def test_a_faulty_kernel_costs_one_trial(db):
    @dataclass(frozen=True)
    class Faulty(extend.Template):
        template, for_gpu = "faulty", True

        fault: str = extend.knob(list(FAULTS), "what goes wrong")

        @classmethod
        def applies(cls, variant):
            return True

        def estimate(self, workload):
            return 1.0

        def emit(self, k, io):
            (x, other), y = io.inputs, io.output
            for (i,) in k.parallel(64):
                value = k.register(x.at(i).load() * other.at(i).load() + (0.5 if self.fault == "wrong_value" else 0.0))
                match self.fault:
                    case "writes_input":
                        k.store(x.at(i), value)
                    case "writes_past_output":
                        k.store(y.at(i) + 64, value)
                    case "hangs":
                        for _ in k.grid([1 << 30, 1 << 30]):
                            k.assign(value, value * value - 1.9)
                with k.when(i < (1 if self.fault == "writes_nothing" else 64)):
                    k.store(y.at(i), value)

    target_for("opencl")
    header = '<ir_version: 9, opset_import: ["" : 18]>'
    model = onnx.parser.parse_model(f"{header} g (float[64] x) => (float[64] y) {{ y = Mul(x, x) }}")
    usual = extend.Knobs("gpu_auto", set={"lanes": [1], "rows": [1], "threads": [64], "store": [False]})
    strop.tune(model, target="opencl", plugins=Faulty, knobs=usual, trials=20, timeout=2, db=db, **QUICK)
    found = {x.schedule["knobs"]["fault"]: x.status for x in trials_in(db) if x.schedule["template"] == "faulty"}
    assert found == FAULTS


def test_a_driver_error_brings_a_new_process():
    def lose_the_device():
        raise DriverError("the device is lost")

    with closing(Worker()) as worker:
        first = worker.call(60, os.getpid)
        with pytest.raises(Crashed, match="the device is lost"):
            worker.call(60, lose_the_device)
        assert worker.call(60, os.getpid) != first


def test_a_cluster_offers_its_gpu_and_an_absent_one_still_teaches(db, tmp_path):
    pytest.importorskip("distributed")
    target = target_for("opencl")
    result = strop.tune(NETWORK, target="opencl", cluster="local:1", trials=3, db=db, **QUICK)
    assert (result.device.processor, result.trials, result.failed) == (target.gpu.name, 3, {})

    options = Options(target, 1)
    (workload,) = (w for w in options.workloads(prepare(NETWORK, options).graph) if w.task.op.kind == "conv")
    with open_to_write(tmp_path / "other.db") as store:
        store.add_variant(workload.variant)
        for trial in (trial for trial in trials_in(db) if trial.variant == workload.variant.id):
            store.add_trial(msgspec.structs.replace(trial, device=Device("Apple M2", "metal", 1)))
        assert list(CostModel(0, store).suggestions(Space(workload)))
