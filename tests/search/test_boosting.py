"""The boosted trees, on rankings whose truth is known."""

import numpy as np
import pytest

from strop.tuning.strategies.boosting import fit_ranking


def share_in_order(scores, merits):
    """Of the pairs whose merits differ."""
    is_better = merits[:, None] > merits
    return (scores[:, None] > scores)[is_better].mean()


def drawn(random, count):
    """Merit depends on two features together, and on whether a third is missing. The fourth is noise."""
    rows = random.uniform(0, 1, (count, 4)).astype(np.float32)
    rows[random.random(count) < 0.3, 2] = np.nan
    merits = np.where(rows[:, 0] > 0.5, rows[:, 1], 1 - rows[:, 1]) + np.where(np.isnan(rows[:, 2]), 0.5, 0)
    return rows, merits


@pytest.mark.parametrize("seed", range(3))
def test_it_ranks_rows_that_it_has_not_seen(seed):
    random = np.random.default_rng(seed)
    rows, merits = drawn(random, 300)
    # Groups are never compared with each other, so what they add must not be learnt.
    rows[:, 3] += np.repeat([0, 1, 2], 100)
    forest = fit_ranking(rows, merits + np.repeat([0, 100, 200], 100), np.zeros(300), [100] * 3, seed)
    new_rows, new_merits = drawn(random, 200)
    new_rows[:, 3] *= 3
    assert share_in_order(forest.predict(new_rows), new_merits) > 0.85  # chance gives 0.5


def test_it_corrects_the_given_scores_where_they_are_wrong():
    random = np.random.default_rng(0)
    merits = random.uniform(0, 10, 200)
    is_overrated = random.integers(0, 2, 200)
    rows = is_overrated[:, None].astype(np.float32)
    forest = fit_ranking(rows, merits, merits + 2 * is_overrated, [200], seed=0)
    fair, overrated = forest.predict(np.array([[0], [1]], np.float32))
    assert fair - overrated == pytest.approx(2, abs=0.3)


def test_it_follows_its_seed():
    rows, merits = drawn(np.random.default_rng(0), 40)
    first, again, other = (fit_ranking(rows, merits, np.zeros(40), [40], seed).predict(rows) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("rows", "merits"), [([[1], [1], [1]], [1, 2, 3]), ([[np.nan]] * 3, [1, 2, 3]), ([[1], [2], [3]], [1, 1, 1])]
)
def test_it_adds_nothing_where_there_is_nothing_to_learn(rows, merits):
    rows = np.array(rows, np.float32)
    assert not fit_ranking(rows, np.array(merits), np.zeros(3), [3], seed=0).predict(rows).any()
