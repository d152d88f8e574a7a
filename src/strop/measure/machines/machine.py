"""Where native code runs. Verification and timing are written against this, for this process and for an agent alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from strop.codegen.guarded import Guarded
from strop.codegen.interface import TimedCalls
from strop.codegen.program import Program
from strop.compiler.build import BuiltKernel
from strop.graph.courses import Course
from strop.ir.loops import Array
from strop.targets import Target
from strop.targets.facts import Facts


class LoadedModel(Protocol):
    """A program with its inputs."""

    def feed(self, feeds: Mapping[str, Array]) -> None:
        """Have later runs take these inputs. If the program has open sizes, they may have other shapes."""

    def seed(self, seed: int) -> None:
        """As `Model.seed`. Until this is called, every run draws the same random numbers."""

    def run(self, is_checked: bool) -> list[Array]:
        """Return the program's outputs. If `is_checked`, an index that is out of range raises `InputError`."""

    def course(self) -> Course:
        """Return what the last run has decided, for a program in which data decides something."""

    def time_kernels(self, warm_up: float = 0) -> Array:
        """Run for `warm_up` seconds and then once more. Return the seconds of each kernel in that last run."""

    def time_runs(self, count: int) -> Array:
        """Return the seconds of each of that many whole runs."""


class Machine(Protocol):
    """`KernelRunner` describes the methods for single kernels."""

    def facts(self) -> Facts: ...

    def begin_call(self, timeout: float, on_wait: Callable[[float], None]) -> None:
        """Start a worker's next request.

        A machine that can end hung code by itself does so after `timeout` seconds. One that has to wait for its turn
        tells `on_wait` how long, so that the wait does not count towards the timeout.
        """

    def run_guarded(
        self, target: Target, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded
    ) -> bool:
        """Run once, from frozen inputs into poisoned memory. Returns whether it wrote outside its scratch."""

    def time_calls(self, target: Target, threads: int, series: Sequence[TimedCalls]) -> list[Array]:
        """Return, for each series, the nanoseconds that each of its calls took."""

    def load_model(self, program: Program, threads: int, feeds: Mapping[str, Array]) -> LoadedModel: ...
