"""Run a pipeline: its passes, then fusion, and from there to kernels in any layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from strop.graph.chains import find_joints
from strop.graph.dump import Dump
from strop.graph.fusion import Group, fuse
from strop.graph.graph import Graph
from strop.graph.kernels import KernelGraph
from strop.graph.last_rows import with_last_rows
from strop.graph.layout.caches import CacheLayout, find_caches
from strop.graph.layout.model import lay_out
from strop.graph.layout.sites import Layout, sites
from strop.graph.lookup import matching_sites
from strop.graph.passes.base import ModelPass, Pass
from strop.graph.passes.half_caches import append_before_widening
from strop.graph.pipeline import PASSES, ResolvedPipeline
from strop.graph.position_tables import within_tables
from strop.graph.precision.calibrated.guard import Guard
from strop.graph.precision.sites import Narrowing
from strop.graph.precision.steps import narrowed
from strop.graph.subgraphs import on_every_graph
from strop.graph.whole_windows import with_whole_windows
from strop.ir.sizes import greatest


@dataclass(frozen=True, eq=False)
class FusedGraph:
    """A graph after its passes, which can be laid out any number of times."""

    graph: Graph
    groups: Sequence[Group]
    kernel_passes: frozenset[str]
    forced: Mapping[str, Layout]  # the layouts that the user has chosen, by site
    caches: CacheLayout

    def open_sites(self) -> dict[str, Group]:
        """Return the groups whose layout the search may change."""
        if not self.kernel_passes >= {"layout_search", "channels_last"}:
            return {}
        return {name: group for name, group in sites(self.groups).items() if name not in self.forced}

    def closed_sites(self) -> tuple[str, ...]:
        """Return the sites that the user keeps from the search. The plans of such a pipeline are stored apart."""
        is_disabled = "strips" in self.kernel_passes and "layout_search" not in self.kernel_passes
        return tuple(site for site in sites(self.groups) if is_disabled or site in self.forced)

    def narrowed(self, narrowing: Narrowing) -> "FusedGraph":
        """Return the graph with some of its products in narrower precisions, and fused again."""
        if not narrowing.precisions:
            return self
        graph = narrowed(self.graph, narrowing)
        caches = find_caches(graph, graph.sizes.setting("room")) if self.caches.caches else self.caches
        return replace(self, graph=graph, groups=fuse(graph, "fuse" in self.kernel_passes), caches=caches)

    def kernels(self, layouts: Mapping[str, Layout] | None = None, guard: Guard | None = None) -> KernelGraph:
        kernels = lay_out(
            self.graph,
            [*self.groups, *(guard.groups if guard else ())],
            "channels_last" in self.kernel_passes,
            {**(layouts or {}), **self.forced},
            finds_ranges="fuse_ranges" in self.kernel_passes,
            finds_totals="fuse_means" in self.kernel_passes,
            caches=self.caches,
            afterwards=guard.graph if guard else None,
        )
        if "strips" in self.kernel_passes:
            return replace(kernels, joints=tuple(find_joints(kernels)))
        return kernels


def run_passes(graph: Graph, pipeline: ResolvedPipeline, dump: Dump, is_only_model: bool = True) -> FusedGraph:
    """Run the graph passes, and group the nodes into what will be kernels."""
    dump.graph("imported", graph)
    for graph_pass in pipeline.passes:
        run = partial(_after_pass, graph_pass)
        graph = run(graph) if isinstance(graph_pass, ModelPass) else on_every_graph(run, graph)
        dump.graph(graph_pass.name, graph)
    caches = CacheLayout()
    if "caches" in pipeline.kernel_passes and graph.sizes.count:
        graph, caches = _with_caches(graph)
        if caches.caches:
            dump.graph("caches", graph)
    groups = fuse(graph, "fuse" in pipeline.kernel_passes)
    return FusedGraph(graph, groups, pipeline.kernel_passes, _forced(groups, pipeline.layouts, is_only_model), caches)


def _with_caches(graph: Graph) -> tuple[Graph, CacheLayout]:
    """Give a model that has caches its settings. Any other is returned as it is."""
    room = graph.sizes.with_setting("room").setting("room")
    layout = find_caches(graph, room)
    narrow = append_before_widening(graph)
    if narrow is not graph:
        narrow_layout = find_caches(narrow, room)
        if len(narrow_layout.caches) > len(layout.caches):
            graph = narrow
            layout = narrow_layout
    if not layout.caches:
        return graph, layout
    graph = with_whole_windows(within_tables(graph, layout.new_rows), layout.caches, room)
    sizes = graph.sizes.with_setting("room")
    both = sizes.with_setting("last_rows")
    presents = {cache.present for cache in layout.caches}
    cut = with_last_rows(graph, presents, layout.new_rows, greatest(both.setting("last_rows"), 1))
    graph = replace(graph, sizes=sizes) if cut is None else replace(cut, sizes=both)
    return graph, find_caches(graph, room)  # whose nodes may be new ones


def _after_pass(graph_pass: Pass, graph: Graph) -> Graph:
    is_built_in = graph_pass in PASSES
    graph = graph_pass(graph) if is_built_in else graph_pass.checked(graph)
    return graph.without_dead_nodes()  # passes and fusion count each value's readers


def _forced(groups: Sequence[Group], layouts: Sequence[tuple[str, Layout]], must_match: bool) -> dict[str, Layout]:
    """Return the layout that the user forces on each site."""
    names = {site: {site, *(x for node in group for x in node.origins)} for site, group in sites(groups).items()}
    return matching_sites(names, layouts, "layout", "a convolution", must_match)
