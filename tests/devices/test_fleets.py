"""One file for several kinds of device, each with its own records."""

import pytest
from devices.on_agent import QEMU, on_linux, require_qemu
from msgspec.structs import replace
from networks import QUICK, cli, convolutions, saved

import strop
from strop.records import RecordStore
from strop.runtime import read_programs
from strop.targets import can_run, resolve_target

pytestmark = [pytest.mark.system, pytest.mark.skipif(not can_run(resolve_target("sse4")), reason="needs x86-64")]
MODEL = convolutions((8, 3))


def threads_by_target(model, path):
    model.save(path)
    return {program.manifest.target: program.manifest.threads for program in read_programs(path)}


def test_merged_records_give_each_target_its_own_device(db, tmp_path):
    for processor, target, threads in (("Old", "sse2", 3), ("New", "sse4", 5), ("Other", "sse4", 7)):
        tuned = tmp_path / f"{target}.db"
        if not tuned.exists():
            strop.tune(MODEL, trials=1, tuner="random", target=target, db=tuned, **QUICK)
        strop.Database(db).merge(tuned)
        with RecordStore(db, writable=True) as store:
            for trial in strop.Database(tuned).trials():
                store.add_trial(replace(trial, device=strop.Device(f"{processor} box", target, threads)))

    def compiled(**options):
        return threads_by_target(strop.compile(MODEL, db=db, **options), tmp_path / "m.strop")

    assert compiled(target="sse2,sse4", threads=1, strict=True) == {"sse4": 1, "sse2": 1}
    assert compiled(records_of=["old box", "new box"], strict=True) == {"sse4": 5, "sse2": 3}
    usual = strop.compile(MODEL).threads
    assert compiled(target="sse2,sse4", records_of="other box") == {"sse4": 7, "sse2": usual}
    with pytest.raises(strop.NotTunedError, match="sse2"):
        compiled(target="sse2,sse4", records_of="other box", strict=True)
    with pytest.raises(strop.InputError, match=r"both New box.* and Other box.* ask for sse4"):
        compiled(records_of=["new box", "other box"])
    with pytest.raises(strop.InputError, match="'old box' is the device of none of the targets"):
        compiled(target="sse4,neon", records_of=["old box", "new box"])

    # On the command line, only the last device counts unless there is a list of targets.
    line = ["compile", saved(MODEL, tmp_path / "m.onnx"), "-o", tmp_path / "m.strop", "--db", db, "--strict"]
    said = cli(*line, "--records-of", "new box", "--records-of", "other box")
    assert "only the last --records-of counts" in said.stderr
    assert [program.manifest.threads for program in read_programs(tmp_path / "m.strop")] == [7]
    cli(*line, "--records-of", "old box", "--records-of", "new box", "--target", "sse2,sse4")
    assert [program.manifest.threads for program in read_programs(tmp_path / "m.strop")] == [5, 3]


def test_other_records_keep_two_targets_apart_that_need_the_same(db):
    strop.tune(MODEL, trials=1, tuner="random", db=db, **QUICK)
    trial = next(iter(strop.Database(db).trials()))
    with RecordStore(db, writable=True) as store:
        for processor, threads in (("Small board", 4), ("Large board", 64)):
            store.add_trial(replace(trial, device=strop.Device(processor, "neon", threads)))
    model = strop.compile(MODEL, target="neon,neon-dotprod", records_of=["small", "large"], db=db)
    assert model.targets == ("neon-dotprod", "neon")
    assert [program.manifest.threads for program in model._programs] == [64, 4]


@on_linux
def test_each_device_brings_its_target_and_runs_it(tmp_path):
    require_qemu()
    model = strop.compile(MODEL, device=[QEMU, "exec:env"])
    assert model.targets == (resolve_target().name, "neon")
    model = strop.compile(MODEL, device=[QEMU, "exec:env"], target="neon,sse4")
    model.save(tmp_path / "m.strop")
    ((_, here),), ((_, there),) = (strop.run(tmp_path / "m.strop", device=device) for device in (None, QEMU))
    assert abs(here - there).max() < 1e-5
