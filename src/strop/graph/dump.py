"""Graphs and kernels as numbered text files, for `--dump`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

from strop.errors import InputError
from strop.graph.describe import describe
from strop.graph.flow import BranchStep, CarriedSize, Flow, LoopStep, MergedSize, ReadStep, Segment
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.kernels import Kernel, KernelGraph, Placement, Storage
from strop.graph.open_sizes import Requirement
from strop.graph.subgraphs import Branch, Repeat, operands_by_body
from strop.graph.task import Task
from strop.ir.substitution import has_open_sizes
from strop.ops.custom import Custom
from strop.system.files import first_bytes, replacing

_HEADING = "# Strop: "


class Dump:
    """Writes one numbered file for each call. With no folder, it does nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._count = 0

    def graph(self, name: str, graph: Graph) -> None:
        self._write(name, _graph_lines(graph))

    def kernels(self, graph: KernelGraph) -> None:
        self._write("kernels", _kernel_lines(graph))

    def _write(self, name: str, lines: Iterable[str]) -> None:
        if self._folder is None:
            return
        path = self._folder / f"{self._count:02}-{name}.txt"
        try:
            if not self._count:
                _clear(self._folder)
        except OSError as error:
            raise InputError(f"cannot dump into {self._folder}: {error.strerror}. Give another folder.") from None
        if path.exists() and not _is_ours(path):
            raise InputError(f"{path} was not written by Strop, and would be lost. Dump into another folder.")
        with replacing(path) as file:
            file.write("\n".join([_HEADING + name, *lines, ""]).encode(errors="backslashreplace"))
        self._count += 1


def _clear(folder: Path) -> None:
    """Remove an earlier dump, whose numbers may mean other passes, and nothing else."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in filter(_is_ours, folder.glob("[0-9][0-9]-*.txt")):
        path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    return first_bytes(path, len(_HEADING)) == _HEADING.encode()


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _graph_lines(graph: Graph) -> Iterator[str]:
    sizes = graph.sizes
    yield from (f"n{number} = {axis.places[0]}" for number, axis in enumerate(sizes.axes))
    yield from (f"n{number} = {entry}" for number, entry in enumerate(sizes.decided, len(sizes.axes)))
    yield from (f"{sizes.setting(name)} = the setting {name}" for name in sizes.settings)
    yield from _requirement_lines(sizes.all_requirements)
    yield from (f"input {value.name!r}: {value.type}" for value in graph.inputs)
    yield from _node_lines(graph, {value: repr(value.name) for value in graph.inputs}, count())


def _requirement_lines(requirements: Iterable[Requirement]) -> Iterator[str]:
    return (f"require {entry.condition}  # {entry.origin!r}" for entry in requirements)


def _node_lines(graph: Graph, labels: dict[Value, str], numbers: Iterator[int]) -> Iterator[str]:
    """Yield a graph's nodes and results. `labels` has those of its inputs."""

    def label(value: Value) -> str:
        if isinstance(value, Constant):
            return str(value.array.flat[0]) if value.type.size == 1 else f"constant {value.type}"
        return labels[value]

    def body_lines(body: Graph, operands: Sequence[Value], carried: Sequence[int]) -> Iterator[str]:
        inner: dict[Value, str] = dict(zip(body.inputs, map(label, operands)))
        for position in carried:
            value = body.inputs[position]
            inner[value] = f"%{next(numbers)}"
            yield f"{inner[value]} = carried(first={label(operands[position])}): {value.type}"
        yield from _requirement_lines(body.sizes.all_requirements)
        yield from _node_lines(body, inner, numbers)

    for node in graph.nodes:
        op = node.op
        labels[node] = f"%{next(numbers)}"
        origins = ", ".join(map(repr, node.origins))
        if isinstance(op, Branch):
            first, second = operands_by_body(node)
            yield f"{labels[node]} = if {op.condition}:  # {origins}"
            yield from _indented(body_lines(*first, ()))
            yield "else:"
            yield from _indented(body_lines(*second, ()))
            yield from _merged_size_lines(op.sizes)
        elif isinstance(op, Repeat):
            ((body, operands),) = operands_by_body(node)
            yield f"{labels[node]} = {_loop_heading(op)}  # {origins}"
            yield from _indented([*body_lines(body, operands, op.carried), *_carried_size_lines(op.sizes)])
        else:
            name, attributes = _name_and_attributes(node)
            arguments = ", ".join([*map(label, node.inputs), *attributes])
            yield f"{labels[node]} = {name}({arguments}): {node.type}  # {origins}"
    yield from (f"output {name!r} = {label(value)}" for name, value in graph.outputs.items())
    yield from (f"fail if {label(value)}: {message!r}" for message, value in graph.checks.items())


def _loop_heading(loop: Repeat | LoopStep) -> str:
    stop = "" if loop.goes_on == 1 else f", until {loop.goes_on} is 0"
    return f"for n{loop.turn} in range({loop.limit}){stop}:"


def _merged_size_lines(sizes: Iterable[MergedSize]) -> Iterator[str]:
    return (f"n{size.symbol} = {size.by_branch[0]} or else {size.by_branch[1]}" for size in sizes)


def _carried_size_lines(sizes: Iterable[CarriedSize]) -> Iterator[str]:
    return (f"n{size.symbol} = {size.next}  # at first {size.first}; after the loop, n{size.last}" for size in sizes)


def _name_and_attributes(node: Node) -> tuple[str, list[str]]:
    if isinstance(node.op, Custom):
        return node.op.name, []
    if not node.op.is_task:
        return node.op.kind, [f"{name}={value}" for name, value in vars(node.op).items() if name != "type"]
    attributes = Task(node.op, ()).to_json()["attributes"]
    for name in attributes:
        if has_open_sizes(getattr(node.op, name)):  # formulas read better than their JSON
            attributes[name] = getattr(node.op, name)
    return attributes.pop("function", node.op.kind), [f"{name}={value}" for name, value in attributes.items()]


def _kernel_lines(graph: KernelGraph) -> Iterator[str]:
    numbers: dict[Storage, int] = {}
    by_segment: dict[int, list[Kernel]] = defaultdict(list)
    for kernel in graph.kernels:
        by_segment[kernel.segment].append(kernel)

    def label(place: Placement) -> str:
        storage = place.storage
        number = storage.number if storage.role == "variable" else numbers.setdefault(storage, len(numbers))
        offset = f"+{place.offset}" if place.offset else ""
        return f"{storage.role}{number}{offset} {place.operand.type}"

    def held(number: int) -> str:
        return label(graph.held[number])

    def segment_lines(segment: Segment) -> Iterator[str]:
        yield from _requirement_lines(segment.requirements)
        for kernel in by_segment[segment.number]:
            variant = kernel.variant
            yield f"kernel {kernel.name!r}: {variant.task}, {describe(variant)}"
            yield f"  task {variant.task.id}, variant {variant.id}, nodes {', '.join(map(repr, kernel.nodes))}"
            yield f"  {', '.join(map(label, kernel.inputs))} -> {label(kernel.output)}"

    def loop_lines(step: LoopStep) -> Iterator[str]:
        yield from (f"variable{x.variable} = {held(x.first)}" for x in step.carried)
        yield from (f"variable{x.variable} = {held(x.first.tensor)}" for x in step.stacked if x.first)
        yield _loop_heading(step)
        yield from _indented(flow_lines(step.body))
        yield from _indented(f"variable{x.variable} = {held(x.next)}" for x in step.carried)
        yield from _indented(f"variable{x.variable} += {held(part.tensor)}" for x in step.stacked for part in x.parts)
        yield from _indented(_carried_size_lines(step.sizes))

    def flow_lines(flow: Flow) -> Iterator[str]:
        for step in flow:
            if isinstance(step, Segment):
                yield from segment_lines(step)
            elif isinstance(step, LoopStep):
                yield from loop_lines(step)
            elif isinstance(step, BranchStep):
                for side, heading in enumerate((f"if {step.condition}:", "else:")):
                    yield heading
                    yield from _indented(flow_lines(step.bodies[side]))
                    yield from _indented(f"variable{x.variable} = {held(x.by_branch[side])}" for x in step.tensors)
                yield from _merged_size_lines(step.sizes)
            else:
                source = held(step.tensor) if isinstance(step, ReadStep) else "a new key for random numbers"
                yield f"{', '.join(f'n{number}' for number in step.symbols)} = {source}"

    yield from flow_lines(graph.flow)
    for joint in graph.joints:
        yield f"may run as one: {', '.join(repr(kernel.name) for kernel in graph.kernels[joint.members])}"
