"""Run a pipeline: its passes, then fusion, and from there to kernels in any layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from strop.errors import InputError
from strop.graph.chains import find_joints
from strop.graph.dump import Dump
from strop.graph.fusion import Group, fuse
from strop.graph.graph import Graph
from strop.graph.kernels import KernelGraph
from strop.graph.layout.placement import lay_out
from strop.graph.layout.sites import Layout, sites
from strop.graph.pipeline import PASSES, Recipe
from strop.suggestions import did_you_mean


@dataclass(frozen=True, eq=False)
class Fused:
    """A graph after its passes, which can be laid out any number of times."""

    graph: Graph
    groups: Sequence[Group]
    steps: frozenset[str]
    forced: Mapping[str, Layout]

    def open_sites(self) -> dict[str, Group]:
        """The groups whose layout the search may change."""
        if not self.steps >= {"layout_search", "channels_last"}:
            return {}
        return {name: group for name, group in sites(self.groups).items() if name not in self.forced}

    def closed_sites(self) -> tuple[str, ...]:
        """Those that the user keeps from the search. The plans of such a pipeline are stored apart."""
        is_disabled = "strips" in self.steps and "layout_search" not in self.steps
        return tuple(site for site in sites(self.groups) if is_disabled or site in self.forced)

    def kernels(self, layouts: Mapping[str, Layout] | None = None, joints: bool = True) -> KernelGraph:
        kernels = lay_out(self.graph, self.groups, "channels_last" in self.steps, {**(layouts or {}), **self.forced})
        if joints and "strips" in self.steps:
            return replace(kernels, joints=tuple(find_joints(kernels.kernels)))
        return kernels


def run_passes(graph: Graph, recipe: Recipe, dump: Dump, is_only_model: bool = True) -> Fused:
    dump.graph("imported", graph)
    for graph_pass in recipe.passes:
        graph = graph_pass(graph) if graph_pass in PASSES else graph_pass.checked(graph)
        graph = graph.without_dead_nodes()  # passes and fusion count each value's readers
        dump.graph(graph_pass.name, graph)
    groups = fuse(graph, "fuse" in recipe.steps)
    return Fused(graph, groups, recipe.steps, _forced(groups, recipe.layouts, is_only_model))


def _forced(groups: Sequence[Group], layouts: Sequence[tuple[str, Layout]], must_match: bool) -> dict[str, Layout]:
    """A name counts for more than a glob, and a later glob for more than an earlier one."""
    names = {site: {site, *(x for node in group for x in node.origins)} for site, group in sites(groups).items()}
    by_glob, by_name = dict[str, Layout](), dict[str, Layout]()
    for pattern, layout in layouts:
        named = [site for site in names if pattern in names[site]]
        found = named or [site for site in names if any(fnmatchcase(name, pattern) for name in names[site])]
        if must_match and not found and pattern != "*":
            near = did_you_mean(pattern, set().union(*names.values()))
            raise InputError(f"no kernel whose layout can be chosen matches {pattern!r}.{near} Name a convolution.")
        (by_name if named else by_glob).update(dict.fromkeys(found, layout))
    return by_glob | by_name
