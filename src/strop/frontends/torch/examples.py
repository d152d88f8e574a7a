"""`example_inputs`: calls of a module, whose tensors may lie inside tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from strop.errors import InputError
from strop.frontends.torch.names import Path, UniqueNames, joined
from strop.graph.open_sizes import OpenAxis
from strop.ir.dtypes import BFLOAT16

_FORMS = "Give a tensor, a tuple of arguments, a dict of keyword arguments, or a list of such calls."


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: dict[str, torch.Tensor]  # in the order of the arguments, by the names of the model's inputs

    def size_of(self, axis: OpenAxis) -> int:
        return int(self.tensors[axis.input].shape[axis.axis])

    def arguments_with(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments with other tensors in the place of the example's."""
        others = iter(tensors)
        args, kwargs = _mapped((self.args, self.kwargs), lambda x: next(others) if torch.is_tensor(x) else x)
        return args, kwargs

    @property
    def form(self) -> list[object]:
        """All that a compiled model fixes but sizes."""
        parts = parts_of((self.args, self.kwargs))
        return [(path, (x.dtype, x.dim()) if torch.is_tensor(x) else x) for path, x in parts]


def calls_of(module: torch.nn.Module, examples: object) -> list[Call]:
    listed = examples if isinstance(examples, list) else [examples]
    if not listed:
        raise InputError(f"example_inputs is an empty list. {_FORMS}")
    calls = [_call(module, example) for example in listed]
    if any(call.form != calls[0].form for call in calls):
        raise InputError(
            "a list of example_inputs holds several calls, which may differ only in their tensors' sizes. "
            "Give the arguments of one call as a tuple."
        )
    return calls


def _call(module: torch.nn.Module, example: object) -> Call:
    if not isinstance(example, torch.Tensor | np.ndarray | tuple | Mapping):
        raise InputError(f"example_inputs cannot be or list a {type(example).__name__}. {_FORMS}")
    example = _mapped(dict(example) if isinstance(example, Mapping) else example, _as_tensor)
    args = () if isinstance(example, dict) else tuple(example) if isinstance(example, tuple) else (example,)
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*args, **example) if isinstance(example, dict) else signature.bind(*args)
    except TypeError as error:
        raise InputError(f"example_inputs do not fit {type(module).__name__}.forward: {error}. {_FORMS}") from None

    # Keywords are put in the order of the parameters, so that no id depends on the order of a dict.
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_rest = signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
        arguments.update(sorted(value.items()) if is_rest else {name: value})
    names = UniqueNames()
    tensors = {names.new(joined(path)): x for path, x in parts_of(arguments) if torch.is_tensor(x)}
    return Call(args, arguments if isinstance(example, dict) else {}, tensors)


def _as_tensor(value: object) -> object:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == BFLOAT16.numpy:
        return torch.from_numpy(value.astype(np.float32)).bfloat16()
    try:
        return torch.from_numpy(value.copy())
    except (TypeError, ValueError):
        raise InputError(f"an example is an array of {value.dtype}, which PyTorch lacks. Give numbers.") from None


def _members(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, field or position. Return None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    return None


def parts_of(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield all that is no container, with the keys that lead to it."""
    members = _members(value)
    if members is None:
        yield path, value
    for key, member in (members or {}).items():
        yield from parts_of(member, (*path, key))


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of nested containers, in which the function has replaced each part."""
    members = _members(value)
    if members is None:
        return function(value)
    members = {key: _mapped(member, function) for key, member in members.items()}
    if hasattr(value, "_fields"):
        return type(value)(**members)
    if isinstance(value, tuple | list):
        return type(value)(members.values())
    if dataclasses.is_dataclass(value):
        changed = copy.copy(value)
        for key, member in members.items():
            (setattr if isinstance(value, Mapping) else object.__setattr__)(changed, key, member)  # it may be frozen
        return changed
    return members
