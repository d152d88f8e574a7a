"""Requests to stop this process: Ctrl-C, SIGTERM, and on Windows Ctrl-Break."""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NoReturn, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

T = TypeVar("T")
Item = TypeVar("Item")

# On Windows, Ctrl-C does not end a wait for another thread. It is noticed between such short ones.
_WAIT_SECONDS = 0.1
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


def next_item(queue: SimpleQueue[T]) -> T:
    """Like `queue.get()`, but Ctrl-C ends the wait on every system."""
    while True:
        with suppress(Empty):
            return queue.get(timeout=_WAIT_SECONDS)


def result_of(future: "Future[T]") -> T:
    """Like `future.result()`, but Ctrl-C ends the wait on every system."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(_WAIT_SECONDS)
    return future.result()


def map_on(threads: "Executor", function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Like `list(threads.map(function, items))`, but Ctrl-C ends the wait on every system."""
    futures = [threads.submit(function, item) for item in items]
    try:
        return list(map(result_of, futures))
    finally:
        for future in futures:
            future.cancel()


def exit_at_once(status: int) -> NoReturn:
    """End this process as a kill would: no handler runs, and no buffer is written."""
    os._exit(status)
