"""No block of code in the README or the manual escapes being run."""

import ast
import re

from manual.pages import DOCS, ROOT

RUN = {"sh", "python", "c"}
NOT_RUN = {"", "text", "json", "toml", "bat"}  # sketches, output, data, and the commands of Windows's shell
PAGES = {"../README.md": ROOT / "README.md"} | {path.relative_to(DOCS).as_posix(): path for path in DOCS.rglob("*.md")}


def fences(path):
    """The language of each block on a page, and whether the block has a title."""
    opening = re.findall(r"^[ >]*```(\S*)(.*)", path.read_text("utf-8"), re.MULTILINE)[::2]
    return {(language, "title=" in rest) for language, rest in opening}


def named_with(call):
    """The strings in each test that makes this call. The paths of the pages that it reads are among them."""
    strings = set()
    for path in (ROOT / "tests").rglob("test_*.py"):
        source = path.read_text("utf-8")
        for function in ast.parse(source).body if "manual.pages" in source else ():
            nodes = list(ast.walk(function))
            if any(isinstance(node, ast.Call) and getattr(node.func, "id", None) == call for node in nodes):
                strings.update(node.value for node in nodes if isinstance(node, ast.Constant))
    return strings


def test_every_block_names_a_known_language():
    languages = {(name, language) for name, path in PAGES.items() for language, _ in fences(path)}
    assert sorted((name, language) for name, language in languages if language not in RUN | NOT_RUN) == []


def test_a_test_follows_every_page_with_commands_or_programs():
    runnable = {("sh", False), ("python", False)} | {(language, True) for language in RUN}
    pages = {name for name, path in PAGES.items() if fences(path) & runnable}
    assert sorted(pages - named_with("follow")) == [], "give each of these pages to `follow` in a test"


def test_a_test_takes_the_fragments_of_c_from_every_page():
    pages = {name for name, path in PAGES.items() if ("c", False) in fences(path)}
    assert sorted(pages - named_with("blocks")) == [], "compile what `blocks` returns for each of these pages"
