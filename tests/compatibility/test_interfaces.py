"""Programs and scripts that were written for a release run unchanged. `record.py` wrote what they are held to."""

import runpy
import shutil
import sys

import numpy as np
import pytest
from c_programs import build, execute
from compatibility import observations
from compatibility.observations import RELEASES, recorded
from compatibility.python_surface import breaks, parameters_of, python_surface

import strop


def test_every_python_name_and_parameter_remains(release):
    assert breaks(recorded(release, "python.json"), python_surface()) == []


@pytest.mark.parametrize(
    ("changed", "complaints"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: None, []),
        (lambda a, new=0, b=1, *, c=2: None, ["f: b is no longer parameter number 1"]),
        (lambda a, b=1: None, ["f: the parameter c is gone"]),
        (lambda a, b, *, c=3: None, ["f: b has lost its default", "f: the default of c was 2 and is 3"]),
        (lambda a, b=1, *, c=2, new: None, ["f: the new parameter new has no default"]),
        (0, ["f can no longer be called"]),
    ],
)
def test_additions_are_told_from_breaks(changed, complaints):
    released = {"f": parameters_of(lambda a, b=1, *, c=2: None)}
    assert breaks(released, {"f": parameters_of(changed)}) == complaints


def scripts(folder):
    return [pytest.param(path, id=f"{path.parents[1].name}-{path.stem}") for path in sorted(RELEASES.glob(folder))]


@pytest.mark.filterwarnings("ignore:.*was not tried")
@pytest.mark.usefixtures("empty_folder")
@pytest.mark.parametrize("path", scripts("*/programs/*.py"))
def test_a_program_passes_its_own_checks(path):
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.system
@pytest.mark.usefixtures("empty_folder")
@pytest.mark.parametrize("path", scripts("*/examples/*.py"))
def test_a_released_example_runs(path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [path.name, "4"])
    runpy.run_path(str(path), run_name="__main__")
    assert {trial.status for trial in strop.Database().trials()} == {"ok"}


def test_every_command_and_flag_remains(release):
    old, new = recorded(release, "flags.json"), observations.flags()
    for name, manner in old.items():
        relaxed = manner.removeprefix("required ")
        assert new.get(name) in (manner, relaxed, f"{manner}s", f"{relaxed}s"), name
    old_commands = {name for name, manner in old.items() if manner == "command"}
    required = {name for name, manner in new.items() if manner.startswith("required")} - set(old)
    assert not {name for name in required if name.rpartition(" ")[0] in old_commands}


@pytest.mark.system
def test_every_key_of_the_json_remains(release):
    for command, old in recorded(release, "json_keys.json").items():
        new = observations.json_keys(observations.command_json(*command.split()))
        objects = {path.rpartition(".")[0] for path in new}  # a list may be empty in this run, and an object null
        for path, kind in old.items():
            if path.rpartition(".")[0] in objects:
                assert path in new, f"`strop {command}` has lost {path}"
                assert new[path] == kind or "null" in (new[path], kind), f"`strop {command}` has changed {path}"


def test_the_c_header_declares_all_that_it_did_in_the_same_order(release):
    header = strop.save_library(strop.compile("zoo:tiny", target="sse4", threads=2), "libmodel.a")
    with open(header) as file:
        remaining = iter(observations.declarations(file.read()))
    for declaration in observations.declarations((release / "model.h").read_text()):
        assert declaration in remaining


@pytest.mark.system
def test_a_c_program_with_the_released_header_runs_a_new_library(release, tmp_path):
    model = strop.compile("zoo:tiny", threads=2)
    strop.save_library(model, "libmodel.a")
    shutil.copy(release / "model.h", tmp_path)
    build(tmp_path, release / "examples" / "run_model.c", "libmodel.a")
    x = np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
    x.tofile("x.raw")
    execute(tmp_path, "./program", 2, 1, "x.raw", "y.raw")
    np.testing.assert_array_equal(np.fromfile("y.raw", np.float32), model.run(None, {"x": x})[0].ravel())
