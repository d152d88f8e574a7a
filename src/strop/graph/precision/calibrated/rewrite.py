"""Turn the sites that are marked `int8_calibrated` into the integer products of quantised models.

    relu(conv(x, w) + b + skip)  ->  relu(float(integer_conv(quantize(x), w') + b') * scales + dequantize(skip'))

A tensor is quantised at its root, where the kernel that computes it can do so. If nothing else needs its floats,
only bytes are stored: pools, concatenations and residual connections then read those.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from strop.errors import InputError
from strop.graph.graph import Constant, Graph, Input, Node, Value
from strop.graph.patterns import function_of
from strop.graph.precision.calibrated.products import Product
from strop.graph.precision.calibrated.routes import Channels, by_channel, roots, route, sources
from strop.graph.precision.calibrated.weights import rounded_weights
from strop.graph.precision.calibration import Calibration, SiteCalibration
from strop.graph.precision.sites import Narrowing, precision_sites
from strop.graph.quantized.nodes import NodeMaker, number
from strop.graph.quantized.products import integer_op
from strop.graph.quantized.rescaling import fold_scales, is_normalised
from strop.ir.dtypes import FLOAT16, FLOAT32, UINT8
from strop.ir.loops import Array
from strop.ops import Elementwise, Pad

_BORDER = ":quantize"  # after a site's name, it names the node that rounds that site's input


def use_calibrated_integers(graph: Graph, narrowing: Narrowing) -> Graph:
    names = [site for site, precision in narrowing.precisions.items() if precision == "int8_calibrated"]
    if not names:
        return graph
    sites = precision_sites(graph)
    chosen = {node: narrowing.calibration.sites[site] for site, node in sites.items() if site in names}
    if not _fits(narrowing.calibration, graph, chosen):
        raise InputError("the stored calibration does not fit this model. Tune it again, with a new database.")
    graph = graph.rewrite(_Rewrite(graph, chosen, narrowing.calibration).rule).without_dead_nodes()
    return fold_scales(graph).rewrite(_without_division)


def _fits(calibration: Calibration, graph: Graph, chosen: Mapping[Node, SiteCalibration]) -> bool:
    """Whether each part has the size that the model needs. An exported record may have been edited."""
    grids = dict(enumerate(calibration.grids))
    for site, entry in chosen.items():
        product = Product(site)
        terms = product.input.count * product.taps
        step_bytes = [len(grids[at].steps) if at in grids else None for at in entry.grids]
        if step_bytes != [FLOAT32.nbytes(root.count) for root in roots(product.input)]:
            return False
        if len(entry.means) not in (0, FLOAT16.nbytes(terms)) or len(entry.loadings) % terms:
            return False
        if entry.loadings and len(entry.spreads) != FLOAT16.nbytes(terms):
            return False
    has_byte_zeros = all(0 <= grid.zero <= UINT8.max for grid in calibration.grids)
    return has_byte_zeros and all(0 <= band.input < len(graph.inputs) for band in calibration.bands)


def _without_division(node: Node, _: Node) -> Value:
    """Multiply where `fold_scales` has found no constant to take the steps. No other engine must round alike."""
    if function_of(node) != "quantize" or not node.origins[-1].endswith(_BORDER):
        return node
    x, steps, zero = node.inputs
    assert isinstance(steps, Constant)
    make = NodeMaker(node.origins)
    return make.apply("round_to", make.apply("mul", x, Constant.of(1 / steps.array)), zero)


class _Rewrite:
    """All its tables go by the nodes of the original graph."""

    def __init__(self, graph: Graph, chosen: dict[Node, SiteCalibration], calibration: Calibration) -> None:
        self._chosen = chosen
        self._consumers = graph.consumers()
        self._results = set(graph.results)
        self._steps: dict[Channels, Array] = {}  # of each root
        self._zeros: dict[Channels, Constant] = {}  # of every tensor on a route
        self._readers: dict[Channels, Node] = {}  # the first site that each of those leads to
        for site, entry in chosen.items():
            x = Product(site).input
            grids = [calibration.grids[at] for at in entry.grids]
            self._steps |= {root: np.frombuffer(grid.steps, "<f4") for root, grid in zip(roots(x), grids, strict=True)}
            for each in route(x):
                self._zeros.setdefault(each, number(grids[0].zero, UINT8))
                self._readers.setdefault(each, site)
        self._epilogues = self._find_epilogues(graph)
        self._only_bytes = self._find_only_bytes(graph)
        self._biases = {site: add for site in chosen if (add := self._bias_addition(site))}
        self._replaced: dict[Value, Value] = {}
        self._integers: dict[Channels, Value] = {}

    # What the graph is like

    def _find_epilogues(self, graph: Graph) -> set[Node]:
        """Return the elementwise nodes that follow a chosen site."""
        found: set[Node] = set()
        for node in graph.nodes:
            earlier = (x for x in node.inputs if x.shape == node.shape and not self._is_on_route(x))
            if isinstance(node.op, Elementwise) and any(x in found or x in self._chosen for x in earlier):
                found.add(node)
        return found

    def _is_on_route(self, value: Value) -> bool:
        return any(Channels(value, axis) in self._readers for axis in range(len(value.shape)))

    def _find_only_bytes(self, graph: Graph) -> dict[Value, Channels]:
        """Return the tensors on routes whose floats no reader needs."""
        on_routes = {x.value: x for x in self._readers}
        found: dict[Value, Channels] = {}

        def takes_bytes(reader: Node, x: Channels) -> bool:
            if reader in self._chosen:
                return Product(reader).input == x
            if reader in found and x in sources(found[reader]):
                return True
            # A transformer's residual connections stay in float32: they pass every error on to all later layers.
            is_exact = any(isinstance(root.value, Input) or is_normalised(root.value) for root in roots(x))
            return reader in self._epilogues and reader.shape == x.value.shape and not is_exact

        for node in reversed(graph.nodes):
            x = on_routes.get(node)
            if x and node not in self._results and all(takes_bytes(reader, x) for reader in self._consumers[node]):
                found[node] = x
        return found

    def _bias_addition(self, site: Node) -> Node | None:
        """Return a site's only reader, if it adds a finite constant to each channel."""
        add, *others = self._consumers[site] or [site]
        if others or site in self._results or function_of(add) != "add" or add.shape != site.shape:
            return None
        bias = next((x for x in add.inputs if isinstance(x, Constant)), None)
        if bias is None:
            return None
        axes = enumerate(bias.shape, len(site.shape) - len(bias.shape))
        is_by_channel = all(size == 1 or axis == Product(site).output.axis for axis, size in axes)
        return add if is_by_channel and np.isfinite(bias.array).all() else None

    # What it becomes

    def rule(self, node: Node, original: Node) -> Value:
        self._replaced[original] = self._replacement(node, original)
        return self._replaced[original]

    def _replacement(self, node: Node, original: Node) -> Value:
        if original in self._chosen:
            return self._product(Product(original))
        for x in original.inputs:
            if isinstance(x, Node) and self._biases.get(x) is original:
                return self._replaced[x]
        if original in self._epilogues and any(x in self._only_bytes for x in original.inputs):
            pairs = zip(original.inputs, node.inputs)
            inputs = (self._decoded(x, original) if x in self._only_bytes else new for x, new in pairs)
            return replace(node, inputs=tuple(inputs))
        return node

    def _product(self, product: Product) -> Value:
        site = product.node
        add = self._biases.get(site)
        bias = np.zeros(product.output.count, FLOAT32.numpy)
        if add:
            bias += next(x.array.ravel() for x in add.inputs if isinstance(x, Constant))
        x = product.input
        weights = rounded_weights(product, bias, by_channel(x, self._steps), self._chosen[site])
        sums = Node.of(integer_op(site.op), (self._rounded(x), weights.integers, self._zeros[x]), site.origins)
        make = NodeMaker((add or site).origins)
        return make.apply("mul", make.cast(make.apply("add", sums, weights.bias), FLOAT32), weights.scales)

    def _parameters(self, x: Channels) -> tuple[Constant, Constant]:
        return x.constant(by_channel(x, self._steps)), self._zeros[x]

    def _decoded(self, value: Value, reader: Node) -> Value:
        """Each reader gets a node of its own, which fusion puts into that reader's kernel."""
        x = self._only_bytes[value]
        return NodeMaker(reader.origins).apply("dequantize", self._rounded(x), *self._parameters(x))

    def _rounded(self, x: Channels) -> Value:
        """Return the integers of a tensor on a route. They start where the last floats are that must be computed."""
        if x not in self._integers:
            node = x.value
            parts = sources(x) if self._only_bytes.get(node) == x else []
            if isinstance(node, Node) and parts:
                fill = [self._zeros[x]] if isinstance(node.op, Pad) and node.op.mode == "constant" else []
                self._integers[x] = Node.of(node.op, (*map(self._rounded, parts), *fill), node.origins)
            else:
                make = NodeMaker([self._readers[x].origins[0] + _BORDER])
                self._integers[x] = make.apply("quantize", self._replaced.get(node, node), *self._parameters(x))
        return self._integers[x]
