import json
import shutil
import sqlite3
from random import Random

import pytest
from draws import draws
from networks import QUICK, convolutions, fingerprint
from portable import file_name

import strop

MODEL = convolutions((16, 3), (8, 1))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    database = strop.Database(tmp_path_factory.mktemp("original") / file_name("it's a ?name #1 é%20.db"))
    strop.tune(MODEL, trials=24, db=database, **QUICK)
    return database


@pytest.fixture
def tuned(original, db):
    shutil.copy(original.path, db)
    return strop.Database(db)


def compiled(db, tmp_path):
    strop.compile(MODEL, db=db, threads=1, strict=True).save(tmp_path / "model.strop")
    return fingerprint(tmp_path / "model.strop")


def test_typed_records(tuned):
    trials, (plan,) = list(tuned.trials()), tuned.plans()
    assert len(trials) == 24 and all(isinstance(trial, strop.Trial) and trial.seconds > 0 for trial in trials)
    assert {(trial.status, trial.device.threads) for trial in trials} == {("ok", 1)}
    assert max(len(trial.measurements) for trial in trials) > 1  # leaders were timed again
    assert {trial.variant for trial in trials} <= plan.kernels.keys()
    for summary in tuned.tasks():
        assert summary.trials == len(list(tuned.trials(summary.task)))
    assert sum(summary.trials for summary in tuned.tasks()) == 24


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_export_and_import_keep_trials_and_plans(tuned, tmp_path, encoding):
    path, copy = tmp_path / "records.jsonl", strop.Database(tmp_path / "copy.db")
    assert tuned.export(path) == 24
    path.write_bytes(("# saved by hand\n\n" + path.read_text("utf-8")).replace("\n", "\r\n").encode(encoding))
    assert (copy.merge(path), copy.merge(path, tuned.path)) == (24, 0)
    assert list(copy.trials()) == list(tuned.trials()) and copy.plans() == tuned.plans()
    assert compiled(copy, tmp_path) == compiled(path, tmp_path) == compiled(tuned, tmp_path)


@pytest.mark.parametrize("indent", [None, 2])
def test_records_may_be_one_json_array(tuned, tmp_path, indent):
    records = [json.loads(line) for line in tuned.lines()]
    path = tmp_path / "records.json"
    path.write_text("// saved by a script\n" + json.dumps(records, indent=indent))
    copy = strop.Database(tmp_path / "copy.db")
    assert copy.merge(path) == 24
    assert list(copy.trials()) == list(strop.Database(path).trials()) == list(tuned.trials())
    assert copy.plans() == tuned.plans()
    with pytest.raises(strop.InputError, match="holds exported trials"):
        strop.tasks(path)

    del records[2]["device"]
    path.write_text(json.dumps(records, indent=indent))
    with pytest.raises(strop.InputError, match=r"records\.json, record 3: not a trial .* remove that record"):
        copy.merge(path)


def test_merging_joins_what_two_machines_learnt(tuned, tmp_path):
    other = strop.Database(tmp_path / "other.db")
    strop.tune(strop.task("matmul", (4, 8), (8, 16)), trials=3, db=other, **QUICK)
    assert tuned.merge(other) == 3 and len(tuned.tasks()) == 4


@pytest.mark.parametrize("name", ["best.db", "best.json"])
def test_best_is_small_and_compiles_the_same(tuned, tmp_path, name):
    assert 2 <= tuned.best(tmp_path / name) < 24
    assert compiled(tmp_path / name, tmp_path) == compiled(tuned, tmp_path)


@pytest.mark.parametrize("with_plan", [True, False])
def test_prune_keeps_what_compiling_uses(tuned, tmp_path, with_plan):
    if not with_plan:
        with sqlite3.connect(tuned.path) as connection:
            connection.execute("DELETE FROM plans")
    before = compiled(tuned, tmp_path)
    dropped = tuned.prune(keep=1)
    assert dropped > 0 and len(list(tuned.trials())) == 24 - dropped
    assert compiled(tuned, tmp_path) == before


@draws(12)
def test_noisy_timings_rank_alike_after_pruning(original, db, tmp_path, seed):
    """Dropping the trials that linked rounds together once let a slower schedule take the lead."""
    original.export(path := tmp_path / "noisy.jsonl")
    draw, lines = Random(seed), [json.loads(line) | {"plans": []} for line in path.read_text("utf-8").splitlines()]
    slowness = [draw.uniform(1, 2) for _ in range(6)]
    for line in lines:
        true, rounds = draw.uniform(1, 1.1), sorted(draw.sample(range(6), draw.choice((1, 1, 1, 3))))
        line["measurements"] = [
            {"seconds": true * slowness[at] * draw.uniform(1, 1.05), "timing": "warm", "at": at} for at in rounds
        ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    (noisy := strop.Database(db)).merge(path)

    def chosen():
        return [strop.explain(MODEL, name, db=noisy, threads=1).schedule for name in ("conv0", "conv1")]

    before = chosen()
    assert noisy.prune(keep=1) > 0 and chosen() == before and noisy.prune(keep=1) == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda line: json.dumps(line)[:50], "not valid JSON"),
        (lambda line: json.dumps(line | {"status": "fine"}), "not a trial.*status"),
        (lambda line: json.dumps(line | {"version": 9}), "format 9.*Upgrade"),
        (lambda line: json.dumps(line | {"variant": "0" * 16}), "id does not match"),
        (lambda line: json.dumps(line | {"measurements": [{"seconds": -1, "timing": "warm", "at": 1}]}), "positive"),
        (lambda line: json.dumps({"input": []}), "TVM log"),
    ],
)
def test_an_import_that_fails_changes_nothing(tuned, tmp_path, damage, message):
    good, bad, target = tmp_path / "good.jsonl", tmp_path / "bad.jsonl", strop.Database(tmp_path / "new.db")
    tuned.export(good)
    lines = good.read_text("utf-8").splitlines()
    bad.write_text("\n".join([*lines[:5], damage(json.loads(lines[5])), *lines[6:]]))
    with pytest.raises(strop.InputError, match=f"bad.jsonl, line 6.*{message}"):
        target.merge(good, bad)
    assert not target.path.exists()


def test_a_cut_off_export_gives_all_but_its_last_line(tuned, tmp_path):
    path = tmp_path / "cut.jsonl"
    tuned.export(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.warns(UserWarning, match="line 24: the last line is cut off"):
        assert strop.Database(tmp_path / "new.db").merge(path) == 23


def test_compiling_creates_no_database(db):
    with pytest.warns(UserWarning, match="no tuning records"):
        strop.compile(MODEL, db=db)
    assert not db.exists()


def test_files_that_are_not_ours_are_refused_and_left_alone(tuned, tmp_path):
    foreign, noise, lines = tmp_path / "foreign.db", tmp_path / "noise.db", tmp_path / "lines.jsonl"
    tuned.export(lines)
    for path, statement in ((foreign, "CREATE TABLE people (name)"), (tuned.path, "PRAGMA user_version = 99")):
        connection = sqlite3.connect(path)
        connection.execute(statement)
        connection.close()
    noise.write_bytes(bytes(range(256)) * 20)
    faults = {foreign: "another program's", noise: "not a Strop database", tuned.path: "Upgrade", lines: "db import"}
    for path, message in faults.items():
        before = path.read_bytes()
        with pytest.raises(strop.InputError, match=message):
            strop.tune(MODEL, trials=1, db=path)
        assert path.read_bytes() == before
    with pytest.raises(strop.InputError, match="is a folder"):
        strop.compile(MODEL, db=tmp_path)


def test_output_never_replaces_the_database(tuned):
    for write in (tuned.export, tuned.best):
        with pytest.raises(strop.InputError, match="also an input"):
            write(tuned.path)
    assert len(list(tuned.trials())) == 24


def test_output_never_replaces_other_records(tuned, tmp_path):
    other, backup = strop.Database(tmp_path / "team.db"), tmp_path / "backup.jsonl"
    other.merge(tuned)
    for write in (tuned.export, tuned.best):
        with pytest.raises(strop.InputError, match="Choose another output"):
            write(other.path)
    assert len(list(other.trials())) == 24

    tuned.export(backup)
    with pytest.raises(strop.InputError, match="does not exist"):
        strop.Database(tmp_path / "mistyped.db").export(backup)
    assert len(backup.read_text("utf-8").splitlines()) == 24
    assert tuned.best(tmp_path / "best.db") == tuned.best(tmp_path / "best.db")
