"""`strop.tasks` and `strop.task`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias, overload

import msgspec
from msgspec import Struct

from strop.api.extensions.plugins import Plugins, options_of
from strop.api.models import ExampleInputs, TorchModel, with_exports
from strop.codegen.space import is_tunable
from strop.compiler.expected import OpenDim
from strop.compiler.options import Dims, Names, Shapes
from strop.compiler.samples import Inputs
from strop.compiler.survey import Failure, Survey, TaskSource, survey
from strop.errors import InputError
from strop.frontends.kinds import files_of
from strop.frontends.onnx import Source
from strop.frontends.sources import is_module
from strop.frontends.task_file import add_entry, to_text
from strop.graph.catalog import Catalog, Entry, Use
from strop.graph.describe import describe, describe_task, usual_values
from strop.graph.open_sizes import SymbolValues
from strop.graph.pipeline import Pipeline
from strop.graph.standard import op_kind
from strop.graph.task import Task
from strop.ir.substitution import at_sizes
from strop.ir.tensor import TensorType
from strop.system.files import PathLike, refuse_to_replace, replacing


class VariantInfo(Struct, frozen=True):
    id: str
    description: str  # its layouts and fused steps
    kernels: tuple[Use, ...]


@dataclass(frozen=True)
class TaskInfo:
    """One operator with its shapes and attributes. `strop.tune` takes it as a source.

    tunable: Whether it has schedules to choose from.
    uses: The number of kernels that compute it, in all the models.
    models: The names of the models that use it.
    variants: The forms in which kernels compute it. They differ in layouts and in the nodes that are fused in.
    usual_sizes: If its sizes are open, they are formulas in `n0`, `n1` and so on. This has a usual value for each.
    """

    id: str
    op: str
    attributes: dict[str, Any]
    inputs: tuple[TensorType, ...]
    output: TensorType
    tunable: bool
    uses: int
    models: tuple[str, ...]
    variants: tuple[VariantInfo, ...]
    _entries: Sequence[Entry] = field(repr=False, compare=False)
    usual_sizes: SymbolValues = ()

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        entry = self._entries[0]
        return describe_task(entry.variant.task, entry.traits.expected)

    def _at_usual_sizes(self) -> Task:
        return at_sizes(self._entries[0].variant.task, self.usual_sizes)


class TaskSummary(Struct, frozen=True):
    """Of the models among the sources: nodes = fused_nodes + folded_nodes."""

    models: int
    nodes: int
    fused_nodes: int  # that are part of a kernel
    folded_nodes: int  # constants, shape arithmetic, identities and dead nodes
    kernels: int
    variants: int
    tasks: int
    tunable_tasks: int
    unusable: dict[str, int]  # workloads of AutoTVM logs, by reason
    failures: tuple[Failure, ...]  # sources that could not be read
    open_dims: dict[str, tuple[OpenDim, ...]] = {}  # of each model that has any


class TaskList(Sequence[TaskInfo]):
    """The sequence of `TaskInfo` that `strop.tasks` returns. `strop.tune` takes it as a source.

    Its attribute `summary` has the totals, and the sources that could not be read.
    """

    def __init__(self, tasks: Sequence[TaskInfo], summary: TaskSummary, models: Sequence[object] = ()) -> None:
        self._tasks = list(tasks)
        self.summary = summary
        self._models = [os.path.abspath(x) for x in models if isinstance(x, str | os.PathLike)]

    def __len__(self) -> int:
        return len(self._tasks)

    @overload
    def __getitem__(self, index: int) -> TaskInfo: ...
    @overload
    def __getitem__(self, index: slice) -> list[TaskInfo]: ...
    def __getitem__(self, index: int | slice) -> TaskInfo | list[TaskInfo]:
        return self._tasks[index]

    def save(self, path: PathLike) -> None:
        """Write a task file."""
        refuse_to_replace(path, files_of(self._models))
        with replacing(path) as file:
            file.write(to_text(_catalog(self)).encode())


Sources: TypeAlias = Source | TorchModel | TaskInfo | Iterable[Source | TorchModel | TaskInfo | TaskList]


def tasks(
    sources: Sources,
    *,
    example_inputs: ExampleInputs = None,
    inputs: Inputs = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    ops: str | Sequence[str] = (),
) -> TaskList:
    """Return the distinct tasks of some models, with the one that does the most work first.

    A task is one operator with its shapes and attributes. Layers that are equal share one task, even across models.

    Example:
        strop.tasks("zoo:tiny", ops="conv").save("convolutions.json")

    sources: One source or a list, as for `strop.tune`. One that cannot be read gives a `UserWarning`, and is listed in
        `summary.failures`.
    ops: Take only the tasks of these operators.

    The other arguments are those of `strop.compile`.
    """
    kinds = [op_kind(name) for name in as_names(ops, separator=",")]
    options = options_of(
        shapes, dims=dims, outputs=outputs, opt_level=opt_level, pipeline=pipeline, plugins=plugins, inputs=inputs
    )
    found = survey(with_exports(as_sources(sources), example_inputs, options), options)
    groups = [entries for task, entries in found.catalog.by_task().items() if not kinds or type(task.op) in kinds]
    listed = sorted(map(_described, groups), key=_work, reverse=True)
    return TaskList(listed, _summary(found, listed), [info.model for info in found.sources])


def task(op: str, *inputs: Sequence[int] | str, **attributes: Any) -> TaskInfo:
    """Describe one operator by its shapes, so that you can tune it without a model.

    Example:
        layer = strop.task("conv", (1, 3, 32, 32), (64, 3, 1, 1), strides=1, pads=0)
        strop.tune(layer, trials=2)
        print(min(trial.seconds for trial in strop.Database().trials(layer.id)))

    The arguments are those of a short entry in a task file. See docs/reference/formats.md.
    """
    catalog = Catalog()
    add_entry(catalog, {"op": op, "inputs": inputs, "attributes": attributes})
    return _described(list(catalog))


def _work(task: TaskInfo) -> int:
    return task._at_usual_sizes().flops * sum(entry.weight for entry in task._entries)


def _described(entries: Sequence[Entry]) -> TaskInfo:
    task = entries[0].variant.task
    uses = [use for entry in entries for use in entry.uses]
    return TaskInfo(
        id=task.id,
        op=task.op.kind,
        attributes=msgspec.to_builtins(task.to_json()["attributes"]),
        inputs=task.inputs,
        output=task.output,
        tunable=any(is_tunable(entry.variant) for entry in entries),
        uses=len(uses),
        models=tuple(dict.fromkeys(use.model for use in uses)),
        variants=tuple(
            VariantInfo(e.variant.id, describe(e.variant, e.traits.expected), tuple(e.uses)) for e in entries
        ),
        _entries=entries,
        usual_sizes=usual_values(task, entries[0].traits.expected),
    )


def _summary(found: Survey, listed: Sequence[TaskInfo]) -> TaskSummary:
    models = [info for info in found.sources if info.model is not None]
    nodes = sum(info.nodes for info in models)
    fused = sum(len({node for entry in m.catalog for use in entry.uses for node in use.nodes}) for m in models)
    return TaskSummary(
        models=len(models),
        nodes=nodes,
        fused_nodes=fused,
        folded_nodes=nodes - fused,
        kernels=sum(task.uses for task in listed),
        variants=sum(len(task.variants) for task in listed),
        tasks=len(listed),
        tunable_tasks=sum(task.tunable for task in listed),
        unusable=dict(found.unusable),
        failures=tuple(found.failures),
        open_dims=found.open_dims,
    )


def _catalog(tasks: Iterable[TaskInfo]) -> Catalog:
    catalog = Catalog()
    catalog.merge(entry for task in tasks for entry in task._entries)
    return catalog


def as_sources(sources: Sources) -> list[TaskSource]:
    """Return one source or many as a list. All the `TaskInfo`s among them become one last source."""
    is_one = isinstance(sources, str | bytes | os.PathLike) or is_module(sources) or not isinstance(sources, Iterable)
    items: list[Any] = [sources] if is_one else list(sources)  # type: ignore[arg-type]
    flat = [part for item in items for part in (item if isinstance(item, TaskList) else [item])]
    described = [item for item in flat if isinstance(item, TaskInfo)]
    listed = [item for item in flat if not isinstance(item, TaskInfo)]
    if described:
        listed.append(_catalog(described))
    return listed


def as_names(names: str | Iterable[str], separator: str | None = None) -> list[str]:
    """Return one name or many as a list. With a `separator`, each string may hold several."""
    listed = [names] if isinstance(names, str) else list(names)
    return [part.strip() for name in listed for part in name.split(separator) if part.strip()] if separator else listed


def checked_seconds(seconds: float) -> float:
    if not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise InputError(f"{seconds!r} is not a length of time. Give a positive number of seconds.")
    return float(seconds)
