"""The precision `int8_calibrated`: calibration, the rewrite and the guard, from a stored plan to answers."""

import random
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from c_programs import build, execute, needs
from draws import draws
from frontends.support import make_model, run_onnxruntime
from graph.models import Net, random_net
from networks import cli
from onnx import TensorProto

import strop
from strop.compiler.driver import build_all
from strop.compiler.options import Options
from strop.compiler.plan import choose_plan, to_stored
from strop.compiler.prepare import prepare
from strop.compiler.tolerance import Tolerance
from strop.measure.calibrating.calibrate import calibrate
from strop.records.exchange import open_to_write
from strop.tuning.precisions.savings import guard_seconds

EXAMPLE = Path(__file__).parents[2] / "examples/c/run_model.c"
TOLERANCE = 0.05
OPTIONS = replace(Options.of(threads=1), tolerance=Tolerance(TOLERANCE))


def requests(net, count):
    return [{name: net.noise(*x.shape) for name, x in net.feeds.items()} for _ in range(count)]


def narrowed(model, samples, choose=list):
    prepared = prepare(model, OPTIONS)
    calibration = calibrate(prepared, OPTIONS, samples)
    return prepared.narrowed(dict.fromkeys(choose(list(calibration.sites)), "int8_calibrated"), calibration)


def compiled(model, prepared, db):
    """Store a plan as tuning would, and compile from it with no samples."""
    with open_to_write(db) as store:
        plan = choose_plan(prepared, OPTIONS, store)
        built = build_all(plan.graph, plan.schedules, OPTIONS.target)
        store.add_plan(to_stored(prepared, plan, built, OPTIONS, 1.0, 1.0))
    return strop.compile(model, threads=1, tolerance=TOLERANCE, db=db)


def error(result, model, feeds):
    pairs = zip(result.run(None, feeds), run_onnxruntime(model, feeds), strict=True)
    return max(np.abs(got - want).max() / max(np.abs(want).max(), 0.1) for got, want in pairs)


def float_writers(prepared):
    return [kernel.name for kernel in prepared.graph.kernels if kernel.output.operand.dtype.is_float]


def routes():
    """A net with a pool, a residual connection, a depthwise layer, a split, a concatenation and padding."""
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 12, 12), 3, 8))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.Add(x, net.conv(net.Relu(net.conv(x, 1, 8, group=8)), 8, 8, 1))
    half = net.conv(net.Slice(x, [4], [8], [1]), 4, 4)
    joined = net.Pad(net.Concat(net.Mul(half, net.Sigmoid(half)), x, axis=1), [0, 0, 1, 0, 0, 0, 0, 1])
    return net, net.model(net.ConvTranspose(joined, net.noise(12, 4, 2, 2), strides=[2, 2]))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A model with an open batch, which it merges with its pixels on the way; and its compiled form."""
    net = Net()
    x = net.Relu(net.conv(net.input(2, 3, 4, 4), 3, 8))
    rows = net.MatMul(net.Reshape(net.Transpose(x, perm=[0, 2, 3, 1]), [-1, 8]), net.noise(8, 5))
    y = net.Reshape(rows, [-1, 16, 5])
    model = make_model(net.nodes, {"x0": ["batch", 3, 4, 4]}, net.constants, [y])
    samples = requests(net, 16)
    return model, compiled(model, narrowed(model, samples), tmp_path_factory.mktemp("records") / "db"), samples[0]["x0"]


def test_only_bytes_are_stored_between_calibrated_layers():
    net, model = routes()
    prepared = narrowed(model, requests(net, 2))
    assert len(prepared.narrowing.precisions) == 5
    assert float_writers(prepared) == [prepared.graph.kernels[-1].name]


def test_only_a_calibrated_mixture_is_charged_for_a_guard():
    net, model = routes()
    prepared = narrowed(model, requests(net, 2))
    uncalibrated = prepared.narrowed(dict.fromkeys(prepared.precision_sites, "int16"))
    assert guard_seconds(uncalibrated) == 0 < guard_seconds(prepared) < 1e-6  # for 432 numbers


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, 1e-20, 1e20, -3])
def test_an_unusual_sample_is_computed_in_float32_and_changes_no_other(classifier, value):
    model, result, usual = classifier
    (alone,) = result.run(None, {"x0": usual})
    assert 1e-4 < error(result, model, {"x0": usual}) < TOLERANCE
    unusual = usual[:1] * np.float32(value if np.isfinite(value) else 1)
    if not np.isfinite(value):
        unusual[0, 0, 0, 0] = value
    (got,) = result.run(None, {"x0": np.concatenate([usual[:1], unusual, usual[1:]])})
    (want,) = strop.compile(model, threads=1, exact=True).run(None, {"x0": unusual})
    np.testing.assert_array_equal(got[::2], alone)
    np.testing.assert_allclose(got[1:2], want, rtol=1e-4, atol=1e-5 * np.abs(want[np.isfinite(want)]).max())


def test_an_empty_batch(classifier):
    _, result, usual = classifier
    assert result.run(None, {"x0": usual[:0]})[0].shape == (0, 16, 5)


@pytest.mark.parametrize("mixing", ["mean", "product", "reshape"])
def test_a_model_that_mixes_its_samples_is_not_calibrated(mixing):
    net = Net()
    y = net.MatMul(net.input(4, 6), net.noise(6, 6))
    if mixing == "mean":
        y = net.Sub(y, net.ReduceMean(y, axes=[0]))
    elif mixing == "product":
        y = net.MatMul(y, net.Transpose(y))
    else:
        y = net.Reshape(y, [6, 4])
    assert not narrowed(net.model(y), requests(net, 2)).narrowing.precisions


def test_pixels_of_bytes_are_guarded_too():
    net = Net()
    y = net.conv(net.Cast("pixels", to=TensorProto.FLOAT), 3, 4)
    pixels = np.arange(48, dtype="uint8").reshape(1, 3, 4, 4)
    prepared = narrowed(make_model(net.nodes, {"pixels": pixels}, net.constants, [y]), [{"pixels": pixels}])
    (band,) = prepared.narrowing.calibration.bands
    assert 0 == band.low < band.least_peak < 47 < band.high < 255


def test_a_damaged_calibration_is_refused():
    net = Net()
    prepared = narrowed(net.model(net.conv(net.input(1, 3, 4, 4), 3, 4)), requests(net, 2))
    damaged = msgspec.structs.replace(prepared.narrowing.calibration, grids=())
    with pytest.raises(strop.InputError, match="calibration does not fit"):
        prepared.narrowed(prepared.narrowing.precisions, damaged)


def test_features_of_very_different_sizes_each_get_their_own_step(tmp_path):
    net = Net()
    sizes = np.logspace(-2, 2, 16, dtype="float32")
    model = net.model(net.MatMul(net.input(1, 64, 16), net.noise(16, 8) / sizes[:, None]))
    *samples, unseen = ({"x0": net.noise(1, 64, 16) * sizes} for _ in range(17))
    samples[0]["x0"][0, 0, 0] = np.nan
    assert 1e-4 < error(compiled(model, narrowed(model, samples), tmp_path / "db"), model, unseen) < TOLERANCE


def test_a_channel_that_hardly_fired_in_the_samples_has_room_to_fire(tmp_path):
    net = Net()
    features = net.Relu(net.Conv(net.input(1, 16, 7, 7), np.eye(16, dtype=np.float32)[..., None, None]))
    model = net.model(net.conv(features, 16, 8, 1))
    (name,) = net.feeds
    quiet = np.r_[0.02, np.ones(15)].astype(np.float32)[:, None, None]
    samples = [{name: feeds[name] * quiet} for feeds in requests(net, 20)]
    result = compiled(model, narrowed(model, samples, lambda sites: sites[1:]), tmp_path / "db")
    assert 1e-4 < error(result, model, {name: np.roll(samples[0][name], 1, axis=1)}) < 0.03


def test_the_weights_errors_cancel_for_inputs_like_the_samples():
    net = Net()
    weights = net.noise(256, 32)
    model = net.model(net.MatMul(net.input(1, 64, 256), weights))
    factors = net.noise(4, 256)
    *samples, unseen = ({"x0": net.noise(1, 64, 4) @ factors + 3} for _ in range(9))
    prepared = narrowed(model, samples)
    steps = np.frombuffer(prepared.narrowing.calibration.grids[0].steps, "<f4")
    integers, _, bias, scales = (x.storage.constant.array for x in prepared.graph.kernels[-1].inputs[1:])
    x = unseen["x0"][0] / steps
    folded = weights * steps[:, None] / scales
    assert np.std(x @ integers + bias - x @ folded) < 0.3 * np.std(x @ np.rint(folded) - x @ folded)


@pytest.mark.system
def test_a_c_library_has_the_guard_and_its_usual_interface(tmp_path):
    needs("cc")
    net, model = routes()
    *samples, unseen = requests(net, 17)
    result = compiled(model, narrowed(model, samples), tmp_path / "db")
    assert 1e-4 < error(result, model, unseen) < TOLERANCE
    assert error(result, model, {"x0": unseen["x0"] * 100}) < 1e-5
    result.save(tmp_path / "m.strop")
    cli("compile", tmp_path / "m.strop", "-o", tmp_path / "libmodel.so")
    build(tmp_path, EXAMPLE, "-L.", "-lmodel")
    for x in (unseen["x0"], unseen["x0"] * 100):
        x.tofile(tmp_path / "in")
        execute(tmp_path, "./program", 2, 3, "in", "out", env={})
        assert (tmp_path / "out").read_bytes() == result.run(None, {"x0": x})[0].tobytes()


@pytest.mark.system
@draws(3)
def test_random_nets_with_some_sites_calibrated(seed, tmp_path):
    draw = random.Random(seed)
    prepared = None
    while not prepared or not prepared.narrowing.precisions:
        net, outputs = random_net(draw)
        model = net.model(*outputs)
        samples = requests(net, 32)
        prepared = narrowed(model, samples, lambda sites: [site for site in sites if draw.random() < 0.8])
    result = compiled(model, prepared, tmp_path / "db")
    assert np.median([error(result, model, feeds) for feeds in samples[:3]]) < 0.1
    assert error(result, model, {name: x * 0 for name, x in samples[0].items()}) < 1e-4
