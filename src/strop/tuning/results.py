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
    """How far `strop.tune` has come. Its `progress` function is called with one.

    subject: The model or task that is being worked on.
    remaining_s: The time that is left. It is `None` after Ctrl-C, and while sources are read with no time budget.
    before_s, best_s: The time before tuning and the best time since, summed over the kernels that have been timed.
    """

    stage: Stage
    subject: str
    elapsed_s: float
    remaining_s: float | None
    trials: int
    failed: int
    before_s: float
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
    """What `strop.tune` did.

    failed: The number of failed trials, for each kind of failure.
    tasks: The number of tasks that were selected.
    untried_tasks: How many of those the budget did not reach.
    spent_s: The time spent on each activity.
    stopped: Why tuning stopped.
    advice: What to change, if trials were slow.
    models: For each model, its latency before and after (`before_s`, `after_s`) and its `kernels`.
    unusable: The number of workloads in AutoTVM logs that could not be used, for each reason.
    failures: The sources that could not be read.
    other_trials: How many of the `trials` belong to no model's `kernels`. They tried strips, or layouts that were not
        kept.
    other_devices: The same device with other thread counts, if recorded sessions used several.
    """

    device: Device
    trials: int
    failed: dict[str, int]
    tasks: int
    untried_tasks: int
    seconds: float
    spent_s: dict[str, float]
    stopped: Stop
    advice: str
    models: tuple[ModelResult, ...]
    unusable: dict[str, int]
    failures: tuple[Failure, ...]
    noise: Noise = Noise()
    other_trials: int = 0
    other_devices: tuple[Device, ...] = ()
