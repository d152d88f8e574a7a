"""The few requests on which a whole model is checked and timed: the user's samples, or else seeded noise."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from strop.codegen.feeds import check_names, checked_feeds
from strop.compiler.accuracy import seeded_inputs
from strop.compiler.expected import sample_sizes
from strop.compiler.prepare import Prepared
from strop.graph.kernel_sizes import Shares, representatives
from strop.graph.kernels import KernelGraph
from strop.graph.open_sizes import SymbolValues
from strop.ir.loops import Array
from strop.ir.sizes import value_of
from strop.ir.substitution import at_sizes
from strop.measure.work.models import Request

_MOST_SAMPLES = 16
_SAMPLE_SECONDS = 0.25  # of running samples beyond those that are timed, under each plan that is checked


def timed_sizes(graph: KernelGraph, requests: Sequence[SymbolValues]) -> Shares:
    """Return the few sizes that stand for these, with their shares. A model with fixed shapes has one, `()`."""
    return representatives(Counter(requests or [()]).items(), _elements(graph))


def usual_runs(graph: KernelGraph) -> float:
    """Return the time to run all the timed sizes once, as a multiple of the model's mean latency."""
    elements = _elements(graph)
    sizes = timed_sizes(graph, graph.expected)
    mean = sum(elements(values) * share for values, share in sizes)
    return sum(elements(values) for values, _ in sizes) / mean if mean else 1


def _elements(graph: KernelGraph) -> Callable[[SymbolValues], int]:
    """Return a function that counts the elements which all kernels write, as a quick measure of a request's work."""
    sizes = Counter(kernel.output.operand.type.size for kernel in graph.kernels)
    return lambda request: sum(value_of(size, request) * count for size, count in sizes.items())


def checked_samples(model: Prepared, samples: Sequence[Mapping[str, Array]]) -> list[tuple[SymbolValues, Request]]:
    """Return each sample's sizes, and its arrays. Raises `InputError` if the model cannot take one."""
    graph = model.graph
    checked = []
    for number, feeds in enumerate(samples, 1):
        check_names(feeds, graph.inputs, model.signature)
        values: SymbolValues = ()
        if graph.sizes.axes:
            shapes = {name: np.shape(array) for name, array in feeds.items()}
            values = sample_sizes(graph.sizes, graph.inputs, f"request {number}", shapes)
        types = {name: at_sizes(tensor, values) for name, tensor in graph.inputs.items()}
        arrays = checked_feeds(feeds, types, model.signature)
        checked.append((values, Request(dict(zip(types, arrays)), share=0)))
    return checked


def requests_for(model: Prepared, samples: Sequence[Mapping[str, Array]], seed: int, latency: float) -> list[Request]:
    """Return the requests to time, the smallest first. If the model is quick, more samples follow, to check it on."""
    graph = model.graph
    if not samples:
        requests = []
        for values, share in timed_sizes(graph, graph.expected):
            types = {name: at_sizes(tensor, values) for name, tensor in graph.inputs.items()}
            requests.append(Request(seeded_inputs(types, seed), share))
        return requests

    unused = checked_samples(model, samples)
    timed = []
    for values, share in timed_sizes(graph, [values for values, _ in unused]):
        _, request = unused.pop([values for values, _ in unused].index(values))
        timed.append(request._replace(share=share))
    count = min(int(_SAMPLE_SECONDS / max(latency, 1e-6)), _MOST_SAMPLES - len(timed), len(unused))
    spread = (unused[position * len(unused) // count] for position in range(count))
    return timed + [request for _, request in spread]
