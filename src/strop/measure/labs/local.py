"""This machine as a lab. Workers build and verify side by side. When all have finished, one of them times, alone."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

from strop.codegen.back_ends import back_end_of
from strop.compiler.build import BuiltKernel, build_through_cache
from strop.measure import trial
from strop.measure.labs.devices import require_runnable
from strop.measure.labs.lab import KernelKey, Lab
from strop.measure.labs.workers import Workers
from strop.measure.process import Worker
from strop.measure.trial import BUILD_SECONDS, Outcome, Round
from strop.system.signals import map_on, result_of
from strop.targets import Target, default_threads

_MOST_WORKERS = 4  # each evaluates and holds its own reference outputs
# Workers stand idle while the last candidate is built, and until the next is chosen. Larger batches make that rarer.
_ROUNDS_A_WORKER = 2


class LocalLab(Lab):
    def __init__(self, target: Target) -> None:
        require_runnable(target)
        super().__init__(target)
        self._needs_one_process = back_end_of(target).needs_one_process
        count = 1 if self._needs_one_process else min(default_threads(), _MOST_WORKERS)
        self._workers = Workers(Worker() for _ in range(count))
        self._threads = ThreadPoolExecutor(count)
        self._batch: list[Round] = []
        self._building: list[Future[None]] = []
        self._batch_start = 0.0

    @property
    def capacity(self) -> int:
        return _ROUNDS_A_WORKER * len(self._workers.all)

    def device(self) -> Worker:
        return self._workers.first()

    def working(self) -> AbstractContextManager[bool]:
        return self.lock.shared()

    def timing(self) -> AbstractContextManager[bool]:
        return self.lock.alone()

    def release_memory(self) -> None:
        self._workers.release_memory()

    def close(self) -> None:
        self._workers.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers.all:
            worker.close()

    def _start(self, round: Round) -> None:
        if not self._batch:
            self._batch_start = time.monotonic()
        self._batch.append(round)
        self._building += [self._threads.submit(self._build_and_verify, round, outcome) for outcome in round.outcomes]

    def _build_and_verify(self, round: Round, outcome: Outcome) -> None:
        with self._workers.borrowed() as worker:
            if not self._needs_one_process:
                worker.renew_if_worn()
            trial.build(worker, round, outcome)
            trial.verify(worker, round, outcome)

    def _finished(self) -> Iterator[Round]:
        batch, self._batch = self._batch, []
        while self._building:
            result_of(self._building.pop())
        _scale_spent(batch, time.monotonic() - self._batch_start)
        # One turn serves the whole batch. If the deadline comes first, its rounds are abandoned.
        with self.lock.alone(batch[0].deadline):
            for round in batch:
                trial.mark_duplicates(round)
                trial.time_together(self.device(), round, round.outcomes)
                yield round

    def _build(self, keys: Sequence[KernelKey]) -> list[BuiltKernel]:
        def build_one(key: KernelKey) -> BuiltKernel:
            with self._workers.borrowed() as worker:
                return worker.call(BUILD_SECONDS, build_through_cache, *key, self.target)

        return map_on(self._threads, build_one, keys)


def _scale_spent(batch: Sequence[Round], seconds: float) -> None:
    """Workers overlap, so make their times add up to no more than the seconds that the batch took."""
    outcomes = [outcome for round in batch for outcome in round.outcomes]
    total = sum(sum(outcome.spent.values()) for outcome in outcomes)
    scale = seconds / total if total > seconds else 1
    for outcome in outcomes:
        outcome.spent = {activity: spent * scale for activity, spent in outcome.spent.items()}
