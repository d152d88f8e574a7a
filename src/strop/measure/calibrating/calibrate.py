"""From a model and samples to a `Calibration`."""

from collections.abc import Mapping, Sequence

import numpy as np

from strop.compiler.options import Options
from strop.compiler.prepare import Prepared
from strop.compiler.samples import Feeds
from strop.graph.graph import Graph, Input
from strop.graph.precision.calibrated.guard import guarded_outputs
from strop.graph.precision.calibrated.products import Product, can_be_calibrated
from strop.graph.precision.calibrated.routes import Channels, by_channel, roots, route
from strop.graph.precision.calibration import Calibration, Grid
from strop.graph.precision.samples import following
from strop.ir.dtypes import INT16
from strop.ir.loops import Array, ceil_div
from strop.measure.calibrating.activations import activations
from strop.measure.calibrating.bands import input_band
from strop.measure.calibrating.moments import site_calibration, some_windows
from strop.measure.calibrating.ranges import Ranges, choose_grids
from strop.ops import Elementwise

_MOST_WINDOWS = 1024  # of one product, over all samples
_MOST_WINDOW_ELEMENTS = 64 << 20  # of all products


def calibrate(model: Prepared, options: Options, samples: Sequence[Feeds]) -> Calibration:
    """Return the calibration of every site that can have one. None can if the model needs a guard and cannot get one.

    A sample does not count for a tensor in which it has NaN or infinity.
    """
    model = model.unnarrowed or model
    graph = model.wide.graph
    products = _products(model)
    nodes = {product.node for product in products.values()}
    inputs = [x for x in graph.inputs if _holds_magnitudes(x) and not nodes.isdisjoint(following(graph, [x]))]
    samples = [feeds for feeds in samples if all(np.isfinite(feeds[x.name]).all() for x in inputs)]
    if not products or not samples or graph.sizes.settings or (inputs and guarded_outputs(graph, inputs) is None):
        return Calibration()
    with np.errstate(all="ignore"):
        ranges, windows = _observe(model, options, products, samples)
        products = {site: x for site, x in products.items() if all(ranges[root].is_usable for root in roots(x.input))}
        grids = _grids(graph, list(products.values()), ranges)
    numbers = {root: number for number, root in enumerate(grids)}
    steps = {root: np.frombuffer(grid.steps, "<f4") for root, grid in grids.items()}
    sites = {}
    for site, product in products.items():
        own_grids = tuple(numbers[root] for root in roots(product.input))
        own_windows = np.concatenate(windows.pop(site))
        sites[site] = site_calibration(product, own_grids, own_windows, by_channel(product.input, steps))
    bands = (input_band(graph.inputs.index(x), [feeds[x.name] for feeds in samples]) for x in inputs)
    return Calibration(sites, tuple(grids.values()), tuple(bands))


def _holds_magnitudes(x: Input) -> bool:
    """Short integers are pixels or sound. Longer ones are taken for ids, whose size means nothing."""
    return x.dtype.is_float or (x.dtype.is_integer and x.dtype.bits <= INT16.bits)


def _products(model: Prepared) -> dict[str, Product]:
    """Return the sites that can be calibrated. Those inside branches and loops cannot be seen from outside."""
    outermost = set(model.wide.graph.nodes)
    sites = model.precision_sites.items()
    products = {site: Product(node) for site, node in sites if node in outermost and can_be_calibrated(node)}
    return {site: product for site, product in products.items() if np.isfinite(product.weights.array).all()}


def _observe(
    model: Prepared, options: Options, products: Mapping[str, Product], samples: Sequence[Feeds]
) -> tuple[dict[Channels, Ranges], dict[str, list[Array]]]:
    """Return the ranges of the roots, and some windows of each site."""
    ranges = {root: Ranges(root.count) for product in products.values() for root in roots(product.input)}
    readers: dict[Channels, list[str]] = {}
    for site, product in products.items():
        readers.setdefault(product.input, []).append(site)
    terms = sum(product.input.count * product.taps for product in products.values())
    count = ceil_div(min(_MOST_WINDOWS, _MOST_WINDOW_ELEMENTS // terms + 1), len(samples))
    windows = {site: [np.empty((0, x.input.count, x.taps), np.float32)] for site, x in products.items()}
    random = np.random.default_rng(0)
    for x, array in activations(model, options, list(dict.fromkeys([*ranges, *readers])), samples):
        if not np.isfinite(array).all():
            continue
        if x in ranges:
            ranges[x].add(array.reshape(-1, x.count))
        for site in readers.get(x, ()):
            windows[site].append(some_windows(products[site], array, count, random))
    return ranges, windows


def _grids(graph: Graph, products: Sequence[Product], ranges: Mapping[Channels, Ranges]) -> dict[Channels, Grid]:
    consumers = graph.consumers()
    grids: dict[Channels, Grid] = {}
    for family in _families(products):
        tensors = dict.fromkeys(x for product in family for x in route(product.input))
        has_residual = any(isinstance(reader.op, Elementwise) for x in tensors for reader in consumers[x.value])
        grids |= choose_grids({x: ranges[x] for x in tensors if x in ranges}, family, has_residual)
    return grids


def _families(products: Sequence[Product]) -> list[list[Product]]:
    """Group the products that shared roots link. Their inputs must have one zero point."""
    families: list[tuple[set[Channels], list[Product]]] = []
    for product in products:
        own_roots = set(roots(product.input))
        linked = [family for family in families if family[0] & own_roots]
        families = [family for family in families if not family[0] & own_roots]
        all_roots = own_roots.union(*(shared for shared, _ in linked))
        families.append((all_roots, [*(member for _, members in linked for member in members), product]))
    return [members for _, members in families]
