"""The few requests on which a whole model is checked and timed: the user's samples, or else seeded noise."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from strop.compiler.prepare import Prepared
from strop.compiler.samples import Feeds
from strop.graph.courses import Course
from strop.graph.kernel_sizes import by_phase, representatives_of_phases
from strop.graph.kernels import KernelGraph
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Variant
from strop.ir.sizes import value_of
from strop.measure.work.models import Request

_MOST_SAMPLES = 16
_SAMPLE_SECONDS = 0.25  # of running samples beyond those that are timed, under each plan that is checked


def _timed(graph: KernelGraph, courses: Sequence[Course]) -> dict[int, float]:
    """Return the numbers of the few courses that stand for all, with their shares. The lightest comes first."""
    elements = _elements(graph)
    phases = []
    for own in by_phase(courses):
        counts: dict[SymbolValues, float] = defaultdict(float)
        for course in own:
            key = (courses.index(course),)  # courses with the same sizes may differ in their branches
            counts[key] += course.weight
        phases.append(counts)
    picked = representatives_of_phases(phases, lambda key: elements(courses[key[0]]))
    return {number: share for (number,), share in picked}


def usual_runs(graph: KernelGraph) -> float:
    """Return the time to run all the timed requests once, as a multiple of the model's mean latency."""
    elements = _elements(graph)
    courses = graph.courses
    timed = _timed(graph, courses)
    mean = sum(elements(courses[number]) * share for number, share in timed.items())
    return sum(elements(courses[number]) for number in timed) / mean if mean else 1


def _elements(graph: KernelGraph) -> Callable[[Course], float]:
    """Return a function that counts the elements which all kernels write, as a quick measure of a request's work."""
    sizes = Counter((kernel.output.operand.type.size, kernel.segment) for kernel in graph.kernels)
    return lambda course: sum(
        value_of(size, course.values) * count * course.visits[segment] for (size, segment), count in sizes.items()
    )


def requests_for(model: Prepared, feeds: Feeds | None, seed: int, latency: float) -> list[Request]:
    """Return the requests to time, the smallest first. More follow, to check the model on.

    Those are one for each branch that the others leave out and, if the model is quick, more of the samples.
    `feeds` is the user's one request, if there is one.
    """
    expected = model.expected
    courses = expected.courses or model.graph.courses

    def request(number: int, share: float) -> Request:
        course = expected.courses[number] if expected.courses else None
        if feeds is not None:
            return Request({name: feeds[name] for name in expected.inputs}, share, course)
        if expected.samples:
            return Request(expected.arrays_of(expected.samples[number]), share, course)
        sizes = expected.requests[number]
        return Request(expected.noise(sizes, seed), share, course, is_compared=not _has_chaotic_past(model, sizes))

    shares = _timed(model.graph, courses)
    for segment in {kernel.segment for kernel in model.graph.kernels}:
        visitors = [number for number, course in enumerate(courses) if course.visits[segment]]
        if visitors and shares.keys().isdisjoint(visitors):
            shares[visitors[0]] = 0
    others = [number for number in range(len(expected.samples)) if number not in shares]
    count = min(int(_SAMPLE_SECONDS / max(latency, 1e-6)), _MOST_SAMPLES - len(shares), len(others))
    shares |= {others[position * len(others) // count]: 0 for position in range(count)}
    return [request(number, share) for number, share in shares.items()]


def _has_chaotic_past(model: Prepared, request: SymbolValues) -> bool:
    """Whether to leave a made-up request's outputs out of the check, in favour of those of prompts with no past.

    With noise in its caches, a quantised decoder magnifies one rounding until its outputs are unrelated.
    """
    decoder = model.expected.decoder
    if not decoder or not model.signature.is_quantized:
        return False
    least_past = min(decoder.lengths(other).past for other in model.expected.requests)
    return least_past == 0 and decoder.lengths(request).past > 0


def unseen(graph: KernelGraph, requests: Sequence[Request]) -> set[Variant]:
    """Return the variants that have a kernel which none of these requests is known to run."""
    if not graph.sizes.decided:
        return set()
    courses = [request.course for request in requests if request.course]
    return {k.variant for k in graph.kernels if not any(course.visits[k.segment] for course in courses)}
