"""The site that `make docs` builds: what it refuses, and how it behaves in a real browser."""

import os
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from manual.pages import ROOT

pytestmark = pytest.mark.system


def build(root, site):
    pytest.importorskip("mkdocs", reason="MkDocs is not installed: run make env")
    return subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--site-dir", site],
        cwd=root,
        env=os.environ | {"NO_MKDOCS_2_WARNING": "1"},
        capture_output=True,
        text=True,
    )


def test_a_broken_link_or_anchor_and_an_unlisted_page_fail_the_build(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "scripts").mkdir()
    for name in ("mkdocs.yml", "scripts/site_hooks.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    pages = {
        "docs/README.md": "# Index\n\n## Pages\n\n[One](one.md)",
        "docs/one.md": "# One\n\n[a](gone.md) [b](README.md#nowhere) [c](../lost.py) [d](../README.md) `x[e](code.md)`",
        "docs/unlisted.md": "# Unlisted",
        "README.md": "# Front\n\n[f](docs/one.md#one) [g](docs/one.md#two) [h](scripts)",
    }
    for name, text in pages.items():
        (tmp_path / name).write_text(text)

    built = build(tmp_path, tmp_path / "site")
    assert built.returncode == 1 and "Aborted with 5 warnings" in built.stdout + built.stderr, built.stderr
    assert [x for x in ("gone.md", "#nowhere", "lost.py", "#two", "unlisted.md") if x not in built.stderr] == []


@pytest.fixture
def address(tmp_path):
    """Builds the manual, and serves it on loopback."""
    built = build(ROOT, tmp_path)
    assert built.returncode == 0, built.stderr
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_reader_opens_an_example_and_searches(browser, address):
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page.set_default_timeout(120_000)  # the browser indexes the whole manual
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("response", lambda response: response.ok or faults.append(response.url))

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    page.context.route(lambda url: not url.startswith(address), refuse)

    page.goto(address + "extending/index.html")
    page.locator('article a[href$="custom_pass.py.html"]').first.click()
    page.wait_for_url("**/custom_pass.py.html")
    example = (ROOT / "examples/custom_pass.py").read_text("utf-8")
    assert page.inner_text("article pre code").strip() == example.strip()

    page.get_by_role("textbox", name="Search").press_sequentially("save_library")
    page.locator('.md-search-result a[href*="python.html"][href$="#stropsave_library"]').click()
    page.wait_for_url("**/reference/python.html*")
    assert "Write a compiled model as a C library" in page.inner_text("article")

    page.close()
    assert faults == []
