"""Generated OpenCL in oclgrind, a simulator that reports races, stray or misaligned accesses, and uneven barriers.

It takes the place of the driver for a whole process, so this file runs itself in one.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from codegen.harness import plain_variant
from gpu.harness import assert_right, drawn_case, run_in_own_buffers, target_for
from gpu.test_operators import CASES, operator_case
from gpu.test_templates import DEVICES, custom_case, looked_up, recurrence

from strop.codegen.gpu.back_end import GpuBackEnd
from strop.ops import Elementwise
from strop.templates.gpu.base import GpuTemplate

pytestmark = pytest.mark.system
SAMPLES = 6 * int(os.environ.get("STROP_SOAK") or 1)
SOUND = [*(template.template for template in GpuBackEnd.templates), "operators"]
FAULTS = {"race": "data race at local", "overrun": "Invalid read", "gap": "Uninitialized value"}
MARK = "-- kernels --"
# oclgrind itself turns the store of a vector built from scalars into a store of `undef` and then one of each lane.
ARTEFACT = r"\nUninitialized value written.*\n.*\n.*\n\s*store <\d+ x float> undef,.*\n(\t.*\n)*"


@dataclass(frozen=True)
class Reversal(GpuTemplate):
    """Through local memory, with a planted fault."""

    fault: str
    template, applies = "reversal", None

    def emit(self, k, io):
        k.group_size = 8
        for _, thread in k.work_groups():
            shared = k.local("shared", 8)
            with k.when(thread < 8 - (self.fault == "gap")):
                k.store(shared + thread, io.inputs[0].at(thread + (self.fault == "overrun")).load())
            if self.fault != "race":
                k.barrier()
            k.store(io.output.at(thread), (shared + (7 - thread)).load())


def kernels(name):
    """A variant, a schedule, inputs and a target for each."""
    x, target = np.zeros(8, "float32"), target_for("opencl")
    assert "Oclgrind" in target.gpu.name
    if template := next((template for template in GpuBackEnd.templates if template.template == name), None):
        for seed in range(SAMPLES):
            target = target_for("opencl", **DEVICES[seed % 3])
            yield *drawn_case(template, target, seed, most_flops=3e4), target
    elif name == "operators":
        yield from ((*operator_case(case, target), target) for case in CASES)
        yield from ((*custom_case(kind, target, seed), target) for kind in (looked_up, recurrence) for seed in (0, 1))
    else:
        yield plain_variant(Elementwise("identity"), x), Reversal(name), [x], target


@pytest.fixture(scope="module")
def reports():
    """What oclgrind says of the kernels of each name."""
    pytest.importorskip("pyopencl")
    if not shutil.which("oclgrind"):
        pytest.skip("oclgrind is not installed")
    command = ["oclgrind", "--data-races", "--uniform-writes", "--uninitialized", "--max-errors", "100000"]
    command += [sys.executable, "-m", "gpu.test_oclgrind", *SOUND, *FAULTS]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-3000:]
    return dict(zip([*SOUND, *FAULTS], re.sub(ARTEFACT, "", done.stderr).split(MARK)[1:], strict=True))


@pytest.mark.parametrize("name", SOUND)
def test_nothing_is_reported(name, reports):
    assert not reports[name], reports[name][:2000]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault, reports):
    assert FAULTS[fault] in reports[fault]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(MARK, end="", file=sys.stderr, flush=True)
        for variant, schedule, arrays, target in kernels(name):
            if name.startswith("gpu_"):
                assert_right(variant, schedule, target, arrays, run_in_own_buffers)
            else:
                run_in_own_buffers(variant, schedule, target, arrays)
