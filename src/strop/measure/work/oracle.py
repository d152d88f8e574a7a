"""Seeded inputs for a variant, and what its definition makes of them."""

import math
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from strop.codegen.guarded import GuardedTensor
from strop.codegen.space import has_template
from strop.compiler.accuracy import seeded_array
from strop.graph.narrow import rounded_to
from strop.graph.task import Task, Variant
from strop.ir.dtypes import INT32, is_float_dtype
from strop.ir.evaluate import evaluate
from strop.ir.loops import Array
from strop.ir.rewrite import dependencies
from strop.ir.tensor import Tensor
from strop.measure.work.integers import SMALL, safe_magnitudes, small_integers, wide_integers
from strop.measure.work.packed import packed_input
from strop.measure.work.quantized_inputs import ScaleFitter, quantized_input
from strop.measure.work.roundings import Roundings, has_roundings
from strop.ops import Conv, ConvTranspose, MatMul
from strop.ops.attention import Attention, AttentionWeights
from strop.ops.chain import Chain
from strop.ops.packed import PackedGather, PackedMatMul
from strop.ops.quantization import QuantizationParameters
from strop.ops.recurrent import IntegerLstm, Recurrent
from strop.templates.operands import is_quantized

_EPILOGUE_ROUNDING = 1e-5  # the error that the fused epilogue may add, as a share of each value
_PERTURBATION = 4e-6  # a few roundings of float32, as a share of an input's value
_LSTM_SCALE = 1e-5  # the usual size of the scales of a quantised LSTM's weights, in a trial
_PRECISION_MARGIN = 4  # times a precision's usual error
_FEW_RESULTS = 32
_USUAL_LARGEST = 2  # of many sums whose usual size is 1
_PERTURBED_RUNS = 4
_SENSITIVITY_MARGIN = 2  # a result may be off by this many times as much as perturbed inputs move it


# Integers of any size that is safe; only small ones; or the largest products throughout.
Draw: TypeAlias = Literal["wide", "small", "extreme"]


class Oracle:
    """One draw of inputs, and the judge of a kernel's output for them."""

    def __init__(self, variant: Variant, draw: Draw = "wide") -> None:
        self.variant = variant
        placeholders, self._main, self._final = variant.define()
        self.is_quantized = is_quantized(variant) or has_roundings(self._final)
        self._roundings = Roundings(self._final)
        magnitudes = safe_magnitudes(placeholders, self._final)
        self.wide_inputs = {x: most for x, most in magnitudes.items() if most > SMALL and draw != "small"}
        random = np.random.default_rng(0)
        terms = _terms(variant.task)
        self.inputs = [GuardedTensor(operand) for operand in variant.inputs]
        for number, (placeholder, buffer) in enumerate(zip(placeholders, self.inputs)):
            values = packed_input(variant.task, number, random, draw == "extreme")
            if values is None and self.is_quantized:
                values = quantized_input(variant, number, random, draw == "extreme")
            if values is None:
                values = self._seeded(placeholder, random)
            if number in terms and is_float_dtype(values.dtype):
                # Sums near 1 keep activations from saturating, which would hide faults.
                values /= math.sqrt(max(terms[number], 1))
            narrow = variant.inputs[number].narrow
            buffer.write(rounded_to(narrow, values) if narrow else values)
        known: dict[Tensor, Array] = {}
        if self.is_quantized:
            fitter = ScaleFitter(dict(zip(placeholders, self.inputs)), random)
            fitter.run(self._final)
            known = fitter.values
        for buffer in self.inputs:
            buffer.frozen()
        self.output = GuardedTensor(variant.output)
        self._given: dict[Tensor, Array] = {p: buffer.read() for p, buffer in zip(placeholders, self.inputs)}
        self._values = dict(self._given)
        self._values[self._main] = evaluate(self._main, known | self._given)  # the result before the epilogue
        self._scale = _largest(self._values[self._main])
        self._expected = self._like_output(evaluate(self._final, self._values))
        self._expected_scale = _largest(self._expected)

    @property
    def sums_integers(self) -> bool:
        return any(tensor.reducer == "sum" and tensor.dtype == INT32 for tensor in dependencies(self._main))

    @property
    def nbytes(self) -> int:
        """The memory that it holds: the inputs, the output, and the expected results before and after the epilogue."""
        return sum(buffer.bytes.size for buffer in self.inputs) + 3 * self.output.bytes.size

    def _seeded(self, placeholder: Tensor, random: np.random.Generator) -> Array:
        if placeholder in self.wide_inputs:
            return wide_integers(placeholder.type, random, self.wide_inputs[placeholder])
        if placeholder.dtype.is_integer:
            return small_integers(placeholder.type, random)
        return seeded_array(placeholder.type, random)

    def _like_output(self, values: Array) -> Array:
        """Return a copy in the output's layout, so that comparing them streams through memory."""
        copy = np.empty_like(self.output.read())
        copy[...] = values
        return copy

    def judge(self, tolerance: float) -> tuple[float, str]:
        """Return the error of what is now in `output`, and what is wrong with it, or "" if nothing is.

        The error is 0 if it is too large to mean anything, or if the output holds no floats.
        """
        got = self.output.read()
        tolerance = max(tolerance, self._precision_allowance)
        with np.errstate(all="ignore"):
            error = self._error_of(got)
            if not error <= tolerance:  # also if it is NaN
                wrong = self._wrong_values(got, tolerance)
                if wrong.any():
                    return 0.0, self._describe(got, wrong)
                error = 0.0
        if fault := self._fault_in_header(got):
            return error, fault
        return error, "it wrote outside its output" if self.output.is_overrun() else ""

    @cached_property
    def _precision_allowance(self) -> float:
        """The error that rounding the operands to the task's precision may cause, as a share of the largest result."""
        allowance = _PRECISION_MARGIN * self.variant.task.precision_error
        if self.variant.task.output.size < _FEW_RESULTS:  # all of them may happen to be small, unlike their errors
            return allowance * max(_USUAL_LARGEST / self._scale, 1)
        return allowance

    def _fault_in_header(self, got: Array) -> str:
        """The totals or the parameters must be exactly those of the values that the kernel has stored."""
        if not self.variant.output.header:
            return ""
        header = self.output.header
        if not is_float_dtype(got.dtype):
            wrong = np.count_nonzero(header != got.sum((2, 3), header.dtype).ravel())
            return f"{wrong} of the {header.size} totals of its channels are wrong" if wrong else ""
        expected = QuantizationParameters().evaluate(got)
        if np.array_equal(header, expected, equal_nan=True):
            return ""
        return f"its scale and zero point are {header.tolist()}, and should be {expected.tolist()}"

    def _error_of(self, got: Array) -> float:
        """Return the largest difference as a share of the largest value. This quick test passes most kernels."""
        if not is_float_dtype(self._expected.dtype):
            return 0.0 if self._expected.dtype.kind != "b" and np.array_equal(got, self._expected) else math.inf
        difference = np.asarray(got - self._expected)
        return max(float(difference.max(initial=0)), -float(difference.min(initial=0))) / self._expected_scale

    def _wrong_values(self, got: Array, tolerance: float) -> Array:
        """Return where the output differs by more than rounding can explain."""
        wrong = ~self._is_plausible(got, tolerance)
        if wrong.any() and not self._is_main_exact and not has_template(self.variant):
            wrong &= ~self._is_within_sensitivity(got)
        if self._expected.dtype.kind == "b":  # poison reads as true
            wrong |= ~_is_written(got)
        return np.asarray(wrong)

    @cached_property
    def _is_main_exact(self) -> bool:
        """Whether the main operator of a quantised kernel must give the definition's very bits."""
        return self.is_quantized and self._roundings.is_exact(self._main)

    @cached_property
    def _nudged(self) -> list[Array]:
        """The outputs if values that lie next to a tie, and are only approximate, round the other way."""
        return [evaluate(output, self._values) for output in self._roundings.nudged()]

    def _describe(self, got: Array, wrong: Array) -> str:
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        return (
            f"{wrong.sum()} of {wrong.size} values are wrong; the first, at {list(map(int, first))}, "
            f"is {_shown(got[first])} and should be {_shown(self._expected[first])}"
        )

    def _is_plausible(self, got: Array, tolerance: float) -> Array:
        """Return where the output is what the epilogue makes of some main result that is within the tolerance.

        The output itself cannot be held to the tolerance: a threshold or a division may magnify any rounding.
        """
        main = self._values[self._main]
        margin = tolerance * self._scale if is_float_dtype(main.dtype) and not self._is_main_exact else 0
        shifts = (-margin, margin) if margin else ()
        nearby = [evaluate(self._final, self._values | {self._main: main + shift}) for shift in shifts]
        nearby += self._nudged
        if not is_float_dtype(self._expected.dtype):  # compared in their own type, as float64 would lose the last bits
            bounds = np.array([self._expected, *nearby])
            return np.asarray((got >= bounds.min(0)) & (got <= bounds.max(0)))
        bounds = np.array([self._expected, *nearby], np.float64)
        slack = _EPILOGUE_ROUNDING * (np.abs(bounds[0]) + 1)
        inside = (got >= np.fmin.reduce(bounds) - slack) & (got <= np.fmax.reduce(bounds) + slack)
        is_undefined = np.isnan(bounds).any(0)
        return np.asarray(inside | (got == self._expected) | (is_undefined & _is_written(got)))

    @cached_property
    def _sensitivity(self) -> Array:
        """How far each result moves when the inputs change by a few roundings.

        Each change is also made in reverse, so that one of the two crosses a threshold on which a result lies.
        """
        random = np.random.default_rng(1)
        sensitivity = np.zeros(self._expected.shape)
        floats = {name: x for name, x in self._given.items() if is_float_dtype(x.dtype)}
        for _ in range(_PERTURBED_RUNS):
            changes = {name: x * random.uniform(-_PERTURBATION, _PERTURBATION, x.shape) for name, x in floats.items()}
            for sign in (1, -1):
                perturbed = {name: np.asarray(x + sign * changes[name], x.dtype) for name, x in floats.items()}
                moved = evaluate(self._final, self._given | perturbed).astype(np.float64)
                sensitivity = np.fmax(sensitivity, np.abs(moved - self._expected))
        return sensitivity

    def _is_within_sensitivity(self, got: Array) -> Array:
        """Return where the output is no further off than slightly different inputs would put it.

        An operator's own definition may hold a threshold, a tie or a division that magnifies the rounding of its sums.
        """
        distance = np.abs(got.astype(np.float64) - self._expected)
        # Large integers that differ may be equal in float64, so a result that does not move gets no allowance.
        return np.asarray(
            (self._sensitivity > 0) & (distance <= _SENSITIVITY_MARGIN * self._sensitivity) & _is_written(got)
        )


def oracles_of(variant: Variant) -> list[Oracle]:
    """Return the draws on which a kernel must be right.

    Large integers show saturation and lost bits. Where there are any, a second draw has only small ones, because
    large values hide small errors in a float result, and are seldom equal or valid as indices.
    For a quantised kernel's sums, the second draw is instead the one that is likeliest to saturate or overflow.
    """
    first = Oracle(variant)
    op = variant.task.op
    if isinstance(op, PackedMatMul | PackedGather):
        return [first, Oracle(variant, "extreme")] if isinstance(op, PackedMatMul) and op.rounds else [first]
    if first.is_quantized:
        return [first, Oracle(variant, "extreme")] if first.sums_integers else [first]
    return [first, Oracle(variant, "small")] if first.wide_inputs else [first]


def _shown(value: np.generic) -> str:
    return f"{value:.6g}" if is_float_dtype(value.dtype) else str(int(value))


def _is_written(got: Array) -> Array:
    """Return where the poison, in which every bit is set, has been replaced."""
    return np.asarray(got.view(f"u{got.itemsize}") != np.iinfo(f"u{got.itemsize}").max)


def _terms(task: Task) -> dict[int, float]:
    """Return, for each input that holds the weights of a sum, how many terms that sum has."""
    if isinstance(task.op, Chain):
        filters = (layer.operands[1] for layer in task.op.layers if isinstance(layer.op, Conv))
        return {number: math.prod(task.inputs[number].shape[1:]) for number in filters}
    if isinstance(task.op, IntegerLstm):
        # A state near a tie may round either way. With scales this small, that stays within the tolerance.
        return {4: _LSTM_SCALE**-2}
    if isinstance(task.op, Recurrent):  # at half the usual gain, or rounding would grow with each step
        return {1: 4 * task.inputs[1].shape[0], 4: 4}
    if isinstance(task.op, Attention | AttentionWeights):
        return {1: task.inputs[1].shape[-2]}
    if isinstance(task.op, Conv | ConvTranspose | MatMul):
        return {1: task.flops / (2 * task.output.size)}
    return {}


def _largest(values: Array) -> float:
    """Return the size against which errors are measured. Only floats may have any."""
    if not is_float_dtype(values.dtype):
        return 1.0
    return float(np.abs(values[np.isfinite(values)].astype(np.float64)).max(initial=1e-30))
