"""The parts of the search of precisions that need no timing: margins, verdicts, mixtures and samples."""

import itertools
import math

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from strop.compiler.accuracy import erratic_margin
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.compiler.tolerance import Tolerance
from strop.tuning.precisions.costs import Group, SiteCosts
from strop.tuning.precisions.judge import verdict
from strop.tuning.precisions.margin import SPREAD, error_bound
from strop.tuning.precisions.mixing import Mixer
from strop.tuning.precisions.samples import divided
from strop.tuning.precisions.search import allowed_variance


@pytest.mark.parametrize(("count", "spread"), [(1, 0.3), (3, 0.35), (20, 0.2), (20, 0.5), (100, 0.6), (1000, 0.6)])
def test_nearly_all_new_requests_are_within_the_bound(count, spread):
    random = np.random.default_rng(count)
    bounds = np.array([error_bound(random.lognormal(0, spread, count).tolist()) for _ in range(100)])
    new = random.lognormal(0, spread, (100, 100)) / bounds[:, None]
    assert (new > 1).mean() < 0.025 and (new > 2).mean() < 0.002
    assert np.median(bounds) < 2 * math.exp(2.17 * spread)  # nor is it far beyond the true quantile


def test_the_margin_narrows_with_more_requests_and_ignores_exact_ones():
    bounds = [error_bound([1.0] * count) for count in (1, 4, 20, 300)]
    assert bounds == sorted(bounds, reverse=True) and bounds[0] == pytest.approx(3.8, abs=0.1) and bounds[-1] == 1
    assert error_bound([0.0] * 4 + [1.0] * 16) < 2.5
    assert error_bound([0.0, 0.0]) == 0 and error_bound([0.0] * 999 + [math.inf]) == math.inf


def test_only_a_heavy_tail_gets_a_further_margin():
    random = np.random.default_rng(0)
    seen, new = 1 + random.lognormal(-1, 2, (2, 100, 40))
    bounds = np.array([error_bound(errors) for errors in seen.tolist()])
    margins = np.array([erratic_margin(errors) for errors in seen.tolist()])
    assert (2 * bounds * margins < new.T).mean() < (2 * bounds < new.T).mean() / 3
    assert erratic_margin(random.lognormal(0, 0.35, 40).tolist()) == 1
    assert [erratic_margin([1.0] * (count - 1) + [9.0]) for count in (4, 40, 1000)] == [50, 10, 1]


def scores(count, error):
    random = np.random.default_rng(0)
    want = random.standard_normal((count, 1, 10))
    return [[x] for x in want + error * random.standard_normal(want.shape)], [[x] for x in want]


def is_far(got, want):
    return float(np.abs(got[0] - want[0]).max() > 0.5)


@pytest.mark.parametrize(
    "tolerance",
    [Tolerance(0.05), Tolerance(1e-3, "cosine"), Tolerance(0.05, "top_class"), Tolerance(0.5, is_far)],
    ids=str,
)
def test_the_load_follows_the_errors_under_any_metric(tolerance):
    small, large = (verdict(tolerance, *scores(30, error), SPREAD, is_noise=False) for error in (2e-3, 2e-1))
    assert small.fits and not large.fits
    assert large.load / small.load == pytest.approx(100, rel=0.15)
    assert verdict(tolerance, *scores(30, 2e-3), SPREAD, is_noise=True).load > small.load


def test_a_few_unchanged_classes_prove_little():
    got, want = scores(4, 0.03)
    judged = verdict(Tolerance(0.01, "top_class"), got, want, SPREAD, is_noise=False)
    assert judged.error == 0 and not judged.fits


def test_one_changed_integer_fails():
    want = [[np.arange(1000)] for _ in range(5)]
    got = [*want[:4], [np.r_[1, 1:1000]]]
    assert not verdict(Tolerance(0.05), got, want, SPREAD, is_noise=False).fits


def costs_of(savings, variances):
    """Each maps a precision to a list with a number for each site."""
    costs = SiteCosts([f"site{number}" for number in range(len(savings["int16"]))])
    for name in savings:
        costs.savings[name] = dict(zip(costs.sites, savings[name]))
        costs.groups += [Group(name, (site,), variance) for site, variance in zip(costs.sites, variances[name])]
    return costs


@pytest.mark.parametrize("seed", range(4))
def test_a_mixture_is_within_its_variance_and_near_the_fastest(seed):
    random = np.random.default_rng(seed)
    sensitivity = random.lognormal(0, 1.5, 6)
    savings = {"int16": random.uniform(0.3, 0.5, 6), "int8_calibrated": random.uniform(0.6, 0.8, 6)}
    costs = costs_of(savings, {"int16": 1e-4 * sensitivity, "int8_calibrated": sensitivity})
    mixer = Mixer(costs, dict.fromkeys(costs.sites, 0.1))
    allowed = sensitivity.sum() / 3
    every = [dict(zip(costs.sites, names)) for names in itertools.product(savings, repeat=6)]
    best = max(mixer.saving(mixture) for mixture in every if mixer.variance(mixture) <= allowed)
    picked = mixer.fastest(allowed)
    assert mixer.variance(picked) <= allowed and mixer.saving(picked) > 0.93 * best
    assert mixer.fastest(0) == {}


def test_a_calibrated_site_must_pay_for_its_borders():
    savings = {"int16": [2, 2, 2], "int8_calibrated": [1, 3, 1]}
    costs = costs_of(savings, {"int16": [0, 0, 0], "int8_calibrated": [1, 1, 1]})
    for border, middle in ((0.4, "int8_calibrated"), (0.6, "int16")):
        assert Mixer(costs, dict.fromkeys(costs.sites, border)).fastest(10)["site1"] == middle


def test_a_few_probes_find_the_one_fragile_site_and_a_later_run_recalls_them():
    costs = SiteCosts([f"site{number}" for number in range(64)])
    costs.float_seconds = dict.fromkeys(costs.sites, 2.0)
    costs.savings["int8"] = dict.fromkeys(costs.sites, 1.0)
    variances = dict.fromkeys(costs.sites, 1e-6) | {"site37": 1e-2}
    costs.groups = [Group("int8", tuple(costs.sites), sum(variances.values()))]
    probes = []

    def measure(precision, sites):
        probes.append(sites)
        return sum(variances[site] for site in sites)

    borders = dict.fromkeys(costs.sites, 0.0)
    for _ in range(8):
        groups = [group for group in costs.groups if len(group.sites) > 1]
        costs.split(groups[np.argmax(Mixer(costs, borders).worth_of_splitting(groups, 1e-4))], measure)
    later = SiteCosts(costs.sites)
    later.recall(dict(zip(costs.sites, costs.to_stored(costs.sites))), "int8")
    for known in (costs, later):
        assert set(costs.sites) - Mixer(known, borders).fastest(1e-4).keys() == {"site37"}
    assert len(probes) <= 16


TEXT_MODEL = """
<ir_version: 8, opset_import: ["": 17]>
text (int32[1, 20] ids, int64[1, 20] attention_mask) => (float[1, 20, 4] y, float[1, 20] mask) {
    indices = Cast <to = 7> (ids)
    y = Gather (table, indices)
    mask = Cast <to = 1> (attention_mask)
}
"""


@pytest.fixture(scope="module")
def text_model():
    model = onnx.parser.parse_model(TEXT_MODEL)
    model.graph.initializer.append(numpy_helper.from_array(np.arange(2000, dtype="float32").reshape(500, 4), "table"))
    return model


def test_noise_has_any_tokens_and_hides_none(text_model):
    prepared = prepare(text_model, Options.of())
    samples = divided(prepared, None, seed=3, affordable=100)
    ids = np.array([feeds["ids"] for feeds in (*samples.choosing, *samples.verifying)])
    assert samples.is_noise and len(np.unique(ids, axis=0)) == len(ids) and 450 < ids.max() < 500
    assert all(feeds["attention_mask"].all() for feeds in samples.verifying)
    assert np.array_equal(ids[:8], [feeds["ids"] for feeds in prepared.expected.lifelike_noise(8)])


@pytest.mark.parametrize(("count", "choosing", "verifying"), [(1, 1, 1), (2, 1, 1), (9, 4, 5), (200, 32, 100)])
def test_samples_verify_what_others_have_chosen(text_model, count, choosing, verifying):
    inputs = [{"ids": np.full((1, 20), n, "int32"), "attention_mask": np.ones((1, 20), "int64")} for n in range(count)]
    samples = divided(prepare(text_model, Options.of(inputs=inputs)), None, seed=0, affordable=100)
    first, second = ({int(feeds["ids"][0, 0]) for feeds in part} for part in (samples.choosing, samples.verifying))
    assert (len(first), len(second)) == (choosing, verifying) and (count == 1 or not first & second)


@pytest.mark.parametrize("power", [0.3, 0.5, 1.5])
@pytest.mark.parametrize("guess", [1e-3, 1e3])
def test_a_few_verdicts_find_the_variance_that_just_fits(power, guess):
    loads = []
    for _ in range(6):
        variance = allowed_variance(loads, guess)
        loads.append((variance, variance**power))
    assert max(load for _, load in loads if load <= 1) > 0.85
