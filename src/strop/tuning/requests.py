"""The few requests on which a whole model is checked and timed: the user's samples, or else seeded noise."""

from collections import Counter
from collections.abc import Callable, Sequence

from strop.compiler.prepare import Prepared
from strop.compiler.samples import Feeds
from strop.graph.kernel_sizes import Shares, representatives
from strop.graph.kernels import KernelGraph
from strop.graph.open_sizes import SymbolValues
from strop.ir.sizes import value_of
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


def requests_for(model: Prepared, feeds: Feeds | None, seed: int, latency: float) -> list[Request]:
    """Return the requests to time, the smallest first. If the model is quick, more samples follow, to check it on.

    `feeds` is the user's one request, if there is one.
    """
    expected = model.expected
    if feeds is not None:
        return [Request({name: feeds[name] for name in expected.inputs})]
    sizes = timed_sizes(model.graph, expected.requests)
    if not expected.samples:
        return [Request(expected.noise(values, seed), share) for values, share in sizes]

    unused = dict(zip(expected.samples, expected.requests))
    timed = []
    for values, share in sizes:
        sample = next(sample for sample, own in unused.items() if own == values)
        del unused[sample]
        timed.append(Request(expected.arrays_of(sample), share))
    others = list(unused)
    count = min(int(_SAMPLE_SECONDS / max(latency, 1e-6)), _MOST_SAMPLES - len(timed), len(others))
    spread = (others[position * len(others) // count] for position in range(count))
    return timed + [Request(expected.arrays_of(sample), share=0) for sample in spread]
