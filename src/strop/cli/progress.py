"""The progress of a tuning run: one live line on a terminal, and a line now and then in a log."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from strop.cli.output import console, counted, duration, print_json, say
from strop.text import printable

if TYPE_CHECKING:  # slow to import, and this module loads before Ctrl-C is handled
    from strop.tuning.results import Progress

_LOG_EVERY = 10  # seconds


class ProgressDisplay:
    def __init__(self) -> None:
        self.last: Progress | None = None
        self._logged = -float("inf")
        terminal = console(stderr=True)
        # Redrawn only between rounds, because a drawing thread would disturb the timings.
        self._live = Live(console=terminal, auto_refresh=False, transient=True) if terminal.is_terminal else None

    def __enter__(self) -> ProgressDisplay:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def print_interrupted(self, as_json: bool) -> None:
        self.__exit__()
        last = self.last
        so_far = f"after {summary(last)}" if last else "before any trial"
        say(f"Interrupted {so_far}. Finished trials are kept; the same command carries on.", stderr=True)
        if as_json:
            gains = {name: getattr(last, name, 0) for name in ("trials", "before_s", "best_s")}
            stage = last.stage if last else "reading"
            seconds = last.elapsed_s if last else 0
            print_json({"stopped": "interrupted", "stage": stage, "seconds": seconds, **gains})

    def __call__(self, progress: Progress) -> None:
        self.last = progress
        if self._live:
            total = None if progress.remaining_s is None else progress.elapsed_s + progress.remaining_s
            grid = Table.grid(padding=(0, 1))
            grid.add_row(ProgressBar(total, progress.elapsed_s, width=16), Text(summary(progress), no_wrap=True))
            grid.add_row("", Text(printable(f"{progress.stage} {progress.subject}"), "dim", no_wrap=True))
            self._live.update(grid, refresh=True)
        elif progress.trials and progress.elapsed_s >= self._logged + _LOG_EVERY:
            self._logged = progress.elapsed_s
            say(f"[{duration(progress.elapsed_s)}] {summary(progress)}", stderr=True)


def summary(progress: Progress) -> str:
    trials = counted(progress.trials, "trial")
    parts = [f"{trials} ({progress.failed} failed)" if progress.failed else trials]
    if progress.best_s:
        from strop.report.tables import milliseconds

        parts.append(f"kernels {milliseconds(progress.before_s)} -> {milliseconds(progress.best_s)} ms")
    if progress.remaining_s is not None:
        parts.append(f"{duration(progress.remaining_s)} left")
    return ", ".join(parts)
