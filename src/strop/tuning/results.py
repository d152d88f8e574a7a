"""What a tuning run reports, while it runs and when it has ended."""

from typing import Literal, TypeAlias

from msgspec import Struct

from strop.compiler.decoders import PhaseSpeed
from strop.compiler.expected import OpenDim
from strop.compiler.survey import Failure
from strop.ir.dtypes import DType
from strop.targets import Device

Stage: TypeAlias = Literal["reading", "searching", "checking"]
Stop: TypeAlias = Literal["time", "trials", "converged", "exhausted", "early_stopping"]


class Progress(Struct, frozen=True):
    stage: Stage
    subject: str  # the model or task in hand
    elapsed_s: float
    remaining_s: float | None  # None while the sources are read with no time budget, and after Ctrl-C
    trials: int
    failed: int
    before_s: float  # summed over the kernels that have been timed so far
    best_s: float


class KernelResult(Struct, frozen=True):
    """All of a model's kernels that share a variant."""

    name: str  # of the first
    uses: int
    task: str
    description: str
    schedule: str
    trials: int  # in this run
    before_s: float
    after_s: float


class PrecisionResult(Struct, frozen=True):
    """What came of a tolerance."""

    tolerance: str  # as `--tolerance` takes it
    precisions: dict[str, int]  # how many of the model's products have each
    gain: float  # the model's time in float32 over its time now, timed in turns
    error: float  # against exact float32, by the tolerance's measure: the largest of any request, or else their mean
    checked_on: Literal["samples", "noise"]
    requests: int  # that it was checked on
    chosen_by: int  # the number of other requests by which its precisions were chosen; 0 if there were no others


class ModelResult(Struct, frozen=True):
    """For one model, task file or log."""

    name: str
    before_s: float
    after_s: float
    checked: bool  # run as a whole; otherwise its times are sums of kernels, timed alone or estimated
    error: float | None  # against exact algorithms, as a share of the largest output
    backed_off: bool  # whether faster schedules were given up for accuracy
    kernels: tuple[KernelResult, ...]
    why_unchecked: str = ""  # if it is not `checked`
    open_dims: tuple[OpenDim, ...] = ()  # with any, its times are means over the expected sizes
    phases_before: tuple[PhaseSpeed, ...] = ()  # of a language model, if it is `checked`
    phases_after: tuple[PhaseSpeed, ...] = ()
    rounds_activations: bool = False  # then even exact algorithms give outputs that differ by percents
    precision: PrecisionResult | None = None  # with a tolerance, if its precisions were searched
    declared: DType | None = None  # float16 or bfloat16, if its file holds its weights so


class Noise(Struct, frozen=True):
    """How well the times of known kernels repeated."""

    is_noisy: bool = False  # so badly that the run's choices and times are in doubt
    rounds: int = 0  # that timed a known kernel again
    disturbed: int = 0  # of those, the ones in which its time was off by over a quarter
    repeated: int = 0  # always 0, and kept for programs that read it


class TuneResult(Struct, frozen=True):
    device: Device
    trials: int
    failed: dict[str, int]  # by status
    tasks: int  # that were selected
    untried_tasks: int  # of those, the ones that the budget did not reach
    seconds: float
    spent_s: dict[str, float]  # by activity
    stopped: Stop
    advice: str  # what to change, if trials were slow
    models: tuple[ModelResult, ...]
    unusable: dict[str, int]  # workloads of AutoTVM logs, by reason
    failures: tuple[Failure, ...]  # sources that could not be read
    noise: Noise = Noise()
    other_trials: int = 0  # of `trials`, those in no model's `kernels`: of strips, and of layouts that were not kept
    other_devices: tuple[Device, ...] = ()  # the same with other thread counts, if recorded sessions used several
