"""What a back end does: everything that turns loop IR into running code for one family of targets.

The rest of Strop gets a `BackEnd` from `back_ends.back_end_of(target)`, and never asks which one it is.
This has nothing to do with `strop.backend`, which offers Strop to others through ONNX's "backend" interface.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.guarded import Guarded
from strop.codegen.kernel import BuiltKernel, Module
from strop.codegen.program import Program
from strop.errors import InputError, StoppedError, StropError
from strop.graph.courses import Course
from strop.ir.loops import Array, LoopKernel
from strop.targets import Device, Target
from strop.targets.facts import Facts
from strop.templates import Template, Workload

T = TypeVar("T")

KERNELS_KEPT = 128  # loaded, so that the candidates of one round are not loaded again for each timing
# Repeated, these values stand in for any input of a timing, since times do not depend on values.
NOISE = np.random.default_rng(0).uniform(-0.1, 0.1, 1024).astype(np.float32)

_MOST_FLOPS = 1e15  # a second; about ten times the float32 rate of the fastest GPU


class DriverError(StropError):
    """A device's driver ran out of memory, or lost the device. This process may not be able to use it again."""


def raise_if_terminated(run_options: object) -> None:
    if getattr(run_options, "terminate", False):
        raise StoppedError("the run was stopped, since `terminate` is set in its options. Clear that to run again.")


class LoadedProgram(Protocol):
    """A program that is ready to run. Several threads may use it at once."""

    def run(self, feeds: Mapping[str, ArrayLike], run_options: object = None, is_checked: bool = True) -> list[Array]:
        """Return all the outputs. If `is_checked`, an index that is out of range raises `InputError`.

        It calls `raise_if_terminated` first, and again from time to time if it can stop a run that has started.
        """

    def time_kernels(self, feeds: Mapping[str, ArrayLike]) -> Array:
        """Run once, and return the seconds that each kernel took."""


@runtime_checkable
class TracedProgram(Protocol):
    """What a `LoadedProgram` adds if its back end lets data decide sizes and branches."""

    def last_course(self) -> Course:
        """Return what the last run has decided. Only one thread may have run the program."""


Rows: TypeAlias = Sequence[int]  # how many are in use in each of `manifest.caches`


class CachesInPlace(Protocol):
    """Memory for all of a program's caches, to which its runs append. One thread may use it at a time.

    The caller keeps the `Rows`, so it can always go back to fewer.
    """

    def fill(self, tensors: Mapping[str, Array]) -> Rows:
        """Become a copy of these pasts, and return their `rows`."""

    def views(self, rows: Rows) -> dict[str, Array]:
        """Return each past, by its name. The next call of another method may move it."""

    def run(
        self, rows: Rows, feeds: Mapping[str, ArrayLike], run_options: object, last_only: bool
    ) -> tuple[list[Array], Rows]:
        """Run on the other inputs, and return the other outputs and the new `rows`.

        With `last_only`, the program computes only the last position of those outputs for which it can.
        """


@dataclass(frozen=True)
class TimedCalls:
    """Calls of one kernel, back to back. Its arguments lie in regions of memory that are filled with `NOISE`."""

    kernel: BuiltKernel
    sizes: Sequence[int]  # of the regions, in bytes
    arguments: Sequence[tuple[int, int]]  # region and offset
    shifts: Sequence[int]  # one for each call: how far its arguments in region 0 are moved

    def arguments_by_call(self) -> list[tuple[tuple[int, int], ...]]:
        return [
            tuple((region, offset + shift if region == 0 else offset) for region, offset in self.arguments)
            for shift in self.shifts
        ]


class KernelRunner(ABC):
    """Runs single kernels in this process, to verify and to time them."""

    @abstractmethod
    def load(self, kernel: BuiltKernel) -> None:
        """Do now what the kernel's first run would have to do before it starts."""

    @abstractmethod
    def warm_up(self, calls: TimedCalls) -> None:
        """Make these calls, if the kernel has not run yet and its first run may be far slower than the rest."""

    @abstractmethod
    def run_guarded(self, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded) -> bool:
        """Run once into poisoned memory. Return whether it wrote outside `BackEnd.watched_memory`."""

    @abstractmethod
    def time_calls(self, threads: int, series: Sequence[TimedCalls]) -> list[Array]:
        """Return, for each series of calls, the nanoseconds that each call took."""


class Probe(NamedTuple):
    """A kernel that does one thing as fast as the device can. It has one input and no output."""

    kernel: LoopKernel
    input_bytes: int
    amount: int  # what one call does: operations, or bytes read
    calls: int  # how many to time


class Listings(NamedTuple):
    """A kernel's code, for people to read. A back end fills in the languages that it uses."""

    llvm: str = ""
    asm: str = ""
    shader: str = ""
    dots: tuple[str, ...] = ()  # the dot instructions for integers that it has


class Remark(NamedTuple):
    """One line of `strop doctor` about a device."""

    name: str
    value: str
    remedy: str = ""  # empty if nothing is wrong


class ImportedLater(Generic[T]):
    """A class attribute whose module is imported when it is first read.

    A saved model runs with no templates, and importing them would take longer than loading it.
    """

    def __init__(self, module: str, name: str) -> None:
        self._module = module
        self._name = name

    def __get__(self, instance: object, owner: type) -> T:
        value: T = getattr(import_module(self._module), self._name)
        return value


class BackEnd(ABC):
    """The back end of one target. Its class attributes can be read with no device at hand."""

    # Choosing schedules
    templates: ClassVar[ImportedLater[tuple[type[Template], ...]]]  # the built-in ones
    automatic_template: ClassVar[ImportedLater[type[Template]]]  # the one among them that computes any variant
    skipped_passes: ClassVar[frozenset[str]] = frozenset()  # the passes that do not suit its devices

    # Building and linking
    can_cross_compile: ClassVar[bool]  # if not, a target's name picks a device of this machine, whose limits are read
    handles_open_sizes: ClassVar[bool]  # if not, a model with open dimensions is compiled for each shape
    makes_object_code: ClassVar[bool]  # which a C library or the device agent can hold
    may_refuse_kernels: ClassVar[bool]  # because they exceed a limit of the device
    launches_on_threads: ClassVar[bool]  # those of a pool, of which each kernel may use its own number
    alignment: ClassVar[int]  # in bytes, of tensors that share a block of memory

    # Measuring
    needs_one_process: ClassVar[bool]  # whether one lasting process should hold the device and the kernels it loaded
    least_call_seconds: ClassVar[float]  # no call is quicker, however little it does
    most_timed_calls: ClassVar[int]  # that are worth making for one timing
    noise_calls: ClassVar[int]  # of the arithmetic probe, to see how much timings vary

    # Words for messages and reports
    device_kind: ClassVar[str]
    cache_names: ClassVar[tuple[str, ...]]  # of the caches that `memory_probes` read from, the nearest first
    watched_memory: ClassVar[str]  # "it wrote outside its ..."
    slow_build_advice: ClassVar[str]  # "Trials took 2 s each, mostly in ..."
    failure_advice: ClassVar[str]  # when not even a probe runs
    small_kernel_advice: ClassVar[str]  # when a kernel has too little work for the device

    def __init__(self, target: Target) -> None:
        self.target = target

    # Choosing schedules

    @abstractmethod
    def accepts(self, template: type[Template]) -> bool:
        """Return whether a user's template is written for this back end."""

    def strains_templates(self, workload: Workload) -> bool:
        """Return whether the special templates suit a workload so badly that the automatic one may beat them."""
        return False

    @property
    def channel_multiple(self) -> int:
        """A convolution costs as much as if its output channels were rounded up to a multiple of this."""
        return 1

    @abstractmethod
    def target_of(self, device: Device) -> Target | None:
        """Return the target of a device in the records, or None if that device has another back end."""

    # Building and linking

    @abstractmethod
    def render(self, kernel: LoopKernel) -> Module:
        """Write a kernel as text. Raises `UnsupportedError` if it exceeds a limit of the device."""

    @abstractmethod
    def build(self, kernel: LoopKernel, module: Module) -> BuiltKernel:
        """Turn a rendered kernel into what is loaded."""

    def build_together(self, kernels: Iterable[tuple[LoopKernel, Module]], count: int) -> list[BuiltKernel]:
        """Build a model's `count` kernels, as they come. Slow work may be kept on disk, and shared among the cores."""
        return [self.build(kernel, module) for kernel, module in kernels]

    def stricter_target(self, kernel: BuiltKernel) -> Target | None:
        """Return a target with lower limits to build the kernel for again, or None if that is not needed."""
        return None

    @property
    def largest_buffer(self) -> int | None:
        """The bytes that one block of memory may have, or None if there is no limit."""
        return None

    @abstractmethod
    def complete(self, program: Program) -> Program:
        """Add what a program needs besides its kernels and weights."""

    # Loading

    @property
    def load_seconds(self) -> float:
        """A guess at what each process pays for each kernel before its first run. 0 if it is too little to matter."""
        return 0

    @abstractmethod
    def target_here(self, name: str | None) -> Target:
        """Return where its programs run here, given the target that a user names. Raises `InputError` if nowhere."""

    def place(self, program: Program, target: Target) -> Program:
        """Make a program ready for what `target_here` has given. Raises `InputError` if it cannot run there."""
        return program

    @abstractmethod
    def new_workspaces(self) -> object:
        """Return the threads and memory for runs, which several programs may share. Only `load` looks inside."""

    @abstractmethod
    def load(self, program: Program, threads: int, workspaces: Any) -> LoadedProgram:
        """Load a program. One that was compiled for another machine raises `InputError` only when it is run."""

    def caches_in_place(self, program: Program, loaded: Any, room: int) -> CachesInPlace | None:
        """Return empty caches for a program that `load` has loaded, or None if its runs cannot append in place.

        They have `room` rows for as long as that is enough.
        """
        return None

    def restart_draws(self, workspaces: Any, seed: int | None, is_repeated: bool = False) -> None:  # noqa: B027
        """Restart the random numbers of the programs that share these workspaces, if its programs can draw any.

        If `is_repeated`, every run draws those of the first.
        """

    # Measuring

    @property
    @abstractmethod
    def runner(self) -> KernelRunner: ...

    @property
    def is_simulated(self) -> bool:
        """Whether the device is software that stands in for hardware, so that one run of a model may take a minute."""
        return False

    @classmethod
    def least_seconds(cls, flops: int = 0) -> float:
        """Return the shortest time that a call with that many operations can take. Less shows a broken clock."""
        return max(cls.least_call_seconds, flops / _MOST_FLOPS)

    @abstractmethod
    def arithmetic_probe(self, threads: int, machine: Facts) -> Probe:
        """Return a kernel of nothing but multiply-adds."""

    def integer_probes(self, threads: int, machine: Facts) -> dict[str, Probe]:
        """Return such a kernel for each dot instruction for integers, by its name."""
        return {}

    @abstractmethod
    def memory_probes(self, threads: int) -> list[Probe]:
        """Return kernels that only read: one for each of `cache_names`, and then one for main memory."""

    # Reports

    @abstractmethod
    def listings(self, kernel: LoopKernel) -> Listings: ...

    @abstractmethod
    def remarks(self, machine: Facts, threads: int) -> list[Remark]:
        """Describe the device, and say what keeps it from being tuned well."""


def wrong_target(built: Target, wanted: Target) -> InputError:
    """Return the error for loading a program with the name of a target that it cannot move to."""
    return InputError(
        f"the model is compiled for {built.full_name}, not for {wanted.full_name}. "
        "Name no other target, or compile the model again."
    )
