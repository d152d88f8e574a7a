"""Where native code runs. Verification and timing are written against this, for this process and for an agent alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from strop.codegen.guarded import Guarded
from strop.codegen.interface import TimedCalls
from strop.codegen.program import Program
from strop.compiler.build import BuiltKernel
from strop.ir.loops import Array
from strop.targets import Target
from strop.targets.facts import Facts


class LoadedModel(Protocol):
    """A program with its inputs."""

    def run(self, is_checked: bool) -> list[Array]:
        """The program's outputs. If `is_checked`, an index that is out of range raises `InputError`."""

    def time_kernels(self, warm_up: float = 0) -> Array:
        """Seconds for each kernel in one run, after that many seconds of others."""

    def time_runs(self, count: int) -> Array:
        """Seconds for each of that many runs, with no clock between their kernels."""


class Machine(Protocol):
    def facts(self) -> Facts: ...

    def begin_call(self, timeout: float, on_wait: Callable[[float], None]) -> None:
        """A machine that ends hung code by itself does so after `timeout`, and reports time spent in waiting."""

    def run_guarded(
        self, target: Target, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded
    ) -> bool:
        """Run once, from frozen inputs into poisoned memory. Returns whether it wrote outside its scratch."""

    def time_samples(self, target: Target, threads: int, samples: Sequence[TimedCalls]) -> list[Array]:
        """Return, for each sample, the nanoseconds that each of its calls took."""

    def load_model(self, program: Program, threads: int, feeds: Mapping[str, Array]) -> LoadedModel: ...
