"""Injected noise is noticed and flagged. The device is simulated, so the real machine's has no part."""

import json
import random
import zlib

import pytest
from typer.testing import CliRunner

import strop
from strop.cli import app
from strop.compiler.build import BuiltKernel
from strop.compiler.limits import Peaks
from strop.measure.labs import local
from strop.measure.work import kernels
from strop.measure.work.peaks import measure_peaks


@pytest.fixture
def device(monkeypatch):
    class Device:
        slowness = staticmethod(lambda number: 1)  # of the round with that number

        def call(self, timeout, function, *args):
            if function is kernels.build_if_new:
                return BuiltKernel(str(args[1]), b"", (), {}, 0, 0)
            if function is kernels.time_kernels:
                self.rounds.append(codes := [built.digest for built in args[1]])
                slowness = self.slowness(len(self.rounds) - 1)
                return [(1 + zlib.crc32(code.encode()) % 100 / 100) * 1e-3 * slowness for code in codes]
            return {kernels.verify: kernels.KernelVerdict(0, ""), measure_peaks: Peaks(1e11, 1e11, 1e11, 1e10)}.get(
                function
            )

        close = interrupt = renew_if_worn = lambda self: None

    Device.rounds = []
    monkeypatch.setattr(local, "Worker", Device)
    return Device


@pytest.fixture
def tasks(tmp_path):
    strop.tasks(strop.task("conv", (1, 32, 14, 14), (64, 32, 1, 1))).save(path := tmp_path / "tasks.json")
    return path


def test_a_quiet_machine_is_not_flagged(db, device, tasks):
    noise = strop.tune(tasks, trials=30, tuner="random", db=db).noise
    assert noise.rounds > 5 and (noise.is_noisy, noise.disturbed, noise.repeated) == (False, 0, 0)


def test_a_slow_round_is_noticed_and_does_not_hide_the_best_schedule(db, device, tasks):
    def chosen(db):
        result = strop.tune(tasks, trials=40, tuner="grid", db=db)
        return result.noise, result.models[0].kernels[0].schedule

    _, best = chosen(db)
    found_in = next(number for number, codes in enumerate(device.rounds) if best in codes)
    device.rounds.clear()
    device.slowness = staticmethod(lambda number: 3 if number == found_in else 1)
    noise, still_best = chosen(f"{db}2")
    assert noise.disturbed > 0 and not noise.is_noisy and still_best == best


def test_lasting_noise_is_flagged(db, device, tasks):
    device.slowness = staticmethod(lambda number: random.Random(number).choice([1, 1.6, 2.5]))
    command = ["tune", str(tasks), "--trials", "40", "--tuner", "random", "--db"]
    result = json.loads(CliRunner().invoke(app, [*command, str(db), "--json"]).stdout)
    noise = result["noise"]
    assert result["trials"] == 40 and noise["is_noisy"] and 3 <= noise["disturbed"] <= noise["rounds"]
    assert "The machine was noisy" in CliRunner().invoke(app, [*command, f"{db}2"]).stdout
