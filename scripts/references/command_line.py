"""The page on the command line, from the commands' own definitions and help texts."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import typer

from references.text import code_block, convert, inline, paragraph
from strop.cli import app

STROP = typer.main.get_command(app)
_COMMON_FROM = 4  # an option that this many commands share is described once for all of them

HEAD = """\
# The command line

<!-- `make references` writes this page from the help texts in src/strop/cli. Edit those, not this file. -->

This page describes each command and option of `strop`. [The environment](environment.md) lists the variables that
they read.
"""


def commands(group: Any = STROP, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each command with its full name, such as "db list"."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _is_option(parameter: Any) -> bool:
    return bool(parameter.opts[0].startswith("-"))


def _argument(parameter: Any) -> str:
    return f"{parameter.metavar}{'...' if parameter.nargs < 0 else ''}"


def _row(parameter: Any) -> str:
    """Return the row of a table that describes an option or an argument."""
    if not parameter.help or not (parameter.metavar or parameter.is_flag):
        raise ValueError(f"give {parameter.opts[0]} a help text and, if it takes a value, a metavar")
    meaning = inline(parameter.help)
    if not _is_option(parameter):
        return f"| `{_argument(parameter)}` | {meaning} |\n"
    first, *aliases = parameter.opts
    spellings = [first if parameter.is_flag else f"{first} {parameter.metavar}", *aliases]
    if not parameter.is_flag and parameter.default not in (None, ""):
        meaning += f" Default: `{parameter.default}`."
    return f"| {', '.join(f'`{spelling}`' for spelling in spellings)} | {meaning} |\n"


def _table(heading: str, rows: Iterable[str]) -> str:
    return f"| {heading} | Meaning |\n|---|---|\n{''.join(rows)}"


def _help(command: Any) -> list[str]:
    return convert(inspect.cleandoc(command.help), "sh").blocks


def _overview(named: dict[str, Any]) -> str:
    rows = []
    for name, command in named.items():
        summary = inline(command.help.partition("\n")[0])
        rows.append(f"| [`strop {name}`](#strop-{name.replace(' ', '-')}) | {summary} |\n")
    return _table("Command", rows)


def _section(name: str, command: Any, common: list[str]) -> list[str]:
    arguments = [_argument(parameter) for parameter in command.params if not _is_option(parameter)]
    required = [f"{p.opts[0]} {p.metavar}" for p in command.params if _is_option(p) and p.required]
    usage = " ".join(["strop", name, *arguments, *required, "[OPTIONS]"])
    blocks = [f"## strop {name}\n", code_block("text", usage), *_help(command)]

    own = [_row(parameter) for parameter in command.params if _row(parameter) not in common]
    if own:
        blocks.append(_table("Argument or option", own))
    shared = [f"`{parameter.opts[0]}`" for parameter in command.params if _row(parameter) in common]
    blocks.append(paragraph(f"It takes these [common options](#common-options): {', '.join(shared)}."))
    return blocks


def page() -> str:
    named = dict(commands())
    uses = Counter(_row(p) for command in named.values() for p in command.params if _is_option(p))
    common = [row for row, count in uses.items() if count >= _COMMON_FROM]

    blocks = [HEAD, *_help(STROP), _overview(named), _table("Option of `strop` itself", map(_row, STROP.params))]
    blocks += ["## Common options\n", _table("Option", common)]
    for name, command in named.items():
        blocks += _section(name, command, common)
    return "\n".join(blocks)
