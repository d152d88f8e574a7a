"""Find out whether a module's graph is right where an open size is 1 or 0.

PyTorch traces as if each open size were at least 2, and notes nothing when the module asks `if len(x) == 1`. But
a batch of 1 is the most common of all. So the graph and the module are both run at those sizes, and compared.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from strop.frontends.torch.failures import quietly
from strop.frontends.torch.sizes import ASSUMED_LEAST, traced_inputs

_ROUNDINGS = 64  # by which two right results may differ, as a share of the largest


def least_sizes(module: torch.nn.Module, program: ExportedProgram, examples: Sequence[torch.Tensor]) -> dict[Any, int]:
    """Return the least size that is right for each of the program's symbols. The module takes a list of tensors."""
    shapes = [tuple(value.shape) for value in traced_inputs(program)]
    open_sizes = [size.node for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    traced_at = {size.expr: size.hint for size in open_sizes if size.expr.is_Symbol}
    if not traced_at:
        return {}

    def is_right(symbol: Any, value: int) -> bool:
        values = {**traced_at, symbol: value}
        cuts = [tuple(slice(_size_at(size, values)) for size in shape) for shape in shapes]
        return _agree(module, graph, [x[cut] for x, cut in zip(tensors, cuts)])

    with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        graph = program.module(check_guards=False)
        torch.default_generator.manual_seed(0)
        tensors = [torch.rand_like(x) if x.is_floating_point() else x for x in examples]  # zeros would hide much
        free = [symbol for symbol in traced_at if program.range_constraints[symbol].lower <= ASSUMED_LEAST]
        return {symbol: 2 if not is_right(symbol, 1) else 0 if is_right(symbol, 0) else 1 for symbol in free}


def _size_at(size: int | torch.SymInt, values: dict[Any, int]) -> int:
    return int(size.node.expr.subs(values)) if isinstance(size, torch.SymInt) else size


class _AsTraced(TorchFunctionMode):  # type: ignore[misc]
    """Under any mode, layers leave their fast paths, as they do in export. Those give other values for padding."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **(kwargs or {}))


def _agree(module: Callable[..., Any], graph: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> bool:
    def results_of(function: Callable[..., Any]) -> list[torch.Tensor]:
        torch.default_generator.manual_seed(0)
        results = function([x.clone(memory_format=torch.contiguous_format) for x in tensors])
        return list(map(torch.as_tensor, results))

    try:
        with _AsTraced():
            wanted = results_of(module)
        found = results_of(graph)
    except Exception:  # whatever the reason, such a size is then refused
        return False
    return len(found) == len(wanted) and all(map(_is_close, found, wanted))


def _is_close(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    if found.shape != wanted.shape or found.dtype != wanted.dtype:
        return False
    if not wanted.is_floating_point() or not wanted.numel():
        return bool(torch.equal(found, wanted))
    largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
    allowed = min(_ROUNDINGS * torch.finfo(wanted.dtype).eps, 0.05) * largest
    return bool(torch.allclose(found, wanted, rtol=0, atol=allowed, equal_nan=True))
