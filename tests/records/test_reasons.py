"""The reason that `compile` gives when a task has trials and none of them serves."""

import re

import msgspec
import pytest
from networks import convolutions

import strop
from strop.codegen.space import Space, default_schedule
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.records import Measurement, RecordStore, Trial
from strop.templates.cpu.winograd import Winograd


@pytest.mark.parametrize(
    ("changes", "status", "reason"),
    [
        ({}, "ok", "too inexact"),
        ({"template": "from_a_plugin"}, "ok", "need a plugin"),
        ({"knobs": {"size": "large"}}, "ok", "are damaged"),
        ({}, "crashed", "all trials failed"),
    ],
)
def test_trials_that_cannot_be_used(tmp_path, changes, status, reason):
    model, options, db = convolutions((16, 3)), Options.of(threads=1), tmp_path / "tuning.db"
    workload = next(w for w in options.workloads(prepare(model, options).graph) if Winograd.applies(w.variant))
    variant, schedule = workload.variant, next(s for s in Space(workload).algorithms if not s.is_exact)
    stored, timed = schedule.to_json() | changes, (Measurement(1e-3, "warm", 1),)
    with RecordStore(db, writable=True) as store:
        store.add_variant(variant)
        store.add_trial(Trial(variant.task.id, variant.id, options.device, stored, status, "", "", 1, 0, 0, "", timed))
    with pytest.raises(strop.NotTunedError, match=reason):
        strop.compile(model, db=db, threads=1, exact=True, strict=True)


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        ([{"threads": 8}], "another thread count (8, not 1):"),
        ([{"target": "neon"}], "another target (neon, not sse2):"),
        ([{"processor": "Big"}], "another processor ('Big', not {here!r}):"),
        ([{"target": "neon", "threads": 2}], "another target (neon, not sse2) and thread count (2, not 1):"),
        ([{"threads": 8}, {"processor": "Big", "threads": 2}], "another thread count (8, not 1):"),
    ],
)
def test_trials_of_another_device_say_how_it_differs(db, others, reason):
    model, options = convolutions((16, 3)), Options.of(target="sse2", threads=1)
    with RecordStore(db, writable=True) as store:
        for workload in options.workloads(prepare(model, options).graph):
            variant, schedule = workload.variant, default_schedule(workload).to_json()
            store.add_variant(variant)
            for changes in others:
                device = msgspec.structs.replace(options.device, **changes)
                store.add_trial(Trial(variant.task.id, variant.id, device, schedule, "crashed", "", "", 1))
    reason = reason.format(here=options.device.processor)
    with pytest.raises(strop.NotTunedError, match=re.escape(reason)):
        strop.compile(model, db=db, target="sse2", threads=1, strict=True)
    assert strop.explain(model, "conv0", db=db, target="sse2", threads=1).basis.endswith(reason.removesuffix(":"))
