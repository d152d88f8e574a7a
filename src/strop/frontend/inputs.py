"""The model's inputs, with every open dimension bound to a size."""

import operator
import shlex
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import onnx

from strop.errors import ShapeError, UnsupportedError
from strop.frontend.tensors import read_dtype
from strop.graph.graph import Input
from strop.ir.tensor import Shape, TensorType

_UNNAMED = "?"


@dataclass(frozen=True)
class _Declared:
    name: str
    dtype: str
    dims: tuple[int | str, ...] | None  # sizes, and names where they are open; None if the rank is open too

    def __str__(self) -> str:
        if self.dims is None:
            return f"input {self.name!r} has no declared shape"
        return f"input {self.name!r} has shape [{', '.join(map(str, self.dims))}]"


def read_inputs(
    graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]], only: Container[str] | None = None
) -> tuple[Input, ...]:
    """The inputs that a caller supplies. Those with an initializer are constants, and are left out."""
    declared = _declarations(graph)
    for name in shapes:
        if name not in declared:
            known = ", ".join(map(repr, declared)) or "none"
            raise ShapeError(f"a shape was given for {name!r}, which is not an input. The inputs are: {known}")
    given = {name: _check(declared[name], shape) for name, shape in shapes.items()}
    sizes = _named_sizes(declared, given)
    inputs, unbound = [], []
    for name, entry in declared.items():
        if only is not None and name not in only:
            continue
        dims = given.get(name, entry.dims)
        if dims is not None:
            dims = tuple(sizes.get(dim, dim) for dim in dims)
        if dims is None or any(isinstance(dim, str) for dim in dims):
            unbound.append(_Declared(name, entry.dtype, dims))
        else:
            inputs.append(Input(TensorType(tuple(map(int, dims)), entry.dtype), name))
    if unbound:
        raise ShapeError(_unbound_message(unbound))
    return tuple(inputs)


def open_inputs(graph: onnx.GraphProto) -> list[str]:
    """The names of the inputs that need a shape."""
    entries = _declarations(graph).values()
    return [entry.name for entry in entries if entry.dims is None or any(isinstance(d, str) for d in entry.dims)]


def _declarations(graph: onnx.GraphProto) -> dict[str, _Declared]:
    stored = {tensor.name for tensor in graph.initializer}
    return {info.name: _declare(info) for info in graph.input if info.name not in stored}


def _declare(info: onnx.ValueInfoProto) -> _Declared:
    kind = info.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(
            f"input {info.name!r} is of {kind.replace('_', ' ')}. Export the model with tensors as inputs"
        )
    tensor = info.type.tensor_type
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param) or _UNNAMED
        for dim in tensor.shape.dim
    )
    dtype = read_dtype(tensor.elem_type, f"input {info.name!r}")
    return _Declared(info.name, dtype, dims if tensor.HasField("shape") else None)


def _check(entry: _Declared, given: Sequence[int]) -> Shape:
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        shape = None
    if shape is None or min(shape, default=0) < 0:
        raise ShapeError(f"the shape of {entry.name!r} must be whole numbers from 0 up, not {given!r}")
    if entry.dims is None:
        return shape
    if len(shape) != len(entry.dims):
        raise ShapeError(f"{entry}, so it needs {len(entry.dims)} dimensions, not {list(shape)}")
    for axis, (dim, size) in enumerate(zip(entry.dims, shape)):
        if isinstance(dim, int) and dim != size:
            raise ShapeError(
                f"{entry}: dimension {axis} is fixed at {dim} and cannot be {size}. "
                "Keep that size, or export the model with the dimension open"
            )
    return shape


def _named_sizes(declared: Mapping[str, _Declared], given: Mapping[str, Shape]) -> dict[int | str, int]:
    """The sizes that the given shapes imply for named dimensions.

    Exporters reuse names for unrelated dimensions, so a name given two sizes is no error: it binds nothing.
    """
    seen: dict[int | str, set[int]] = {}
    for name, shape in given.items():
        for dim, size in zip(declared[name].dims or (), shape):
            seen.setdefault(dim, set()).add(size)
    return {dim: min(sizes) for dim, sizes in seen.items() if len(sizes) == 1 and dim != _UNNAMED}


def _example(dims: tuple[int | str, ...] | None) -> Shape:
    if dims is None:
        return (1, 3, 224, 224)
    usual = (1, 3, 224, 224) if len(dims) == 4 else (1, *[128] * len(dims))
    return tuple(dim if isinstance(dim, int) else size for dim, size in zip(dims, usual))


def _unbound_message(unbound: Sequence[_Declared]) -> str:
    problems, flags, entries = [], [], []
    for entry in unbound:
        open_dims = [
            f"dimension {axis}" + ("" if dim == _UNNAMED else f" ({dim!r})")
            for axis, dim in enumerate(entry.dims or ())
            if isinstance(dim, str)
        ]
        problems.append(f"{entry}, with {' and '.join(open_dims)} unbound" if open_dims else str(entry))
        example = _example(entry.dims)
        flags.append("--shapes " + shlex.quote(f"{entry.name}:{'x'.join(map(str, example))}"))
        entries.append(f'"{entry.name}": {example}')
    return (
        f"{'; '.join(problems)}. Give the sizes that you will run with, for example "
        f"{' '.join(flags)} or, in Python, shapes={{{', '.join(entries)}}}"
    )
