"""Time compiled models beside other engines, fairly, and check that their outputs agree."""

import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from strop.compiler.expected import ExpectedSizes
from strop.compiler.tolerance import DEFAULT_TOLERANCE, Tolerance
from strop.errors import InputError
from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.report.peers.comparison import Comparison, means_of_generation, speedup, total_speedup
from strop.report.peers.engines import PEERS, EngineSetup, Feeds, check_peers
from strop.report.peers.rotation import Rotation, started


@dataclass(frozen=True)
class SideBySide:
    """One or more builds of a model, and the peers that run its ONNX file. Each method is one way to time them.

    Each build meets the peers, and the builds before it.
    """

    compiled: Mapping[str, Path]  # the `.strop` file of each build, by its name
    onnx_file: Path | None
    peers: Sequence[str]
    threads: int
    seconds: float  # for all the engines together, once they are loaded
    tolerance: Tolerance = DEFAULT_TOLERANCE
    untimed: Iterable[Feeds] = ()  # requests whose outputs are compared too, after the timing

    def __post_init__(self) -> None:
        check_peers(self.peers)
        if not self.compiled or not PEERS.keys().isdisjoint(self.compiled):
            raise InputError("give at least one compiled model, under a name that no peer has")
        if self.peers and self.onnx_file is None:
            raise InputError(f"{self.peers[0]} cannot run a compiled model: give the ONNX file to compare with it")
        if self.peers and self.onnx_file is not None and not os.path.isfile(self.onnx_file):
            raise InputError(f"{self.onnx_file}: no such file")
        if self.threads < 1:
            raise InputError(f"threads must be at least 1, not {self.threads}")
        if not 0 <= self.seconds < math.inf:
            raise InputError(f"the time for a comparison must be 0 or more seconds, not {self.seconds}")

    def repeat(self, feeds: Feeds) -> Comparison:
        """Run one request again and again. A speedup is the median of the ratios within each round."""
        feeds = _as_arrays(feeds)
        with self._started(feeds) as rotation:
            rotation.run_each([feeds], keep=True)
            rounds = rotation.repeat(self.seconds)
            rotation.compare(map(_as_arrays, self.untimed))
        return rotation.comparison(rounds, speedup)

    def stream(self, requests: Iterable[Feeds], expected: ExpectedSizes) -> Comparison:
        """Run each request once, until they or the time run out. A speedup is the ratio of the total times.

        Nothing is warmed up, so the first call counts, and so does whatever an engine does when it meets a new size.
        """
        stream = map(_as_arrays, requests)
        first = next(stream)
        served: list[SymbolValues] = []

        def noted(feeds: Feeds) -> Feeds:
            served.append(expected.request_of(feeds))
            return feeds

        with self._started(first, expected.sizes) as rotation:
            rounds = rotation.stream(map(noted, chain([first], stream)), self.seconds)
            rotation.compare(map(_as_arrays, self.untimed))
        for engine in rotation.engines:
            engine.phases = expected.speeds(zip(served, chain(*engine.rounds), repeat(1)))
        return rotation.comparison(rounds, total_speedup)

    def generation(self, requests: Sequence[Feeds], expected: ExpectedSizes) -> Comparison:
        """Time a language model's prompts and steps. `requests` are the inputs for each of those that are `expected`.

        Each is warmed up and repeated in every round, since a generation takes its steps one after another.
        """
        with self._started(requests[0], expected.sizes) as rotation:
            for feeds in requests:
                rotation.run_each([feeds], keep=True)
            rounds = rotation.repeat(self.seconds, len(requests))
        for engine in rotation.engines:
            times = np.reshape([statistics.median(turn) for turn in engine.rounds], (rounds, len(requests)))
            engine.rounds, engine.phases = means_of_generation(times, expected)
        return replace(rotation.comparison(rounds, speedup), is_generation=True)

    def _started(self, feeds: Feeds, sizes: OpenSizes | None = None) -> AbstractContextManager[Rotation]:
        """The engines are told the shapes of `feeds`, except for the axes that `sizes` leaves open."""
        open_axes = {(axis.input, axis.axis) for axis in sizes.axes} if sizes else set()
        setup = EngineSetup("", feeds, self.threads, open_axes)
        return started(self.compiled, self.onnx_file, self.peers, setup, self.tolerance)


def _as_arrays(feeds: Feeds) -> Feeds:
    return {name: np.asarray(array) for name, array in feeds.items()}
