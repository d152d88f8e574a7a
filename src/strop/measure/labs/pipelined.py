"""What the SSH and Dask labs share. Their builders and devices are apart, so one round is built while another runs."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

from strop.compiler.build import BuiltKernel
from strop.measure.labs.lab import KernelKey, Lab
from strop.measure.trial import Activity, Round
from strop.system.signals import map_on, next_item
from strop.targets import Target

_MOST_THREADS = 1024  # they only wait, and are started as they are needed


class PipelinedLab(Lab):
    """A thread takes each round first to any builder, and then, whole, to any one device."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._threads = ThreadPoolExecutor(_MOST_THREADS)
        self._ended: SimpleQueue[Future[Round]] = SimpleQueue()
        self._notices: SimpleQueue[str] = SimpleQueue()  # from any thread, to be warned of in the caller's

    @property
    def capacity(self) -> int:
        """A round on each device, one waiting for it, and some being built. More would only be chosen too early."""
        devices = self.parallelism("measure")
        builders = min(self.parallelism("build"), 2 * devices)
        return 2 * devices + builders

    @abstractmethod
    def parallelism(self, activity: Activity) -> int: ...

    @abstractmethod
    def _build_round(self, round: Round) -> None: ...

    @abstractmethod
    def _measure_round(self, round: Round) -> None: ...

    @abstractmethod
    def _build_one(self, key: KernelKey) -> BuiltKernel: ...

    def _start(self, round: Round) -> None:
        self._threads.submit(self._run, round).add_done_callback(self._ended.put)

    def _run(self, round: Round) -> Round:
        if not all(outcome.built for outcome in round.outcomes):
            self._build_round(round)
        if any(outcome.status == "ok" for outcome in round.outcomes):
            self._measure_round(round)
        return round

    def _finished(self) -> Iterator[Round]:
        ended = [next_item(self._ended)]
        ended += [self._ended.get() for _ in range(self._ended.qsize())]
        self._warn()
        # Results come before errors, so that they are stored.
        for future in sorted(ended, key=lambda future: future.exception() is not None):
            yield future.result()

    def _build(self, keys: Sequence[KernelKey]) -> list[BuiltKernel]:
        return map_on(self._threads, self._build_one, keys)

    def _warn(self) -> None:
        while not self._notices.empty():
            warnings.warn(self._notices.get(), stacklevel=1)
