"""From an imported graph to kernels: the passes, in order."""

from strop.graph.fusion import fuse
from strop.graph.graph import Graph
from strop.graph.kernels import KernelGraph
from strop.graph.layout import lay_out
from strop.graph.passes.batch_norm import fold_batch_norm
from strop.graph.passes.constants import fold_constants
from strop.graph.passes.dead_nodes import remove_dead_nodes

PASSES = (
    remove_dead_nodes,  # first, so that nothing unused is evaluated
    fold_constants,
    fold_batch_norm,  # needs its scales as constants
    remove_dead_nodes,  # fusion counts each value's readers
)


def to_kernels(graph: Graph, level: int = 3) -> KernelGraph:
    for graph_pass in PASSES:
        graph = graph_pass(graph)
    return lay_out(graph, fuse(graph, level >= 2))
