"""Times on a GPU whose clock is broken. The host's clock is a fake one wherever a value is asserted."""

import numpy as np
import pytest
from gpu.harness import each_api, target_for
from networks import convolutions

import strop
from strop.codegen.gpu.drivers.driver import Batch
from strop.codegen.gpu.drivers.opening import driver_of
from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.measure.work.stopwatch import Timer, time_together
from strop.runtime.model import time_kernels

TRUE_SECONDS = np.array([2e-4, 0.5])
SUBMITTING = 3e-4


class FakeDriver:
    has_clock = True


class FakeBatch(Batch):
    """Two dispatches. The device's clock gives the readings in turn, and then repeats the last."""

    def __init__(self, driver, *readings):
        super().__init__(driver, len(TRUE_SECONDS))
        self._readings = list(readings)

    def submit(self):
        raise AssertionError("timing does not use it")

    def time_on_device(self):
        reading = self._readings.pop(0) if len(self._readings) > 1 else self._readings[0]
        return np.array(reading), SUBMITTING + TRUE_SECONDS.sum()

    def time_on_host(self, number, repeats):
        return SUBMITTING + repeats * TRUE_SECONDS[number]


@pytest.mark.parametrize(
    "reading",
    [[0, 0], [0, 0.5], [-1e6, 0.5], [1e-9, 0.5], [np.nan, 0.5], [2e-4, 1e6], TRUE_SECONDS / 41.7],
    ids=["zeros", "one zero", "no end", "too short", "not a number", "no start", "wrong unit"],
)
def test_the_host_takes_over_from_a_broken_clock(reading):
    driver = FakeDriver()
    np.testing.assert_allclose(FakeBatch(driver, reading).time(), TRUE_SECONDS, rtol=0.03)
    assert not driver.has_clock


def test_a_clock_that_fails_once_is_kept():
    driver = FakeDriver()
    np.testing.assert_array_equal(FakeBatch(driver, [0, 0], TRUE_SECONDS).time(), TRUE_SECONDS)
    assert driver.has_clock


@pytest.mark.system
@each_api
def test_trials_and_models_are_timed_although_the_device_gives_zeros(api, monkeypatch):
    target, network = target_for(api), convolutions((8, 3), (8, 1))
    driver = driver_of(target)
    batch_type = type(driver.batch([]))
    time_on_device = batch_type.time_on_device

    def zeros(batch):
        seconds, waited = time_on_device(batch)
        return 0 * seconds, waited

    monkeypatch.setattr(batch_type, "time_on_device", zeros)
    monkeypatch.setattr(driver, "has_clock", True)
    options = Options(target, 1)
    workload = next(w for w in options.workloads(prepare(network, options).graph) if w.task.op.kind == "conv")
    (seconds,) = time_together(workload, [build(workload.variant, default_schedule(workload), target)], Timer())
    assert seconds > 1e-7 and not driver.has_clock
    feeds = {"x": np.zeros((1, 8, 12, 12), "float32")}
    assert time_kernels(strop.compile(network, target=api), feeds).min() > 1e-7
