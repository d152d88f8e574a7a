"""Saving and loading `.strop` files."""

from random import Random

import numpy as np
import pytest
from draws import draws
from graph.models import Net
from networks import fingerprint

import strop
from strop import InputError
from strop.ir.dtypes import BFLOAT16, FLOAT16
from strop.runtime.file import MAGIC, VERSION
from strop.targets import TARGETS, can_run, resolve_target


def load_bytes(contents, tmp_path):
    (tmp_path / "m.strop").write_bytes(contents)
    return strop.load(tmp_path / "m.strop")


def test_a_round_trip_keeps_outputs_and_bytes(tmp_path):
    net = Net()
    model = strop.compile(net.model(net.conv(net.input(1, 8, 9, 9), 8, 5)), threads=1)
    model.save(tmp_path / "a")
    loaded = strop.load(tmp_path / "a")
    loaded.save(tmp_path / "b")
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b")
    assert (loaded.threads, loaded.get_inputs()) == (1, model.get_inputs())
    (tmp_path / "a").write_bytes(b"")
    np.testing.assert_array_equal(loaded.run(None, net.feeds), model.run(None, net.feeds))


def test_a_model_with_no_kernels_and_no_weights(tmp_path):
    net = Net()
    strop.compile(net.model(net.Relu(net.input(2, 0)))).save(tmp_path / "m")
    assert strop.load(tmp_path / "m").run(None, net.feeds)[0].shape == (2, 0)


@draws(20)
def test_a_truncated_extended_or_altered_file(convnet, seed, tmp_path):
    whole, draw = convnet[0].read_bytes(), Random(seed)
    at = draw.randrange(12, draw.choice((24, 2000, len(whole))))
    altered = whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]
    for contents in (whole[:at], whole + b"\0", altered):
        with pytest.raises(InputError, match=r"m\.strop is truncated or damaged"):
            load_bytes(contents, tmp_path)


@pytest.mark.parametrize(
    ("version", "message"), [(VERSION + 1, f"has format {VERSION + 1}.*Upgrade Strop"), (0, "damaged"), (1, "damaged")]
)
def test_another_version(convnet, version, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_bytes(MAGIC + version.to_bytes(4, "little") + convnet[0].read_bytes()[12:], tmp_path)


@pytest.mark.parametrize("contents", [b"", MAGIC[:5], b"\x08\x08\x12\x04onnx" * 9])
def test_a_foreign_file(contents, tmp_path):
    with pytest.raises(InputError, match="is not a compiled Strop model"):
        load_bytes(contents, tmp_path)


def test_paths_that_cannot_be_used(adder, tmp_path):
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(InputError, match="cannot read"):
            strop.load(path)
    with pytest.raises(InputError, match="cannot write"):
        adder.save(tmp_path / "missing" / "m.strop")


def test_code_for_another_processor_is_saved_but_never_run(tmp_path):
    net, target = Net(), next(name for name in TARGETS if not can_run(resolve_target(name)))
    model = strop.compile(net.model(net.Relu(net.input(4))), target=target)
    model.save(tmp_path / "m")
    for attempt in (lambda: model.run(None, net.feeds), lambda: strop.load(tmp_path / "m")):
        with pytest.raises(InputError, match=f"cannot run code for {target}"):
            attempt()


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_weights_that_16_bits_hold_take_half_the_room(dtype, tmp_path):
    """They keep every bit, also beside weights that are wider or unusual."""
    noise = np.random.default_rng(0)
    weights = noise.standard_normal(300_000).astype(dtype.numpy).astype(np.float32)
    weights[:5] = -0.0, np.inf, -np.inf, 2.0**-24, 65280
    weights[[100_000, 150_100, 200_000]] = 0.1, 1 + 2.0**-23, np.nan
    net = Net()
    source = net.model(net.Mul(net.input(len(weights)), weights))
    strop.compile(source).save(tmp_path / "m.strop")
    whole = (tmp_path / "m.strop").read_bytes()
    assert len(whole) < 0.55 * weights.nbytes
    (got,) = load_bytes(whole, tmp_path).run(None, {name: np.ones_like(weights) for name in net.feeds})
    np.testing.assert_array_equal(got.view(np.uint32), weights.view(np.uint32))
    for damaged in (whole[:-2], whole[:-5000] + bytes(5000), whole.replace(b'runs":[[0,', b'runs":[[9,')):
        with pytest.raises(InputError, match="truncated or damaged"):
            load_bytes(damaged, tmp_path)
