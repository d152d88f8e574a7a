"""Give a model's products their precisions: mark the nodes, and then rewrite those that need other operators."""

from collections.abc import Callable

from strop.errors import InputError
from strop.graph.graph import Graph, Node
from strop.graph.precision import weights
from strop.graph.precision.calibrated.products import can_be_calibrated
from strop.graph.precision.calibrated.rewrite import use_calibrated_integers
from strop.graph.precision.sites import Narrowing, marked, precision_sites
from strop.graph.subgraphs import on_every_graph
from strop.ops.precision import PRECISIONS, PrecisionName

# Each takes the whole model, in which the sites are marked already, and goes into branches and loops by itself.
# Until a step has changed the graph, `precision_sites` finds the same names in it as before the marking.
STEPS: tuple[Callable[[Graph, Narrowing], Graph], ...] = (use_calibrated_integers, weights.narrow_weights)

# The precisions whose marked nodes a step replaces by other operators, and at which sites it can. Anywhere else, a
# precision stays a field of the operator, and needs a template that declares it.
REWRITTEN: dict[PrecisionName, Callable[[Node], bool]] = {
    "int8": weights.can_round_blocks,
    "int8_calibrated": can_be_calibrated,
    "weights_float16": weights.can_have_float16_weights,
    "weights_int8": weights.can_have_int8_weights,
}


def narrowed(graph: Graph, narrowing: Narrowing) -> Graph:
    """Return the model with its sites in the precisions that `narrowing` gives them."""
    sites = precision_sites(graph)
    for name, precision in narrowing.precisions.items():
        _require_possible(name, sites[name], precision)
    graph = marked(graph, {sites[name]: precision for name, precision in narrowing.precisions.items()})
    for step in STEPS:
        graph = on_every_graph(Graph.without_dead_nodes, step(graph, narrowing))
    return graph


def _require_possible(name: str, site: Node, precision: PrecisionName) -> None:
    """Refuse a precision that only a step can give, at a site where that step cannot. A record may have been edited."""
    needs_step = PRECISIONS[precision].narrows_only_weights or PRECISIONS[precision].needs_calibration
    if needs_step and not REWRITTEN[precision](site):
        raise InputError(
            f"the stored plan gives node {name!r} the precision {precision}, which that node cannot have. "
            "Tune the model again, with a new database."
        )
