import numpy as np
import pytest

from strop.records import Measurement, Trial, standings
from strop.targets import Device


def trial(name, *measurements, status="ok"):
    return Trial("t", "v", Device("cpu", "avx2", 1), {}, status, name, "g", 0, measurements=measurements)


@pytest.mark.parametrize("seed", range(10))
def test_a_machine_that_drifts_does_not_change_the_order(seed):
    random = np.random.default_rng(seed)
    true, timed, leader = random.permutation(1.1 ** np.arange(41)), {}, 0
    for at, first in enumerate(range(1, 41, 4)):
        group, slowness = [leader, *range(first, first + 4)], random.uniform(1, 1.8)
        for number in group:
            timed.setdefault(number, []).append(Measurement(true[number] * slowness, "cold", at))
        leader = min(group, key=true.__getitem__)
    ranked = standings([trial(number, *times) for number, times in timed.items()], "cold")
    assert [standing.trial.code for standing in ranked] == true.argsort().tolist()
    assert 1 <= ranked[0].seconds <= 1.8


def test_failures_and_other_temperatures_do_not_compete():
    warm, cold = trial("warm", Measurement(1, "warm", 0)), trial("cold", Measurement(2, "cold", 1))
    failed = trial("failed", Measurement(0.1, "cold", 1), status="crashed")
    assert [s.trial for s in standings([warm, cold, failed], "cold")] == [cold]
    assert [s.trial for s in standings([warm, failed], "cold")] == [warm]
