"""Ctrl-C and SIGTERM. The first lets a command tidy up, and a second ends it at once. Either way, it says so."""

import sys
from collections.abc import Callable
from typing import Self

import typer

from strop.system.signals import exit_at_once, handle_stop_requests

INTERRUPTED_STATUS = 130


class Interruption:
    """A block that, if it is interrupted, calls `print_summary` once and ends the command."""

    def __init__(self, print_summary: Callable[[], None]) -> None:
        self._print_summary = print_summary
        self._is_signalled = False
        self._summary_has_started = False
        self._summary_has_ended = False

    def __enter__(self) -> Self:
        self._restore_handlers = handle_stop_requests(self._on_signal)
        self._unraisable_hook = sys.unraisablehook
        sys.unraisablehook = self._on_unraisable
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._is_signalled:
            sys.unraisablehook = self._unraisable_hook
            self._restore_handlers()
        if self._is_signalled or kind is KeyboardInterrupt:  # libraries turn it into errors of their own
            self._summarise_once()
            raise typer.Exit(INTERRUPTED_STATUS) from None

    def check(self) -> None:
        """Raise `KeyboardInterrupt` again if there was a signal. Python drops one that is raised inside a finaliser."""
        if self._is_signalled:
            raise KeyboardInterrupt

    def _on_signal(self) -> None:
        if not self._is_signalled:
            self._is_signalled = True
            raise KeyboardInterrupt
        is_printing = self._summary_has_started and not self._summary_has_ended
        if not is_printing:
            try:
                self._summarise_once()
            finally:
                exit_at_once(INTERRUPTED_STATUS)  # as safe as a kill: the database rolls back, and the workers follow

    def _on_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        if not self._is_signalled:
            self._unraisable_hook(unraisable)

    def _summarise_once(self) -> None:
        if not self._summary_has_started:
            self._summary_has_started = True
            self._print_summary()
            sys.stdout.flush()
            self._summary_has_ended = True
