"""Requests to stop this process: Ctrl-C, SIGTERM, and on Windows Ctrl-Break."""

import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

_OTHER_REQUESTS = [signal.SIGTERM]
if sys.platform == "win32":
    _OTHER_REQUESTS.append(signal.SIGBREAK)


def treat_termination_as_ctrl_c() -> None:
    """From now on, every such request raises `KeyboardInterrupt`, so that the program tidies up."""
    for number in _OTHER_REQUESTS:
        signal.signal(number, signal.default_int_handler)


def handle_stop_requests(handler: Callable[[], None]) -> Callable[[], None]:
    """Call `handler` in the main thread on each request, and return a function that undoes this.

    A signal that is being ignored stays so, as Ctrl-C is for a shell's background jobs.
    """
    previous = {}
    for number in (signal.SIGINT, *_OTHER_REQUESTS):
        if signal.getsignal(number) != signal.SIG_IGN:
            previous[number] = signal.signal(number, lambda *_: handler())

    def restore() -> None:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)

    return restore


def exit_at_once(status: int) -> NoReturn:
    """End this process as a kill would: no handler runs, and no buffer is written."""
    os._exit(status)
