"""Seeded inputs for a variant, and what its definition makes of them."""

import math

import numpy as np

from strop.compiler.accuracy import seeded_array
from strop.graph.task import Task, Variant
from strop.ir.evaluate import evaluate
from strop.ir.loops import Array
from strop.ir.tensor import Tensor
from strop.measure.guarded import GuardedTensor
from strop.ops import Conv
from strop.ops.attention import Attention
from strop.ops.chain import Chain

_STEP_ROUNDING = 1e-5  # what the fused steps may add, as a share of each value


class Oracle:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        random, terms = np.random.default_rng(0), _terms(variant.task)
        self.inputs = [GuardedTensor(operand) for operand in variant.inputs]
        for number, (operand, buffer) in enumerate(zip(variant.inputs, self.inputs)):
            values = seeded_array(operand.type, random)
            if number in terms and values.dtype.kind == "f":
                # Sums near 1 keep activations from saturating, which would hide faults.
                values /= math.sqrt(max(terms[number], 1))
            buffer.array[...] = values
            buffer.frozen()
        self.output = GuardedTensor(variant.output)
        placeholders, self._main, self._final = variant.define()
        self._values: dict[Tensor, Array] = {p: buffer.array for p, buffer in zip(placeholders, self.inputs)}
        main = self._values[self._main] = evaluate(self._main, self._values)
        self._scale = _largest(main)
        self._expected = self._like_output(evaluate(self._final, self._values))
        self._expected_scale = _largest(self._expected)

    @property
    def nbytes(self) -> int:
        return sum(buffer.bytes.size for buffer in self.inputs) + 3 * self.output.bytes.size

    def _like_output(self, values: Array) -> Array:
        """In the output's layout, so that comparing them streams through memory."""
        copy = np.empty_like(self.output.array)
        copy[...] = values
        return copy

    def judge(self, tolerance: float) -> tuple[float, str]:
        """The error of what is now in `output`, and what is wrong with it, if anything."""
        got, expected = self.output.array, self._expected
        with np.errstate(all="ignore"):
            error = math.inf
            if expected.dtype.kind == "f":
                difference = got - expected
                error = max(float(difference.max()), -float(difference.min())) / self._expected_scale
            if not error <= tolerance:
                wrong = ~self._is_plausible(got, tolerance)
                if wrong.any():
                    at = np.unravel_index(wrong.argmax(), wrong.shape)
                    where = f"{wrong.sum()} of {wrong.size} values are wrong; the first, at {list(map(int, at))},"
                    return 0.0, f"{where} is {got[at]:.6g} and should be {expected[at]:.6g}"
                error = 0.0
        return error, "it wrote outside its output" if self.output.is_overrun() else ""

    def _is_plausible(self, got: Array, tolerance: float) -> Array:
        """A fused step may magnify rounding without bound (a threshold, a division), so allow
        whatever the steps make of a main result that is within the tolerance."""
        main = self._values[self._main]
        margin = tolerance * self._scale
        nearby = [evaluate(self._final, self._values | {self._main: main + d}) for d in (-margin, margin)]
        bounds = np.array([self._expected, *nearby], np.float64)
        slack = _STEP_ROUNDING * (np.abs(bounds[0]) + 1) * (self._expected.dtype.kind == "f")
        inside = (got >= np.fmin.reduce(bounds) - slack) & (got <= np.fmax.reduce(bounds) + slack)
        written = got.view(f"u{got.itemsize}") != np.iinfo(f"u{got.itemsize}").max
        return np.asarray(inside | (got == self._expected) | (np.isnan(bounds).any(0) & written))


def _terms(task: Task) -> dict[int, float]:
    """For each input that holds the weights of a sum, how long that sum is."""
    if isinstance(task.op, Chain):
        filters = (layer.operands[1] for layer in task.op.layers if isinstance(layer.op, Conv))
        return {number: math.prod(task.inputs[number].shape[1:]) for number in filters}
    if isinstance(task.op, Attention):
        return {1: task.inputs[1].shape[-2]}
    return {1: task.flops / (2 * task.output.size)} if len(task.inputs) == 2 else {}


def _largest(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)].astype(np.float64)).max(initial=1e-30))
