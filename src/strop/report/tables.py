"""Results as tables for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from strop.compiler.limits import Peaks
from strop.compiler.tolerance import USUAL_METRIC
from strop.report.peers.comparison import Comparison, PeerResult


def thread_range(counts: Sequence[int]) -> str:
    """Describe a kernel's thread counts at its several sizes, as in `8` or `1-8`."""
    return "-".join(map(str, dict.fromkeys([min(counts), max(counts)])))


def milliseconds(seconds: float) -> str:
    """Format seconds as milliseconds: three significant digits or more, with no exponent."""
    value = seconds * 1e3
    decimals = next((places for places in range(5) if value >= 10 ** (2 - places)), 5)
    return f"{value:.{decimals}f}"


def integer_rates(peaks: Peaks) -> str:
    """Describe the peaks of the dot instructions for narrow numbers, as in "520 GOP/s with vpdpbusd"."""
    return ", ".join(f"{rate / 1e9:.0f} GOP/s with {name}" for name, rate in peaks.integer_ops.items())


def comparison_table(comparison: Comparison) -> RenderableType:
    """A row for each engine. Ratios and errors are those of the last compiled model."""
    subject = comparison.matches[-1].name if comparison.matches else None
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Engine", overflow="fold")
    headings = ["Median ms", "Quartiles", "Runs"]
    is_stream = bool(comparison.open_dims) and not comparison.is_generation
    if is_stream:
        headings[-1:] = ["Requests", "Total ms"]
    if subject:
        headings += ["Strop's speed", "Error"]
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)

    for timing in comparison.timings:
        match = comparison.match(timing.name, subject) if subject else None
        table.add_row(
            Text.assemble(timing.name, " ", (timing.version, "dim")),
            milliseconds(timing.median_s),
            f"{milliseconds(timing.lower_quartile_s)}-{milliseconds(timing.upper_quartile_s)}",
            str(timing.runs),
            *([milliseconds(timing.total_s)] if is_stream else ()),
            *(_match_cells(match) if match else ()),
        )
    return Group(table, *_phase_table(comparison, subject), *_notes(comparison))


def _phase_table(comparison: Comparison, subject: str | None) -> list[RenderableType]:
    """For a language model, a row for each phase and engine."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Phase")
    table.add_column("Engine", overflow="fold")
    for heading in ("ms", "Tokens/s", *(["Strop's speed"] if subject else [])):
        table.add_column(heading, justify="right", no_wrap=True)
    ours = comparison.timing(subject) if subject else comparison.timings[0]
    for position, own in enumerate(ours.phases if ours else ()):
        for timing in comparison.timings:
            speed = timing.phases[position]
            is_match = subject and comparison.match(timing.name, subject)
            ratio = [_speedup_cell(own.tokens_per_s / speed.tokens_per_s)] if is_match else []
            label = own.label if timing is comparison.timings[0] else ""
            table.add_row(label, Text(timing.name), milliseconds(speed.seconds), speed.rate, *ratio)
    return [Text(), table] if table.rows else []


def _speedup_cell(speedup: float) -> Text:
    return Text(f"{speedup:.2f}x", "bold green" if speedup >= 1 else "bold yellow")


def _match_cells(match: PeerResult) -> tuple[Text, Text]:
    return (_speedup_cell(match.speedup), Text(f"{match.error:.1e}", "" if match.within_budget else "bold red"))


def _notes(comparison: Comparison) -> list[Text]:
    threads = "1 thread" if comparison.threads == 1 else f"{comparison.threads} threads"
    rounds = "1 round" if comparison.rounds == 1 else f"{comparison.rounds} rounds"
    summary = f"{threads}, {rounds}."
    if comparison.is_generation:
        summary += " A run is the mean request of a generation, with the cache passed in and out."
    elif comparison.open_dims:
        summary += " Each request ran once, with no warming up."
    if comparison.matches:
        meaning = "a share of the largest output" if comparison.metric == USUAL_METRIC else f"by {comparison.metric}"
        requests = "1 request" if comparison.compared == 1 else f"{comparison.compared} requests"
        summary += f" Error is {meaning} (budget {comparison.budget:.0e}), on {requests}."
    return [
        Text(summary, "dim"),
        *(
            Text(f"{match.name} and {match.peer} disagree by more than the budget.", "bold red")
            for match in comparison.matches
            if not match.within_budget
        ),
        *(Text(f"No result from {peer.name}: {peer.reason}", "yellow") for peer in comparison.refusals),
    ]
