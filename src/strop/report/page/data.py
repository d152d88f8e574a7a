"""What the page shows. Its scripts read these fields by name. Times are in seconds."""

from typing import Literal

from msgspec import Struct

from strop.compiler.expected import OpenDim
from strop.compiler.limits import Peaks
from strop.compiler.survey import Failure
from strop.report.forecast import Budget, Stalled
from strop.report.precisions import TradeOff
from strop.report.profile import RequestTime


class KernelRow(Struct, frozen=True):
    name: str
    nodes: tuple[str, ...]  # the others
    model: int  # its place in `Page.models`
    variant: str
    seconds: float
    limit_s: float
    timed: Literal["model", "alone", "estimate"]
    flops: int  # of the plain algorithm; with open sizes, the mean over the requests
    executed_flops: int  # by the algorithm in use; Winograd needs fewer


class TrialHistory(Struct, frozen=True):
    """One variant's trials. Each point is a trial's number and its time, or None if it failed."""

    count: int = 0
    failed: int = 0
    points: tuple[tuple[int, float | None], ...] = ()
    default_s: float | None = None


class VariantRow(Struct, frozen=True):
    id: str
    description: str
    flops: int
    nbytes: int  # of its inputs, weights and output
    state: Literal["tuned", "untuned", "fixed"]
    basis: str
    template: str
    knobs: dict[str, str]
    changes: tuple[str, ...]  # from the default
    seconds: float | None  # timed alone
    trials: TrialHistory


class TaskRow(Struct, frozen=True):
    id: str
    description: str
    models: tuple[int, ...]
    trials: int  # of any variant, whether or not these sources have it
    variants: tuple[VariantRow, ...]


class TemplateNote(Struct, frozen=True):
    algorithm: str
    knobs: dict[str, str]  # their meanings


class Cause(Struct, frozen=True):
    status: str
    example: str
    trials: int
    tasks: tuple[str, ...]


class Curve(Struct, frozen=True):
    """Latency, summed over the models, against tuning time."""

    past: tuple[tuple[float, float], ...]  # it ends at today
    future: tuple[Budget, ...]
    floor_s: float
    advice: str
    stalled: tuple[Stalled, ...]


class LatencyBySize(Struct, frozen=True):
    """The time of each request that a model with open sizes was run on."""

    model: str
    open_dims: tuple[OpenDim, ...]
    in_words: str  # the same
    requests: tuple[RequestTime, ...]
    phases: dict[str, str]  # a language model's tokens a second, by phase. They take the place of the plot


class Page(Struct, frozen=True):
    device: str
    peaks: Peaks
    models: tuple[str, ...]
    kernels: tuple[KernelRow, ...]
    tasks: tuple[TaskRow, ...]
    templates: dict[str, TemplateNote]
    curve: Curve
    causes: tuple[Cause, ...]
    other_devices: tuple[str, ...]  # that have trials of these tasks
    unusable: dict[str, int]  # workloads of logs, by reason
    failures: tuple[Failure, ...]
    by_size: tuple[LatencyBySize, ...]
    trade_offs: tuple[TradeOff, ...]

    @property
    def trials(self) -> int:
        return sum(task.trials for task in self.tasks)
