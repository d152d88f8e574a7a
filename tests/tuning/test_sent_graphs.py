import pickle

import numpy as np

from strop.graph.deferred import DeferredConstant
from strop.graph.graph import Constant
from strop.graph.kernels import KernelGraph, Placement, Storage
from strop.graph.task import Operand
from strop.measure.pickling import pickled
from strop.measure.sent_graphs import GraphReceiver, GraphSender


def holding(*constants):
    storages = [Storage("constant", constant.type, constant=constant) for constant in constants]
    return KernelGraph(
        {}, {}, (), held=tuple(Placement(x, Operand(x.type.shape, x.type.dtype, (1,))) for x in storages)
    )


def test_a_weight_crosses_once_and_is_dropped_with_its_last_graph():
    stored = Constant.of(np.arange(3, dtype="float32"))
    computed = DeferredConstant(stored.type, np.negative, [stored])  # whose array is a new one each time
    sender, receiver = GraphSender(), GraphReceiver()

    def cross(graph):
        sent = sender.send(graph)
        received = receiver.receive(pickle.loads(pickled(sent)))
        return len(sent.constants), len(sent.alive), [x.storage.constant.array.tolist() for x in received.held]

    assert cross(holding(stored, computed)) == (2, 2, [[0, 1, 2], [0, -1, -2]])
    assert cross(holding(computed)) == (0, 2, [[0, -1, -2]])
    del computed
    assert cross(holding(stored)) == (0, 1, [[0, 1, 2]])
