"""Branches and loops."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.forks import Fork, Sequel, followed
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.frontends.onnx.subgraph import Subgraph
from strop.frontends.onnx.tensors import read_dtype
from strop.graph.builder import AxisRange, GraphBuilder, ModelValue, normalize_axis
from strop.graph.composites.control import flag, implies, one_value, rule_out
from strop.graph.composites.items import Item, Turn, loop, tensor_of
from strop.graph.composites.loops import Changes, FirstTurnError, RankChanges
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL, INT64, DType
from strop.ir.sizes import LARGEST_SYMBOL, Dim, equals, greatest, indicator, is_open
from strop.ops import Expand
from strop.ops.base import require

_USUAL_TRIP_COUNT = 32


@converts("If")
def convert_if(g: GraphBuilder, node: OnnxNode) -> Fork:
    def way(body: Subgraph, inner: GraphBuilder, sequel: Sequel | None) -> list[Item]:
        body.check_counts(0, len(node.outputs))
        return body.convert(inner, {}, sorted(node.wanted), sequel)

    then = partial(way, node.subgraph("then_branch"))
    otherwise = partial(way, node.subgraph("else_branch"))
    return Fork(flag(g, node.input()), then, otherwise)


@dataclass(frozen=True)
class _Body:
    """The body of a `Loop` or a `Scan`. The node's outputs are the carried values, and then the stacks."""

    graph: Subgraph
    initial: Sequence[Item]  # the carried values
    wanted: Sequence[int]  # of the node's outputs
    has_condition: bool  # if so, two inputs come before the carried values, and one output

    @property
    def _first_input(self) -> int:
        return 2 if self.has_condition else 0

    @property
    def _first_output(self) -> int:
        return 1 if self.has_condition else 0

    @cached_property
    def stacked(self) -> list[int]:
        return [number for number in self.wanted if number >= len(self.initial)]

    @cached_property
    def carried(self) -> list[int]:
        """The carried values that are wanted, or that a turn needs for what is."""
        needed = set(self.wanted)
        while True:
            inputs = self.graph.inputs_for(self._output_positions(sorted(needed)))
            read = {number for number in range(len(self.initial)) if self._first_input + number in inputs}
            if read <= needed:
                return sorted(needed - set(self.stacked))
            needed |= read

    def _output_positions(self, numbers: Sequence[int]) -> list[int]:
        return [*range(self._first_output), *(self._first_output + number for number in numbers)]

    def turn(self, g: GraphBuilder, carried: Sequence[Item], others: dict[int, Item]) -> tuple[list[Item], Dim]:
        """Return the next carried values followed by the stacks' parts, and whether the loop goes on."""
        inputs = others | {self._first_input + number: value for number, value in zip(self.carried, carried)}
        outputs = self.graph.convert(g, inputs, self._output_positions([*self.carried, *self.stacked]))
        goes_on = flag(g, tensor_of(g, outputs[0], "the condition").value) if self.has_condition else 1
        return outputs[self._first_output :], goes_on

    def first_values(self) -> list[Item]:
        return [self.initial[number] for number in self.carried]

    def without_turns(self, g: GraphBuilder) -> list[Item]:
        """Return the results of a loop whose body is not built. The stacks have the types that the body declares."""
        stacks = []
        for number in self.stacked:
            info = self.graph.proto.output[self._first_output + number]
            dtype = read_dtype(info.type.tensor_type.elem_type, f"output {info.name!r} of its body")
            shape = (0, *(max(dim.dim_value, 0) for dim in info.type.tensor_type.shape.dim))
            stacks.append(g.widen(g.emit(Expand(shape), g.scalar(0, dtype)), g.origin_name))
        return [*self.first_values(), *stacks]

    def by_position(self, results: Sequence[Item]) -> list[Item | None]:
        """Return the results of `_repeat` as the node's outputs."""
        found = dict(zip([*self.carried, *self.stacked], results))
        return [found.get(number) for number in range(max(self.wanted) + 1)]


def _repeat(
    g: GraphBuilder,
    body: _Body,
    limit: Dim,
    initial: Sequence[Item],
    other_inputs: Callable[[GraphBuilder, Dim], dict[int, Item]],
) -> list[Item]:
    """Return the last carried values, and then the stacks. `other_inputs` gives those of a turn by position."""
    dtypes: list[DType] = []

    def turn(inner: GraphBuilder, number: Dim, carried: list[Item]) -> Turn:
        outputs, goes_on = body.turn(inner, carried, other_inputs(inner, number))
        parts = _tensors(inner, outputs[len(carried) :])
        dtypes[:] = [part.dtype for part in parts]
        return Turn(outputs[: len(carried)], [part.value for part in parts], goes_on)

    def changes(kinds: Hashable) -> Changes:
        return body.graph.changes.setdefault((*body.carried, kinds), Changes())

    carried, stacked = loop(g, limit, initial, turn, changes)
    return [*carried, *map(ModelValue, stacked, dtypes)]


def _tensors(g: GraphBuilder, items: Sequence[Item]) -> list[ModelValue]:
    return [tensor_of(g, item, "what a loop scans or stacks") for item in items]


# Loop


@converts("Loop")
def convert_loop(g: GraphBuilder, node: OnnxNode) -> list[Item | None] | Fork:
    initial = [node.item(position) for position in range(2, node.input_count)]
    body = _Body(node.subgraph("body"), initial, sorted(node.wanted), has_condition=True)
    body.graph.check_counts(2 + len(initial), 1 + max(len(initial), len(node.outputs)))
    limit = _limit(g, node.optional(0), node.optional(1))
    try:
        if not any(map(_is_placeholder, body.first_values())):
            return body.by_position(_repeat(g, body, limit, body.first_values(), partial(_loop_inputs, body, 0)))
    except FirstTurnError as error:
        rule_out(g, limit, "body", error)
        return body.by_position(body.without_turns(g))
    except RankChanges:
        pass

    def way(results_in: Callable[[GraphBuilder], list[Item]], inner: GraphBuilder, sequel: Sequel | None) -> list[Item]:
        outputs = body.by_position(results_in(inner))
        return followed(inner, [x for number, x in enumerate(outputs) if x and number in body.wanted], sequel)

    has_turns = indicator(g.facts.decided(limit >= 1))
    return Fork(has_turns, partial(way, partial(_with_first_turn_apart, body, limit)), partial(way, body.without_turns))


def _is_placeholder(item: Item) -> bool:
    """Whether a tensor is empty along several axes. `Concat` ignores its shape, but only where that is known."""
    return isinstance(item, ModelValue) and item.value.shape.count(0) > 1


def _limit(g: GraphBuilder, trip_count: Value | None, condition: Value | None) -> Dim:
    """Return the most turns that a loop may take: none, if its condition is false from the start."""
    count = g.scalar(LARGEST_SYMBOL, INT64) if trip_count is None else one_value(g, trip_count, "trip count")
    require(count.dtype.is_integer, f"the trip count must be an integer, not {count.dtype}")
    starts = g.scalar(True, BOOL) if condition is None else g.cast(one_value(g, condition, "condition"), BOOL)
    known_count = g.formulas(count)
    known_start = g.formulas(starts)
    if known_start is not None and known_start.item() == 0:
        return 0
    if known_count is None or known_start is None:
        allowed = g.apply("clip", g.cast(count, INT64), 0, LARGEST_SYMBOL)
        if not g.is_all_true(starts):
            allowed = g.apply("where", starts, allowed, g.scalar(0, INT64))
        (limit,) = g.read_sizes(allowed, "trip count", _USUAL_TRIP_COUNT)
        return limit
    limit = g.facts.simplified(greatest(known_count.item(), 0))
    limit = limit if is_open(limit) else min(limit, LARGEST_SYMBOL)
    start: Dim = known_start.item()
    return limit if implies(g, limit >= 1, start >= 1) else limit * start


def _loop_inputs(body: _Body, first_turn: int, g: GraphBuilder, turn: Dim) -> dict[int, Item]:
    """Return the turn's number and the condition. Each is a vector if the body declares it as one."""
    values = [g.sizes(first_turn + turn), g.scalar(True, BOOL)]
    shapes = [(1,) if info.type.tensor_type.shape.dim else () for info in body.graph.proto.input[:2]]
    return {at: ModelValue(g.reshape(value, shapes[at]), value.dtype) for at, value in enumerate(values)}


def _with_first_turn_apart(body: _Body, limit: Dim, g: GraphBuilder) -> list[Item]:
    """Build a loop whose first turn is unlike the others, as when it starts from a scalar or from an empty tensor."""
    first, goes_on = body.turn(g, body.first_values(), _loop_inputs(body, 0, g, 0))
    count = len(body.carried)
    later_limit = g.facts.simplified(greatest(limit - 1, 0) * goes_on)
    later = _repeat(g, body, later_limit, first[:count], partial(_loop_inputs, body, 1))
    stacks = []
    for part, stack in zip(_tensors(g, first[count:]), _tensors(g, later[count:])):
        shape = part.value.shape
        parts = [g.reshape(part.value, (1, *shape)), g.reshape(stack.value, (stack.value.shape[0], *shape))]
        stacks.append(ModelValue(g.concat(parts, 0), part.dtype))
    return [*later[:count], *stacks]


# Scan


@converts("Scan")
def convert_scan(g: GraphBuilder, node: OnnxNode) -> list[Item | None]:
    is_batched = node.opset < 9
    given = [node.tensor(position) for position in range(1 if is_batched else 0, node.input_count)]
    count = node.integer("num_scan_inputs")
    if not 0 < count <= len(given):
        raise invalid(f"it has {len(given)} inputs, so it cannot scan {count}")
    states = given[:-count]
    body = _Body(node.subgraph("body"), states, sorted(node.wanted), has_condition=False)
    body.graph.check_counts(len(given), max(len(states), len(node.outputs)))
    if is_batched:
        directions = _directions(node, "directions", count)
        return body.by_position(_scan_batch(g, body, given[-count:], directions, node.optional(0)))

    sequences = []
    input_axes = _one_for_each(node, "scan_input_axes", count)
    for x, axis, is_reversed in zip(given[-count:], input_axes, _directions(node, "scan_input_directions", count)):
        rank = len(x.value.shape)
        axis = normalize_axis(axis, rank)
        by_turn = g.transpose(x.value, (axis, *range(axis), *range(axis + 1, rank)))
        sequences.append(ModelValue(_reversed(g, by_turn) if is_reversed else by_turn, x.dtype))
    outputs = body.by_position(_scan(g, body, body.first_values(), sequences))

    stack_count = len(body.graph.proto.output) - len(states)
    output_axes = _one_for_each(node, "scan_output_axes", stack_count)
    output_directions = _directions(node, "scan_output_directions", stack_count)
    for number in body.stacked:
        stack = outputs[number]
        assert isinstance(stack, ModelValue)
        value = _reversed(g, stack.value) if output_directions[number - len(states)] else stack.value
        order = list(range(1, len(value.shape)))
        order.insert(normalize_axis(output_axes[number - len(states)], len(value.shape)), 0)
        outputs[number] = ModelValue(g.transpose(value, order), stack.dtype)
    return outputs


def _one_for_each(node: OnnxNode, name: str, count: int) -> Sequence[int]:
    numbers = node.ints(name, [0] * count)
    if len(numbers) != count:
        raise invalid(f"the attribute {name!r} must have {count} values, not {len(numbers)}")
    return numbers


def _directions(node: OnnxNode, name: str, count: int) -> Sequence[int]:
    directions = _one_for_each(node, name, count)
    if not set(directions) <= {0, 1}:
        raise invalid(f"the values of the attribute {name!r} must be 0 or 1")
    return directions


def _reversed(g: GraphBuilder, x: Value) -> Value:
    return g.slice(x, {0: AxisRange(x.shape[0] - 1, x.shape[0], -1)})


def _common_size(g: GraphBuilder, values: Sequence[ModelValue], axis: int, role: str) -> Dim:
    require(all(len(x.value.shape) > axis for x in values), f"an input has no axis for the {role}")
    size = values[0].value.shape[axis]
    for x in values:
        g.require(equals(x.value.shape[axis], size), f"its inputs must have one {role}")
    return g.facts.simplified(size)


def _picked(g: GraphBuilder, x: ModelValue, position: Dim) -> ModelValue:
    """Return one entry of an outer value, as a view. Of an empty one, return zeros, which tell the body its shapes."""
    value = g.capture(x.value)
    if value.shape[0] == 0:
        return ModelValue(g.emit(Expand(value.shape[1:]), g.scalar(0, value.dtype)), x.dtype)
    return ModelValue(g.pick(value, 0, position), x.dtype)


def _scan(g: GraphBuilder, body: _Body, states: Sequence[Item], sequences: Sequence[ModelValue]) -> list[ModelValue]:
    """Scan along the first axis."""

    def entries(inner: GraphBuilder, turn: Dim) -> dict[int, Item]:
        return {position: _picked(inner, x, turn) for position, x in enumerate(sequences, len(body.initial))}

    return _tensors(g, _repeat(g, body, _common_size(g, sequences, 0, "length"), states, entries))


def _scan_batch(
    g: GraphBuilder, body: _Body, batches: Sequence[ModelValue], directions: Sequence[int], lengths: Value | None
) -> list[ModelValue]:
    """Opset 8 scans each sample of a batch up to its own length, and fills the rest of its stacks with zeros."""
    batch = _common_size(g, [*_tensors(g, body.initial), *batches], 0, "batch size")
    longest = _common_size(g, batches, 1, "length")
    states = _tensors(g, body.first_values())
    dtypes: list[DType] = []

    def sample(inner: GraphBuilder, number: Dim, _: list[Item]) -> Turn:
        length = longest
        if lengths is not None:
            own = _picked(inner, ModelValue(lengths, lengths.dtype), number).value
            (length,) = inner.read_sizes(one_value(inner, own, "length"), "length", usual=longest)
            inner.require(length <= longest, "a length is greater than that of the inputs")
        sequences = []
        for x, is_reversed in zip(batches, directions):
            value = inner.slice(_picked(inner, x, number).value, {0: AxisRange(0, length)})
            sequences.append(ModelValue(_reversed(inner, value) if is_reversed else value, x.dtype))
        results = _scan(inner, body, [_picked(inner, state, number) for state in states], sequences)
        dtypes[:] = [result.dtype for result in results]
        values = [result.value for result in results]
        if length != longest:
            for position in range(len(body.carried), len(values)):
                stack = values[position]
                zeros = inner.emit(Expand((longest - length, *stack.shape[1:])), inner.scalar(0, stack.dtype))
                values[position] = inner.concat([stack, zeros], 0)
        return Turn([], values)

    _, stacks = loop(g, batch, [], sample)
    return list(map(ModelValue, stacks, dtypes))
