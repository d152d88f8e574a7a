"""Which precisions each site of a model can have on a target, and those that the user forces."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias

from strop.codegen.back_ends import back_end_of
from strop.codegen.space import Space
from strop.errors import InputError, warn_while_compiling
from strop.graph.graph import Node
from strop.graph.kernels import Kernel, KernelGraph
from strop.graph.lookup import matching_sites
from strop.graph.precision.steps import REWRITTEN
from strop.graph.task import Task, Variant
from strop.ir.dtypes import FLOAT32
from strop.ops.precision import PRECISIONS, Narrowable, Precision, PrecisionName
from strop.targets import Target
from strop.templates import Workload

Offers: TypeAlias = dict[str, tuple[PrecisionName, ...]]  # by site, in the order of `PRECISIONS`


def site_kernels(sites: Mapping[str, Node], graph: KernelGraph) -> dict[str, Kernel]:
    """Return the kernel of each site, in a graph that has no kernels joined.

    In a narrowed graph, a site that became other operators has the first product that came from its node.
    """
    products: dict[str, deque[Kernel]] = defaultdict(deque)
    for kernel in graph.kernels:
        task = kernel.variant.task
        if kernel.nodes and (isinstance(task.op, Narrowable) or task.multiplies_integers):
            products[kernel.nodes[0]].append(kernel)
    return {site: products[node.origins[0]].popleft() for site, node in sites.items() if products[node.origins[0]]}


def with_precision(variant: Variant, precision: PrecisionName | None) -> Variant:
    """Return a site's variant with another precision, and the same layouts and epilogue."""
    op = variant.task.op
    assert isinstance(op, Narrowable)
    return replace(variant, task=Task(replace(op, precision=precision), variant.task.inputs))


def offers_of(sites: Mapping[str, Node], graph: KernelGraph, target: Target, stacked: Collection[Node]) -> Offers:
    """Return, for each site that has any, the precisions for which there are a fast instruction and a kernel.

    The `stacked` convolutions have several samples in one image, where a scale would span them.
    """
    fast = [precision for precision in PRECISIONS.values() if _is_fast(precision, target)]
    unscaled = [precision for precision in fast if precision.scaling == "none"]
    offers = {}
    for site, kernel in site_kernels(sites, graph).items():
        usable = unscaled if sites[site] in stacked else fast
        offered = tuple(
            x.name
            for x in usable
            if (x.name in REWRITTEN and REWRITTEN[x.name](sites[site])) or _has_template(kernel.variant, x, target)
        )
        if offered:
            offers[site] = offered
    return offers


def has_narrow_kernels(target: Target) -> bool:
    return any(template.precisions for template in back_end_of(target).templates)


def _is_fast(precision: Precision, target: Target) -> bool:
    if not has_narrow_kernels(target):
        return False
    if precision.narrows_only_weights:
        return not precision.weights.is_float or target.widens(precision.weights)
    try:
        narrow = target.dot(*precision.dot_types)
    except TypeError:
        return False
    # A row for any architecture is made of plain arithmetic.
    return narrow.architecture is not None and narrow.products > target.dot(FLOAT32).products


@lru_cache(maxsize=4096)
def _has_template(variant: Variant, precision: Precision, target: Target) -> bool:
    if not isinstance(variant.task.op, Narrowable):
        return False
    return Space(Workload(with_precision(variant, precision.name), target)).has_special_template


def forced_precisions(
    patterns: Sequence[tuple[str, str]], sites: Mapping[str, Node], offers: Offers, must_match: bool
) -> dict[str, PrecisionName | None]:
    """Return the precision that the user forces on each site, where it is offered. None stands for float32."""
    names = {site: {site, *node.origins} for site, node in sites.items()}
    asked = matching_sites(names, patterns, "precision", "a convolution or a matrix product", must_match)
    forced: dict[str, PrecisionName | None] = {}
    for site, name in asked.items():
        precision = next((offered for offered in offers.get(site, ()) if offered == name), None)
        if precision and PRECISIONS[precision].needs_calibration:
            raise InputError(f"{name} cannot be forced: it needs calibration. Tune with --tolerance and --inputs.")
        forced[site] = precision
    for name in dict.fromkeys(asked.values()):
        if must_match and name in PRECISIONS and name not in forced.values():
            warn_while_compiling(f"no kernel that was named can compute in {name} on this target, so none does.")
    return forced
