"""Time a compiled model alone on another device, by that device's clock."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import islice, repeat

import msgspec
import numpy as np

from strop.compiler.decoders import PhaseSpeed
from strop.compiler.expected import ExpectedSizes
from strop.ir.loops import Array
from strop.measure.labs.devices import on_device
from strop.measure.process import Worker
from strop.measure.work.models import time_program, time_stream
from strop.report.peers.comparison import Comparison, means_of_generation, timing_of_runs
from strop.report.peers.engines import STROP, Feeds
from strop.runtime import Program
from strop.targets import Device

_MOST_REQUESTS = 64  # of a stream, since all are sent at once


@dataclass(frozen=True)
class AloneOnDevice:
    """It times in the three ways of `SideBySide`, for about `seconds`."""

    worker: Worker
    device: Device
    program: Program
    threads: int
    seconds: float

    def repeat(self, feeds: Feeds) -> Comparison:
        load_s, batches = on_device(self.worker, time_program, self.program, self.threads, feeds, self.seconds)
        return self._comparison(load_s, batches)

    def stream(self, requests: Iterable[Feeds], expected: ExpectedSizes) -> Comparison:
        sent = list(islice(requests, _MOST_REQUESTS))
        load_s, batches = on_device(self.worker, time_stream, self.program, self.threads, sent, self.seconds)
        times = np.concatenate(batches).tolist()
        phases = expected.speeds(zip(map(expected.request_of, sent), times, repeat(1)))
        return self._comparison(load_s, batches, phases)

    def generation(self, requests: Sequence[Feeds], expected: ExpectedSizes) -> Comparison:
        seconds = self.seconds / len(requests)
        timed = [on_device(self.worker, time_program, self.program, self.threads, feeds, seconds) for feeds in requests]
        rounds = min(len(batches) for _, batches in timed)
        times = np.transpose([[np.median(batch) for batch in batches[:rounds]] for _, batches in timed])
        means, phases = means_of_generation(times, expected)
        load_s, _ = timed[0]
        return replace(self._comparison(load_s, list(np.array(means)), phases), is_generation=True)

    def _comparison(self, load_s: float, batches: Sequence[Array], phases: tuple[PhaseSpeed, ...] = ()) -> Comparison:
        timing = timing_of_runs(STROP, version("strop"), np.concatenate(batches), load_s, phases)
        device = msgspec.structs.replace(self.device, threads=self.threads)
        return Comparison(self.threads, len(batches), (timing,), matches=(), refusals=(), device=device)
