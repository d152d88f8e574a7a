"""Let Python stop a run of native code, through a signal handler or the `terminate` of the run's options."""

import threading
from collections.abc import Iterator

from strop.codegen.cpu.pool import HOOK_NANOSECONDS
from strop.codegen.interface import raise_if_terminated

_STOP = 0
_NEVER = 1 << 60  # nanoseconds


class Watcher:
    """Its `hook` serves one pool, until it has stopped a run.

    Python runs the handlers of pending signals as soon as the main thread runs any Python code. So the hook only has to
    keep what they raise, which ctypes would drop. A function cannot do that, since the handlers would run on its entry,
    ahead of its `try`. A generator can, because it resumes inside its `try`.
    """

    def __init__(self) -> None:
        self.run_options: object = None  # of the run that is under way
        self.error: BaseException | None = None  # which stopped it
        self.hook = self._answers().__next__
        self.hook()

    def _answers(self) -> Iterator[int]:
        try:
            yield _NEVER
            while True:
                raise_if_terminated(self.run_options)
                # Each call takes the GIL, and may have to wait for it. Another thread has no handlers to run.
                can_be_stopped = self.run_options is not None or threading.get_ident() == threading.main_thread().ident
                yield HOOK_NANOSECONDS if can_be_stopped else _NEVER
        except GeneratorExit:
            return
        except BaseException as error:
            self.error = error
        yield _STOP
