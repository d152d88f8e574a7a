"""How far the outputs of two engines may be apart, and the referee that decides it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from strop.compiler.tolerance import DEFAULT_TOLERANCE, Tolerance
from strop.ir.dtypes import DType, is_float_dtype
from strop.ir.loops import Array
from strop.report.peers.engines import REFEREE, EngineSetup, Feeds, is_installed
from strop.report.peers.worker import FailureReply, LoadReply, LoadRequest, RunReply, RunRequest, engine_process

Outputs = Mapping[str, Array]

_LEAST_QUANTIZED_BUDGET = 0.02  # a few steps of a byte
_UNMEASURED_QUANTIZED_BUDGET = 0.1
_NOISE_MARGIN = 3
_NUDGE = 1e-4
_REORDERINGS = 7  # in a short text, a rounding falls the other way only about every second time


def disagreement(got: Outputs, want: Outputs, tolerance: Tolerance = DEFAULT_TOLERANCE) -> float:
    if any(name not in want or want[name].shape != output.shape for name, output in got.items()):
        return math.inf
    return float(tolerance.error([got[name] for name in got], [want[name] for name in got]))


def referee_outputs(setup: EngineSetup, requests: Sequence[Feeds]) -> Sequence[Outputs]:
    """Run the referee in a process of its own. Return nothing if it cannot give an answer."""
    if not is_installed(REFEREE):
        return []
    with engine_process() as process:
        if isinstance(process.ask(LoadRequest(REFEREE, setup), LoadReply), FailureReply):
            return []
        reply = process.ask(RunRequest(requests), RunReply)
    return reply.outputs if isinstance(reply, RunReply) else []


def _nudged(x: Array) -> Array:
    """Return floats that are a little larger: by at least one step of their type, which for float16 is more."""
    if not is_float_dtype(x.dtype):
        return x
    return np.asarray(x * (1 + max(_NUDGE, DType.of(x.dtype).epsilon)), x.dtype)


def _with_tokens_reordered(feeds: Feeds) -> list[Feeds]:
    """Return similar requests, whose tokens are rotated. Tokens are matrices of integers, which cannot be nudged."""
    tokens = {name: x for name, x in feeds.items() if x.ndim >= 2 and np.issubdtype(x.dtype, np.integer)}
    if not tokens:
        return []
    shifts = range(1, _REORDERINGS + 1)
    return [{**feeds, **{name: np.roll(x, shift, axis=-1) for name, x in tokens.items()}} for shift in shifts]


def quantized_budget(setup: EngineSetup | None, feeds: Feeds, compared: Collection[str]) -> float:
    """Return the budget of a quantised model, whose ONNX file `setup` loads, for the outputs that are `compared`.

    Such a model magnifies each rounding that falls the other way, so right answers differ by percents. To learn by how
    much, the referee is compared with itself: with its optimiser off, and on inputs that are a little larger. With its
    optimiser off, it also keeps the inputs of products with packed weights in float32.
    """
    if setup is None:
        return _UNMEASURED_QUANTIZED_BUDGET
    nudged = {name: _nudged(x) for name, x in feeds.items()}
    requests = [feeds, *_with_tokens_reordered(feeds)]
    literal = referee_outputs(replace(setup, is_optimised=False), [nudged, *requests])
    if not literal:
        return _UNMEASURED_QUANTIZED_BUDGET
    on_nudged, *references = literal
    pairs = [(on_nudged, references[0]), *zip(referee_outputs(setup, requests), references)]
    differences = []
    for outputs, reference in pairs:
        differences.append(disagreement({name: x for name, x in outputs.items() if name in compared}, reference))
    noise = max(filter(math.isfinite, differences), default=0)
    return max(_NOISE_MARGIN * noise, _LEAST_QUANTIZED_BUDGET)
