"""The simulation of many cores. No test here depends on a timing."""

import random
from pathlib import Path

import numpy as np
import pytest

import strop

with pytest.MonkeyPatch.context() as patch:  # left on the path, the scripts would hide tests/gpu and tests/devices
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from many_cores_losses import MEMORY_RATE, Stage, compare, kernel_times
    from many_cores_pool import BARRIER, simulate
    from many_cores_programs import Traffic
    from many_cores_timing import ItemTimer

MS = 1e6
MB = 1 << 20


def test_every_item_runs_once_and_no_stage_beats_its_bounds():
    draws = random.Random(0)
    for _ in range(100):
        times = [draws.expovariate(1e-3) for _ in range(draws.randint(2, 200))]
        threads = draws.choice([2, 3, 16, 64])
        outcome = simulate(times, threads)
        ran = [item for calls in outcome.calls for first, end in calls for item in range(first, end)]
        assert sorted(ran) == list(range(len(times)))
        assert outcome.time >= max(*times, sum(times) / threads) + BARRIER


def test_a_thread_that_is_done_takes_items_from_the_back_of_another():
    outcome = simulate([4 * MS, MS, MS, MS, MS, MS, MS, MS], threads=2)
    assert (3, 4) in outcome.calls[1]
    assert outcome.busiest == 6 * MS


def test_each_loss_has_its_cause():
    stages = [
        Stage(0, 4, [4 * MS]),
        Stage(1, 4, [2 * MS] * 2),
        Stage(2, 4, [MS] * 5),
        Stage(3, 4, [MS] * 4),
        Stage(4, 4, [2 * MS] * 4),
    ]
    traffic = [Traffic(0, 0)] * 3 + [Traffic(int(3 * MS * MEMORY_RATE), 0), Traffic(0, 0)]
    kernels = kernel_times(stages, traffic, threads=4, own_cache_bytes=MB)
    compare(dict(enumerate(kernels)), dict(enumerate([4 * MS, 4 * MS, 5 * MS, 4 * MS, 4 * MS])), threads=4)
    largest = [max(kernel.lost, key=kernel.lost.get) for kernel in kernels]
    assert largest == ["serial", "few items", "uneven", "memory", "extra work"]
    assert [kernel.time / MS for kernel in kernels] == pytest.approx([4, 2, 2, 3, 2], abs=0.01)


def test_only_the_worse_figure_charges_what_fits_the_caches():
    (kernel,) = kernel_times([Stage(0, 16, [10.0] * 16)], [Traffic(MB, MB)], threads=16, own_cache_bytes=MB)
    assert kernel.lost["memory"] == 0
    assert kernel.time + kernel.more_memory == pytest.approx(2 * MB / MEMORY_RATE + kernel.lost["barriers"])


@pytest.mark.system
def test_a_timed_run_computes_what_the_pool_does():
    model = strop.compile("zoo:tiny", threads=1)
    feeds = {x.name: np.random.default_rng(0).normal(size=x.shape).astype(np.float32) for x in model.get_inputs()}
    results = []
    timer = ItemTimer(model, lambda: results.append(model.run(None, feeds)[0]), threads=8)
    timer.time_run()
    np.testing.assert_array_equal(results[-1], results[0])
    assert max(stage.threads for stage in timer.stages) == 8
    assert all(len(stage.item_times()) == stage.items for stage in timer.stages)
