"""Plugin files and entry points; templates, strategies and knobs."""

import json
import re
import sys
from dataclasses import make_dataclass
from itertools import repeat

import numpy as np
import pytest
from networks import QUICK, cli, saved
from typer.testing import CliRunner

import strop
from strop import extend
from strop.api.extensions.plugins import Parts
from strop.cli import app
from strop.tuning.strategies.tuners import strategy_maker

TASK = strop.task("matmul", (8, 16), (16, 24))


@pytest.mark.system
def test_editing_a_plugin_invalidates_only_its_own_records(example, examples, tmp_path):
    model, plugin = example("operator_in_model").make_model(), tmp_path / "plugin.py"
    plugin.write_text(source := (examples / "operator_in_model.py").read_text())
    options = {"plugins": plugin, "opt_level": 2, "threads": 1}
    strop.tune(model, trials=3, tuner="random", **options | QUICK)
    plugin.write_text(source.replace("neighbour", "other"))
    strop.compile(model, strict=True, **options)
    plugin.write_text(source.replace("(neighbour, 0)", "(neighbour, 1)"))
    with pytest.raises(strop.NotTunedError, match=r"^1 kernel.*\n  there are no trials: similarity "):
        strop.compile(model, strict=True, **options)


@pytest.mark.system
def test_editing_a_template_invalidates_its_trials(example, examples, tmp_path):
    model, plugin = example("custom_pass").make_model(), tmp_path / "plugin.py"
    plugin.write_text(source := (examples / "custom_template.py").read_text())

    class OnlyMine(extend.Strategy):
        def candidates(self):
            return (schedule for schedule in self.space if schedule.template == "outer_products")

    def tune():
        return strop.tune(model, plugins=plugin, tuner=OnlyMine, trials=12, **QUICK).trials

    assert tune() >= 8 and {trial.status for trial in strop.Database().trials()} == {"ok"}
    plugin.write_text(
        source.replace("k.loop(depth)", "k.loop(depth + 1, start=1)")
        .replace("(step, c", "(step - 1, c")
        .replace("(row, step)", "(row, step - 1)")
    )
    assert tune() == 8


def test_each_file_imports_the_modules_beside_it_as_they_are_now(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def scaled(folder, factor):
        folder.mkdir(exist_ok=True)
        (folder / "factors.py").write_text(f"FACTOR = {factor}")
        (folder / "plugin.py").write_text(
            "import factors\nfrom strop import extend\n"
            "scale = extend.operator(lambda x: extend.compute(x.shape, lambda i: x[i] * factors.FACTOR))"
        )
        return Parts.of(folder / "plugin.py").operators[0](np.float32([1]))[0]

    assert [scaled(tmp_path / folder, factor) for folder, factor in (("a", 2), ("b", 3), ("b", 40))] == [2, 3, 40]


@pytest.mark.system
def test_a_module_beside_a_plugin_reaches_the_workers(examples, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "depths.py").write_text("def steps(k, depth): return k.loop(depth)")
    source = (examples / "custom_template.py").read_text().replace("k.loop(depth)", "depths.steps(k, depth)")
    (plugin := tmp_path / "plugin.py").write_text("import depths\n" + source)

    class OnlyMine(extend.Strategy):
        def candidates(self):
            return (schedule for schedule in self.space if schedule.template == "outer_products")

    strop.tune(TASK, plugins=plugin, tuner=OnlyMine, trials=3, **QUICK)
    assert {t.status for t in strop.Database().trials() if t.schedule["template"] == "outer_products"} == {"ok"}


@pytest.mark.system
def test_the_command_line_loads_files_and_entry_points(example, examples, tmp_path, monkeypatch):
    model = saved(example("operator_in_model").make_model(), tmp_path / "model.onnx")
    (info := tmp_path / "similarity-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: similarity\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[strop.plugins]\nsimilarity = operator_in_model\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{examples}")
    flags = ["--plugin", examples / "custom_pass.py", "--pass", "fold_output_scale", "--disable-pass", "fuse"]
    flags += ["--layout", "features=planar", "--dump", tmp_path / "dump"]
    said = cli("tasks", model, "--ops", "custom", *flags).stdout
    assert "self_similarity 1x32x20x20 " in said and not re.search("relu|channels-last|terms", said)
    assert len(list((tmp_path / "dump").glob("??-fold_output_scale.txt"))) == 1
    flags += [
        "--plugin",
        examples / "custom_strategy.py",
        "--threads",
        1,
        "--plugin",
        examples / "operator_in_model.py",
    ]

    def cli_json(*args):
        return json.loads(CliRunner().invoke(app, [*map(str, args), "--json"], catch_exceptions=False).stdout)

    assert cli_json("tune", model, "--tuner", "climb", "--space", "wide", "--trials", 3, *flags)["trials"] == 3
    assert cli_json("compile", model, "--strict", "-o", tmp_path / "model.strop", *flags)["tuned"] >= 2
    assert len(cli_json("profile", model, "--time", "10ms", *flags)["kernels"]) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot be read"),
        ("x = 1", "defines no operator"),
        ("def (", r"plugin.py failed: SyntaxError.*line 1"),
        ("\nimport nowhere", r"plugin.py, line 2: ModuleNotFoundError"),
        ("raise SystemExit", "SystemExit"),
        ("from strop.extend import *\na, b = (operator(op_type='A')(len) for _ in 'ab')", "both bound to A"),
        ("from strop.extend import *\nclass Grid(Strategy): candidates = list", "two strategies are called 'grid'"),
        ("from strop.extend import *\nclass T(Template): template = 't'", "lacks applies and emit"),
        ("from strop.extend import *\nclass T(Template): pass", "needs a name"),
    ],
)
def test_a_bad_file_is_refused(source, message, tmp_path):
    if source:
        (tmp_path / "plugin.py").write_text(source)
    with pytest.raises(strop.PluginError, match=message):
        strop.tasks(TASK, plugins=tmp_path / "plugin.py")


@pytest.mark.parametrize(
    ("name", "kind", "choices", "message"),
    [
        ("direct", int, [1], "two templates are called 'direct'"),
        ("mine", list[int], [[1]], "records cannot hold"),
        ("mine", object, [(1, 2)], "records cannot hold"),
        ("mine", int, [0.5], "not a value for the knob 'size'"),
        ("mine", int, [], "no choices"),
    ],
)
def test_a_bad_template_is_refused(name, kind, choices, message):
    knobs, rest = [("size", kind, extend.knob(choices, ""))], {"template": name, "applies": bool, "emit": print}
    template = make_dataclass("Mine", knobs, bases=(extend.Template,), namespace=rest, frozen=True)
    with pytest.raises(strop.PluginError, match=message):
        strop.tasks(TASK, plugins=template)


def test_a_faulty_strategy_is_named():
    space = extend.Space(extend.Workload(TASK._entries[0].variant, strop.targets.resolve_target(None)))
    first = next(iter(space))

    def propose(candidates):
        strategy = type("Odd", (extend.Strategy,), {"candidates": candidates})
        return strategy_maker(strategy, 0, None)(space).propose(2)

    assert propose(lambda _: repeat(first)) == [first]
    for rubbish in ("fast", type(first)(**first.knobs | {"unroll": 0})):
        with pytest.raises(strop.PluginError, match=r"'Odd' .* not in the space"):
            propose(lambda _: [rubbish])
    with pytest.raises(strop.PluginError, match=r"'Odd' failed at .*test_plugins.py, line \d+: KeyError"):
        propose(lambda self: self.seconds[first])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": "huge"}, "default or wide"),
        ({"tuner": dict}, "not a tuner"),
        ({"plugins": [len]}, "not a plugin"),
        ({"knobs": {"unroll": [1]}}, "sets no knobs"),
        ({"knobs": extend.Knobs("matmull")}, "Did you mean 'matmul'"),
        ({"knobs": extend.Knobs("matmul", set={"unrol": [1]})}, "Did you mean 'unroll'"),
        ({"knobs": extend.Knobs("matmul", set={"unroll": []})}, "at least one"),
        ({"knobs": extend.Knobs("matmul", add={"unroll": [1.5]})}, "not a value"),
        ({"knobs": extend.Knobs("matmul", add={"tile": [(0, 2)]})}, "from 1 up"),
        ({"knobs": extend.Knobs("direct", set={"border": ["wrap"]})}, "not a value"),
    ],
)
def test_bad_options_are_refused_before_any_trial(options, message, db):
    with pytest.raises(strop.InputError, match=message):
        strop.tune(TASK, trials=1, db=db, **options)
    assert not db.exists()
