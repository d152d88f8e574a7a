"""A program with open sizes, run through the agent."""

from contextlib import closing

import numpy as np
import pytest
from devices.on_agent import QEMU, on_linux, require_qemu
from frontends.support import assert_same, run_onnxruntime
from runtime.test_open_sizes import huge, request, two_inputs

import strop
from strop.measure.machines.agent.address import parse_address
from strop.measure.machines.agent.machine import RemoteMachine

pytestmark = [pytest.mark.system, on_linux]


@pytest.mark.parametrize(("device", "architecture"), [("exec:env", None), (QEMU, "aarch64")])
def test_one_loaded_program_takes_many_requests(device, architecture):
    if device == QEMU:
        require_qemu()
    with closing(RemoteMachine(parse_address(device), architecture)) as machine:
        program = strop.compile(two_inputs(), target=machine.facts().target().name, threads=2)._program
        model = machine.load_model(program, 2, request(1, 1))
        for wrong, message in [({"ids": np.arange(4)}, "'join'"), ({"b": huge(1 << 36, 20)}, "bytes of memory")]:
            with pytest.raises(strop.ShapeError, match=message):
                model.feed(request(3, 5) | wrong)
        for feeds in (request(3, 5), request(0, 2), request(70, 33)):
            model.feed(feeds)
            assert_same(model.run(is_checked=True), run_onnxruntime(two_inputs(), feeds))
        assert model.time_kernels().shape == (len(program.manifest.calls),) and model.time_runs(2).all()
