"""Seeded inputs for a variant, and what its definition makes of them."""

import math
from functools import cached_property

import numpy as np

from strop.codegen.guarded import GuardedTensor
from strop.codegen.space import has_template
from strop.compiler.accuracy import seeded_array
from strop.graph.task import Task, Variant
from strop.ir.evaluate import evaluate
from strop.ir.loops import Array
from strop.ir.tensor import Tensor
from strop.measure.work.integers import SMALL, safe_magnitudes, small_integers, wide_integers
from strop.ops import Conv, ConvTranspose, MatMul
from strop.ops.attention import Attention
from strop.ops.chain import Chain
from strop.ops.recurrent import Recurrent

_STEP_ROUNDING = 1e-5  # what the fused steps may add, as a share of each value
_NUDGES, _NUDGE, _SWAYS = 4, 4e-6, 2


class Oracle:
    """One draw of inputs, and the judge of a kernel's output for them."""

    def __init__(self, variant: Variant, has_small_integers: bool = False) -> None:
        self.variant = variant
        placeholders, self._main, self._final = variant.define()
        magnitudes = safe_magnitudes(placeholders, self._final)
        self.wide_inputs = {x: most for x, most in magnitudes.items() if most > SMALL and not has_small_integers}
        random, terms = np.random.default_rng(0), _terms(variant.task)
        self.inputs = [GuardedTensor(operand) for operand in variant.inputs]
        for number, (placeholder, buffer) in enumerate(zip(placeholders, self.inputs)):
            values = self._seeded(placeholder, random)
            if number in terms and values.dtype.kind == "f":
                # Sums near 1 keep activations from saturating, which would hide faults.
                values /= math.sqrt(max(terms[number], 1))
            buffer.write(values)
            buffer.frozen()
        self.output = GuardedTensor(variant.output)
        self._given: dict[Tensor, Array] = {p: buffer.read() for p, buffer in zip(placeholders, self.inputs)}
        self._values = dict(self._given)
        main = self._values[self._main] = evaluate(self._main, self._values)
        self._scale = _largest(main)
        self._expected = self._like_output(evaluate(self._final, self._values))
        self._expected_scale = _largest(self._expected)

    @property
    def nbytes(self) -> int:
        return sum(buffer.bytes.size for buffer in self.inputs) + 3 * self.output.bytes.size

    def _seeded(self, placeholder: Tensor, random: np.random.Generator) -> Array:
        if placeholder in self.wide_inputs:
            return wide_integers(placeholder.type, random, self.wide_inputs[placeholder])
        if placeholder.dtype.is_integer:
            return small_integers(placeholder.type, random)
        return seeded_array(placeholder.type, random)

    def _like_output(self, values: Array) -> Array:
        """In the output's layout, so that comparing them streams through memory."""
        copy = np.empty_like(self.output.read())
        copy[...] = values
        return copy

    def judge(self, tolerance: float) -> tuple[float, str]:
        """The error of what is now in `output`, and what is wrong with it, if anything."""
        got, expected = self.output.read(), self._expected
        with np.errstate(all="ignore"):
            error = math.inf
            if expected.dtype.kind == "f":
                difference = np.asarray(got - expected)
                error = max(float(difference.max(initial=0)), -float(difference.min(initial=0))) / self._expected_scale
            if not error <= tolerance:
                wrong = ~self._is_plausible(got, tolerance)
                if wrong.any() and not has_template(self.variant):
                    wrong &= ~self._is_within_conditioning(got)
                if expected.dtype.kind == "b":  # poison reads as true
                    wrong |= ~_is_written(got)
                if wrong.any():
                    at = np.unravel_index(wrong.argmax(), wrong.shape)
                    where = f"{wrong.sum()} of {wrong.size} values are wrong; the first, at {list(map(int, at))},"
                    return 0.0, f"{where} is {_shown(got[at])} and should be {_shown(expected[at])}"
                error = 0.0
        return error, "it wrote outside its output" if self.output.is_overrun() else ""

    def _is_plausible(self, got: Array, tolerance: float) -> Array:
        """A fused step may magnify rounding without bound (a threshold, a division), so allow
        whatever the steps make of a main result that is within the tolerance."""
        main = self._values[self._main]
        margin = tolerance * self._scale if main.dtype.kind == "f" else main.dtype.type(0)
        nearby = [
            evaluate(self._final, self._values | {self._main: main + d}) for d in ((-margin, margin) if margin else ())
        ]
        if self._expected.dtype.kind != "f":  # compared in their own type, as float64 would lose the last bits
            bounds = np.array([self._expected, *nearby])
            return np.asarray((got >= bounds.min(0)) & (got <= bounds.max(0)))
        bounds = np.array([self._expected, *nearby], np.float64)
        slack = _STEP_ROUNDING * (np.abs(bounds[0]) + 1)
        inside = (got >= np.fmin.reduce(bounds) - slack) & (got <= np.fmax.reduce(bounds) + slack)
        return np.asarray(inside | (got == self._expected) | (np.isnan(bounds).any(0) & _is_written(got)))

    @cached_property
    def _sway(self) -> Array:
        """How far each result moves when the inputs change by a few roundings.

        Each change is also made in reverse, so that one of the two crosses a threshold on which a result lies.
        """
        random, sway = np.random.default_rng(1), np.zeros(self._expected.shape)
        for _ in range(_NUDGES):
            floats = {name: x for name, x in self._given.items() if x.dtype.kind == "f"}
            changes = {name: x * random.uniform(-_NUDGE, _NUDGE, x.shape) for name, x in floats.items()}
            for sign in (1, -1):
                nudged = {name: np.asarray(x + sign * changes[name], x.dtype) for name, x in floats.items()}
                moved = evaluate(self._final, self._given | nudged).astype(np.float64)
                sway = np.fmax(sway, np.abs(moved - self._expected))
        return sway

    def _is_within_conditioning(self, got: Array) -> Array:
        """Any definition may hold a threshold, a tie or a division that magnifies the rounding of its sums."""
        distance = np.abs(got.astype(np.float64) - self._expected)
        # Large integers that differ may be equal in float64, so a result that does not sway gets no allowance.
        return np.asarray((self._sway > 0) & (distance <= _SWAYS * self._sway) & _is_written(got))


def oracles_of(variant: Variant) -> list[Oracle]:
    """The draws on which a kernel must be right.

    Large integers show saturation and lost bits. Where there are any, a second draw has only small ones, because
    large values hide small errors in a float result, and are seldom equal or valid as indices.
    """
    first = Oracle(variant)
    return [first, Oracle(variant, has_small_integers=True)] if first.wide_inputs else [first]


def _shown(value: np.generic) -> str:
    return f"{value:.6g}" if value.dtype.kind == "f" else str(int(value))


def _is_written(got: Array) -> Array:
    return np.asarray(got.view(f"u{got.itemsize}") != np.iinfo(f"u{got.itemsize}").max)


def _terms(task: Task) -> dict[int, float]:
    """For each input that holds the weights of a sum, how long that sum is."""
    if isinstance(task.op, Chain):
        filters = (layer.operands[1] for layer in task.op.layers if isinstance(layer.op, Conv))
        return {number: math.prod(task.inputs[number].shape[1:]) for number in filters}
    if isinstance(task.op, Recurrent):  # at half the usual gain, or rounding would grow with each step
        return {1: 4 * task.inputs[1].shape[0], 4: 4}
    if isinstance(task.op, Attention):
        return {1: task.inputs[1].shape[-2]}
    if isinstance(task.op, Conv | ConvTranspose | MatMul):
        return {1: task.flops / (2 * task.output.size)}
    return {}


def _largest(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)].astype(np.float64)).max(initial=1e-30))
