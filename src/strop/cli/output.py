"""Printing. Results go to stdout and progress to stderr, and users' text is never read as markup."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from strop.errors import InputError, Listing
from strop.text import escaped_json, printable

if TYPE_CHECKING:
    from strop.codegen.program import Accuracy
    from strop.compiler.decoders import PhaseSpeed
    from strop.compiler.expected import OpenDim
    from strop.compiler.survey import Failure
    from strop.ir.dtypes import DType

_PIPED_WIDTH = 240  # wide enough that `grep` finds names whole


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPED_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    console(stderr).print(Text(printable(text), style), soft_wrap=True)


def heading(text: str) -> None:
    say()
    say(text, "bold")


def say_open_dims(by_model: Mapping[str, Sequence[OpenDim]]) -> None:
    """Say which sizes were expected of each model that leaves any open."""
    from strop.compiler.expected import open_dims_in_words

    for name, dims in by_model.items():
        if dims:
            say(f"Open sizes of {name}: {open_dims_in_words(dims)}.")


def say_phases(speeds: Sequence[PhaseSpeed], subject: str = "") -> None:
    """Say how fast a language model is in each phase."""
    from strop.report.tables import milliseconds

    for speed in speeds:
        say(f"{subject}{speed.label} take {milliseconds(speed.seconds)} ms: {speed.rate} tokens a second.")


def say_accuracy(accuracy: Accuracy | None) -> None:
    """Say which precisions a model has, and what is known of its error."""
    if accuracy is None:
        return
    counts = Counter(accuracy.precisions.values()).most_common()
    narrowed = ", ".join(f"{counted(count, 'product')} in {name}" for name, count in counts) or "all stays in float32"
    if accuracy.tolerance is None:
        say(f"Forced precisions: {narrowed}. Their error was not checked.")
        return
    inputs = counted(accuracy.samples, "sample") if accuracy.samples else "noise"
    checked = "" if accuracy.error is None else f" The error on {inputs} was {accuracy.error:.1e}."
    if accuracy.basis == "tuned":
        say(f"Tuned within a tolerance of {accuracy.tolerance}: {narrowed}.{checked}")
        if accuracy.tuned_for not in (None, accuracy.tolerance):
            say(f"Its plan is the one for {accuracy.tuned_for}. `strop tune` at this tolerance may find a faster one.")
    else:
        say(f"Within a tolerance of {accuracy.tolerance}, by a cautious default: {narrowed}.{checked}")
        say("`strop tune` with the same --tolerance and --inputs FOLDER may find a faster mixture.")


def suggest_tolerance(model: str, declared: DType | None) -> None:
    """Name the tolerance that suits a model whose weights have 16 bits."""
    from strop.compiler.tolerance import SUITING, Tolerance

    if declared in SUITING:
        tolerance = Tolerance(SUITING[declared])
        say(f"{model} declares {declared}, but is computed in float32. --tolerance {tolerance} suits that type.")


def exit_if_any_failed(failures: Sequence[Failure]) -> None:
    """End with an error if any source could not be read, so that a script notices. Call it after all other work."""
    if failures:
        names = Listing(failure.source for failure in failures)
        raise InputError(f"{counted(len(failures), 'source')} could not be used: {names}").quoting(names)


def print_json(value: object) -> None:
    # msgspec cannot encode a file name that is not UTF-8, and json would write infinities, which JSON lacks.
    finite = json.loads(json.dumps(msgspec.to_builtins(value, str_keys=True)), parse_constant=lambda _: None)
    print(escaped_json(json.dumps(finite, indent=2, ensure_ascii=False), only_ascii=sys.stdout.encoding != "utf-8"))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A heading that starts with `>` marks a column of numbers, which is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        numeric = heading.startswith(">")
        justify = "right" if numeric else "left"
        table.add_column(heading.lstrip(">"), justify=justify, no_wrap=numeric, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console().print(table)


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def counted(number: int, noun: str) -> str:
    """Return, say, "1 trial" or "1,200 trials"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
