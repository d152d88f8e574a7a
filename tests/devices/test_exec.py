"""Agents that a command starts: natively through `env`, and under an emulator."""

import shlex
from contextlib import closing

import numpy as np
import psutil
import pytest
from devices.on_agent import QEMU, on_linux, require_qemu
from networks import QUICK, cli, cli_json, convolutions, saved, wait_until
from onnx import TensorProto, helper

import strop
from strop.codegen.interface import TimedCalls
from strop.compiler.build import Rendered
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.measure.machines.agent.address import parse_address
from strop.measure.machines.agent.machine import RemoteMachine
from strop.targets import TARGETS, resolve_target
from strop.targets.features import ARCHITECTURES
from strop.targets.host import host_facts

pytestmark = [pytest.mark.system, on_linux]
ENV = "exec:env {agent}"
MODEL = convolutions((8, 3), (16, 1), activation="Sigmoid")


def test_the_agent_sees_this_machine_as_strop_does():
    with closing(RemoteMachine(parse_address(ENV), None)) as machine:
        theirs, ours = machine.facts(), host_facts()
    assert (theirs.cores, theirs.caches, theirs.is_emulated) == (ours.cores, ours.caches, False)
    assert theirs.target() == resolve_target()
    assert theirs.features == ours.features & ARCHITECTURES[ours.architecture].features.keys()
    assert [theirs.runs(x) for x in TARGETS.values()] == [ours.runs(x) for x in TARGETS.values()]


@pytest.mark.parametrize(
    ("cpu", "features"),
    [("cortex-a53", set()), ("neoverse-n1", {"dotprod", "fullfp16"}), ("max", {"dotprod", "fullfp16", "i8mm", "bf16"})],
)
def test_the_agent_finds_an_arm_processors_features(cpu, features):
    require_qemu()
    with closing(RemoteMachine(parse_address(f"{QEMU} -cpu {cpu} {{agent}}"), "aarch64")) as machine:
        assert machine.facts().features == features


def test_the_commands_run_on_a_device(tmp_path):
    path = saved(MODEL, tmp_path / "model.onnx")
    strop.compile(path).save(tmp_path / "model.strop")
    cli("run", tmp_path / "model.strop", "--device", ENV, "-o", tmp_path / "out.npz")
    ((name, want),) = strop.run(path)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")[name], want)

    timed = strop.bench(path, time=0.05, device=ENV)
    assert timed.timing().median_s > 0 and "through env" in timed.device.processor
    profile = strop.profile(path, time=0.05, device=ENV)
    assert profile.device == timed.device and all(kernel.seconds > 0 for kernel in profile.kernels)
    assert strop.forecast(path, device=ENV).device == timed.device


def test_requests_of_changing_sizes_run_on_a_device():
    model = convolutions((8, 1), batch="n")
    requests = [{"x": np.full((batch, 8, 12, 12), batch, np.float32)} for batch in (3, 1, 2)]
    for ((_, got),), ((_, want),) in zip(
        strop.run(model, requests, device=ENV), strop.run(model, requests), strict=True
    ):
        np.testing.assert_array_equal(got, want)
    assert strop.bench(model, inputs=requests, device=ENV).timing().runs == 3
    profile = strop.profile(model, inputs=requests, time=0.01, device=ENV)
    assert [request.sizes for request in profile.requests] == [{"n": 1}, {"n": 2}, {"n": 3}]


def test_bad_inputs_are_refused_as_they_are_here():
    info = helper.make_tensor_value_info
    inputs = [info("x", TensorProto.FLOAT, [3]), info("at", TensorProto.INT64, [1])]
    node, y = helper.make_node("Gather", ["x", "at"], ["y"]), info("y", TensorProto.FLOAT, [1])
    model = helper.make_model(helper.make_graph([node], "gather", inputs, [y]))
    with pytest.raises(strop.InputError, match="range"):
        strop.run(model, {"x": np.float32([1, 2, 3]), "at": np.int64([7])}, device=ENV)


def test_an_emulator_gives_answers_and_its_timings_stay_its_own(db):
    require_qemu()
    ((_, got),), ((_, want),) = strop.run(MODEL, device=QEMU), strop.run(MODEL)
    np.testing.assert_allclose(got, want, atol=1e-5)
    result = strop.tune(MODEL, trials=4, tuner="random", device=QEMU, db=db, **QUICK)
    assert result.failed == {} and result.device.target == "neon" and result.device.processor.startswith("emulated")
    strop.compile(MODEL, target="neon").save(db.with_name("arm.strop"))
    np.testing.assert_array_equal(strop.run(db.with_name("arm.strop"), device=QEMU)[0][1], got)
    with pytest.raises(strop.NotTunedError):
        strop.compile(MODEL, target="neon", threads=1, db=db, strict=True)
    assert strop.explain(MODEL, records_of="qemu", db=db).device == result.device


def test_unlike_devices_do_not_share_work(db):
    with pytest.raises(strop.InputError, match="only identical devices"):
        strop.tune(MODEL, trials=1, device=[ENV, "exec:nice"], db=db)


def test_an_agent_of_another_version_is_refused():
    with pytest.raises(strop.StropError, match="speaks version 999 of the protocol"):
        strop.run(MODEL, device="exec:" + shlex.join(["sh", "-c", "echo strop-agent 999; cat"]))


def test_the_agent_ends_with_its_input_even_in_a_hung_kernel():
    k, target = KernelBuilder(arguments=1), resolve_target()
    x = k.argument(0, FLOAT32, "x")
    for _ in k.parallel(1):
        for _ in k.loop(1 << 60):
            k.store(x, x.load() * 0.5 + 1)
    others, machine, waited = set(psutil.Process().children(True)), RemoteMachine(parse_address(ENV), None), []
    machine.facts()
    agents = set(psutil.Process().children(True)) - others

    def give_up(seconds):
        waited.append(seconds)
        if len(waited) == 3:
            raise KeyboardInterrupt

    machine.begin_call(600, give_up)
    with pytest.raises(KeyboardInterrupt):
        machine.time_calls(target, 1, [TimedCalls(Rendered(k.finish(), target).build(), [4], [(0, 0)], [0])])
    assert len(agents) == 2
    wait_until(lambda: not any(agent.is_running() for agent in agents))


def test_doctor(tmp_path):
    report = cli_json("doctor", "--threads", host_facts().cores + 1)
    (here,) = report["devices"]
    assert report["ok"] and here["peaks"]["flops"] > 0 and here["device"]["target"] == resolve_target().name
    assert [x["status"] for x in here["findings"] if x["name"] == "threads"] == ["warning"]
    (tmp_path / "damaged.db").write_text("not a database")
    said = cli("doctor", "--db", tmp_path / "damaged.db", "--device", "exec:false", status=1).stdout
    assert "damaged.db" in said and "the agent did not start" in said
