"""From a user's function to operators of the graph."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from strop.errors import OpenSizeError, PluginError, blaming
from strop.frontends.custom.language import Tensor, compute
from strop.graph.builder import GraphBuilder
from strop.graph.graph import Value
from strop.ir.sizes import symbol
from strop.ir.substitution import has_open_sizes, open_sizes_in, with_sizes
from strop.ir.tensor import TensorType, placeholder
from strop.ops.base import noting_conditions
from strop.ops.custom import Custom
from strop.ops.definition import encode


class Tracer:
    def __init__(self, function: Callable[..., Any], name: str, handles_open_sizes: bool = False) -> None:
        self.function = function
        self.name = name
        self.handles_open_sizes = handles_open_sizes
        self._preset: Mapping[str, Any] = {}
        self._cached = lru_cache(maxsize=256)(self._trace)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with an empty cache, since a cache cannot be pickled."""
        return Tracer, (self.function, self.name, self.handles_open_sizes), {"_preset": self._preset}

    def with_attributes(self, attributes: Mapping[str, Any]) -> "Tracer":
        """Return a tracer that always passes these attributes. They may be any Python values."""
        tracer = Tracer(self.function, self.name, self.handles_open_sizes)
        tracer._preset = attributes
        tracer._cached = self._cached
        return tracer

    def check_sizes(self, inputs: Iterable[TensorType | None]) -> None:
        """Raise `OpenSizeError` if the inputs have open sizes, and the function was not written for those."""
        if has_open_sizes(tuple(inputs)) and not self.handles_open_sizes:
            raise OpenSizeError(
                f"the operator {self.name!r} needs the sizes of its inputs as numbers. "
                "If it can take open sizes, declare it with @extend.operator(handles_open_sizes=True)"
            )

    def trace(self, inputs: Sequence[TensorType | None], attributes: Mapping[str, Any]) -> tuple[Custom, ...]:
        """Return an operator for each output. Each takes the inputs that are not None."""
        types = tuple(inputs)
        self.check_sizes(types)
        sizes = list(dict.fromkeys(open_sizes_in(types)))
        in_own_symbols = with_sizes(types, lambda size: symbol(sizes.index(size)))
        key = attributes_key(attributes)
        trace = self._trace if key is None else self._cached
        return trace(in_own_symbols, tuple(sorted(attributes.items())), key)

    def _trace(
        self, types: tuple[TensorType | None, ...], attributes: tuple[tuple[str, Any], ...], _key: str | None
    ) -> tuple[Custom, ...]:
        arguments = [x and Tensor(placeholder(x.shape, x.dtype)) for x in types]
        code = getattr(self.function, "__code__", None)
        signature = inspect.signature(self.function)
        label = f"the operator {self.name!r}" + (f" at {code.co_filename}, line {code.co_firstlineno}," if code else "")
        try:
            signature.bind(*arguments, **dict(attributes))
        except TypeError as error:
            given = f"{len(types)} input(s) and the attributes {[name for name, _ in attributes]}"
            raise PluginError(f"{label} takes {signature}, but was given {given}: {error}.") from None
        try:
            with blaming(f"the operator {self.name!r}"), noting_conditions() as conditions:
                result = self.function(*arguments, **dict(attributes))
        except PluginError as error:
            if isinstance(error.__cause__, OpenSizeError):  # so that the model is compiled for each shape instead
                raise OpenSizeError(str(error)) from None
            raise
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise PluginError(f"{label} returned {type(result).__name__}. Return what compute or reduce makes.")
        inputs = [argument.stage for argument in arguments if argument]
        outputs = [compute(y.shape, lambda *i: y[i]) if y.stage in inputs else y for y in outputs]
        names = [f"{self.name}.{number}" for number in range(len(outputs))] if len(outputs) > 1 else [self.name]
        try:
            return tuple(Custom(name, encode(inputs, y.stage, conditions)) for name, y in zip(names, outputs))
        except ValueError as error:
            raise PluginError(f"{label} cannot be compiled: {error}.") from None
        except RecursionError:
            raise PluginError(f"{label} has an expression that is nested too deeply. Write loops as reduce.") from None

    def build(self, g: GraphBuilder, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> list[Value]:
        """Add the operator to a graph, and return its outputs. An optional input that is left out is None."""
        types = [value.type if value else None for value in inputs]
        ops = self.trace(types, {**self._preset, **attributes})
        return [g.emit(op, *filter(None, inputs)) for op in ops]


def attributes_key(attributes: Mapping[str, Any]) -> str | None:
    """Return a cache key that tells 1 from 1.0 and True, or None if a value could change or cannot be compared."""

    def is_plain(value: object) -> bool:
        return all(map(is_plain, value)) if type(value) is tuple else isinstance(value, int | float | str | None)

    return repr(sorted(attributes.items())) if all(map(is_plain, attributes.values())) else None
