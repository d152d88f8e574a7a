"""The template interface.

A template is a frozen dataclass whose fields are its knobs, so an instance of one is a schedule.
Its name and its knobs' names are stored in tuning records. `strop explain` shows its docstring: a
paragraph on the algorithm, then the outline of its loops.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import cache, cached_property
from math import sqrt
from typing import Any, ClassVar, TypeAlias

import msgspec

from strop.graph.kernel_sizes import Shares
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Json, Task, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.ir.loops import LoopKernel
from strop.ops.procedure import Procedure
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates.headers import with_header
from strop.templates.operands import Operands, dot_of, has_dot

LANE_TYPE = FLOAT32  # what `Target.lanes` counts; automatic schedules give every type that many lanes

_USUAL_GROUP = 64  # threads
_USUAL_ROUNDING = 0.201326592  # of one operation, in units of its type's epsilon; that is 2.4e-8 for float32
_FLOPS_A_BYTE = 8  # that a processor does in the time of reading one
_CALL_FLOPS = 1e5  # that it does in the time of starting a kernel


@dataclass(frozen=True)
class Override:
    """Values for one knob of a template, in the place of its own or, if `extends`, beside them."""

    template: str
    knob: str
    values: tuple[Hashable, ...]
    extends: bool = False
    tasks: frozenset[str] | None = None  # by id; None for all

    def covers(self, workload: Workload) -> bool:
        return self.tasks is None or workload.task.id in self.tasks


@dataclass(frozen=True)
class Scope:
    """What is searched, beyond the built-in templates' usual choices."""

    templates: tuple[type[Template], ...] = ()  # the user's own
    wide: bool = False
    overrides: tuple[Override, ...] = ()


@dataclass(frozen=True)
class Workload:
    """A variant, with the target and the number of threads on which it will run.

    `threads` and `cold` change which schedule is best. They never change a schedule's code.

    A variant with open sizes is estimated at a few expected sizes, called its `points`. Only a template's `applies` and
    `emit` see open sizes. Its other methods get one point, whose shapes are fixed.
    """

    variant: Variant
    target: Target
    threads: int = 1
    cold: bool = False  # whether the model outgrows the cache, so that weights come from memory
    scope: Scope = Scope()
    batched: bool = False  # whether the rows of an operand may belong to different samples
    expected: Shares = ()  # a few values of the open sizes, the smallest first, each with its share of the calls
    checked: tuple[SymbolValues, ...] = field(default=(), compare=False)  # the sizes at which a trial is verified
    origin: tuple[Variant, SymbolValues] | None = None  # of one of the `points`: the open variant, and its sizes here

    def at(self, values: SymbolValues) -> Workload:
        """Return this workload with fixed shapes, given the value of each open size."""
        if not self.variant.is_open:
            return self
        return replace(self, variant=self.variant.at(values), expected=(), checked=())

    def point(self, values: SymbolValues) -> Workload:
        """Like `at`, for knobs and estimates that concern the open kernel's code at these sizes."""
        return replace(self.at(values), origin=(self.variant, values)) if self.variant.is_open else self

    @property
    def kernel_variant(self) -> Variant:
        """The variant for which code is generated. At one of the `points`, that is the one with open sizes."""
        return self.origin[0] if self.origin else self.variant

    @property
    def sizes(self) -> list[SymbolValues]:
        """The values of the open sizes at each of the `points`."""
        return [values for values, _ in self.expected] or [()]

    @property
    def least_flops(self) -> int:
        return min(point.task.flops for point, _ in self.points)

    @cached_property
    def points(self) -> tuple[tuple[Workload, float], ...]:
        """The workload at each expected size, with its share of the calls. With fixed shapes, there is one point."""
        if not self.expected:
            return ((self, 1.0),)
        return tuple((self.point(values), share) for values, share in self.expected)

    @cached_property
    def checked_points(self) -> dict[SymbolValues, Workload]:
        """The workloads as which a trial is verified. With no `checked` sizes, that is the smallest of the `points`."""
        return {values: self.at(values) for values in self.checked or self.sizes[:1]}

    @cached_property
    def usual(self) -> Workload:
        """The point that does most of the work. Knobs take their choices from it."""
        if not self.expected:
            return self
        return max(self.points, key=lambda entry: entry[0].task.flops * entry[1])[0]

    def mean(self, amount: Callable[[Workload], float]) -> float:
        """Return the mean of an amount over all calls, as in `workload.mean(lambda point: point.task.flops)`."""
        return sum(amount(point) * share for point, share in self.points)

    @cached_property
    def weights(self) -> tuple[float, ...]:
        """How much the time at each point counts when a schedule is judged.

        By the mean time alone, a schedule could be slow at all but the largest sizes. So a point with 100 times less
        work counts 10 times its share. If times are in proportion to work, the weighted sum is still their mean.
        """
        if len(self.points) == 1:
            return (1.0,)
        total = self.mean(lambda point: point.work)
        scale = total / self.mean(lambda point: sqrt(point.work))
        return tuple(share * scale / sqrt(point.work) for point, share in self.points)

    def weighted(self, times: Iterable[float]) -> float:
        """Return one time for the times at the `points`, by their `weights`."""
        return sum(time * weight for time, weight in zip(times, self.weights))

    @cached_property
    def work(self) -> float:
        """A rough measure of the time of a call with fixed shapes, under any schedule."""
        nbytes = sum(x.type.nbytes for x in (*self.variant.inputs, self.variant.output))
        return self.task.flops + _FLOPS_A_BYTE * nbytes + _CALL_FLOPS

    @property
    def task(self) -> Task:
        return self.variant.task

    @cached_property
    def dot(self) -> Dot:
        """The instruction that multiplies the first two inputs. If there is none, it is that for float32."""
        if self.task.precision or has_dot(self.variant):
            return dot_of(self.variant, self.target)
        return self.target.dot(LANE_TYPE)

    @cached_property
    def element_bytes(self) -> int:
        """The bytes of one element, as estimates count them."""
        return self.dot.left.bytes

    @property
    def rounding_error(self) -> float:
        """The usual relative error of one addition or multiplication."""
        return _USUAL_ROUNDING * self.dot.accumulator.epsilon


def knob(
    choices: Sequence[Hashable] | Callable[[Workload], Sequence[Hashable]],
    meaning: str,
    least: int = 1,
    default: Hashable = MISSING,
) -> Any:
    """Declare a knob, as in `unroll: int = knob([2, 4], "steps in one turn of the loop")`.

    List the choices so that neighbours behave alike. Users may add numbers from `least` up.
    A knob that is added to a template later needs a `default`: the value that older records stand for.
    """
    return field(default=default, metadata={"choices": choices, "meaning": meaning, "least": least})


@dataclass(frozen=True)
class Template(ABC):
    """The base class of an algorithm. Its fields are knobs, and an instance with their values is a schedule."""

    template: ClassVar[str]
    is_exact: ClassVar[bool] = True  # False for an algorithm that trades rounding error for speed
    can_be_default: ClassVar[bool] = True  # False if only tuning may choose it, as when it needs much memory
    mixes_rows: ClassVar[bool] = False  # True if one row's values reach another's result; not used for batches
    for_gpu: ClassVar[bool] = False
    handles_open_sizes: ClassVar[bool] = False  # whether `applies` and `emit` take dims that are known only at run time
    precisions: ClassVar[frozenset[str]] = frozenset()  # the narrow precisions that it can compute in

    # How many of a processor's threads may take part. With 0, the estimate decides; see `threads.py`. It is no knob.
    launch_threads: int = field(default=0, kw_only=True, repr=False)

    @classmethod
    @abstractmethod
    def applies(cls, variant: Variant) -> bool:
        """Return whether the template can compute this variant. It must then be right with every choice of knobs."""

    @classmethod
    def runs_on(cls, variant: Variant, target: Target) -> bool:
        """Return whether the target has the instructions that the template needs. Asked only if it `applies`."""
        return True

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith(f"{__package__}.")

    @classmethod
    def has_good_estimates(cls) -> bool:
        """Return whether `estimate` puts schedules in about the right order.

        If not, the search always tries the template, and trusts measured times sooner.
        """
        return cls.is_built_in()

    def estimate(self, workload: Workload) -> float:
        """Return a guess at the time of one run, in cycles.

        The search tries the lowest estimates first. So only their order has to be good.
        """
        return 1 + workload.task.flops / (3 * workload.target.lanes * workload.threads)

    @abstractmethod
    def emit(self, k: KernelBuilder, io: Operands) -> None:
        """Write the kernel's loops with the builder `k`. `io` has the kernel's inputs and output."""

    def error(self, workload: Workload) -> float:
        """Return the usual largest error, as a share of the output's largest magnitude."""
        return 1e-6

    def work(self, workload: Workload) -> tuple[int, int]:
        """Return the number of arithmetic operations that the algorithm needs, and the bytes of its constants."""
        return workload.task.flops, sum(x.type.nbytes for x in workload.variant.inputs if x.constant)

    def instruction(self, workload: Workload) -> Dot:
        """Return the instruction that does the arithmetic of `work`. Its peak rate is the kernel's limit."""
        return workload.dot

    def traits(self, workload: Workload) -> dict[str, float]:
        """Return named features from which the cost model learns, such as the share of a cache that a tile takes.

        Each must be positive, and must affect speed in the same way for every task.
        """
        return {}

    def code_key(self, workload: Workload) -> Hashable:
        """Return a key that is equal for schedules which are sure to generate the same code.

        The tuner builds only one of the schedules that share a key.
        """
        return self

    def essence(self, workload: Workload) -> Hashable:
        """The older name of `code_key`. A user's template may override either."""
        return self.code_key(workload)

    def expected_cycles(self, workload: Workload) -> float:
        """Return the `estimate` over all the sizes that are expected. The workload may be open."""
        return workload.weighted(self.estimate(point) for point, _ in workload.points)

    def is_within(self, workload: Workload, error_limit: float) -> bool:
        """Whether its error is within the limit. An exact algorithm is within any."""
        return self.is_exact or self.error(workload.usual) <= error_limit

    @classmethod
    def choices(cls, workload: Workload) -> dict[str, Sequence[Hashable]]:
        """Return the usual values of each knob."""
        declared = {knob.name: knob.metadata["choices"] for knob in knob_fields(cls)}
        return {name: values(workload) if callable(values) else values for name, values in declared.items()}

    @property
    def knobs(self) -> dict[str, Any]:
        return {knob.name: getattr(self, knob.name) for knob in knob_fields(type(self))}

    @property
    def _stated_knobs(self) -> dict[str, Any]:
        """The knobs without those that have their default, so that a new knob changes no stored schedule."""
        defaults = {knob.name: knob.default for knob in fields(self)}
        values = self.knobs | {"launch_threads": self.launch_threads}
        return {name: value for name, value in values.items() if value != defaults[name]}

    @property
    def algorithm(self) -> Hashable:
        """The value of the first knob. No other knob may change `work` or `error`."""
        return next(iter(self.knobs.values()), None)

    def lower(self, variant: Variant, target: Target) -> LoopKernel:
        """Return the kernel that `emit` writes."""
        k = KernelBuilder(arguments=len(variant.inputs) + 1)
        k.group_size = min(_USUAL_GROUP, target.most_group_threads)  # unless the template chooses
        io = Operands(k, variant, target)
        self.emit(k, io)
        kernel = k.finish([] if variant.is_open else [x.reach for x in (*variant.inputs, variant.output)])
        if variant.output.header:
            # A procedure may overwrite its output, and a user's template may keep unfinished sums there.
            stores_only_results = self.is_built_in() and not isinstance(variant.task.op, Procedure)
            kernel = with_header(k, io, kernel, stores_only_results, self._finds_totals(variant))
        stages = tuple(replace(stage, launch_threads=self.launch_threads) for stage in kernel.stages)
        return replace(kernel, stages=stages)

    def _forms(self, workload: Workload) -> list[Template]:
        """Return the schedules from which ranking descends in the place of this one.

        A descent changes one knob at a time, so it may never reach a form that needs other values of several.
        """
        return [self]

    def _finds_totals(self, variant: Variant) -> bool:
        """Whether `emit` fills the header of an output of bytes itself. See `channel_totals.py`."""
        return False

    def to_json(self) -> Json:
        return {"template": self.template, "knobs": msgspec.to_builtins(self._stated_knobs)}

    def __str__(self) -> str:
        return " ".join([self.template, *(f"{name}={knob_text(value)}" for name, value in self._stated_knobs.items())])


Schedule: TypeAlias = Template  # in annotations: an instance of a template, with a value for each knob


@cache
def knob_fields(template: type[Template]) -> tuple[Field[Any], ...]:
    """Return the declaration of each of a template's knobs."""
    return tuple(entry for entry in fields(template) if entry.name != "launch_threads")


def with_knobs(schedule: Schedule, values: dict[str, Any]) -> Schedule:
    return replace(schedule, **values)


def knob_text(value: object, separator: str = "x") -> str:
    """Return a knob's value as users read and type it: `6x2` for (6, 2), and `true` for True."""
    if isinstance(value, tuple | list):
        return separator.join(map(str, value))
    return str(value).lower()
