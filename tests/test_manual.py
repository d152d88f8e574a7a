"""The manual's examples run, and its lists are the code's."""

import re
from dataclasses import fields
from pathlib import Path

import strop
from strop.frontend.converters import CONVERTERS
from strop.schedules.space import TEMPLATES

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_the_python_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STROP_DB", str(tmp_path / "tuning.db"))
    names = {}
    exec("\n".join(blocks("python.md", "python")), names)
    assert names["y"].shape == (1, 10) and float(capsys.readouterr().out) > 0


def test_the_task_file_example(tmp_path):
    (tmp_path / "tasks.json").write_text(blocks("formats.md", "json")[0])
    assert [task.tunable for task in strop.tasks(tmp_path / "tasks.json")] == [True] * 3


def test_every_public_name_knob_and_operator_is_documented():
    page = (DOCS / "python.md").read_text("utf-8")
    assert [name for name in strop.__all__ if name not in page or not getattr(strop, name)] == []
    for template in TEMPLATES:
        page = (DOCS / "templates" / f"{template.template}.md").read_text("utf-8")
        assert [knob.name for knob in fields(template) if f"`{knob.name}`" not in page] == []
    listed = (DOCS / "models.md").read_text("utf-8").partition("## Operators")[2].partition("\n## ")[0]
    assert set(CONVERTERS) <= set(re.findall(r"\w+", listed))


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *DOCS.rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)
