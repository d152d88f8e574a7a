"""The error that a user allows a whole model, and how it is measured."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import TypeAlias

import numpy as np

from strop.compiler.accuracy import BUDGET, relative_error
from strop.errors import InputError, blaming
from strop.ir.dtypes import BFLOAT16, FLOAT16, is_float_dtype
from strop.ir.loops import Array
from strop.suggestions import did_you_mean

# From one request's outputs, and those that float32 gives, to an error. Both are in the order of the model's outputs.
Metric: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], float]

USUAL_METRIC = "largest_error"
SUITING = {FLOAT16: 2e-3, BFLOAT16: 2e-2}  # about the error that a model has if it is computed in that type
_CHANGES_BY_ERROR = 4  # the share of top classes that change, over the largest error


def _top_class_changes(got: Sequence[Array], want: Sequence[Array]) -> float:
    """Return the share of the first output's rows whose largest element is another one."""
    if got[0].shape != want[0].shape or not np.array_equal(np.isnan(got[0]), np.isnan(want[0])):
        return 1.0
    if not is_float_dtype(want[0].dtype):  # the model has picked the classes itself
        return float(np.mean(got[0] != want[0])) if want[0].size else 0.0
    got_rows, want_rows = _rows(got[0]), _rows(want[0])
    return float(np.mean(got_rows.argmax(1) != want_rows.argmax(1))) if want_rows.size else 0.0


def _cosine_distance(got: Sequence[Array], want: Sequence[Array]) -> float:
    """Return 1 minus the least cosine similarity of any row of any output."""
    return max((_output_distance(a, b) for a, b in zip(got, want, strict=True)), default=0.0)


def _output_distance(got: Array, want: Array) -> float:
    if got.shape != want.shape or not is_float_dtype(want.dtype) or not np.isfinite(want).all():
        return relative_error([got], [want])
    a, b = _rows(got), _rows(want)
    differ = (a != b).any(1)
    a, b = a[differ], b[differ]
    with np.errstate(all="ignore"):
        cosines = (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return float(np.nan_to_num(1 - cosines, nan=math.inf).max(initial=0))


def _rows(x: Array) -> Array:
    """A row lies along the last axis that is longer than 1, so scores of shape (batch, classes, 1, 1) have rows too."""
    length = next((size for size in reversed(x.shape) if size > 1), 1)
    return x.astype(np.float64).reshape(-1, length)


_METRICS: dict[str, Metric] = {
    USUAL_METRIC: relative_error,
    "top_class": _top_class_changes,
    "cosine": _cosine_distance,
}


@dataclass(frozen=True, init=False)
class Tolerance:
    """The error that a model's outputs may have, compared with float32. Give the same one to `tune` and `compile`.

    Example:
        model = strop.compile("zoo:tiny", tolerance=strop.Tolerance(1e-4, "cosine"))
        print(model.accuracy.precisions)

    limit: The largest error that is allowed.
    metric: How error is measured. `"largest_error"` is a share of an output's largest magnitude. `"top_class"` is the
        share of rows whose top class changes. `"cosine"` is 1 minus the least cosine similarity of any row. Or give a
        function `(outputs, expected)`, which takes two lists of arrays and returns the error of one request.
    name: The name under which plans for your own function are stored. By default it is the function's name.
    average: Whether the limit applies to the mean over all requests, as it does for `"top_class"`. Otherwise it applies
        to each request.
    """

    limit: float
    name: str
    average: bool
    metric: Metric = field(compare=False, repr=False)

    def __init__(
        self, limit: float, metric: str | Metric = USUAL_METRIC, *, name: str | None = None, average: bool = False
    ) -> None:
        if isinstance(limit, bool) or not isinstance(limit, Real) or not 0 < limit < math.inf:
            raise InputError(
                f"a tolerance must be a number above 0, such as 2e-3, not {limit!r}. For the least error, use exact."
            )
        if isinstance(metric, str):
            if metric not in _METRICS:
                near = did_you_mean(metric, _METRICS)
                raise InputError(f"there is no metric {metric!r}.{near} Choose from {', '.join(_METRICS)}.")
            if limit >= 1:
                raise InputError(f"a tolerance of {limit:g} allows any answer. Give a share below 1: 1% is 1e-2.")
            if name not in (None, metric):
                raise InputError(f"the metric {metric!r} has a name already. Leave out name=.")
            name, function = metric, _METRICS[metric]
        else:
            name, function = _own_name(metric, name), metric
        vars(self).update(limit=float(limit), name=name, average=bool(average) or name == "top_class", metric=function)

    @classmethod
    def of(cls, given: "ToleranceLike") -> "Tolerance | None":
        """Read an argument. Text is a number, a percentage, or a metric with one: "2e-3", "1%" or "cosine=1e-4"."""
        if given is None or isinstance(given, Tolerance):
            return given
        if not isinstance(given, str):
            return cls(given)
        metric, _, number = (part.strip() for part in given.rpartition("="))
        try:
            limit = float(Decimal(number[:-1]) / 100) if number.endswith("%") else float(number)
        except (ValueError, ArithmeticError):
            raise InputError(f"{given!r} is no tolerance. Write a number such as 2e-3, or cosine=1e-4.") from None
        return cls(limit, metric.lower().replace("-", "_") or USUAL_METRIC)

    @property
    def measure(self) -> str:
        """The metric, and whether it is averaged. Limits compare only within one measure."""
        return f"mean {self.name}" if self.average and self.name != "top_class" else self.name

    @property
    def is_usual(self) -> bool:
        """Whether it bounds each request's largest error."""
        return self.measure == USUAL_METRIC

    @property
    def is_built_in(self) -> bool:
        return self.name in _METRICS

    @property
    def allows_default(self) -> bool:
        """Whether a model within the default budget counts as within it."""
        return self.name not in (USUAL_METRIC, "cosine") or self.largest_error >= BUDGET

    @property
    def largest_error(self) -> float:
        """The largest error that about matches it, as a share of an output's largest magnitude. It guides estimates."""
        if self.name == "cosine":
            return math.sqrt(2 * self.limit)
        if self.name == "top_class":
            return self.limit / _CHANGES_BY_ERROR
        return self.limit if self.name == USUAL_METRIC else SUITING[FLOAT16]

    def error(self, got: Sequence[Array], want: Sequence[Array]) -> float:
        """Return one request's error."""
        if self.is_built_in:
            return self.metric(got, want)
        with blaming(f"the metric {self.name!r}"):
            error = float(self.metric(list(got), list(want)))
        return math.inf if math.isnan(error) else max(error, 0.0)

    def overall(self, errors: Iterable[float]) -> float:
        """Return the error that the limit applies to, from that of each request."""
        errors = list(errors) or [0.0]
        return sum(errors) / len(errors) if self.average else max(errors)

    def __str__(self) -> str:
        return tolerance_text(self.limit, self.measure)


def is_share(measure: str) -> bool:
    """Whether a measure's limits must be below 1, as those of the built-in metrics."""
    return measure.removeprefix("mean ") in _METRICS


def tolerance_text(limit: float, measure: str) -> str:
    """Return a tolerance as users read and type it: "2e-3", or "cosine=1e-4"."""
    number = np.format_float_scientific(limit, trim="-", exp_digits=1).replace("+", "")
    return number if measure == USUAL_METRIC else f"{measure}={number}"


ToleranceLike: TypeAlias = float | str | Tolerance | None

DEFAULT_TOLERANCE = Tolerance(BUDGET)


def _own_name(metric: object, name: str | None) -> str:
    if not callable(metric):
        raise InputError(f"{metric!r} is no metric. Give a function, or one of {', '.join(_METRICS)}.")
    name = name or getattr(metric, "__name__", None)
    if not isinstance(name, str) or not name.isidentifier() or name in _METRICS:
        raise InputError('plans are stored under their metric\'s name, so give yours one: name="my_metric".')
    return name
