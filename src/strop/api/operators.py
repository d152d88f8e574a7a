"""`extend.operator`: a function as an operator of models, or compiled and tuned by itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, update_wrapper
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike

from strop.api.extensions.plugins import OperatorPlugin
from strop.errors import InputError
from strop.frontends.custom.language import Tensor
from strop.frontends.custom.tracing import attributes_key
from strop.frontends.onnx import Source
from strop.frontends.onnx.custom import ALONE_DOMAIN, ALONE_OP_TYPE, one_node_model
from strop.graph.builder import computed_dtype
from strop.graph.graph import Node, Value
from strop.graph.pipeline import one_or_many
from strop.ir.dtypes import TENSOR_DTYPES, DType
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.records import database_path
from strop.runtime import Model

if TYPE_CHECKING:
    from strop.tuning.results import TuneResult

_MOST_SHAPES = 32


class Operator(OperatorPlugin):
    """An operator of your own, which the decorator `operator` returns.

    Call it on NumPy arrays, or give it as a plugin. Inside another operator, call it on tensors.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        domain: str,
        op_type: str | None,
        handles_open_sizes: bool = False,
    ) -> None:
        super().__init__(function, name, domain, op_type, handles_open_sizes)
        self._compiled = lru_cache(_MOST_SHAPES)(self._compile_for)
        update_wrapper(self, function, updated=())

    def __reduce__(self) -> tuple[Any, ...]:
        return Operator, (self.tracer.function, self.name, self.domain, self.op_type, self.tracer.handles_open_sizes)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        """The first call with each set of shapes and attributes compiles, with the best schedules on record."""
        if any(isinstance(x, Tensor) for x in inputs):
            self.tracer.check_sizes(x.stage.type for x in inputs if isinstance(x, Tensor))
            return self.tracer.function(*inputs, **attributes)
        arrays = _arrays(inputs)
        attributes = {name: _frozen(value) for name, value in attributes.items()}
        key = attributes_key(attributes)
        if key is None:
            return self.compile(*arrays, attributes=attributes)(*arrays)
        types = tuple([(array.shape, array.dtype) for array in arrays])
        return self._compiled(types, tuple(attributes.items()), key, database_path(None))(*arrays)

    def _compile_for(self, types: tuple[Any, ...], attributes: tuple[Any, ...], *_keys: object) -> CompiledOperator:
        return self.compile(*(np.empty(*kind) for kind in types), attributes=dict(attributes))

    def compile(self, *inputs: ArrayLike, constants: Iterable[int] = (), **options: Any) -> CompiledOperator:
        """Return a function of the inputs that are not constant, for arrays of these shapes and types.

        constants: the positions of inputs whose values are compiled in, and may be packed.
        options: those of `strop.compile`, and the operator's attributes. Any whose names clash go in `attributes={}`.
        """
        from strop.api.compiling import compile  # not at the top: a plugin's file may never need it

        model, options = self._as_model(inputs, constants, options, compile)
        return CompiledOperator(self.name, compile(model, **options))

    def tune(self, *inputs: ArrayLike, constants: Iterable[int] = (), **options: Any) -> TuneResult:
        """Tune what `compile` makes of the same arguments. It takes the options of `strop.tune`, such as `time`."""
        from strop.api.tuning import tune

        model, options = self._as_model(inputs, constants, options, tune)
        try:
            return tune(model, **options)
        finally:
            self._compiled.cache_clear()

    def node(self, *inputs: Value, origins: Iterable[str], **attributes: Any) -> Any:
        """Return a `Node` of this operator, for use in a pass. With several outputs, return a tuple of nodes."""
        names = one_or_many(origins)
        nodes = tuple(Node.of(op, inputs, names) for op in self.tracer.trace([x.type for x in inputs], attributes))
        return nodes if len(nodes) > 1 else nodes[0]

    def _as_model(
        self, inputs: Sequence[ArrayLike], constants: Iterable[int], given: dict[str, Any], user: Callable[..., object]
    ) -> tuple[Source, dict[str, Any]]:
        """Return a model of one node, and those of the `given` arguments that are options of the function `user`."""
        arrays = _arrays(inputs)
        fixed = one_or_many(constants)
        if not all(position in range(len(arrays)) for position in fixed):
            raise InputError(f"constants={constants!r} names no inputs. Give positions from 0 to {len(arrays) - 1}.")
        options = {name: given.pop(name) for name in inspect.signature(user).parameters if name in given}
        attributes = {name: _frozen(value) for name, value in {**given.pop("attributes", {}), **given}.items()}
        types = [TensorType(x.shape, computed_dtype(DType.of(x.dtype))) for x in arrays]
        outputs = len(self.tracer.trace(types, attributes))
        bound = Operator(self.tracer.function, self.name, ALONE_DOMAIN, ALONE_OP_TYPE)
        bound.tracer = self.tracer.with_attributes(attributes)
        options["plugins"] = [bound, *one_or_many(options.get("plugins"))]
        return one_node_model(self.name, arrays, fixed, outputs), options


class CompiledOperator:
    """The function that `Operator.compile` returns.

    Call it with the inputs that are not constant. It returns an array, or a tuple of arrays if there are several
    outputs.
    """

    def __init__(self, name: str, model: Model) -> None:
        self.name = name
        self.model = model
        self._inputs = [x.name for x in model.get_inputs()]

    def __call__(self, *inputs: ArrayLike) -> Any:
        if len(inputs) != len(self._inputs):
            raise InputError(f"{self.name} takes {len(self._inputs)} input(s), not {len(inputs)}. Leave out constants.")
        outputs = self.model.run(None, dict(zip(self._inputs, inputs)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


@overload
def operator(function: Callable[..., Any], /) -> Operator: ...
@overload
def operator(
    *, name: str | None = None, domain: str = "", op_type: str | None = None, handles_open_sizes: bool = False
) -> Callable[[Callable[..., Any]], Operator]: ...
def operator(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    domain: str = "",
    op_type: str | None = None,
    handles_open_sizes: bool = False,
) -> Operator | Callable[[Callable[..., Any]], Operator]:
    """Turn a function into an operator. Use it as a decorator.

    The function takes tensors, and attributes as keyword arguments. It returns one tensor or several. See
    docs/extending/operators.md.

    name: The operator's name. By default it is the function's.
    domain, op_type: When the operator is given as a plugin, it computes the ONNX nodes of this domain and type.
    handles_open_sizes: Whether the function can take formulas for the sizes that a model leaves open. If so, one
        compiled model serves every size.
    """

    def make(function: Callable[..., Any]) -> Operator:
        return Operator(function, name, domain, op_type, handles_open_sizes)

    return make if function is None else make(function)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if type(value) is list else value


def _arrays(inputs: Sequence[Any]) -> list[Array]:
    for position, value in enumerate(inputs):
        if not isinstance(value, np.ndarray | np.generic) or value.dtype not in TENSOR_DTYPES:
            kind = getattr(value, "dtype", type(value).__name__)
            raise InputError(f"input {position} is {kind}. Give a NumPy array of numbers, and attributes by keyword.")
    return [np.asarray(value) for value in inputs]
