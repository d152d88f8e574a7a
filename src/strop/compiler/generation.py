"""The requests that a decoder gets while it generates text: a prompt with no past, and then many single steps."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

from strop.compiler.decoders import Decoder, Phase
from strop.compiler.size_ranges import SizeRange
from strop.compiler.usual_sizes import MOST_BYTES, Bounds
from strop.graph.graph import Graph, Input, Value
from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.graph.subgraphs import all_nodes
from strop.ir.formulas import symbols_in
from strop.ir.sizes import LARGEST_SYMBOL, Dim, is_open, value_of
from strop.ir.tensor import TensorType
from strop.ops import Slice
from strop.ops.indexing import Gather

USUAL_COUNTS: dict[Phase, float] = {"prompt": 1, "step": 32}  # of the requests in one generation
REQUESTS_PER_PHASE = 3

_PROMPTS: Bounds = (32, 256)  # tokens
_CONTEXTS: Bounds = (64, 1024)  # the past of a step
_LEAST_SPAN = 4  # the ratio of a range's ends, where the model accepts only a part of it
_FEWEST_POSITIONS = 16  # a shorter table is one of something else, such as the types of tokens


def pinned_lengths(decoder: Decoder, given: Mapping[int, Bounds]) -> dict[int, Bounds]:
    """Return the user's ranges, with a short step in the place of the lengths. The other sizes are drawn with those."""
    pinned = dict(given)
    if given.keys().isdisjoint(decoder.batch):
        pinned |= dict.fromkeys(decoder.batch, (1, 1))
    new = decoder.fixed.new
    return pinned | {number: (size, size) for number, size in decoder.sizes_at(new, new + 1).items()}


def generation(
    decoder: Decoder,
    inputs: Mapping[str, TensorType],
    sizes: OpenSizes,
    others: Sequence[SymbolValues],
    given: Mapping[int, Bounds],
    positions: int = LARGEST_SYMBOL,
) -> tuple[SymbolValues, ...]:
    """Return a few prompts and a few steps that the model accepts, within the ranges that are `given`.

    They take all sizes but the lengths from the `others`. No request goes beyond so many `positions`.
    """
    if not others:
        return ()
    step = decoder.fixed.new  # 1, unless the model fixes another number

    def is_valid(request: SymbolValues) -> bool:
        is_within = all(low <= request[number] <= high for number, (low, high) in given.items())
        return is_within and not sizes.unmet(request)

    def is_accepted(new: int, past: int) -> bool:
        return past + new <= positions and not sizes.unmet(decoder.with_lengths(others[0], new, past))

    def input_bytes(past: int) -> int:
        request = decoder.with_lengths(others[0], step, past)
        return sum(value_of(tensor.nbytes, request) for tensor in inputs.values())

    def is_affordable(past: int) -> bool:
        """A shorter past would not make a window-sized cache smaller."""
        return input_bytes(past) - input_bytes(0) <= MOST_BYTES and is_accepted(step, past)

    def bounds_of(symbols: Sequence[int]) -> Bounds | None:
        return next((given[number] for number in symbols if number in given), None)

    news, pasts, totals = map(bounds_of, (decoder.new, decoder.past, decoder.total))
    if totals and not pasts:
        contexts = (max(totals[0] - step, 0), max(totals[1] - step, 0))
    else:
        contexts = pasts or _cut(_CONTEXTS, is_affordable)
    lengths = [(step, past) for past in _spread(contexts)]
    if decoder.new:
        least_past = pasts[0] if pasts else 0
        low, high = news or _cut(_PROMPTS, lambda new: is_accepted(new, least_past))
        for new in _spread((max(low, 2), high)):
            lengths.append((new, max(least_past, totals[0] - new if totals else 0)))
    requests = (decoder.with_lengths(other, new, past) for (new, past), other in zip(lengths, cycle(others)))
    return tuple(dict.fromkeys(filter(is_valid, requests)))


def _cut(bounds: Bounds, is_fine: Callable[[int], bool]) -> Bounds:
    """Lower a range until its end is fine."""
    low, high = bounds
    high = max(bisect_left(range(1, high + 1), True, key=lambda size: not is_fine(size)), 1)
    return min(low, max(high // _LEAST_SPAN, 1)), high


def _spread(bounds: Bounds) -> list[int]:
    low, high = bounds
    if low >= high:
        return [low] * REQUESTS_PER_PHASE if low == high else []
    sizes = SizeRange("", (), low, high, "picked")
    return [sizes.size_at((turn + 0.5) / REQUESTS_PER_PHASE) for turn in range(REQUESTS_PER_PHASE)]


def most_positions(graph: Graph, decoder: Decoder) -> int:
    """Return the rows of the shortest table from which the model takes a row for each new position."""
    of_positions = {*decoder.masks, *decoder.positions}
    from_data: set[Value] = set()  # the nodes that depend on any other input

    def is_data(value: Value) -> bool:
        return value.name not in of_positions if isinstance(value, Input) else value in from_data

    lengths = {*decoder.new, *decoder.past, *decoder.total}
    tables: list[Dim] = []
    for node in all_nodes(graph):
        if any(map(is_data, node.inputs)):
            from_data.add(node)
        if isinstance(node.op, Gather) and not is_data(node.inputs[1]):
            table, indices = node.inputs
            if symbols_in(indices.type.size) <= {*decoder.batch, *decoder.new}:
                tables.append(table.shape[node.op.axis])
        elif isinstance(node.op, Slice):
            tables += [rows for rows, cut in zip(node.inputs[0].shape, node.shape) if lengths & symbols_in(cut)]
    return min((rows for rows in tables if not is_open(rows) and rows >= _FEWEST_POSITIONS), default=LARGEST_SYMBOL)
