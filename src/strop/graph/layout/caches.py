"""Find a model's caches, and say where the values that make up each lie in its buffer.

An output is a cache if it holds an input where that input's own buffer would have it, followed by new rows:

    concat(past, new)
    transpose(concat(transpose(past), new))
    stack(concat(past[0], new_keys), concat(past[1], new_values))
    write_rows(past, new, starts)
    latest_rows(write_rows(past, new, starts)), which drops no rows in place (see `graph/whole_windows.py`)
    branch(concat(past, new), or else something that does not read the past)

So the search follows the output's memory back through views and concatenations, and compares it with the past's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from strop.graph.caches import Cache
from strop.graph.graph import Graph, Input, Node, Value
from strop.graph.layout import strides
from strop.graph.subgraphs import Branch, operands_by_body
from strop.graph.task import Operand
from strop.ir.loops import dense_strides
from strop.ir.sizes import Dim, greatest, is_open, maybe
from strop.ir.tensor import TensorType
from strop.ops import Concat, Reshape, Transpose
from strop.ops.cache import LatestRows, WriteRows
from strop.ops.control import Control, Result
from strop.ops.movement import Movement, slice_along

_MOST_STEPS = 32  # between a present and its past. An unrolled loop may have thousands of views or concatenations


class Window(NamedTuple):
    """A part of a cache's buffer."""

    operand: Operand
    offset: Dim = 0  # elements

    def after(self, op: Movement) -> "Window | None":
        found = strides.view_of(self.operand, op)
        return Window(found[0], self.offset + found[1]) if found else None


@dataclass
class CacheLayout:
    """Where the nodes that write a model's caches put their results. Those of sub-graphs are included."""

    caches: list[Cache] = field(default_factory=list)
    # For each output of a graph that is a present: the concatenations and writes that it consists of.
    windows: dict[Value, dict[Node, Window]] = field(default_factory=dict)
    appends: set[Node] = field(default_factory=set)  # whose first input is a past that need not be copied
    new_rows: set[Dim] = field(default_factory=set)  # how many a run adds to some cache


def with_room(tensor: TensorType, axis: int, room: Dim) -> Operand:
    """Return a past or a present as it lies in its buffer: row-major, with at least `room` rows along the axis."""
    return _in_buffer(tensor, axis, greatest(room, tensor.shape[axis]))


def _in_buffer(tensor: TensorType, axis: int, rows: Dim) -> Operand:
    shape = tensor.shape
    steps = dense_strides((*shape[:axis], rows, *shape[axis + 1 :]))
    return Operand(shape, tensor.dtype, tuple(step if maybe(size > 1) else 0 for step, size in zip(steps, shape)))


def find_caches(graph: Graph, room: Dim) -> CacheLayout:
    """`room` is the symbol that the model will have for that setting."""
    layout = CacheLayout()
    search = _Search(graph, room)
    for name, present in graph.outputs.items():
        taken = {cache.past for cache in layout.caches}
        pasts = (past for past in _first_inputs(present) if past.name not in taken)
        tries = ((past, axis) for past in pasts for axis in range(len(past.shape)))
        for past, axis in tries:
            found = search.cache(past, present, axis)
            if found:
                follows_lengths = any(isinstance(node.op, WriteRows) for node in found.appends)
                layout.caches.append(Cache(past.name, name, axis, follows_lengths, window_of(present)))
                layout.windows.update(found.windows)
                layout.appends.update(found.appends)
                layout.new_rows.update(found.new_rows)
                break
    return layout


def window_of(present: Value) -> int:
    """Return the rows that a window-sized cache keeps at least, or 0 for any other value."""
    return present.op.window if isinstance(present, Node) and isinstance(present.op, LatestRows) else 0


def _first_inputs(value: Value) -> Iterator[Input]:
    """Yield the inputs that may be the start of a value."""
    while isinstance(value, Node) and isinstance(value.op, Movement | Concat | WriteRows | LatestRows):
        value = value.inputs[0]
    if isinstance(value, Input):
        yield value
    for body, operands, result in _results_by_branch(value):
        for inner in _first_inputs(result):
            yield from _first_inputs(operands[body.inputs.index(inner)])


def _results_by_branch(value: Value) -> Iterator[tuple[Graph, tuple[Value, ...], Value]]:
    """If a value is the result of a branch, yield each body, its operands, and what it gives for that value."""
    if isinstance(value, Node) and isinstance(value.op, Result):
        (owner,) = value.inputs
        if isinstance(owner, Node) and isinstance(owner.op, Branch):
            for body, operands in operands_by_body(owner):
                yield body, operands, list(body.outputs.values())[value.op.number]


@dataclass
class _Found:
    """The parts of a `CacheLayout` for one cache."""

    windows: dict[Value, dict[Node, Window]] = field(default_factory=dict)
    appends: set[Node] = field(default_factory=set)
    new_rows: set[Dim] = field(default_factory=set)
    overwrites: bool = False  # whether data may have a run write over rows of the past, and not only after them


class _Search:
    """Looks for caches among the outputs of one graph."""

    def __init__(self, graph: Graph, room: Dim) -> None:
        self._room = room
        self._results = graph.results
        self._consumers = graph.consumers()
        self._segments = segment_numbers(graph)

    def cache(self, past: Value, present: Value, axis: int) -> _Found | None:
        """Return None unless `present` is `past` with more rows along that axis, and the two can share a buffer."""
        if past.dtype != present.dtype or len(past.shape) != len(present.shape) or self._results.count(present) > 1:
            return None
        if any(_results_by_branch(present)):
            return self._in_branches(past, present, axis)
        if any(size != present.shape[other] for other, size in enumerate(past.shape) if other != axis):
            return None
        if window_of(present) and self._consumers[present]:  # they expect the window's rows
            return None
        trace = _Trace(past, present, axis, self._room)
        if not trace.is_cache or len({self._segments[node] for node in trace.nodes}) > 1:
            return None
        if trace.overwrites and not self._is_read_only_by(trace.appends, trace.views_of_past):
            return None
        return _Found({present: trace.windows}, trace.appends, trace.new_rows, trace.overwrites)

    def _is_read_only_by(self, appends: set[Node], views: set[Value]) -> bool:
        """Whether nothing else would see it if the rows of a past changed. `views` are that past and its views."""
        for view in views:
            for reader in self._consumers[view]:
                if reader not in views and (reader not in appends or view in reader.inputs[1:]):
                    return False
        return views.isdisjoint(self._results)

    def _in_branches(self, past: Value, present: Value, axis: int) -> _Found | None:
        found = _Found()
        for body, operands, result in _results_by_branch(present):
            inner_pasts = [inner for inner, operand in zip(body.inputs, operands) if operand is past]
            if not inner_pasts:  # it starts the cache anew
                found.overwrites = True
                found.new_rows.add(result.shape[axis])
                continue
            part = _Search(body, self._room).cache(inner_pasts[0], result, axis) if len(inner_pasts) == 1 else None
            if part is None or window_of(result):
                return None
            found.windows.update(part.windows)
            found.appends.update(part.appends)
            found.new_rows.update(part.new_rows)
            found.overwrites |= part.overwrites
        assert isinstance(present, Node)
        is_read_elsewhere = past in self._results or tuple(self._consumers[past]) != present.inputs
        return None if not found.appends or (found.overwrites and is_read_elsewhere) else found


def segment_numbers(graph: Graph) -> dict[Value, int]:
    """Return for each node how many of the graph's steps, such as branches, come before it."""
    numbers: dict[Value, int] = {}
    count = 0
    for node in graph.nodes:
        numbers[node] = count
        if isinstance(node.op, Control):
            count += 1
    return numbers


class _Trace:
    """Follows a present back to a past of the same graph."""

    def __init__(self, past: Value, present: Value, axis: int, room: Dim) -> None:
        self.nodes: list[Node] = []  # that lie in the present
        self.windows: dict[Node, Window] = {}  # of those among them that are no views
        self.appends: set[Node] = set()
        self.new_rows: set[Dim] = set()
        self.views_of_past: set[Value] = {past}
        self.overwrites = False

        rows = greatest(room, present.shape[axis])
        whole = _in_buffer(present.type, axis, rows)
        self._past = past
        self._present = present
        self._past_window = Window(_in_buffer(past.type, axis, rows))
        self._past_rows = past.shape[axis]
        self._row_stride = whole.strides[axis]
        self.is_cache = self._row_stride != 0 and self._follow(present, Window(whole), _MOST_STEPS)

    def _follow(self, value: Value, window: Window, steps_left: int) -> bool:
        """Return whether a value in this window would be the past's own elements there, followed by new rows."""
        if not isinstance(value, Node) or not value.inputs or not steps_left:
            return False
        self.nodes.append(value)
        op = value.op
        first = value.inputs[0]
        steps_left -= 1
        if isinstance(op, Reshape | Transpose):
            before = window.after(op.inverse if isinstance(op, Transpose) else Reshape(first.shape))
            return before is not None and self._follow(first, before, steps_left)
        self.windows[value] = window
        if isinstance(op, LatestRows):
            return value is self._present and self._follow_window(first, window)
        if isinstance(op, WriteRows):
            self.overwrites = True
            return self._appends(value, 2, window, value.inputs[1].shape[2])
        if not isinstance(op, Concat):
            return False
        if window.operand.strides[op.axis] != self._row_stride:
            starts = op.starts(*(part.shape for part in value.inputs))
            parts = zip(value.inputs, starts)
            return all(self._follow(x, _part(window, op.axis, start, x), steps_left) for x, start in parts)
        # A past of a fixed length could not take the longer present in the next run.
        added = value.shape[op.axis] - first.shape[op.axis]
        if is_open(self._past_rows) and self._appends(value, op.axis, window, added):
            return True
        return self._follow(first, _part(window, op.axis, 0, first), steps_left)

    def _follow_window(self, tokens: Value, window: Window) -> bool:
        """The `tokens` that a window-sized cache is cut from get their place later, since that depends on the run."""
        if not (isinstance(tokens, Node) and isinstance(tokens.op, WriteRows) and is_open(self._past_rows)):
            return False
        self.nodes.append(tokens)
        self.overwrites = True
        return self._appends(tokens, 2, window, tokens.inputs[1].shape[2])

    def _appends(self, node: Node, axis: int, window: Window, new_rows: Dim) -> bool:
        """Return whether the node's first input is all the rows of some part of the past, and lies in its place."""
        first = node.inputs[0]
        if window.operand.strides[axis] != self._row_stride or first.shape[axis] != self._past_rows:
            return False
        if self._window_in_past(first, _MOST_STEPS) != _part(window, axis, 0, first):
            return False
        self.appends.add(node)
        self.new_rows.add(new_rows)
        return True

    def _window_in_past(self, value: Value, steps_left: int) -> Window | None:
        if value is self._past:
            return self._past_window
        if not isinstance(value, Node) or not isinstance(value.op, Movement) or not steps_left:
            return None
        source = self._window_in_past(value.inputs[0], steps_left - 1)
        if source is None:
            return None
        self.views_of_past.add(value)
        return source.after(value.op)


def _part(window: Window, axis: int, start: Dim, part: Value) -> Window:
    found = window.after(slice_along(part.shape, axis, start, part.shape[axis]))
    assert found is not None
    return found
