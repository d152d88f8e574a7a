"""The passes in order, and the user's changes to them. `fused.py` runs them."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, get_args

from strop.errors import InputError
from strop.graph.graph import Graph
from strop.graph.layout.sites import Layout
from strop.graph.passes.activations import recognise_gelu, recognise_hard_swish
from strop.graph.passes.attention import fuse_attention
from strop.graph.passes.base import ModelPass, Pass
from strop.graph.passes.batch_norm import fold_batch_norm
from strop.graph.passes.broadcasts import broadcast_early
from strop.graph.passes.concats import nest_concats
from strop.graph.passes.constants import fold_constants
from strop.graph.passes.extremes import take_maxima_early
from strop.graph.passes.float_weights import pack_float_weights
from strop.graph.passes.kept_axes import keep_reduced_axes
from strop.graph.passes.key_major import put_queries_first
from strop.graph.passes.late_views import delay_views
from strop.graph.passes.log_softmax import recognise_log_partition
from strop.graph.passes.lookups import fold_into_tables, look_up_one_hots
from strop.graph.passes.merged_heads import keep_heads_apart
from strop.graph.passes.normalization import recognise_normalization
from strop.graph.passes.repeats import merge_repeats
from strop.graph.passes.rotary import recognise_rotary
from strop.graph.passes.softmax import recognise_softmax
from strop.graph.passes.views import merge_views
from strop.graph.quantized import dequantize_in_readers, use_floats, use_integers
from strop.graph.quantized.packed_layers import fuse_packed_products
from strop.graph.quantized.packing import pack_weights
from strop.ops.precision import FULL_PRECISION, PRECISIONS
from strop.suggestions import did_you_mean
from strop.system import shell
from strop.system.files import PathLike

# Each with the optimisation level from which it runs. Users name them, so the names stay.
PASSES = (
    Pass("pack_weights", pack_weights, 1),  # these come first, or quantised weights would be folded into floats
    Pass("use_integers", use_integers, 1),
    Pass("use_floats", use_floats, 1),  # each back end skips either this one or the two before
    Pass("fold_constants", fold_constants, 1),
    Pass("merge_views", merge_views, 1),
    Pass("keep_reduced_axes", keep_reduced_axes, 2),
    Pass("merge_repeats", merge_repeats, 1),  # patterns compare values by identity
    Pass("recognise_log_partition", recognise_log_partition, 1),
    Pass("recognise_gelu", recognise_gelu, 2),
    Pass("recognise_hard_swish", recognise_hard_swish, 2),
    Pass("recognise_softmax", recognise_softmax, 2),
    Pass("recognise_rotary", recognise_rotary, 2),
    Pass("look_up_one_hots", look_up_one_hots, 2),
    Pass("fold_into_tables", fold_into_tables, 2),
    Pass("take_maxima_early", take_maxima_early, 2),
    Pass("broadcast_early", broadcast_early, 2),
    Pass("delay_views", delay_views, 2),
    Pass("merge_views", merge_views, 2),
    Pass("recognise_normalization", recognise_normalization, 2),
    Pass("put_queries_first", put_queries_first, 2),
    Pass("keep_heads_apart", keep_heads_apart, 2),
    Pass("fuse_attention", fuse_attention, 2),
    ModelPass("pack_float_weights", pack_float_weights, 2),  # before factors are folded into them
    Pass("fold_batch_norm", fold_batch_norm, 1),  # after the patterns, whose factors it would take away
    Pass("fuse_packed_products", fuse_packed_products, 2),
    Pass("nest_concats", nest_concats, 2),
    Pass("dequantize_in_readers", dequantize_in_readers, 2),
)
# These come last, and make and arrange kernels. Users add and disable them by name, like the others.
KERNEL_PASSES = {
    "caches": 2,
    "fuse": 2,
    "channels_last": 2,
    "fuse_ranges": 2,
    "fuse_means": 2,
    "strips": 3,
    "layout_search": 3,
}
HIGHEST_LEVEL = 3

# The built-in names of version 0.1. Never add one: a user's pass may have it already, and then shares it.
_RESERVED_NAMES = (
    *("fold_constants", "merge_views", "merge_repeats", "recognise_log_partition", "recognise_gelu", "delay_views"),
    *("recognise_normalization", "put_queries_first", "fuse_attention", "fold_batch_norm", "nest_concats"),
    *("fuse", "channels_last", "strips", "layout_search"),
)

AnyPass: TypeAlias = Pass | Callable[[Graph], Graph] | str
BySite: TypeAlias = str | Mapping[str, str] | Iterable[tuple[str, str]] | None


@dataclass(frozen=True, init=False)
class Pipeline:
    """The passes that turn a model into kernels. Give the same one to `tune` and `compile`.

    See docs/extending/passes.md for the built-in passes.

    opt_level: The same as the argument `opt_level` of `strop.compile`.
    passes: Passes to run at any level. Each is a `Pass`, or the name of a built-in pass or of a plugin's.
    disabled: The names of passes to leave out.
    dump: A folder into which to write the graph after each pass, and the kernels.
    layouts: `"channels_last"`, `"planar"` or `"blocked"`, to force on all convolutions and pools. A dict forces one for
        each node, kernel or glob that it names.
    precisions: A precision such as `"int16"`, or a dict as for `layouts`. It is used wherever Strop has such a kernel,
        whatever error it causes.
    """

    opt_level: int | None
    passes: tuple[Pass | str, ...]
    disabled: tuple[str, ...]
    dump: Path | None
    layouts: tuple[tuple[str, Layout], ...]
    precisions: tuple[tuple[str, str], ...]

    def __init__(
        self,
        opt_level: int | None = None,
        passes: AnyPass | Iterable[AnyPass] = (),
        disabled: str | Iterable[str] = (),
        dump: PathLike | None = None,
        layouts: BySite = None,
        precisions: BySite = None,
    ) -> None:
        if not isinstance(dump, str | os.PathLike | None):
            raise InputError(f"dump must be the path of a folder, not {dump!r}.")
        vars(self).update(
            opt_level=None if opt_level is None else checked_level(opt_level),
            passes=tuple(x if isinstance(x, str | Pass) else Pass.of(x) for x in one_or_many(passes)),
            disabled=tuple(x.name if isinstance(x, Pass) else str(x) for x in one_or_many(disabled)),
            dump=None if dump is None else Path(dump).expanduser().absolute(),
            layouts=_checked_by_site(layouts, "layout", get_args(Layout)),
            precisions=_checked_by_site(precisions, "precision", (FULL_PRECISION, *PRECISIONS)),
        )


def one_or_many(given: object) -> tuple[Any, ...]:
    """Return an argument that may be None, one thing or several as a tuple. A string is one thing."""
    if given is None:
        return ()
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else (given,)


def checked_level(level: int) -> int:
    if level not in range(HIGHEST_LEVEL + 1):
        raise InputError(f"there is no optimisation level {level!r}. Give 0, 1, 2 or 3.")
    return level


def _checked_by_site(given: BySite, subject: str, known: Sequence[str]) -> tuple[tuple[str, str], ...]:
    try:
        pairs = {"*": given} if isinstance(given, str) else dict(given or {})
    except (TypeError, ValueError):
        raise InputError(f'{given!r} names no {subject}s. Write "{known[1]}", or {{"conv1": "{known[1]}"}}.') from None
    spelt = {str(name): str(choice).strip().lower().replace("-", "_") for name, choice in pairs.items()}
    for choice in spelt.values():
        if choice not in known:
            raise InputError(f"there is no {subject} {choice!r}. Choose from {', '.join(known)}.")
    return tuple(spelt.items())


@dataclass(frozen=True)
class ResolvedPipeline:
    """What a `Pipeline` comes to: the passes that will run, once its level is applied and its names are looked up."""

    passes: tuple[Pass, ...] = PASSES
    kernel_passes: frozenset[str] = frozenset(KERNEL_PASSES)
    layouts: tuple[tuple[str, Layout], ...] = ()
    dump: Path | None = None
    precisions: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, pipeline: Pipeline, level: int | None = None, offered: Sequence[Pass] = ()) -> "ResolvedPipeline":
        """Resolve a pipeline. `offered` are the passes of plugins, and `level` is the `opt_level` given beside it."""
        levels = {checked_level(x) for x in (level, pipeline.opt_level) if x is not None} or {HIGHEST_LEVEL}
        if len(levels) > 1:
            raise InputError(f"opt_level is {level}, but the pipeline's is {pipeline.opt_level}. Give only one.")
        ordered = _ordered([*offered, *(x for x in pipeline.passes if isinstance(x, Pass))])
        known = dict.fromkeys([*(x.name for x in ordered), *KERNEL_PASSES])
        asked = [x if isinstance(x, str) else x.name for x in pipeline.passes]
        for name in (*asked, *pipeline.disabled):
            if name not in known:
                raise InputError(f"there is no pass {name!r}.{did_you_mean(name, known)} Known: {', '.join(known)}.")
            if name in asked and name in pipeline.disabled:
                raise InputError(f"the pass {name!r} is both added and disabled. Keep one.")

        def runs(name: str, from_level: int | None) -> bool:
            is_in_level = from_level is not None and from_level <= max(levels)
            return name in asked or (is_in_level and name not in pipeline.disabled)

        kernel_passes = frozenset(name for name, least in KERNEL_PASSES.items() if runs(name, least))
        passes = tuple(x for x in ordered if runs(x.name, x.level))
        return cls(passes, kernel_passes, pipeline.layouts, pipeline.dump, pipeline.precisions)

    @property
    def is_usual(self) -> bool:
        """Whether it is the default, but for the passes that plugins run unasked."""
        passes = tuple(x for x in self.passes if x in PASSES or x.level is None)
        return replace(self, passes=passes) == ResolvedPipeline()

    @property
    def flags(self) -> tuple[str, ...]:
        """The fewest flags that ask for it, such as `("--opt-level 1", "--pass fuse")`. The default needs none."""
        spellings = []
        for level in range(HIGHEST_LEVEL, -1, -1):
            usual = ResolvedPipeline.of(Pipeline(level))._names
            flags = [] if level == HIGHEST_LEVEL else [f"--opt-level {level}"]
            flags += [f"--pass {name}" for name in sorted(self._names - usual)]
            flags += [f"--disable-pass {name}" for name in sorted(usual - self._names)]
            spellings.append(flags)
        forced = [
            f"{flag} {shell.quote(choice if name == '*' else f'{name}={choice}')}"
            for flag, pairs in (("--layout", self.layouts), ("--precision", self.precisions))
            for name, choice in pairs
        ]
        return (*min(spellings, key=len), *forced)

    @property
    def _names(self) -> frozenset[str]:
        return self.kernel_passes | {graph_pass.name for graph_pass in self.passes}

    def without(self, names: frozenset[str]) -> "ResolvedPipeline":
        passes = tuple(x for x in self.passes if x.name not in names)
        return replace(self, passes=passes, kernel_passes=self.kernel_passes - names)

    def for_one_of_many(self, model: str) -> "ResolvedPipeline":
        return replace(self, dump=self.dump and self.dump / re.sub(r"^\.|[^\w.#-]", "_", model))


def _ordered(own: Sequence[Pass]) -> list[Pass]:
    """Return the built-in passes with the user's among them. Those that ask for one place keep their order."""
    own = list(dict.fromkeys(own))
    taken = [*(x.name for x in PASSES), *KERNEL_PASSES]
    reserved = {*_RESERVED_NAMES}
    for graph_pass in own:
        if graph_pass.name in reserved:
            raise InputError(f"two passes are called {graph_pass.name!r}. Give yours another name.")
        reserved.add(graph_pass.name)
        taken.append(graph_pass.name)

    def with_neighbours(graph_pass: Pass) -> list[Pass]:
        name = graph_pass.name
        alike = [x for x in own if x.name == name] or [x for x in PASSES if x.name == name]
        before = [y for x in own if x.before == name and graph_pass is alike[0] for y in with_neighbours(x)]
        after = [y for x in own if x.after == name and graph_pass is alike[-1] for y in with_neighbours(x)]
        return [*before, graph_pass, *after]

    last = [x for x in own if x.after is None and x.before in (None, "fuse")]
    ordered = [y for x in (*PASSES, *last) for y in with_neighbours(x)]
    for graph_pass in own:
        if graph_pass not in ordered:
            anchor = str(graph_pass.before or graph_pass.after)
            hint = "" if anchor in taken else did_you_mean(anchor, taken)
            raise InputError(
                f"the pass {graph_pass.name!r} cannot run {'before' if graph_pass.before else 'after'} {anchor!r}."
                f"{hint} Name a pass that has a place of its own; the last place is before 'fuse'."
            )
    return ordered
