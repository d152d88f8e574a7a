"""Branches, loops and sizes that data decides, through the agent: here, and on AArch64 under an emulator."""

from contextlib import closing

import numpy as np
import pytest
from devices.on_agent import QEMU, on_linux, require_qemu
from flow_models import DOUBLING, NOISY, SERIES, SERIES_FAULTS, series_feeds
from frontends.support import assert_same, run_onnxruntime

import strop
from strop.measure.machines.agent.address import parse_address
from strop.measure.machines.agent.machine import RemoteMachine
from strop.measure.machines.loaded import LocalMachine
from strop.measure.process import TimedOut

pytestmark = [pytest.mark.system, on_linux]


@pytest.fixture(scope="module", params=[("exec:env", None), (QEMU, "aarch64")], ids=["here", "arm"])
def machine(request):
    device, architecture = request.param
    if device == QEMU:
        require_qemu()
    with closing(RemoteMachine(parse_address(device), architecture)) as machine:
        yield machine


def loaded(machine, source, feeds):
    program = strop.compile(source, target=machine.facts().target().name, threads=2)._program
    return machine.load_model(program, 2, feeds)


def test_late_outputs_faults_and_the_course_of_a_run(machine):
    model = loaded(machine, SERIES, series_feeds(1, 1))
    for feeds, words in SERIES_FAULTS:
        model.feed(feeds)
        with pytest.raises(strop.InputError, match=words):
            model.run(is_checked=True)
    for feeds in (series_feeds(5, 3), series_feeds(1, 2, length=0), series_feeds(700, 40, length=700, index=-2)):
        model.feed(feeds)
        assert_same(model.run(is_checked=True), run_onnxruntime(SERIES, feeds))
    assert model.time_kernels().any() and model.time_runs(2).all()

    here = LocalMachine().load_model(strop.compile(SERIES, threads=2)._program, 2, feeds)
    here.run(is_checked=True)
    assert model.course() == here.course() and 40 in model.course().visits


def test_a_seed_gives_the_same_numbers_on_a_device():
    requests = [{"x": np.zeros(4, np.float32)}] * 2
    here, there = (strop.run(NOISY, requests, seed=2**63 + 5, device=device) for device in (None, "exec:env"))
    first, second = ([y.tolist() for _, y in outputs] for outputs in there)
    assert [first, second] == [[y.tolist() for _, y in outputs] for outputs in here] and first != second


def test_an_endless_loop_meets_the_timeout(machine):
    model = loaded(machine, DOUBLING, {"x": np.zeros(4, np.float32)})
    machine.begin_call(0.2, lambda _: None)
    with pytest.raises(TimedOut):
        model.run(is_checked=True)
    machine.begin_call(np.inf, lambda _: None)
    model.feed({"x": np.float32([1, 2, 3, 4])})
    assert model.run(is_checked=True)[0].tolist() == [32, 64, 96, 128]
