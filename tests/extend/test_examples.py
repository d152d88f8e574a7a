"""Every script in examples/ runs, and does what it shows."""

import runpy
import sys

import numpy as np
import pytest
from networks import QUICK

import strop

pytestmark = pytest.mark.system

SAYS = {
    "custom_operator": (2, "auto "),
    "operator_in_model": (4, "similarity: "),
    "custom_pass": (1, "without: row-major + div\nwith: row-major\n"),
    "custom_strategy": (4, "4 trials: "),
    "knob_values": (3, "'unroll': 8|'unroll': 16"),
}


@pytest.mark.parametrize("name", SAYS)
def test_an_example(name, example, capsys):
    example(name).main(SAYS[name][0])
    said = capsys.readouterr().out
    assert any(words in said for words in SAYS[name][1].split("|")), said


def test_none_is_left_out(examples):
    assert {path.stem for path in examples.glob("*.py")} == {*SAYS, "custom_template", "generate"}


def test_a_template_in_the_main_script_reaches_the_workers(examples, example, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["custom_template.py", "6"])
    runpy.run_path(str(examples / "custom_template.py"), run_name="__main__")
    assert "outer_products" in {trial.schedule["template"] for trial in strop.Database().trials()}
    assert {trial.status for trial in strop.Database().trials()} == {"ok"}


def test_an_operator_follows_the_layout_of_its_producer(example, db):
    script = example("operator_in_model")
    model, x = script.make_model(), np.random.default_rng(1).standard_normal((1, 16, 20, 20), np.float32)
    (features,) = strop.compile(model, outputs="features", plugins=script.self_similarity).run(None, {"x": x})
    padded = np.pad(features, [(0, 0), (0, 0), (1, 1), (1, 1)])
    shifted = [padded[..., row : row + 20, column : column + 20] for row in range(3) for column in range(3)]
    expected = np.maximum(np.stack([(features * other).sum(axis=1) for other in shifted], axis=1), 0)

    strides = {}
    for layout in ("channels_last", "planar"):
        options = {"plugins": script.self_similarity, "pipeline": strop.Pipeline(layouts={"features": layout})}
        (task,) = strop.tasks(model, ops="custom", **options)
        (variant,) = task.variants
        assert variant.description.endswith("+ relu") and variant.kernels[0].nodes == ("similarity", "y")
        strides[layout] = variant.description.split()[0]
        strop.tune(model, trials=4, **options, **QUICK)
        assert any(trial.variant == variant.id and trial.status == "ok" for trial in strop.Database().trials(task.id))
        (y,) = strop.compile(model, strict=True, threads=1, **options).run(None, {"x": x})
        np.testing.assert_allclose(y, expected, atol=2e-4 * expected.max())
    assert strides["channels_last"] == "channels-last" != strides["planar"]
