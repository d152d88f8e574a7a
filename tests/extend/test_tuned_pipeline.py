"""Compiling with another pipeline than tuning used gives a warning."""

import json
import warnings

import pytest
from networks import QUICK

import strop
from strop.graph.pipeline import ResolvedPipeline


@pytest.mark.parametrize(
    ("pipeline", "flags"),
    [
        (strop.Pipeline(dump="graphs"), ()),
        (strop.Pipeline(1, passes="fuse"), ("--opt-level 1", "--pass fuse")),
        (strop.Pipeline(disabled="fold_batch_norm"), ("--disable-pass fold_batch_norm",)),
        (strop.Pipeline(layouts={"*": "planar", "a b": "blocked"}), ("--layout planar", "--layout 'a b=blocked'")),
    ],
)
def test_a_pipeline_as_flags(pipeline, flags):
    assert ResolvedPipeline.of(pipeline).flags == flags


def warned(model, db, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        strop.compile(model, db=db, **{"threads": 1} | options)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.system
def test_a_pass_that_tuning_used_is_missed(example, db, tmp_path):
    script = example("custom_pass")
    model, mine = script.make_model(), strop.Pipeline(passes=[script.fold_output_scale])
    strop.tune(model, pipeline=mine, trials=2, db=db, **QUICK)
    missed = "tuned with --pass fold_output_scale, but is now read with the default pipeline"
    assert missed in warned(model, db)
    assert "now read with --opt-level 0" in warned(model, db, opt_level=0)
    assert warned(model, db, pipeline=mine) == warned(model, db, threads=2) == warned("zoo:tiny", db) == ""
    same_kernels = strop.Pipeline(passes=[script.fold_output_scale], disabled="recognise_gelu")
    assert warned(model, db, pipeline=same_kernels) == ""

    strop.Database(db).best(best := tmp_path / "best.jsonl")
    assert missed in warned(model, best)
    lines = [json.loads(line) for line in best.read_text().splitlines()]
    for plan in (plan for line in lines for plan in line.get("plans", ())):
        del plan["structure"], plan["pipeline"]  # as an earlier release wrote it
    best.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert warned(model, best) == ""
    assert "checked" in strop.explain(model, "y", pipeline=mine, db=best, threads=1).basis

    strop.tune(model, trials=2, db=db, **QUICK)
    assert warned(model, db) == warned(model, db, pipeline=mine) == ""
