"""Outputs whose sizes data decides, the memory of such runs, and what their refusals say."""

import numpy as np
import psutil
import pytest
from runtime.flow_models import compiled

import strop
from strop.graph import limits

MIB = 1 << 20
COUNTING = """
    counting (int64 count, float[n] x) => (int64[?] up, float[n] twice, int64[?] down)
    <int64 zero = {0}, int64 one = {1}> {
        up = Range(zero, count, one)
        twice = Add(x, x)
        down = Neg(up)
    }
"""
STACKING = """
    stacking (float[4096] x, bool on, int64 never) => (float[?, 4096] all) {
        all = Loop("", on) <body = turn (int64 i, bool was_on) => (bool next, float[4096] part) {
            next = CONDITION
            part = Neg(x)
        }>
    }
"""
FILLING = """
    filling (int64[2] shape, int64[2] picks, float[n] x) => (float[?, ?] y) {
        sizes = Gather(shape, picks)
        y = Expand(x, sizes)
    }
"""


def resident():
    return psutil.Process().memory_info().rss


def count_to(model, count, length=3):
    up, twice, down = model.run(None, {"count": np.array(count), "x": np.ones(length, np.float32)})
    assert twice.tolist() == [2] * length
    return up, down


def owned_bytes(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.nbytes


@pytest.fixture(scope="module")
def counting():
    return compiled(COUNTING, threads=2)


def test_results_are_the_callers_and_hold_little_more_than_their_own_memory(counting):
    random = np.random.default_rng(0)
    counts = [0, 5, 5, 2048, 2049, 2049, 5, 90_000, 90_000, 90_001, 3000, 0, 90_000, *range(4000, 9000, 500)]
    counts += (2 ** random.uniform(0, 16, 60)).astype(int).repeat(random.integers(1, 3, 60)).tolist()
    results = [count_to(counting, count, length=count % 3) for count in counts]
    for count, (up, down) in zip(counts, results):
        np.testing.assert_array_equal(up, np.arange(count))
        np.testing.assert_array_equal(down, -up)
        assert up.flags.writeable and up.flags.c_contiguous and owned_bytes(up) <= 2 * up.nbytes
        up[:] = down[:] = 7  # which must change no other


def test_a_large_result_that_grows_slowly_is_not_copied(counting):
    count_to(counting, 50_000)
    for count in range(50_000, 100_000, 5000):
        up, _ = count_to(counting, count)
        assert not up.flags.owndata


def test_a_refused_run_leaves_the_next_ones_right(counting):
    count_to(counting, 10_000)
    with pytest.raises(strop.ShapeError, match=r"the length of 'up' is 100,000,000,000, and the run would take"):
        count_to(counting, 10**11)
    for x in (np.ones(3), np.ones((3, 1), np.float32), None):
        with pytest.raises(strop.InputError, match="'x'"):
            counting.run(None, {"count": np.array(4), "x": x})
        assert count_to(counting, 4)[0].tolist() == [0, 1, 2, 3]


def test_memory_that_runs_no_longer_use_is_given_back(counting):
    count_to(counting, 1)
    before = resident()
    count_to(counting, 6 * MIB)
    assert resident() > before + 80 * MIB
    for _ in range(34):
        count_to(counting, 1)
    assert resident() < before + 30 * MIB


@pytest.mark.parametrize(
    ("condition", "cause"),
    [("Less(i, never)", "the turn of 'all' is 4,096"), ("Identity(was_on)", "the number of turns of 'all' is 1,099,")],
)
def test_a_loop_that_stacks_forever_is_refused_at_half_the_memory(monkeypatch, condition, cause):
    monkeypatch.setattr(limits, "MOST_BYTES", 200 * MIB)
    model = compiled(STACKING.replace("CONDITION", condition))
    feeds = {"x": np.ones(4096, np.float32), "on": np.array(True), "never": np.array(2**62)}
    before = resident()
    with pytest.raises(strop.ShapeError, match=f"{cause}.* the run would take") as refusal:
        model.run(None, feeds)
    assert refusal.tb and resident() < before + 30 * MIB
    assert model.run(None, feeds | {"on": np.array(False)})[0].shape == (0, 4096)


def test_a_refusal_names_its_first_cause():
    model = compiled(FILLING)

    def fill(shape, picks=(0, 1), length=1):
        return model.run(None, {"shape": np.array(shape), "picks": np.array(picks), "x": np.ones(length, np.float32)})

    with pytest.raises(strop.ShapeError, match="of 'y' is 100,000,000,000, and"):
        fill([10**11, 2])
    with pytest.raises(strop.ShapeError, match="of 'y' is -3, but a size cannot be negative"):
        fill([-3, 2])
    with pytest.raises(strop.ShapeError, match=r"node 'y' \(Expand\) needs"):
        fill([2, 3], length=4)
    with pytest.raises(strop.InputError, match=r"node 'sizes' \(Gather\): an index is out of range"):
        fill([2, 10**11], picks=[0, 9])
    assert fill([2, 3])[0].shape == (2, 3)
