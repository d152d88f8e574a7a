"""The layouts of a model that are worth measuring, judged by estimates alone."""

from collections.abc import Mapping, Sequence

import numpy as np

from strop.codegen.space import default_schedule
from strop.compiler.options import Options
from strop.compiler.prepare import Prepared
from strop.graph.layout.sites import Layout
from strop.ir.loops import Array
from strop.ir.sizes import surely
from strop.ops import Conv, ConvTranspose, Pool
from strop.templates.cost import CYCLES_PER_SECOND
from strop.tuning.layouts.mixing import TimedLayouts, by_site, conversion_seconds, mixed

# A planar kernel's time over its estimate, if all goes well.
_HOPE = 0.85
_HOPE_WITH_FEW_FILTERS = 0.4  # the estimates of the usual layout are then the less certain ones
_SLIDING_SHARE = 0.08  # of a model's time in depthwise layers and pools, from which blocks are promising
_LEAST_PROMISE = 0.03  # of a model's time


def promising_layouts(model: Prepared, current: Mapping[str, Layout], options: Options) -> list[dict[str, Layout]]:
    """Return other layouts than the `current` ones. Each maps some of the open sites to a layout."""
    if not model.open_sites:
        return []
    usual = _estimates(model, {}, options)
    custom = [site for site, (main, *_) in model.open_sites.items() if main.op.kind == "custom"]
    candidates: list[dict[str, Layout]] = [
        {},
        dict.fromkeys(custom, "channels_last"),
        _planar(model, usual, custom, options),
        _blocked(model, usual, options),
    ]
    return [layouts for at, layouts in enumerate(candidates) if layouts not in (current, *candidates[:at])]


def _estimates(model: Prepared, layouts: Mapping[str, Layout], options: Options) -> Array:
    """Return the seconds at each open site, with default schedules."""
    graph = model.laid_out(layouts)
    cycles = {w.variant: default_schedule(w, options.exact).expected_cycles(w) for w in options.workloads(graph)}
    seconds = [cycles[kernel.variant] / CYCLES_PER_SECOND for kernel in graph.kernels]
    return by_site(graph, seconds, list(model.open_sites))


def _planar(model: Prepared, usual: Array, custom: Sequence[str], options: Options) -> dict[str, Layout]:
    """Vectors along the rows suit layers with too few channels to fill one."""
    sites = list(model.open_sites)
    hopes = {}
    for site, (main, *_) in model.open_sites.items():
        if main.op.prefers_channels_last and not main.inputs[0].dtype.is_float:
            continue  # the dot instructions for bytes need neighbouring channels
        if surely(main.shape[1] <= options.target.lanes):
            hopes[site] = _HOPE_WITH_FEW_FILTERS
        elif options.scope.wide or site in custom or surely(main.inputs[0].shape[1] < options.target.lanes):
            hopes[site] = _HOPE
    least_gain = _LEAST_PROMISE * usual.sum()
    if usual[[site in hopes for site in sites]].sum() < least_gain:
        return {}
    planar: dict[str, Layout] = dict.fromkeys(hopes, "planar")
    hoped = np.array([hopes.get(site, 1) for site in sites]) * _estimates(model, planar, options)
    chosen = mixed([TimedLayouts({}, usual), TimedLayouts(planar, hoped)], conversion_seconds(model, options), tied=())
    gain = (usual - hoped)[[site in chosen for site in sites]].sum()
    return chosen if gain > least_gain else {}


def _blocked(model: Prepared, usual: Array, options: Options) -> dict[str, Layout]:
    """A block's rows are contiguous, which suits windows that slide over each channel on its own."""
    # Only floats have blocks.
    ops = [main.op if main.dtype.is_float else None for main, *_ in model.open_sites.values()]
    slides = [isinstance(op, Pool) or (isinstance(op, Conv | ConvTranspose) and op.groups > 1) for op in ops]
    if not options.scope.wide and usual[slides].sum() < _SLIDING_SHARE * usual.sum():
        return {}
    blocked: dict[str, Layout] = dict.fromkeys(model.open_sites, "blocked")
    has_blocks = any(kernel.variant.has_blocks for kernel in model.laid_out(blocked).kernels)
    return blocked if has_blocks else {}
