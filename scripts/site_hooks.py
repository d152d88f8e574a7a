"""MkDocs hooks that build the site from pages that were written to be read in the repository.

The navigation comes from docs/README.md. A file outside docs/ that a page links to, such as an example, gets a page of
its own under `repository/`. Here a path is from the repository's root, with forward slashes.
"""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

INDEX = "README.md"
OUTSIDE = "repository/"
PICTURES = (".png", ".svg")
LANGUAGES = {".c": "c", ".h": "c", ".json": "json", ".py": "python", ".sh": "sh", ".toml": "toml", ".yml": "yaml"}

# Code comes first, so that `table[i](x)` in code is not taken for a link.
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?P<path>[^)#:\s]+)(?P<anchor>#[^)]*)?\)", re.DOTALL)


def _links(markdown: str, page: str) -> list[str]:
    """Return the path of each file that a page links to."""
    return [_resolved(match["path"], page) for match in _CODE_OR_LINK.finditer(markdown) if match["path"]]


def _resolved(link: str, page: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _relinked(markdown: str, page: str, new_link: Callable[[str], str]) -> str:
    def replace(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        return f"]({new_link(_resolved(match['path'], page))}{match['anchor'] or ''})"

    return _CODE_OR_LINK.sub(replace, markdown)


def _on_site(path: str) -> str:
    """Return where a file is among the site's sources: examples/a.py is at repository/examples/a.py.md."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    if path.endswith((".md", *PICTURES)):
        return OUTSIDE + path
    return f"{OUTSIDE}{path}.md"


def _in_repository(source: str) -> str:
    """Return a path from which the links of one of the site's sources are resolved."""
    return source.removeprefix(OUTSIDE) if source.startswith(OUTSIDE) else f"docs/{source}"


def _root(config: MkDocsConfig) -> Path:
    return Path(config.docs_dir).parent


def _title(page: Path) -> str:
    return page.read_text("utf-8").partition("\n")[0].removeprefix("# ")


def _entries(markdown: str, page: str, folder: str, root: Path, listed: set[str]) -> list[Any]:
    """Return an entry for each page below `folder` that `markdown` links to, and that is not yet `listed`.

    The README of a folder becomes a section, with the pages of that folder that it links to.
    """
    entries: list[Any] = []
    for path in _links(markdown, page):
        if path in listed or not (path.startswith(f"{folder}/") and path.endswith(".md") and (root / path).is_file()):
            continue
        listed.add(path)
        if posixpath.basename(path) == INDEX:
            below = _entries((root / path).read_text("utf-8"), path, posixpath.dirname(path), root, listed)
            entries.append({_title(root / path): [{"Overview": _on_site(path)}, *below]})
        else:
            entries.append(_on_site(path))
    return entries


def _sections(markdown: str, level: int, root: Path, listed: set[str]) -> list[Any]:
    """Return the entries for a part of the index, with a section for each heading of this level."""
    opening, *parts = re.split(rf"^{'#' * level} ", markdown, flags=re.MULTILINE)
    sections = []
    for part in parts:
        entries = _sections(part, level + 1, root, listed)
        if entries:
            sections.append({part.partition("\n")[0]: entries})
    # The opening is read last, so that a page that it mentions stays in its own section.
    return _entries(opening, f"docs/{INDEX}", "docs", root, listed) + sections


def on_config(config: MkDocsConfig) -> None:
    """Build the navigation from the headings and links of docs/README.md."""
    root = _root(config)
    index = f"docs/{INDEX}"
    config.nav = [INDEX, *_sections((root / index).read_text("utf-8"), 2, root, {index})]


def _content(root: Path, path: str) -> str | bytes:
    """Return what the site shows for a file or a folder outside docs/."""
    file = root / path
    if file.is_dir():
        names = sorted(child.name for child in file.iterdir() if child.name[0].isalnum())
        return f"# {path}\n\n" + "".join(f"- [`{name}`]({file.name}/{name})\n" for name in names)
    if file.suffix in PICTURES:
        return file.read_bytes()
    if file.suffix == ".md":
        return file.read_text("utf-8")
    return f"# {path}\n\n``````{LANGUAGES.get(file.suffix, 'text')}\n{file.read_text('utf-8')}\n``````\n"


def _has_links(root: Path, path: str) -> bool:
    return path.endswith(".md") or (root / path).is_dir()


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add what the pages link to outside docs/. A file that does not exist is left for MkDocs to report."""
    root = _root(config)
    unread = [(_in_repository(page.src_uri), page.content_string) for page in files.documentation_pages()]
    while unread:
        page, markdown = unread.pop()
        for path in _links(markdown, page):
            is_outside = not path.startswith(("docs/", "..", "/")) and (root / path).exists()
            if not is_outside or files.get_file_from_path(_on_site(path)):
                continue
            content = _content(root, path)
            files.append(File.generated(config, _on_site(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV))
            if isinstance(content, str) and _has_links(root, path):
                unread.append((path, content))


def _with_plain_bars(markdown: str) -> str:
    """GitHub needs a backslash before a bar in a table's code. MkDocs would show that backslash."""
    return _CODE_OR_LINK.sub(lambda x: x[0] if x[0].startswith("```") else x[0].replace(r"\|", "|"), markdown)


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    markdown = _with_plain_bars(markdown)
    source = page.file.src_uri
    folder = posixpath.dirname(source) or "."
    return _relinked(markdown, _in_repository(source), lambda path: posixpath.relpath(_on_site(path), folder))
