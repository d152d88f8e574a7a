"""Send graphs of one model to a worker, so that the weights which they share cross only once."""

import itertools
import pickle
from io import BytesIO
from typing import NamedTuple
from weakref import WeakKeyDictionary

from strop.graph.graph import Constant
from strop.graph.kernels import KernelGraph
from strop.measure.pickling import pickled


class SentGraph(NamedTuple):
    data: bytes  # the graph, with a number in the place of each constant
    constants: dict[int, Constant]  # those that the worker does not have yet
    alive: list[int]  # the numbers of all that it should keep


class GraphSender:
    def __init__(self) -> None:
        self._sent: WeakKeyDictionary[Constant, int] = WeakKeyDictionary()
        self._numbers = itertools.count()

    def send(self, graph: KernelGraph) -> SentGraph:
        new: dict[int, Constant] = {}

        def reference(value: object) -> int | None:
            if not isinstance(value, Constant):
                return None
            if value not in self._sent:
                self._sent[value] = next(self._numbers)
                new[self._sent[value]] = value
            return self._sent[value]

        data = pickled(graph, reference)
        return SentGraph(data, new, list(self._sent.values()))


class GraphReceiver:
    def __init__(self) -> None:
        self._constants: dict[int, Constant] = {}

    def receive(self, sent: SentGraph) -> KernelGraph:
        known = self._constants | sent.constants
        self._constants = {number: known[number] for number in sent.alive}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Constant:
                return known[number]

        graph: KernelGraph = Unpickler(BytesIO(sent.data)).load()
        return graph
