"""The model's inputs, with each open dimension bound to a size or given a symbol."""

import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from strop.errors import Listing, OpenSizeError, ShapeError
from strop.frontends.binding import SOLE_INPUT, Binding
from strop.frontends.onnx.structured import declared_structure, require_own_names
from strop.frontends.onnx.tensors import declared_size, read_dtype
from strop.graph.builder import GraphBuilder, computed_dtype
from strop.graph.open_sizes import OpenAxis
from strop.graph.structured import TABLE_COLUMNS
from strop.ir.dtypes import BOOL, INT64, DType
from strop.ir.tensor import Shape, TensorType, stands_for_scalar
from strop.suggestions import did_you_mean
from strop.system import shell

UNNAMED = "?"


@dataclass(frozen=True)
class Declared:
    """An input or output as the model declares it."""

    name: str
    dtype: str  # "undefined" for an output whose type the model does not give
    dims: tuple[int | str, ...] | None  # sizes, and names where they are open; None if the rank is open too
    part_of: str = ""  # the `Structured` input of which it is one tensor

    @property
    def is_open(self) -> bool:
        return self.dims is None or any(isinstance(dim, str) for dim in self.dims)

    def admits(self, shape: Shape) -> bool:
        if self.dims is None or stands_for_scalar(shape, self.dims):
            return True
        return len(shape) == len(self.dims) and all(isinstance(d, str) or d == n for d, n in zip(self.dims, shape))

    def with_sizes(self, sizes: Mapping[str, int]) -> "Declared":
        return replace(self, dims=self.dims and tuple(sizes.get(d, d) if isinstance(d, str) else d for d in self.dims))

    def open_places(self) -> dict[str, int]:
        """Return each open axis by the ways to name it whatever the model calls it, such as `x.shape[2]`."""
        axes = [axis for axis, dim in enumerate(self.dims or ()) if isinstance(dim, str)]
        return {place: axis for axis in axes for place in OpenAxis(self.name, axis).places}

    def with_sizes_at(self, sizes: Mapping[str, int]) -> "Declared":
        by_axis = {axis: sizes[place] for place, axis in self.open_places().items() if place in sizes}
        return replace(self, dims=self.dims and tuple(by_axis.get(axis, dim) for axis, dim in enumerate(self.dims)))

    def type_in(self, g: GraphBuilder) -> TensorType:
        """Return the type of an input, with a symbol of the graph for each open dimension."""
        shape = [
            g.open_axis(self.name, axis, "" if dim == UNNAMED else dim) if isinstance(dim, str) else dim
            for axis, dim in enumerate(self.dims or ())
        ]
        return TensorType(tuple(shape), DType.of(self.dtype))

    def __str__(self) -> str:
        if self.dims is None:
            return f"input {self.name!r} has no declared shape"
        return f"input {self.name!r} has shape [{', '.join(map(str, self.dims))}]"


def read_inputs(graph: onnx.GraphProto, binding: Binding, only: Container[str] | None = None) -> list[Declared]:
    """Return the inputs that a caller supplies. Those with an initializer are constants, and are left out."""
    entries = bound_inputs(graph, binding, only)
    unbound = [entry for entry in entries if entry.is_open]
    if unbound and not binding.is_open:
        raise _unbound_error(unbound)
    for entry in unbound:
        if entry.dims is None:
            raise OpenSizeError(f"{entry}, so not even its number of axes is known. Declare it, or give --shapes")
    return entries


def bound_inputs(graph: onnx.GraphProto, binding: Binding, only: Container[str] | None = None) -> list[Declared]:
    """Return the inputs, as far as the binding settles them."""
    declared = _declarations(graph)
    shapes = dict(binding.shapes)
    dims = _checked_dims(binding.dims, list(declared.values()))
    declared = {name: entry.with_sizes_at(dims) for name, entry in declared.items()}
    if SOLE_INPUT in shapes:
        shapes[_sole_input([x for x in declared.values() if only is None or x.name in only])] = shapes.pop(SOLE_INPUT)
    for name in shapes:
        if name not in declared:
            stored = name in stored_inputs(graph)
            what = "a weight that the model stores. Leave it out" if stored else "not an input"
            known = Listing(map(repr, declared))
            near = "" if stored else did_you_mean(str(name), declared)
            message = f"a shape was given for {name!r}, which is {what}.{near} The inputs are: {known}"
            raise ShapeError(message).quoting(known)
    given = {name: _check(declared[name], shape, dims) for name, shape in shapes.items()}
    sizes = _named_sizes(declared, given) | dims
    entries = (replace(x, dims=given[x.name]) if x.name in given else x.with_sizes(sizes) for x in declared.values())
    return [entry for entry in entries if only is None or (entry.part_of or entry.name) in only]


def share_of(graph: onnx.GraphProto, binding: Binding) -> Binding:
    """Return the part of a binding for several models that concerns this one: the sizes that it leaves open."""
    entries = [entry for entry in _declarations(graph).values() if entry.is_open]
    names = [*(entry.name for entry in entries), SOLE_INPUT] if entries else []
    dimensions = _bindable_names(entries)
    return replace(
        binding,
        shapes={name: shape for name, shape in binding.shapes.items() if name in names},
        dims={name: size for name, size in binding.dims.items() if name in dimensions},
    )


def stored_inputs(graph: onnx.GraphProto) -> list[str]:
    """Return the weights that are listed as inputs too, as older exporters list all of them."""
    stored = {tensor.name for tensor in graph.initializer}
    return [info.name for info in graph.input if info.name in stored]


def declared_dims(info: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    sizes = map(declared_size, info.type.tensor_type.shape.dim)
    return tuple(UNNAMED if size is None else size for size in sizes)


def _declarations(graph: onnx.GraphProto) -> dict[str, Declared]:
    stored = set(stored_inputs(graph))
    names = {info.name for info in graph.input}
    return {x.name: x for info in graph.input if info.name not in stored for x in _declare(info, names)}


def _declare(info: onnx.ValueInfoProto, all_names: Container[str]) -> list[Declared]:
    """Return the tensors that stand for an input: itself, or those of a sequence or an optional."""
    entry = declared_structure(info, "input")
    if entry is None:
        dtype = read_dtype(info.type.tensor_type.elem_type, f"input {info.name!r}")
        return [Declared(info.name, dtype, declared_dims(info))]
    require_own_names(entry, all_names)
    own_dims = None if entry.shape is None else tuple(UNNAMED if size is None else size for size in entry.shape)
    possible = [
        Declared(entry.elements, entry.dtype, (UNNAMED,), entry.name),
        Declared(entry.shapes, INT64, (UNNAMED, TABLE_COLUMNS), entry.name),
        Declared(entry.name, computed_dtype(entry.dtype) if entry.is_in_bytes else entry.dtype, own_dims, entry.name),
        Declared(entry.present, BOOL, (), entry.name),
    ]
    return [tensor for tensor in possible if tensor.name in entry.tensors]


def _dimension_names(entries: Iterable[Declared]) -> list[str]:
    return list(dict.fromkeys(d for x in entries for d in x.dims or () if isinstance(d, str) and d != UNNAMED))


def _bindable_names(entries: Sequence[Declared]) -> set[str]:
    return {*_dimension_names(entries), *(place for entry in entries for place in entry.open_places())}


def _checked_dims(dims: Mapping[str, int], entries: Sequence[Declared]) -> dict[str, int]:
    for name, size in dims.items():
        if name not in _bindable_names(entries):
            unnamed = [OpenAxis(x.name, at) for x in entries for at, dim in enumerate(x.dims or ()) if dim == UNNAMED]
            known = [*_dimension_names(entries), *(axis.label for axis in unnamed)]
            names = Listing(map(repr, known))
            choices = f"Choose from {names}" if known else "It names none: use --shapes"
            message = f"the model has no open dimension {name!r}.{did_you_mean(str(name), known)} {choices}"
            raise ShapeError(message).quoting(names)
        if not hasattr(size, "__index__") or size < 0:
            raise ShapeError(f"the size of dimension {name!r} must be a whole number from 0 up, not {size!r}")
    return {name: operator.index(size) for name, size in dims.items()}


def _sole_input(entries: Sequence[Declared]) -> str:
    names = [entry.name for entry in entries if entry.is_open] or [entry.name for entry in entries]
    if len(names) != 1:
        listed = Listing(map(repr, names))
        message = f"a shape with no name needs one open input, and the model has: {listed}. Write NAME:1x3x8x8"
        raise ShapeError(message).quoting(listed)
    return names[0]


def _check(entry: Declared, given: Sequence[int], dims: Mapping[str, int]) -> Shape:
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        shape = None
    if shape is None or min(shape, default=0) < 0:
        raise ShapeError(f"the shape of {entry.name!r} must be whole numbers from 0 up, not {given!r}")
    if entry.dims is None:
        return shape
    if stands_for_scalar(shape, entry.dims):
        return ()
    if len(shape) != len(entry.dims):
        raise ShapeError(f"{entry}, so it needs {len(entry.dims)} dimensions, not {list(shape)}")
    for axis, (dim, size) in enumerate(zip(entry.dims, shape)):
        if isinstance(dim, int) and dim != size:
            raise ShapeError(
                f"{entry}: dimension {axis} is fixed at {dim} and cannot be {size}. "
                "Keep that size, or export the model with the dimension open"
            )
        if isinstance(dim, str) and dims.get(dim, size) != size:
            raise ShapeError(f"{entry}, and {dim!r} was given as {dims[dim]}, so it cannot be {size}. Make them agree")
    return shape


def _named_sizes(declared: Mapping[str, Declared], given: Mapping[str, Shape]) -> dict[str, int]:
    """Return the sizes that the given shapes imply for named dimensions.

    Exporters reuse names for unrelated dimensions, so a name given two sizes is no error: it binds nothing.
    """
    seen: dict[int | str, set[int]] = {}
    for name, shape in given.items():
        for dim, size in zip(declared[name].dims or (), shape):
            seen.setdefault(dim, set()).add(size)
    return {
        dim: min(sizes) for dim, sizes in seen.items() if len(sizes) == 1 and isinstance(dim, str) and dim != UNNAMED
    }


def _example(dims: tuple[int | str, ...] | None) -> Shape:
    if dims is None:
        return (1, 3, 224, 224)
    usual = (1, 3, 224, 224) if len(dims) == 4 else (1, *[128] * len(dims))
    return tuple(dim if isinstance(dim, int) else size for dim, size in zip(dims, usual))


def _unbound_error(unbound: Sequence[Declared]) -> ShapeError:
    problems = []
    flags = []
    entries = []
    for entry in unbound:
        open_dims = [
            f"dimension {axis}" + ("" if dim == UNNAMED else f" ({dim!r})")
            for axis, dim in enumerate(entry.dims or ())
            if isinstance(dim, str)
        ]
        problems.append(f"{entry}, with {' and '.join(open_dims)} unbound" if open_dims else str(entry))
        example = _example(entry.dims)
        flags.append("--shapes " + shell.quote(f"{entry.name}:{'x'.join(map(str, example))}"))
        entries.append(f'"{entry.name}": {example}')
    inputs = Listing(problems, "; ", shown=2)
    as_flags = Listing(flags, " ", shown=2)
    in_python = Listing(entries, shown=2)
    message = (
        f"{inputs}. Give the sizes that you will run with, for example {as_flags} or, in Python, shapes={{{in_python}}}"
    )
    named = _dimension_names(unbound)
    by_name = Listing((f"--dim {shell.quote(f'{name}=1')}" for name in named), " ")
    if named:
        message += f". A dimension can also be bound by its name: {by_name}"
    return ShapeError(message).quoting(inputs, as_flags, in_python, by_name)
