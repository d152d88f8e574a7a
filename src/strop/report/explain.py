"""What a schedule does, and what tuning changed."""

import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import Accuracy
from strop.codegen.space import Space, default_schedule
from strop.compiler.choice import Choice, Origin, choose, fastest_first
from strop.compiler.expected import ExpectedSizes, OpenDim
from strop.compiler.options import Options
from strop.compiler.plan import Plan
from strop.compiler.prepare import Prepared
from strop.errors import InputError, Listing
from strop.graph.catalog import Catalog, Entry, Use
from strop.graph.describe import describe, describe_task, layout_name, usual_values
from strop.graph.lookup import find
from strop.graph.open_sizes import OpenSizes
from strop.graph.task import Variant
from strop.ir.printer import pseudo_code
from strop.ir.sizes import Dim
from strop.ir.sketch import sketch
from strop.ops.chain import Chain
from strop.records import RecordStore
from strop.report.precisions import KernelPrecision, kernel_precisions
from strop.targets import Device
from strop.templates import Schedule, Workload
from strop.templates.by_size import BySize
from strop.templates.template import knob_fields, knob_text
from strop.templates.threads import thread_counts

_RUNNERS_UP = 5
_STATEMENTS_SHOWN = 5
_ORIGINS: dict[Origin, str] = {
    "plan": "tuned, and checked inside this model",
    "trial": "tuned: the fastest trial that is safely accurate",
    "sibling": "tuned: the fastest trial of the same task with another layout or other fused steps",
    "guess": "it has only one schedule, so nothing to tune",
}


class Knob(Struct, frozen=True):
    name: str
    value: str
    meaning: str


class Alternative(Struct, frozen=True):
    schedule: str
    seconds: float | None  # timed alone; None if it has not been
    differences: tuple[str, ...]  # from this to the schedule in use


class KernelSymbol(Struct, frozen=True):
    """One of the sizes that an open kernel is told in each run."""

    name: str  # as its loops call it
    meaning: str  # in the model's dimensions; empty if the task comes without its model
    usual: int
    expected: tuple[int, ...]  # the values at which its schedules are judged


class KernelExplanation(Struct, frozen=True):
    """How one kernel works, from `strop.explain` with a name.

    nodes: The nodes of the model whose work it does.
    basis: Why this schedule is used.
    default: The schedule that it would have without tuning.
    runners_up: The schedules that came closest in trials.
    space: The number of schedules that the tuner can choose from.
    loops: Its loops in full, with addresses and temporary values.
    sketch: Its loops alone, with one line for the work of each.
    llvm, asm: Its LLVM IR and its assembly, on a CPU.
    shader: Its source code, on a GPU.
    symbols: Its open sizes. If it has any, each time is a mean over their expected values.
    open_dims: The open dimensions of the model.
    instructions: The instructions with which it multiplies narrow numbers, such as `"vpdpbusd"`.
    precision: Its precision, if it does not compute in the model's own types.
    threads: The number of threads that it may use, at each of the sizes at which it is judged.
    """

    name: str
    nodes: tuple[str, ...]
    task: str
    description: str
    variant: str
    device: Device
    basis: str
    schedule: str
    seconds: float | None
    algorithm: str
    outline: str
    knobs: tuple[Knob, ...]
    default: Alternative
    runners_up: tuple[Alternative, ...]
    trials: int
    space: int
    loops: str
    llvm: str
    asm: str
    shader: str = ""
    sketch: str = ""
    symbols: tuple[KernelSymbol, ...] = ()
    open_dims: tuple[OpenDim, ...] = ()
    instructions: tuple[str, ...] = ()
    precision: KernelPrecision | None = None
    threads: tuple[int, ...] = ()


class Change(Struct, frozen=True):
    """The kernels of one variant, whose schedule is not the default."""

    kernels: tuple[str, ...]
    schedule: str
    seconds: float | None
    default: Alternative


class ModelExplanation(Struct, frozen=True):
    """What tuning changed in a model, from `strop.explain` without a name.

    changed: The kernels whose schedule is not the default.
    unchanged: The number of kernels that keep their default, for each reason.
    templates: The number of kernels that use each template, before and after tuning.
    layouts: The number of kernels that write each layout.
    copies: The kernels that only move data.
    weight_bytes: The size of the weights in the model.
    default_packed_bytes, packed_bytes: Their size once rearranged for the kernels, before and after tuning.
    relaid: The kernels whose layout the search has changed.
    """

    model: str
    device: Device
    nodes: int
    kernels: int
    changed: tuple[Change, ...]
    unchanged: dict[str, int]
    templates: dict[str, tuple[int, int]]
    layouts: dict[str, int]
    copies: tuple[str, ...]
    weight_bytes: int
    default_packed_bytes: int
    packed_bytes: int
    relaid: dict[str, str] = {}
    open_dims: tuple[OpenDim, ...] = ()
    accuracy: Accuracy | None = None
    precisions: tuple[KernelPrecision, ...] = ()


def basis_of(choice: Choice) -> str:
    """Why a kernel has its schedule."""
    return f"not tuned, because {choice.why_missed}" if choice.miss else _ORIGINS[choice.origin]


def documentation(schedule: Schedule) -> str:
    """Return the docstring of a schedule's template, or else of its nearest base class that has one.

    A dataclass with no docstring gets its signature as one, which has just one line.
    """
    docs = (kind.__doc__ or "" for kind in type(schedule).__mro__)
    return inspect.cleandoc(next((doc for doc in docs if "\n" in doc), ""))


def _knobs(schedule: Schedule) -> tuple[Knob, ...]:
    if not isinstance(schedule, BySize):
        declared = knob_fields(type(schedule))
        return tuple(Knob(k.name, knob_text(getattr(schedule, k.name)), k.metadata["meaning"]) for k in declared)
    knobs = []
    for sizes, part in zip(schedule.ranges(), schedule.parts):
        knobs += [Knob("template", part.template, f"the schedule for sizes {sizes}"), *_knobs(part)]
    return tuple(knobs)


def differences(old: Schedule, new: Schedule) -> tuple[str, ...]:
    """Describe each change between two schedules, as in `unroll 1 -> 4`."""
    if old.template != new.template:
        return (f"{old.template} -> {new.template}",)
    if isinstance(new, BySize):
        return ("other schedules by size",) if old != new else ()
    pairs = zip(old.knobs.items(), new.knobs.values())
    changes = [(name, knob_text(before), knob_text(after)) for (name, before), after in pairs]
    changes.append(("threads", str(old.launch_threads or "by estimate"), str(new.launch_threads or "by estimate")))
    return tuple(f"{name} {before} -> {after}" for name, before, after in changes if before != after)


@dataclass(frozen=True)
class Explainer:
    """Explains the kernels of a model, or the tasks of a task file or a log."""

    name: str
    catalog: Catalog
    choices: Mapping[Variant, Choice]
    options: Options
    store: RecordStore
    nodes: int = 0
    weight_bytes: int = 0
    relaid: Mapping[str, str] = field(default_factory=dict)
    expected: ExpectedSizes = field(default_factory=lambda: ExpectedSizes({}, OpenSizes()))
    meanings: Mapping[str, tuple[Dim, ...]] = field(default_factory=dict)  # of each kernel's symbols, by its name
    accuracy: Accuracy | None = None
    precisions: tuple[KernelPrecision, ...] = ()

    @classmethod
    def of_model(cls, model: Prepared, plan: Plan, options: Options, store: RecordStore) -> "Explainer":
        graph = plan.joined
        return cls(
            model.name,
            Catalog.of(model.name, graph),
            plan.choices,
            options,
            store,
            nodes=model.nodes,
            weight_bytes=graph.constant_bytes,
            relaid=plan.layouts,
            expected=model.expected,
            meanings={kernel.name: kernel.symbols for kernel in graph.kernels},
            accuracy=model.signature.accuracy,
            precisions=kernel_precisions(model, plan.graph, options, store),
        )

    @classmethod
    def of_tasks(cls, name: str, catalog: Catalog, options: Options, store: RecordStore) -> "Explainer":
        choices = {}
        nodes: set[tuple[str, str]] = set()
        weight_bytes = 0
        for entry in catalog:
            choices[entry.variant] = choose(options.workload(entry.variant, entry.traits), options, store)
            nodes.update((use.model, node) for use in entry.uses for node in use.nodes)
            weight_bytes += entry.weight * sum(x.type.nbytes for x in entry.variant.inputs if x.constant)
        return cls(name, catalog, choices, options, store, len(nodes), weight_bytes)

    def _workload(self, entry: Entry) -> Workload:
        return self.options.workload(entry.variant, entry.traits)

    def _timed(self, workload: Workload) -> dict[Schedule, float]:
        trials = self.store.trials(variant=workload.variant.id, device=self.options.device_for(workload.task))
        return {
            schedule: seconds for schedule, _, seconds in fastest_first(Space(workload, self.options.exact), trials)
        }

    def _default(self, workload: Workload, timed: Mapping[Schedule, float]) -> Alternative:
        if isinstance(workload.task.op, Chain) and self.choices[workload.variant].is_tuned:
            joined = self.choices[workload.variant].schedule.template
            return Alternative("its layers apart", None, (f"{len(workload.task.op.layers)} kernels -> {joined}",))
        default = default_schedule(workload, self.options.exact)
        return Alternative(
            str(default), timed.get(default), differences(default, self.choices[workload.variant].schedule)
        )

    def _find(self, name: str) -> tuple[Entry, Use]:
        found = [(entry, use or _uses(entry)[0]) for entry, use in find(self.catalog, name)]
        found = [(entry, use) for entry, use in found if use.kernel == name] or found
        if len({entry.variant.task for entry, _ in found}) > 1:
            kernels = Listing(f"{use.kernel!r} (task {entry.variant.task.id})" for entry, use in found)
            raise InputError(f"{name!r} matches {len(found)} kernels: {kernels}. Name one of them.").quoting(kernels)
        return found[0]

    def kernel(self, name: str) -> KernelExplanation:
        entry, use = self._find(name)
        variant = entry.variant
        target = self.options.target
        workload = self._workload(entry)
        choice = self.choices[variant]
        schedule = choice.schedule
        timed = self._timed(workload)
        loops = schedule.lower(variant, target)
        listings = back_end_of(target).listings(loops)
        algorithm, _, outline = documentation(schedule).partition("\n\n")
        others = [other for other in timed if other != schedule][:_RUNNERS_UP]
        return KernelExplanation(
            name=use.kernel,
            nodes=use.nodes,
            task=workload.task.id,
            description=describe_task(workload.task, workload.expected),
            variant=describe(variant, workload.expected),
            device=self.options.device_for(workload.task),
            basis=basis_of(choice),
            schedule=str(schedule),
            seconds=timed.get(schedule),
            algorithm=" ".join(algorithm.split()),
            outline=outline,
            knobs=_knobs(schedule),
            default=self._default(workload, timed),
            runners_up=tuple(Alternative(str(other), timed[other], differences(other, schedule)) for other in others),
            trials=len(timed),
            space=len(Space(workload, self.options.exact)),
            loops=pseudo_code(loops, _STATEMENTS_SHOWN),
            llvm=listings.llvm,
            asm=listings.asm,
            shader=listings.shader,
            sketch=sketch(loops),
            symbols=self._symbols(workload, use.kernel),
            open_dims=self.expected.open_dims,
            instructions=listings.dots,
            precision=next((row for row in self.precisions if row.kernel == use.kernel), None),
            threads=tuple(thread_counts(workload, schedule)) if back_end_of(target).launches_on_threads else (),
        )

    def _symbols(self, workload: Workload, kernel: str) -> tuple[KernelSymbol, ...]:
        meanings = self.meanings.get(kernel)
        symbols = []
        for number, usual in enumerate(usual_values(workload.task, workload.expected)):
            meaning = self.expected.in_words(meanings[number]) if meanings else ""
            expected = tuple(values[number] for values, _ in workload.expected)
            symbols.append(KernelSymbol(f"n{number}", meaning, usual, expected))
        return tuple(symbols)

    def _packed_bytes(self, variant: Variant, schedule: Schedule) -> int:
        """Return the size of a kernel's weights once they are packed for that schedule."""
        packings = schedule.lower(variant, self.options.target).packings
        return sum((packings.get(at) or x.type).nbytes for at, x in enumerate(variant.inputs) if x.constant)

    def whole(self) -> ModelExplanation:
        changed = []
        unchanged = Counter[str]()
        layouts = Counter[str]()
        copies: list[str] = []
        default_templates = Counter[str]()
        templates = Counter[str]()
        default_packed_bytes = 0
        packed_bytes = 0
        for entry in self.catalog:
            variant = entry.variant
            kernels = tuple(use.kernel for use in _uses(entry))
            workload = self._workload(entry)
            choice = self.choices[variant]
            layouts[layout_name(variant.output).split()[0]] += len(kernels)
            if getattr(variant.task.op, "function", "") == "identity":
                copies += kernels
            default = default_schedule(workload, self.options.exact)
            default_templates[default.template] += len(kernels)
            templates[choice.schedule.template] += len(kernels)
            default_packed_bytes += len(kernels) * self._packed_bytes(variant, default)
            packed_bytes += len(kernels) * self._packed_bytes(variant, choice.schedule)
            if choice.schedule != default or (isinstance(variant.task.op, Chain) and choice.is_tuned):
                timed = self._timed(workload)
                changed.append(
                    Change(kernels, str(choice.schedule), timed.get(choice.schedule), self._default(workload, timed))
                )
            else:
                unchanged["no trial beat the default" if choice.is_tuned else basis_of(choice)] += len(kernels)
        # The greatest gain comes first.
        changed.sort(key=lambda c: len(c.kernels) * ((c.seconds or 0) - (c.default.seconds or c.seconds or 0)))
        return ModelExplanation(
            model=self.name,
            device=self.options.device_for(*(variant.task for variant in self.choices)),
            nodes=self.nodes,
            kernels=layouts.total(),
            changed=tuple(changed),
            unchanged=dict(unchanged),
            templates={name: (default_templates[name], templates[name]) for name in default_templates | templates},
            layouts=dict(layouts),
            copies=tuple(copies),
            weight_bytes=self.weight_bytes,
            default_packed_bytes=default_packed_bytes,
            packed_bytes=packed_bytes,
            relaid=dict(self.relaid),
            accuracy=self.accuracy,
            precisions=self.precisions,
            open_dims=self.expected.open_dims,
        )


def _uses(entry: Entry) -> list[Use]:
    """A task that no model is known to use stands for one kernel, named by the task's id."""
    return list(entry.uses) or [Use("", entry.variant.task.id)]
