"""A part of a graph as a function on PyTorch's tensors. Its first call compiles it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from strop.api.torch.exporter import input_names
from strop.api.torch.extraction import Extraction
from strop.api.torch.nodes import value_of
from strop.api.torch.options import BackendOptions
from strop.api.torch.programs import Programs
from strop.api.torch.tensors import as_array, as_tensor, inverse
from strop.api.torch.warning import Warner, reason_in
from strop.errors import InputError, ModelError, ShapeError, StropError
from strop.frontends.onnx.interface import with_weights
from strop.frontends.onnx.source import Loaded
from strop.ir.dtypes import is_float_dtype
from strop.ir.loops import Array
from strop.runtime import Model

# Far beyond rounding, so that only a translation with another meaning fails the check.
_WRONG_ERROR = 1e-2  # as a share of a result's largest magnitude
_WRONG_ALLOWANCE = 1e-4  # for a result in which everything cancels
_WRONG_SHARE = 0.02  # of the elements, since rounding may tip a comparison


class _CannotCompileError(Exception):
    """Strop has read the part, and still cannot make a program of it."""


class Part:
    def __init__(
        self, extraction: Extraction, loaded: Loaded, options: BackendOptions, subject: str, warner: Warner
    ) -> None:
        """`subject` names the part in a warning."""
        self._eager = extraction.module.forward
        self._loaded = loaded
        self._options = options
        self._subject = subject
        self._warner = warner
        names = input_names(extraction.module)
        count = len(extraction.inputs)
        self._names = names[:count]
        self._readers = [_reader_of(value_of(node)) for node in extraction.inputs]
        self._input_orders = _where_permuted([extraction.orders[node] for node in extraction.inputs])
        self._result_orders = _where_permuted([inverse(extraction.orders[node]) for node in extraction.results])
        self._programs = Programs(names[count:], self._compile, options.freeze)
        self._is_tuned = False
        self._is_left_to_pytorch = False
        self._is_checked = options.has_tolerance or _has_half_floats(extraction)
        self._first_call = threading.Lock()

    def run(self, *arguments: Any) -> Sequence[torch.Tensor]:
        if self._input_orders:
            arguments = _permuted(arguments, self._input_orders)
        results = self._results(arguments) if self._is_checked else self._checked_results(arguments)
        return _permuted(results, self._result_orders) if self._result_orders else results

    def _results(self, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        if self._is_left_to_pytorch:
            return self._eager(*arguments)  # type: ignore[no-any-return]
        feeds = {name: read(argument) for name, read, argument in zip(self._names, self._readers, arguments)}
        try:
            return list(map(as_tensor, self._programs.run(feeds, arguments[len(feeds) :])))
        except _CannotCompileError as error:
            self._is_left_to_pytorch = True
            reason = str(error)
        except _OptionError as error:
            raise error.args[0] from None
        except InputError as error:  # such as an index out of range, for which PyTorch now raises its own error
            reason = f"Strop refuses some calls: {reason_in(error)}"
        results = self._eager(*arguments)
        self._warner.leave({self._subject: reason})
        return results  # type: ignore[no-any-return]

    def _checked_results(self, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        """The exporter's translations are many, and a few mean something else. So PyTorch checks the first call."""
        with self._first_call:
            if self._is_checked:
                return self._results(arguments)
            expected = self._eager(*arguments)
            results = self._results(arguments)
            if all(_agrees(as_array(got), as_array(want)) for got, want in zip(results, expected, strict=True)):
                self._is_checked = True
                return results
            self._is_left_to_pytorch = self._is_checked = True
            self._warner.leave({self._subject: "Strop's first results differed from PyTorch's"})
            return expected  # type: ignore[no-any-return]

    def _compile(self, weights: dict[str, Array], feeds: dict[str, Array]) -> Model:
        loaded = with_weights(self._loaded, weights)
        try:
            if not self._is_tuned:
                self._options.tune(loaded, feeds)
                self._is_tuned = True
            return self._options.compile(loaded, feeds)
        except Exception as error:
            if isinstance(error, StropError) and not isinstance(error, ModelError | ShapeError):
                raise _OptionError(error) from None
            raise _CannotCompileError(reason_in(error)) from None


class _OptionError(Exception):
    """Carries an error that the user has to mend, such as a plugin's, past the fallback."""


def _reader_of(value: object) -> Callable[[Any], Array]:
    if isinstance(value, torch.Tensor):
        return as_array
    dtype = {torch.SymInt: np.int64, torch.SymBool: np.bool_}.get(type(value), np.float32)
    return lambda number: np.array(number, dtype)


def _where_permuted(orders: Sequence[tuple[int, ...]]) -> dict[int, tuple[int, ...]]:
    return {position: order for position, order in enumerate(orders) if order}


def _permuted(values: Sequence[Any], orders: dict[int, tuple[int, ...]]) -> tuple[Any, ...]:
    permuted = list(values)
    for position, order in orders.items():
        permuted[position] = permuted[position].permute(order)
    return tuple(permuted)


def _has_half_floats(extraction: Extraction) -> bool:
    """PyTorch rounds those after each operator, and Strop does not, so their results may lie far apart."""
    values = tree_leaves([value_of(node) for node in extraction.module.graph.nodes])
    return any(getattr(value, "dtype", None) in (torch.float16, torch.bfloat16) for value in values)


def _agrees(got: Array, want: Array) -> bool:
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    if is_float_dtype(want.dtype):
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        is_close = np.isclose(got, want, rtol=0, atol=_WRONG_ERROR * largest + _WRONG_ALLOWANCE, equal_nan=True)
    else:
        is_close = got == want
    return bool(np.count_nonzero(~is_close) <= _WRONG_SHARE * want.size)
