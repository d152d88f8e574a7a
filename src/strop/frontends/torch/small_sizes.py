"""Find out whether a module's graph is right where a size is 1 or 0.

PyTorch traces as if each open size were at least 2, and notes nothing when the module asks `if x.shape[0] == 1`.
To find strides, it also assumes that no feature map is one pixel high. Such sizes are common, and most graphs are right
for them. So the graph and the module are both run at those sizes, and compared.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from strop.frontends.torch.failures import quietly
from strop.frontends.torch.sizes import ASSUMED_LEAST, Assumptions, traced_inputs

Sizes: TypeAlias = Mapping[sympy.Symbol, int]

_ROUNDINGS = 64  # by which two right results may differ, as a share of the largest


def needed_assumptions(
    module: torch.nn.Module, program: ExportedProgram, examples: Sequence[torch.Tensor]
) -> Assumptions:
    """Return what the decomposed program must go on assuming. Both it and the module take a list of tensors."""
    shapes = [tuple(value.shape) for value in traced_inputs(program)]
    open_sizes = [size.node for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    traced_at = {size.expr: size.hint for size in open_sizes if size.expr.is_Symbol}
    if not traced_at:
        return Assumptions({}, [])

    def is_right(sizes: Sizes) -> bool:
        cuts = [tuple(slice(_size_at(size, sizes)) for size in shape) for shape in shapes]
        return _agree(module, graph, [x[cut] for x, cut in zip(tensors, cuts)])

    def least_size(symbol: sympy.Symbol) -> int:
        least = max(int(program.range_constraints[symbol].lower), ASSUMED_LEAST)
        while 0 < least <= ASSUMED_LEAST and is_right({**traced_at, symbol: least - 1}):
            least -= 1
        return least

    with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        graph = program.module(check_guards=False)
        torch.default_generator.manual_seed(0)
        tensors = [torch.rand_like(x) if x.is_floating_point() else x for x in examples]  # zeros would hide much
        least = {symbol: least_size(symbol) for symbol in traced_at}

        guards = open_sizes[0].shape_env.guards
        untried = {guard.expr for guard in guards if _may_be_for_strides(guard)}
        harmless = set()
        for sizes in _ever_smaller(traced_at, least):
            broken = {guard for guard in untried if guard.xreplace(sizes) == sympy.false}
            untried -= broken
            if broken and is_right(sizes):
                harmless |= broken
    return Assumptions(least, [guard.expr for guard in guards if guard.expr not in harmless])


def _may_be_for_strides(guard: Any) -> bool:
    """Whether PyTorch's own code has asked if something is 1, or equals something else, and it was not so."""
    is_pytorchs = getattr(guard.sloc.framework_loc, "filename", "").startswith(torch.__path__[0])
    is_over_one = isinstance(guard.expr, sympy.Lt | sympy.Gt) and guard.expr.lts == 1
    return is_pytorchs and (isinstance(guard.expr, sympy.Ne) or is_over_one)


def _ever_smaller(first: Sizes, least: Sizes) -> Iterator[Sizes]:
    """Halve each size again and again, and then all of them together."""
    for symbols in (*([symbol] for symbol in first), list(first)):
        for halvings in range(1, max(first[symbol] for symbol in symbols).bit_length()):
            smaller = {symbol: max(first[symbol] >> halvings, least[symbol], 1) for symbol in symbols}
            yield {symbol: sympy.Integer(size) for symbol, size in {**first, **smaller}.items()}


def _size_at(size: int | torch.SymInt, sizes: Sizes) -> int:
    return int(size.node.expr.subs(sizes)) if isinstance(size, torch.SymInt) else size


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
