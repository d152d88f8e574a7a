"""One lock for all of Strop's processes on a machine: any number may work, or one may time.

It is a shared or exclusive lock on one file. Whoever waits for that file holds a second one, the gate, through which
everyone must come. So new builders cannot keep out a run that waits to time.
"""

import math
import os
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Literal, TypeAlias

from strop.system.locks import MACHINE_FOLDER, is_held_by_stopped_process, make_public_lock_file, try_lock

LockMode: TypeAlias = Literal["shared", "alone"]

_RETRY_SECONDS = 0.004
_CHECK_SECONDS = 1  # between searches for a holder that is stopped
_NOTICE_SECONDS = 10
_LONGEST_WAIT_SECONDS = 120  # another user's process, which cannot be inspected, may be stopped for ever

# Each file whose holder this process has stopped waiting for, and whether it was wanted shared. It is tried just once a
# turn, until it is free again.
_given_up: set[tuple[Path, bool]] = set()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.mode: LockMode | None = None
        self.held = ExitStack()


_thread = _ThreadState()


class MachineLock:
    """A thread holds the lock in one mode at a time: an inner block gives up the outer one's, and takes it again after.

    A block is told whether its turn came. If the deadline comes first, it is told False and runs without the lock.
    """

    def __init__(self) -> None:
        self.deadline = math.inf  # of every wait, on the monotonic clock
        self.waited = 0.0  # seconds, by the thread that made this object
        self._owner = threading.get_ident()

    def clock(self) -> float:
        """Return the monotonic clock's time, less all that has been `waited`."""
        return time.monotonic() - self.waited

    def shared(self, deadline: float = math.inf) -> AbstractContextManager[bool]:
        """For work that may go on beside other work, but not while anyone times."""
        return self._holding("shared", deadline)

    def alone(self, deadline: float = math.inf) -> AbstractContextManager[bool]:
        """For timing, while nobody else works."""
        return self._holding("alone", deadline)

    def released(self) -> AbstractContextManager[bool]:
        """For a pause inside one of the other blocks."""
        return self._holding(None, math.inf)

    @contextmanager
    def _holding(self, mode: LockMode | None, deadline: float) -> Iterator[bool]:
        outer_mode = _thread.mode
        if mode == outer_mode:
            yield True
            return
        outer_deadline = -math.inf  # an exception, such as Ctrl-C, does not wait to get the outer lock back
        try:
            yield self._switch_to(mode, deadline)
            outer_deadline = math.inf
        finally:
            if _thread.mode == mode:  # a generator may be closed after the outer block has ended
                self._switch_to(outer_mode, outer_deadline)

    def _switch_to(self, mode: LockMode | None, deadline: float) -> bool:
        _thread.held.close()
        _thread.mode = mode
        setting = os.environ.get("STROP_LOCK") or str(MACHINE_FOLDER / "strop-lock")
        if mode is None or setting.lower() in ("off", "0"):
            return True
        folder = Path(os.path.expanduser(setting))
        try:
            with ExitStack() as gate:
                if not self._wait_for(folder / "gate", False, deadline, gate):
                    return False
                return self._wait_for(folder / "machine", mode == "shared", deadline, _thread.held)
        except OSError as error:
            warnings.warn(
                f"cannot use {setting} ({error.strerror}), so other runs of Strop may disturb the timings. "
                "Set STROP_LOCK to another folder.",
                stacklevel=1,
            )
            return True

    def _wait_for(self, path: Path, shared: bool, deadline: float, held: ExitStack) -> bool:
        """Lock the file until `held` is closed, or give up on its holder. Return False if the deadline comes first."""
        make_public_lock_file(path)
        start = time.monotonic()
        next_check = start + _CHECK_SECONDS
        has_warned = False
        while True:
            with ExitStack() as attempt:
                if attempt.enter_context(try_lock(path, shared)):
                    held.push(attempt.pop_all())
                    _given_up.discard((path, shared))
                    return True
            if (path, shared) in _given_up:
                return True
            now = time.monotonic()
            if now >= min(deadline, self.deadline):
                return False
            if now >= next_check:
                next_check = now + _CHECK_SECONDS
                if now - start > _LONGEST_WAIT_SECONDS or is_held_by_stopped_process(path):
                    _given_up.add((path, shared))
                    message = "no longer waiting for another run of Strop, which is stopped or keeps its turn too long."
                    warnings.warn(message, stacklevel=1)
                elif now - start > _NOTICE_SECONDS and not has_warned:
                    has_warned = True
                    warnings.warn("waiting for another run of Strop.", stacklevel=1)
            time.sleep(_RETRY_SECONDS)
            if threading.get_ident() == self._owner:
                self.waited += time.monotonic() - now
