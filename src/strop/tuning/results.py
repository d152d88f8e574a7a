"""What a tuning run reports, while it runs and when it has ended."""

from typing import Literal

from msgspec import Struct


class Progress(Struct, frozen=True):
    stage: Literal["reading", "searching", "checking"]
    subject: str  # the model or task in hand
    elapsed_s: float
    remaining_s: float | None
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


class ModelResult(Struct, frozen=True):
    name: str
    before_s: float
    after_s: float
    checked: bool  # run as a whole; otherwise its times are sums of kernels timed alone
    error: float | None  # against exact algorithms, as a share of the largest output
    backed_off: bool  # whether faster schedules were given up for accuracy
    kernels: tuple[KernelResult, ...]


class TuneResult(Struct, frozen=True):
    device: str
    trials: int
    failed: dict[str, int]  # by status
    seconds: float
    spent_s: dict[str, float]  # by activity
    stopped: Literal["time", "trials", "exhausted", "converged"]
    models: tuple[ModelResult, ...]
