"""Run one built kernel on an agent, as a trial is run: between guard pages, into poison."""

import shutil
import sys
from contextlib import closing, contextmanager

import pytest

from strop.codegen.guarded import Guarded, GuardedTensor
from strop.errors import StropError
from strop.export.toolchain import find_toolchain
from strop.measure.machines.agent.address import parse_address
from strop.measure.machines.agent.binary import BASELINES
from strop.measure.machines.agent.machine import RemoteMachine

QEMU = "exec:qemu-aarch64"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the agent runs on Linux")


def require_qemu():
    if not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-aarch64")
    try:
        find_toolchain(BASELINES["aarch64"], static=True)
    except StropError as error:
        pytest.skip(str(error))


@contextmanager
def emulated_arm():
    require_qemu()
    with closing(RemoteMachine(parse_address(QEMU), "aarch64")) as machine:
        yield machine


def run_on_agent(machine, variant, built, target, arrays, threads=1):
    inputs = []
    for number, (operand, array) in enumerate(zip(variant.inputs, arrays, strict=True)):
        if number in built.packings:
            inputs.append(Guarded.holding(built.packings[number](array)))
        else:
            inputs.append(GuardedTensor(operand))
            inputs[-1].write(array)
    output = GuardedTensor(variant.output)
    assert not machine.run_guarded(target, threads, built, inputs, output), "the kernel wrote outside its scratch"
    result = output.read().copy()
    assert not output.is_overrun(), "the kernel wrote outside its output"
    return result
