"""Several workers, each of which does one thing at a time."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from strop.errors import StropError
from strop.measure.process import CallFailed, DeviceLost, Worker
from strop.measure.trial import BUILD_SECONDS
from strop.measure.work import kernels


class Workers:
    """Threads borrow its workers. Closing them is left to whoever started them."""

    def __init__(self, workers: Iterable[Worker]) -> None:
        self.all = list(workers)
        self._idle = deque(self.all)
        self._changed = threading.Condition()
        self._last_loss = ""

    def first(self) -> Worker:
        workers = self.all  # another thread may replace the list
        if not workers:
            raise StropError(
                f"no device is left. {self._last_loss}\nFinished trials are kept; the same command carries on."
            )
        return workers[0]

    @contextmanager
    def borrowed(self) -> Iterator[Worker]:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self.all)
            worker = self._idle.popleft() if self._idle else self.first()
        try:
            yield worker
        finally:
            with self._changed:
                if worker in self.all:
                    self._idle.append(worker)
                    self._changed.notify()

    def remove(self, worker: Worker, reason: str) -> None:
        with self._changed:
            self.all = [other for other in self.all if other is not worker]
            self._last_loss = reason
            self._idle = deque(other for other in self._idle if other is not worker)
            self._changed.notify_all()

    def release_memory(self) -> None:
        for worker in self.all:
            with suppress(CallFailed, DeviceLost):
                worker.call(BUILD_SECONDS, kernels.forget_oracles)

    def interrupt(self) -> None:
        for worker in self.all:
            worker.interrupt()
