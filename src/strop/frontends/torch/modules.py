"""From a module and examples of its calls to the model that the ONNX front end reads."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from strop.errors import InputError, Listing, ModelError, ShapeError, UnsupportedError
from strop.frontends.onnx.source import Loaded
from strop.frontends.size_limits import SizeLimits
from strop.frontends.torch.examples import Call, calls_of, parts_of
from strop.frontends.torch.exporter import decomposed, load_decomposed
from strop.frontends.torch.failures import exporting
from strop.frontends.torch.names import WRAPPED, Interface, output_name
from strop.frontends.torch.recurrent import whole_recurrent_layers
from strop.frontends.torch.sizes import limits_of, traced_inputs
from strop.frontends.torch.small_sizes import needed_assumptions
from strop.graph.open_sizes import OpenAxis, OpenSizes
from strop.suggestions import did_you_mean


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Calls a module, and takes and gives plain tuples of tensors. PyTorch exports only the containers it knows."""

    def __init__(
        self, module: torch.nn.Module, call: Call, name: str, twins: Sequence[tuple[OpenAxis, OpenAxis]]
    ) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        output_names: list[str] = []

        def call_module(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
            by_name = dict(zip(call.tensors, tensors))
            for first, other in twins:
                torch._check(by_name[first.input].shape[first.axis] == by_name[other.input].shape[other.axis])
            args, kwargs = call.arguments_with(tensors)
            outputs = list(_outputs(module(*args, **kwargs), name))
            output_names[:] = [output for output, _ in outputs]
            return tuple(value for _, value in outputs)

        # Export undoes each change to a module's attributes, but not to a function's variables.
        self.call_module = call_module
        self.output_names: Callable[[], list[str]] = lambda: output_names

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        return self.call_module(tensors)


def _outputs(result: object, name: str) -> Iterator[tuple[str, Any]]:
    for path, value in parts_of(result):
        if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            yield output_name(path), value
        elif not isinstance(value, bool | int | float | str | None):
            is_cache = "Cache" in type(value).__name__
            remedy = "Add use_cache=False to example_inputs" if is_cache else "Return tensors in tuples or dicts"
            raise UnsupportedError(
                f"{name} returns a {type(value).__name__} as {output_name(path)!r}, which is no tensor. {remedy}."
            )


def load_module(module: torch.nn.Module, examples: object, open_places: Collection[str] = ()) -> Loaded:
    """An axis stays open if its size differs among the examples, or if it is among the places, such as `x.shape[0]`."""
    module = getattr(module, "_orig_mod", module)  # inside what torch.compile returns
    name = type(module).__name__
    _require_exportable(module, name)
    calls = calls_of(module, examples)
    ranges = _varying_axes(calls)
    asked = {*ranges, *(_axis_at(place, calls[0]) for place in open_places)}
    call = max(calls, key=lambda call: min((call.size_of(axis) for axis in asked), default=0))
    shapes = _open_shapes(call, asked, has_followers=len(calls) == 1)
    tensors = [_for_tracing(tensor, open_axes) for tensor, open_axes in zip(call.tensors.values(), shapes)]
    flat = _Flat(module, call, name, _twins(calls, ranges))
    with exporting(name), torch.no_grad(), whole_recurrent_layers():
        program = torch.export.export(flat, (tensors,), dynamic_shapes=(shapes,), strict=False)
    if not flat.output_names():
        raise ModelError(f"{name} returns no tensor, so there is nothing to compute. Return its results.")

    names = list(call.tensors)
    program = decomposed(program, name)
    loaded = load_decomposed(program, name, Interface(names, flat.output_names()))
    _require_open(program, call, asked, name)  # only now, since a decomposition may fix a size too
    limits = limits_of(program, names, needed_assumptions(flat, program, tensors))
    for example in calls:
        _require_allowed(limits.sizes, example, name)
    return replace(loaded, limits=SizeLimits(limits.sizes, {axis.label: ends for axis, ends in ranges.items()}))


def _require_exportable(module: torch.nn.Module, name: str) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("a TorchScript module cannot be exported by torch.export. Give the module that it came from.")
    training = next((path for path, part in module.named_modules() if part.training and not _is_holder(part)), None)
    if training is not None:
        subject = f"the part {training!r} of {name}" if training else name
        raise ModelError(f"{subject} is in training mode, and Strop compiles inference. Call .eval() on it first.")


def _is_holder(module: torch.nn.Module) -> bool:
    """Whether a module has no code that could ask for its mode, as in a traced graph and its holders of weights."""
    kind = type(module)
    return (
        kind is torch.nn.Module or issubclass(kind, torch.fx.GraphModule) or kind.__module__.startswith("torch.export")
    )


def _varying_axes(calls: Sequence[Call]) -> dict[OpenAxis, tuple[int, int]]:
    ranges = {}
    for name, tensor in calls[0].tensors.items():
        for axis in (OpenAxis(name, number) for number in range(tensor.dim())):
            sizes = [call.size_of(axis) for call in calls]
            if min(sizes) < max(sizes):
                ranges[axis] = (min(sizes), max(sizes))
    if len(calls) > 1 and not ranges:
        raise InputError(
            "a list of example_inputs holds several calls with different sizes, and these all have the same. "
            "Give the arguments of one call as a tuple."
        )
    return ranges


def _axis_at(place: str, call: Call) -> OpenAxis:
    axes = [OpenAxis(name, axis) for name, tensor in call.tensors.items() for axis in range(tensor.dim())]
    for axis in axes:
        if place in axis.places:
            return axis
    places = [axis.places[0] for axis in axes]
    listed = Listing(map(repr, places))
    raise ShapeError(
        f"the module's inputs have no axis {place!r}.{did_you_mean(str(place), places)} Choose from {listed}."
    ).quoting(listed)


def _open_shapes(call: Call, asked: Collection[OpenAxis], has_followers: bool) -> list[dict[int, Any]]:
    """A mask follows its tokens: an axis with the position and the size of one that is asked for may stay open too."""
    followed = {(axis.axis, call.size_of(axis)) for axis in asked} if has_followers else set()
    return [
        {at: Dim.AUTO for at, size in enumerate(tensor.shape) if OpenAxis(name, at) in asked or (at, size) in followed}
        for name, tensor in call.tensors.items()
    ]


def _for_tracing(tensor: torch.Tensor, open_axes: Collection[int]) -> torch.Tensor:
    """Export takes a size of 1 for a fixed one, and a tensor that is given twice for one input."""
    repeats = [2 if at in open_axes and size == 1 else 1 for at, size in enumerate(tensor.shape)]
    return tensor.detach().contiguous().repeat(repeats)


def _twins(calls: Sequence[Call], varying: Iterable[OpenAxis]) -> list[tuple[OpenAxis, OpenAxis]]:
    """Return pairs of axes that have the same position in two inputs, and equal sizes in each example."""
    firsts: dict[tuple[int, ...], OpenAxis] = {}
    pairs = [(firsts.setdefault((axis.axis, *(call.size_of(axis) for call in calls)), axis), axis) for axis in varying]
    return [(first, other) for first, other in pairs if first != other]


def _require_open(program: ExportedProgram, call: Call, asked: Collection[OpenAxis], name: str) -> None:
    traced = dict(zip(call.tensors, traced_inputs(program)))
    for axis in asked:
        size = traced[axis.input].shape[axis.axis]
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            raise ShapeError(
                f"{axis.label} cannot stay open, since {name} works only if it is {int(size)}, or turns it into a "
                "Python number. Keep that size fixed, or use .shape in the place of int() and len()."
            )


def _require_allowed(sizes: OpenSizes, call: Call, name: str) -> None:
    unmet = sizes.unmet([call.size_of(axis) for axis in sizes.axes])
    if unmet:
        raise ShapeError(
            f"{name} does not treat all sizes alike, and an example is not among those with "
            f"{sizes.in_words(str(unmet.condition))}. Compile it once for each case, or change that: "
            "it may come from an `if`, an int() or a squeeze on an open size."
        )
