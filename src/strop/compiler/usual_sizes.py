"""Pick ranges for the open sizes that the user says nothing about.

An axis gets the range that is usual for its role: a batch, a side of an image, or the length of a sequence.
The range is then cut to what the model accepts, and to what can be tuned quickly.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

from msgspec.structs import replace

from strop.compiler.size_ranges import SizeRange, nearest_valid, request_of
from strop.graph.graph import Graph, Value
from strop.graph.open_sizes import OpenSizes
from strop.graph.subgraphs import all_nodes
from strop.ir.formulas import symbols_in
from strop.ir.sizes import Dim, is_open, sole_atom, value_of
from strop.ops.attention import Attention
from strop.ops.conv import Conv, ConvTranspose
from strop.ops.matmul import MatMul
from strop.ops.recurrent import Recurrent
from strop.ops.window import Windowed

Role: TypeAlias = Literal["batch", "side", "length"]
Bounds: TypeAlias = tuple[int, int]  # both included

_ROLES_BY_NAME: dict[Role, str] = {
    "batch": r"batch|^bs?$",
    "side": r"height|width|^[hw]$",
    "length": r"seq|len|time|frames|tokens|samples",
}
_STATE_NAMES = r"state|cache|hidden|^[hc](_?\d+|_?in)?$"
_LARGEST_BATCH = (256, 8, 2)  # where no other size varies, where one does, and where more do
_SIDES: Bounds = (128, 1024)  # pixels
_LENGTHS: Bounds = (8, 256)  # positions, after all of the model's strides
_CHUNK_LENGTHS: Bounds = (1, 4)  # the same, for a model that takes a stream in chunks

_MOST_FLOPS = 8e9  # of the mean request
MOST_BYTES = 128 << 20  # of one tensor in the largest request
_SHORTEST_LIMIT = 128  # work and memory never cut a side or a length to less than this,
_FEWEST_POSITIONS = 16  # nor to fewer positions than this after all strides
_LEAST_SPAN = 4  # the ratio of a range's ends. A model that accepts less than this was made for one size
_PROBE = 2**10 * 3**2 * 5 * 7  # a size that the usual strides divide


def size_ranges(graph: Graph, given: Mapping[int, Bounds]) -> tuple[SizeRange, ...]:
    """Return ranges for all of a graph's symbols. `given` has the user's own, by symbol."""
    dims = {dim for node in all_nodes(graph) for dim in node.shape if is_open(dim)}
    for requirement in graph.sizes.requirements:
        dims.update(side for side in (requirement.condition.left, requirement.condition.right) if is_open(side))
    roles = _roles_in_operators(graph)

    lengths = _CHUNK_LENGTHS if _carries_state(graph, roles) else _LENGTHS

    ranges = []
    batches = []
    for symbols in symbol_groups(graph.sizes, given):
        name = next((graph.sizes.axes[number].label for number in symbols if number in given), None)
        step = _total_stride(dims, symbols)
        if name:
            ranges.append(SizeRange(name, symbols, *_common_bounds(symbols, given), "given", step))
            continue
        role = _role(graph, symbols, roles)
        low, high = {"batch": (1, 1), "side": _SIDES, "length": (lengths[0] * step, lengths[1] * step)}[role]
        ranges.append(SizeRange(graph.sizes.axes[symbols[0]].label, symbols, low, high, "picked", step))
        if role == "batch":
            batches.append(len(ranges) - 1)

    ranges = _accepted(graph.sizes, ranges)
    varying = sum(entry.low < entry.high for entry in ranges)
    largest_batch = _LARGEST_BATCH[min(varying, len(_LARGEST_BATCH) - 1)]
    for position in batches:
        ranges[position] = replace(ranges[position], high=ranges[position].low * largest_batch)
    ranges = _accepted(graph.sizes, ranges)
    affordable = _affordable(graph, ranges, batches)
    return tuple(ranges if affordable == ranges else _accepted(graph.sizes, affordable))


def symbol_groups(sizes: OpenSizes, given: Mapping[int, Bounds]) -> list[tuple[int, ...]]:
    """Return the symbols in groups of one size: those that must be equal, broadcast together, or share a name."""
    related: list[list[int]] = []
    for requirement in sizes.requirements:
        condition = requirement.condition
        if condition.relation != "<=":
            related.append([*_plain_symbols(condition.left), *_plain_symbols(condition.right)])
    for label in dict.fromkeys(axis.label for axis in sizes.axes):
        related.append([number for number, axis in enumerate(sizes.axes) if axis.label == label])

    group_of: dict[int, tuple[int, ...]] = {number: (number,) for number in range(len(sizes.axes))}
    for symbols in related:
        merged = tuple(sorted({member for number in symbols for member in group_of[number]}))
        low, high = _common_bounds(merged, given)
        if low <= high:
            group_of.update(dict.fromkeys(merged, merged))
    return sorted(set(group_of.values()))


def _plain_symbols(dim: Dim) -> list[int]:
    """Return the symbol that a dim is, or those that it is the broadcast of."""
    atom = sole_atom(dim)
    if atom and atom.name == "broadcast":
        return [number for member in atom.args for number in _plain_symbols(member)]
    return [atom.args[0]] if atom and atom.name == "symbol" else []


def _common_bounds(symbols: Iterable[int], given: Mapping[int, Bounds]) -> Bounds:
    bounds = [given[number] for number in symbols if number in given]
    return max((low for low, _ in bounds), default=0), min((high for _, high in bounds), default=0)


def _total_stride(dims: Iterable[Dim], symbols: Sequence[int]) -> int:
    """Return by how much the model shrinks an axis: 32 if its smallest feature map is `(n0 + 31) // 32` high."""
    count = max(symbols) + 1
    own = [dim for dim in dims if symbols_in(dim).issubset(symbols)]
    growths = [value_of(dim, [2 * _PROBE] * count) - value_of(dim, [_PROBE] * count) for dim in own]
    return max((round(_PROBE / growth) for growth in growths if 0 < growth <= _PROBE), default=1)


def _roles_in_operators(graph: Graph) -> dict[int, Role]:
    """Return the role that each symbol has in the first operator that tells."""
    uses: list[tuple[Role, Dim]] = []
    for node in all_nodes(graph):
        if isinstance(node.op, Windowed):
            images, _, *spatial = node.inputs[0].shape
            extents = [extent for extent in spatial if extent != 1]  # exporters write 1-D convolutions as 2-D ones
            uses += [("side" if len(extents) > 1 else "length", extent) for extent in extents]
            uses.append(("batch", images))
        elif isinstance(node.op, Attention):
            uses += [("length", node.inputs[0].shape[-2]), ("length", node.inputs[1].shape[-1])]
        elif isinstance(node.op, Recurrent):
            uses += [("length", node.shape[0]), ("batch", node.shape[2])]
    roles: dict[int, Role] = {}
    for role, dim in dict.fromkeys(uses):
        for number in symbols_in(dim):
            roles.setdefault(number, role)
    return roles


def _role(graph: Graph, symbols: Sequence[int], in_operators: Mapping[int, Role]) -> Role:
    """Go by the operators, else by the axes' names, else by their place in the input."""
    for number in symbols:
        if number in in_operators:
            return in_operators[number]
    axes = [graph.sizes.axes[number] for number in symbols]
    for role, pattern in _ROLES_BY_NAME.items():
        if any(re.search(pattern, axis.name.lower()) for axis in axes):
            return role
    return "batch" if any(axis.axis == 0 for axis in axes) else "length"


def _carries_state(graph: Graph, in_operators: Mapping[int, Role]) -> bool:
    """Whether an output has the form of an input that has no length, and is taken for a state by its name.

    The caller of such a model hands the state from one call to the next, and gives each a short piece of a stream.
    """

    def form(value: Value) -> tuple[object, ...]:
        return value.dtype, *(None if is_open(dim) else dim for dim in value.shape)

    def has_only_batches(value: Value) -> bool:
        symbols = {number for dim in value.shape for number in symbols_in(dim)}
        return all(in_operators.get(number, "batch") == "batch" for number in symbols)

    forms = set(map(form, graph.outputs.values()))
    states = (x for x in graph.inputs if re.search(_STATE_NAMES, x.name.lower()))
    return any(x.dtype.is_float and form(x) in forms and has_only_batches(x) for x in states)


def _accepted(sizes: OpenSizes, ranges: Sequence[SizeRange]) -> list[SizeRange]:
    """Move the ends of the picked ranges to sizes that meet the requirements."""
    lowest = nearest_valid(sizes, ranges, request_of(ranges, [entry.size_at(0) for entry in ranges]))
    highest = nearest_valid(sizes, ranges, request_of(ranges, [entry.size_at(1) for entry in ranges]))
    if lowest is None or highest is None:
        return list(ranges)

    accepted = list(ranges)
    for position, entry in enumerate(ranges):
        if entry.source == "given":
            continue
        number = entry.symbols[0]
        low, high = sorted((lowest[number], highest[number]))
        if high < min(entry.high, _LEAST_SPAN * low):  # the model takes only sizes below the usual ones
            wanted = tuple(entry.step if other in entry.symbols else size for other, size in enumerate(highest))
            least = (nearest_valid(sizes, ranges, wanted) or highest)[number]
            low, high = (least, least) if high < _LEAST_SPAN * least else (high // _LEAST_SPAN, high)
        elif low > entry.high and high == low:  # only sizes above them
            wanted = tuple(_LEAST_SPAN * low if other in entry.symbols else size for other, size in enumerate(highest))
            high = max((nearest_valid(sizes, ranges, wanted) or highest)[number], low)
        accepted[position] = replace(entry, low=low, high=high)
    return accepted


def _affordable(graph: Graph, ranges: Sequence[SizeRange], batches: Sequence[int]) -> list[SizeRange]:
    """Cut the picked ranges, the batches first, until requests are light enough to be tuned for quickly."""
    products = (Conv, ConvTranspose, MatMul, Attention)  # whose `flops` is a formula in open sizes
    work = Counter(
        node.op.flops(*(x.type for x in node.inputs)) if isinstance(node.op, products) else node.type.size
        for node in all_nodes(graph)
    )
    ranges = list(ranges)

    def is_light() -> bool:
        mean = graph.sizes.completed(request_of(ranges, [_mean_size(entry) for entry in ranges]))
        flops = sum(count * value_of(dim, mean) for dim, count in work.items())
        largest = request_of(ranges, [entry.high for entry in ranges])
        return flops <= _MOST_FLOPS and largest_tensor_bytes(graph, largest) <= MOST_BYTES

    while not is_light():
        shorter = {at: replace(ranges[at], high=max(ranges[at].high // 2, ranges[at].low)) for at in batches}
        if all(ranges[at] == entry for at, entry in shorter.items()):
            shorter = {at: _shortened(entry) for at, entry in enumerate(ranges) if entry.source == "picked"}
        if all(ranges[at] == entry for at, entry in shorter.items()):
            break
        ranges = [shorter.get(at, entry) for at, entry in enumerate(ranges)]
    return ranges


def _shortened(entry: SizeRange) -> SizeRange:
    high = entry.high * 3 // 4 // entry.step * entry.step
    if high <= entry.low or high < max(_SHORTEST_LIMIT, _FEWEST_POSITIONS * entry.step):
        return entry
    return replace(entry, low=min(entry.low, high // _LEAST_SPAN), high=high)


def _mean_size(entry: SizeRange) -> int:
    low = max(entry.low, 1)
    return entry.high if entry.high <= low else round((entry.high - low) / math.log(entry.high / low))


def largest_tensor_bytes(graph: Graph, request: Sequence[int]) -> int:
    """Return the bytes of the largest tensor whose size depends on the request."""
    types = {value.type for value in (*graph.inputs, *all_nodes(graph))}
    values = graph.sizes.completed(tuple(request))
    return max((value_of(tensor.nbytes, values) for tensor in types if is_open(tensor.nbytes)), default=0)
