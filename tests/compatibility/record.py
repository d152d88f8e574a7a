"""Record what a release promises, for the tests beside this file to hold later versions to.

    PYTHONPATH=tests python tests/compatibility/record.py

It records whichever Strop is imported, in `tests/data/releases/VERSION`, and needs an x86-64 Linux machine with AVX2.
Run it once, at the release, and never change what it wrote. Then add to `programs/` there a program for each new part
of the interface.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

from compatibility import observations
from compatibility.python_surface import promised, python_surface

import strop

TUNING = {"target": "avx2", "threads": 1, "repeat": 1, "min_repeat_ms": 0.1}
# A name that gives the caches makes `records_of=` build the same code on every machine.
PROCESSOR = f"{observations.RECORDED_DEVICE}, L1 32K, L2 1024K, L3 32768K"


def write_json(path, entries):
    """One entry a line, so that the file is small and can be searched."""
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def tuned_lines(name, model):
    """Tune a model, and return its exported records, with a plan that uses what `name` says.

    Which schedule wins is up to the machine, so the plan is edited to name the wanted ones among the verified trials.
    """
    db = strop.Database(f"{name}.db")
    strop.tune(model, trials=12, db=db, **TUNING)
    (plan,) = {json.dumps(plan) for line in db.lines() for plan in json.loads(line).get("plans", [])}
    plan = json.loads(plan)

    pipeline = strop.Pipeline(layouts="blocked") if name == "blocked" else None
    if name == "strips":
        strop.tune(model, trials=3, db=db, only="*:strips", **TUNING)
    else:
        strop.tune(model, trials=12, db=db, pipeline=pipeline, **TUNING)
    variants = {variant.id for task in strop.tasks(model, pipeline=pipeline) for variant in task.variants}

    lines = [json.loads(line) for line in db.lines()]
    plan.update(kernels={}, layouts={"0": "blocked", "1": "blocked"} if pipeline else {}, error_limit=1.0)
    for line in sorted(lines, key=lambda line: line["schedule"]["template"] == name):
        is_used = line["variant"] in variants or line["schedule"]["template"] == "strips"
        if is_used and line["status"] == "ok":
            plan["kernels"][line["variant"]] = [line["schedule"], line["code"]]
    plan["at"] = 1 + max(measurement["at"] for line in lines for measurement in line["measurements"])
    plan["device"]["processor"] = PROCESSOR
    for line in lines:
        line["device"]["processor"] = PROCESSOR
        line["plans"] = []
    next(line for line in lines if line["variant"] in plan["kernels"])["plans"] = [plan]
    return lines


def record_tuning(release):
    models = observations.planned_models()
    lines = [line for name, model in models.items() for line in tuned_lines(name, model)]
    Path("edited.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    db = strop.Database("tuning.db")
    db.merge("edited.jsonl")
    db.export(release / "records.jsonl")
    with contextlib.closing(sqlite3.connect("tuning.db")) as connection:
        connection.execute("VACUUM")
    shutil.copy("tuning.db", release)

    plans = {name: observations.compiled_kernels(model, "tuning.db", Path()) for name, model in models.items()}
    for name, kernels in plans.items():
        assert all(basis == "checked" for _, _, basis in kernels.values()), kernels
        assert name == "blocked" or any(schedule.startswith(name) for _, schedule, _ in kernels.values()), kernels
    write_json(release / "plans.json", plans)

    blocked = strop.tasks(models["blocked"], pipeline=strop.Pipeline(layouts="blocked"))
    strop.tasks([*models.values(), blocked, "zoo:tiny"]).save(release / "tasks.json")
    stored = strop.tasks(release / "tasks.json")
    write_json(release / "task_file_ids.json", {task.id: sorted(x.id for x in task.variants) for task in stored})


def record_compiled(release):
    for target in ("sse4-linux", "neon-linux"):
        strop.compile(observations.shipped_model()[0], target=target, threads=2).save(release / f"{target}.strop")
    shutil.copy(strop.save_library(strop.compile("zoo:tiny", target="sse4", threads=2), "libmodel.a"), release)


def record(release):
    (release / "examples").mkdir(parents=True, exist_ok=True)
    examples = Path(strop.__file__).parents[2] / "examples"
    for path in [*examples.glob("*.py"), *examples.glob("c/*.c")]:
        shutil.copy(path, release / "examples")
    write_json(release / "python.json", promised(python_surface()))
    write_json(release / "flags.json", observations.flags())
    record_tuning(release)
    record_compiled(release)
    models = [f"zoo:{name}" for name in observations.ZOO]
    models += sorted(path.parent.name for path in observations.CASES.glob("*/model.onnx"))
    write_json(release / "ids.json", {name: observations.ids(name) for name in models})
    outputs = {command: observations.command_json(*command.split()) for command in observations.JSON_COMMANDS}
    write_json(release / "json_keys.json", {command: observations.json_keys(x) for command, x in outputs.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(STROP_DB=f"{folder}/unused.db", STROP_CACHE="off", ORT_DISABLE_TELEMETRY="1")
        record(observations.RELEASES / strop.__version__)
