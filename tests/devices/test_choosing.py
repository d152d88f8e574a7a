"""Naming a device, and choosing whose records to compile with."""

import pytest
from msgspec.structs import replace
from networks import convolutions

import strop
from strop.records import RecordStore

MODEL = convolutions((8, 3))


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("board", "is not a device"),
        ("ssh://", "is not a device"),
        ("ssh://-v", "is not a device"),
        ("ssh://-v@127.0.0.1", "is not a device"),
        ("ssh://two words@127.0.0.1", "is not a device"),
        ("ssh://127.0.0.1:99999", "is not a device"),
        ("ssh://me:secret@127.0.0.1", "cannot hold a password"),
        (["ssh://127.0.0.1"] * 2, "given twice"),
        ("exec:", "is not a command"),
        ("exec:'env", "is not a command"),
        ("exec:no-such-program", "there is no program"),
        (3, "is not a device"),
    ],
)
def test_a_bad_device_is_refused(device, message, monkeypatch):
    monkeypatch.setenv("STROP_SSH", "false")
    with pytest.raises(strop.InputError, match=message):
        strop.run(MODEL, device=device)


def test_peers_are_refused_on_a_device():
    with pytest.raises(strop.InputError, match="onnxruntime cannot run on another device"):
        strop.bench(MODEL, vs="onnxruntime", device="exec:env")


@pytest.mark.system
def test_a_cross_compile_takes_its_targets_device_or_asks(db):
    strop.tune(MODEL, trials=1, tuner="random", threads=1, db=db)
    trial = next(iter(strop.Database(db).trials()))
    target = "avx2" if trial.device.target == "neon" else "neon"

    def record(processor):
        with RecordStore(db, writable=True) as store:
            store.add_trial(replace(trial, device=strop.Device(processor, target, 4)))
        return strop.Device(processor, target, 4)

    record("emulated Board")
    first = record("Small board, L1 32K, L2 1024K")
    assert strop.explain(MODEL, target=target, db=db).device == first
    second = record("Large board")
    with pytest.raises(strop.InputError, match=r"several.*--records-of:\n  Large board.*\n  Small board[^\n]*$"):
        strop.compile(MODEL, target=target, db=db)
    assert strop.explain(MODEL, records_of="large", db=db).device == second
    with pytest.raises(strop.InputError, match="no device like 'huge'"):
        strop.compile(MODEL, records_of="huge", db=db)
