"""Graphs and kernels as numbered text files, for `--dump`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from strop.errors import InputError
from strop.graph.describe import describe
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.kernels import KernelGraph, Placement, Storage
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


def _graph_lines(graph: Graph) -> Iterator[str]:
    labels: dict[Value, str] = {value: repr(value.name) for value in graph.inputs}
    labels |= {node: f"%{number}" for number, node in enumerate(graph.nodes)}

    def label(value: Value) -> str:
        if isinstance(value, Constant):
            return str(value.array.flat[0]) if value.type.size == 1 else f"constant {value.type}"
        return labels[value]

    yield from (f"n{number} = {axis.places[0]}" for number, axis in enumerate(graph.sizes.axes))
    yield from (f"require {entry.condition}  # {entry.origin!r}" for entry in graph.sizes.requirements)
    yield from (f"input {value.name!r}: {value.type}" for value in graph.inputs)
    for node in graph.nodes:
        name, attributes = _name_and_attributes(node)
        arguments = ", ".join([*map(label, node.inputs), *attributes])
        yield f"{labels[node]} = {name}({arguments}): {node.type}  # {', '.join(map(repr, node.origins))}"
    yield from (f"output {name!r} = {label(value)}" for name, value in graph.outputs.items())
    yield from (f"fail if {label(value)}: {message!r}" for message, value in graph.checks.items())


def _name_and_attributes(node: Node) -> tuple[str, list[str]]:
    if isinstance(node.op, Custom):
        return node.op.name, []
    attributes = Task(node.op, ()).to_json()["attributes"]
    for name in attributes:
        if has_open_sizes(getattr(node.op, name)):  # formulas read better than their JSON
            attributes[name] = getattr(node.op, name)
    return attributes.pop("function", node.op.kind), [f"{name}={value}" for name, value in attributes.items()]


def _kernel_lines(graph: KernelGraph) -> Iterator[str]:
    numbers: dict[Storage, int] = {}

    def label(place: Placement) -> str:
        storage = f"{place.storage.role}{numbers.setdefault(place.storage, len(numbers))}"
        offset = f"+{place.offset}" if place.offset else ""
        return f"{storage}{offset} {place.operand.type}"

    for kernel in graph.kernels:
        variant = kernel.variant
        yield f"kernel {kernel.name!r}: {variant.task}, {describe(variant)}"
        yield f"  task {variant.task.id}, variant {variant.id}, nodes {', '.join(map(repr, kernel.nodes))}"
        yield f"  {', '.join(map(label, kernel.inputs))} -> {label(kernel.output)}"
    for joint in graph.joints:
        yield f"may run as one: {', '.join(repr(kernel.name) for kernel in graph.kernels[joint.members])}"
