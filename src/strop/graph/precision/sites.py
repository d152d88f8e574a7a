"""Precision sites are the products of float32 whose precision can be chosen."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from strop.graph.deferred import before_widening
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.layout.sites import UniqueNames, kernel_name
from strop.graph.precision.calibration import Calibration
from strop.graph.subgraphs import Body, WithBodies, all_nodes
from strop.ir.dtypes import FLOAT32, HALF_DTYPES, DType
from strop.ops.packed import PackedMatMul
from strop.ops.precision import PRECISIONS, Narrowable, PrecisionName


@dataclass(frozen=True)
class Narrowing:
    """The precisions that a model's products get, and the calibration that those need."""

    precisions: Mapping[str, PrecisionName]  # by site; the others stay in float32
    calibration: Calibration = field(default_factory=Calibration)  # for the precisions that need one

    @classmethod
    def of(cls, precisions: Mapping[str, PrecisionName], calibration: Calibration | None) -> "Narrowing":
        """Keep only the calibration that is used. A site that needs one and has none stays in float32."""
        calibration = calibration or Calibration()
        calibrated = {site for site, name in precisions.items() if PRECISIONS[name].needs_calibration}
        kept = {site: name for site, name in precisions.items() if site not in calibrated or site in calibration.sites}
        return cls(kept, calibration.only(calibrated))


def precision_sites(graph: Graph) -> dict[str, Node]:
    """Return the sites of a model and of its branches and loops, in order, each named after its node."""
    names = UniqueNames()
    return {names.unique(kernel_name(node)): node for node in all_nodes(graph) if _is_site(node)}


def _is_site(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Narrowable) or op.is_exact or node.dtype != FLOAT32:
        return False
    if isinstance(op, PackedMatMul) and (op.rounds or not op.encoding.has_floats):
        return False
    return all(value.type.size for value in (node, *node.inputs))


def declared_half(graph: Graph) -> DType | None:
    """Return the float of 16 bits that an input of a model has as it was read, or most of its weights.

    Small weights have been widened by then, and do not tell.
    """
    for value in graph.inputs:
        if value.dtype in HALF_DTYPES:
            return value.dtype
    elements = Counter[DType]()
    for constant in {x for node in all_nodes(graph) for x in node.inputs if isinstance(x, Constant)}:
        elements[before_widening(constant).dtype] += constant.type.size
    return next((dtype for dtype in HALF_DTYPES if 2 * elements[dtype] > elements.total()), None)


def marked(graph: Graph, precisions: Mapping[Node, PrecisionName]) -> Graph:
    """Return the graph with the field `precision` set on these nodes. All nodes keep their order."""

    def rule(node: Node, original: Node) -> Value:
        if isinstance(node.op, WithBodies):
            bodies = tuple(Body(marked(body.graph, precisions)) for body in node.op.bodies)
            return replace(node, op=replace(node.op, bodies=bodies))
        if isinstance(node.op, Narrowable) and original in precisions:
            return replace(node, op=replace(node.op, precision=precisions[original]))
        return node

    return graph.rewrite(rule)
