"""Turn help texts and docstrings into Markdown.

They are plain text, so that they read well in a terminal. Blank lines separate their blocks, which are of four kinds:

- a paragraph;
- `Example:` and indented code, which the tests run;
- any other indented text, which is shown as it is;
- entries of the form `name: meaning`, whose further lines are indented.
"""

import posixpath
import re
import textwrap
from dataclasses import dataclass, field

WIDTH = 120
_ENTRY = re.compile(r"^([a-z_0-9]+(?:, [a-z_0-9]+)*): (.*(?:\n +.*)*)", re.MULTILINE)
_FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
_PAGE = re.compile(r"docs/([\w/-]+\.md)")


def paragraph(text: str, first: str = "", later: str = "") -> str:
    """Wrap a text. Its lines start with `first` and then with `later`."""
    lines = textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False, break_long_words=False
    )
    return "\n".join(lines) + "\n"


def code_block(language: str, code: str) -> str:
    return f"```{language}\n{code.rstrip()}\n```\n"


def inline(text: str) -> str:
    """Return a text on one line, with flags set as code, and with a link for each path such as docs/tutorial.md."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(part if part.startswith("`") else _prose(part) for part in parts)


def _prose(text: str) -> str:
    text = re.sub(r"[*<]", lambda match: f"&#{ord(match[0])};", text)
    text = _FLAG.sub(r"`\g<0>`", text)
    return _PAGE.sub(lambda match: f"[{match[0]}]({posixpath.relpath(match[1], 'reference')})", text)


def item(label: str, meaning: str) -> str:
    """Return one item of a list. `label` is Markdown already."""
    return paragraph(f"{label}: {inline(meaning)}" if meaning else label, "- ", "  ")


@dataclass
class Docstring:
    blocks: list[str] = field(default_factory=list)  # as Markdown
    described: set[str] = field(default_factory=set)  # the names that have an entry


def convert(text: str, language: str) -> Docstring:
    """Convert a text whose common indentation has been removed. Its examples are in `language`."""
    result = Docstring()
    for block in re.split(r"\n\n+(?=\S)", text.replace("\b\n", "").strip()):
        if block.startswith("Example:\n"):
            result.blocks.append(code_block(language, textwrap.dedent(block.removeprefix("Example:\n"))))
        elif _ENTRY.match(block):
            items = []
            for names, meaning in _ENTRY.findall(block):
                result.described.update(names.split(", "))
                items.append(item(", ".join(f"`{name}`" for name in names.split(", ")), meaning))
            result.blocks.append("".join(items))
        elif block:
            prose, _, indented = block.partition("\n\n")
            result.blocks.append(paragraph(inline(prose)))
            if indented:
                result.blocks.append(code_block("text", textwrap.dedent(indented)))
    return result
