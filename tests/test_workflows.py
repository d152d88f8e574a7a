"""What actionlint cannot know of GitHub's workflows. `make lint-workflows` checks the rest."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("path", sorted(ROOT.glob(".github/workflows/*.yml")), ids=lambda path: path.name)
def test_a_workflow_is_confined_and_names_only_what_exists(path):
    text = re.sub(r"#.*", "", path.read_text("utf-8"))
    assert re.findall(r"permissions:\n(.*)\n\n", text) == ["  contents: read"]
    assert text.count("timeout-minutes:") == text.count("runs-on:")
    assert [name for name in re.findall(r"(?:tests|\.ci)/\S+", text) if not (ROOT / name).exists()] == []
    goals = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"))
    assert set(re.findall(r"run: make ([\w-]+)", text)) <= set(goals)
