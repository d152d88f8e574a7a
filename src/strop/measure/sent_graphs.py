"""Send graphs of one model to a worker, so that the weights which they share cross only once."""

import itertools
import pickle
from io import BytesIO
from typing import NamedTuple
from weakref import WeakValueDictionary

from strop.graph.graph import Constant
from strop.graph.kernels import KernelGraph
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.measure.pickling import pickled


class SentGraph(NamedTuple):
    data: bytes  # the graph, with a number in the place of each constant
    arrays: dict[int, Array]  # of the constants that the worker does not have yet
    alive: list[int]  # the numbers of all that it should keep


class GraphSender:
    def __init__(self) -> None:
        self._sent: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._numbers = itertools.count()

    def send(self, graph: KernelGraph) -> SentGraph:
        known = dict(self._sent)  # which keeps them alive meanwhile, so that no `id` is used again
        numbers = {id(array): number for number, array in known.items()}
        new: dict[int, Array] = {}

        def reference(value: object) -> object:
            if not isinstance(value, Constant):
                return None
            if id(value.array) not in numbers:
                numbers[id(value.array)] = next(self._numbers)
                new[numbers[id(value.array)]] = value.array
            return numbers[id(value.array)], value.type

        data = pickled(graph, reference)
        self._sent.update(new)
        return SentGraph(data, new, [*known, *new])


class GraphReceiver:
    def __init__(self) -> None:
        self._arrays: dict[int, Array] = {}

    def receive(self, sent: SentGraph) -> KernelGraph:
        arrays = self._arrays | sent.arrays
        self._arrays = {number: arrays[number] for number in sent.alive}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: tuple[int, TensorType]) -> Constant:
                number, tensor = reference
                return Constant(tensor, arrays[number])

        graph: KernelGraph = Unpickler(BytesIO(sent.data)).load()
        return graph
