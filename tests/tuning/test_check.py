"""Which schedules the whole-model check compares, and which of its rounds count."""

import numpy as np

from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.paired import PairedProduct
from strop.templates.register_tile import RegisterTile
from strop.tuning.check import contenders, quiet_rounds


def direct(rows):
    return DirectConv(RegisterTile(rows, 2), 8, "check", 2, False)


def paired(rows):
    return PairedProduct(RegisterTile(rows, 3), 49, True, False)


def test_the_best_of_another_template_comes_before_the_leaders_neighbours():
    seconds = {direct(4): 1.0, direct(5): 1.01, direct(6): 1.02, paired(6): 1.22, paired(7): 1.2}
    assert contenders(seconds) == [direct(4), paired(7), direct(5)]


def test_a_schedule_that_is_far_behind_is_left_out():
    assert contenders({direct(4): 1.0, direct(5): 1.2, paired(7): 1.3}) == [direct(4)]


def test_a_gain_that_a_busy_machine_hides_is_seen_in_the_quiet_rounds():
    is_busy = (np.arange(40) % 5 < 3)[:, None]
    old = np.where(is_busy, 1.5, 1.0)
    new = np.where(is_busy, 1.55, 0.8)
    quiet_old, quiet_new = quiet_rounds([old, new])
    assert np.median(new / old) > 1
    assert np.median(quiet_new / quiet_old) == 0.8


def test_a_few_rounds_all_count():
    assert len(quiet_rounds([np.ones((5, 3))])[0]) == 5
