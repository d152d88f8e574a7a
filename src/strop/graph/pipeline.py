"""From an imported graph to kernels: the passes, in order, each with the optimisation level from which it runs."""

from dataclasses import replace

from strop.graph.chains import find_joints
from strop.graph.fusion import fuse
from strop.graph.graph import Graph
from strop.graph.kernels import KernelGraph
from strop.graph.layout import lay_out
from strop.graph.passes.attention import fuse_attention
from strop.graph.passes.batch_norm import fold_batch_norm
from strop.graph.passes.concats import nest_concats
from strop.graph.passes.constants import fold_constants
from strop.graph.passes.dead_nodes import remove_dead_nodes
from strop.graph.passes.gelu import recognise_gelu
from strop.graph.passes.key_major import put_queries_first
from strop.graph.passes.late_views import delay_views
from strop.graph.passes.log_softmax import recognise_log_partition
from strop.graph.passes.normalization import recognise_normalization
from strop.graph.passes.repeats import merge_repeats
from strop.graph.passes.views import merge_views

PASSES = (
    (1, fold_constants),
    (1, merge_views),
    (1, merge_repeats),  # patterns compare values by identity
    (1, recognise_log_partition),
    (2, recognise_gelu),
    (2, delay_views),
    (2, merge_views),
    (2, recognise_normalization),
    (2, put_queries_first),
    (2, fuse_attention),
    (1, fold_batch_norm),  # after the patterns, whose factors it would take away
    (2, nest_concats),
)


def to_kernels(graph: Graph, level: int = 3) -> KernelGraph:
    for least, graph_pass in PASSES:
        if level >= least:
            graph = remove_dead_nodes(graph_pass(graph))  # passes and fusion count each value's readers
    kernels = lay_out(graph, fuse(graph, level >= 2), is_optimised=level >= 2)
    return replace(kernels, joints=tuple(find_joints(kernels.kernels))) if level >= 3 else kernels
