"""A limit on the runs that Strop starts by itself, since made-up inputs may keep a model's loop from ending."""

import time

from strop.errors import StoppedError

LONGEST_RUN_SECONDS = 300


class TimeLimit:
    """The options of one run, which starts now."""

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = seconds or LONGEST_RUN_SECONDS
        self._deadline = time.monotonic() + self._seconds

    @property
    def terminate(self) -> bool:
        """It raises an error of its own, since the usual one would blame the user's options."""
        if time.monotonic() > self._deadline:
            raise StoppedError(
                f"a run of the model did not end within {self._seconds:g} s. "
                "If its inputs decide when a loop ends, give real ones with --inputs."
            )
        return False
