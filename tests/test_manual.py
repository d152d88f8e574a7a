"""The manual's examples run, and its lists are the code's."""

import re
from pathlib import Path

import strop
from strop.codegen.back_ends import built_in_templates
from strop.frontends.onnx import refusals
from strop.graph import limits
from strop.graph.pipeline import KERNEL_PASSES, PASSES
from strop.templates.template import knob_fields

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_the_pages_on_extending_leave_nothing_out():
    pages = sorted((DOCS / "extending").glob("*.md"))
    text = "".join(page.read_text("utf-8") for page in pages)
    assert [name for name in strop.extend.__all__ if not re.search(rf"\b{name}[`(.]", text)] == []
    levels = {graph_pass.name: graph_pass.level for graph_pass in reversed(PASSES)} | KERNEL_PASSES
    assert [name for name, level in levels.items() if f"| `{name}` | {level} |" not in text] == []


def test_the_task_file_example(tmp_path):
    (tmp_path / "tasks.json").write_text(blocks("reference/formats.md", "json")[0])
    assert [task.tunable for task in strop.tasks(tmp_path / "tasks.json")] == [True] * 3


def test_every_knob_is_documented():
    for template in built_in_templates():
        page = (DOCS / "reference/templates" / f"{template.template}.md").read_text("utf-8")
        assert [knob.name for knob in knob_fields(template) if f"`{knob.name}`" not in page] == []


def test_the_stated_bounds_and_conformance_are_the_codes():
    page = (DOCS / "reference/models.md").read_text("utf-8")
    for bound in (limits.MOST_NODES, refusals.DEEPEST_NESTING, limits.HIGHEST_RANK):
        assert f"| {bound:,} |" in page
    assert f"to {refusals.NEWEST_OPSET}" in page
    assert f"{len((ROOT / 'tests/data/conformance.txt').read_text().split()):,} right" in page


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *DOCS.rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)
