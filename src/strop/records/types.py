"""What the tuning database holds."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct

from strop.codegen.back_ends import back_end_named
from strop.graph.open_sizes import SymbolValues
from strop.graph.precision.calibration import Calibration
from strop.graph.task import Json
from strop.targets import Device

Status: TypeAlias = Literal["ok", "wrong", "crashed", "timeout", "build_error"]
Timing: TypeAlias = Literal["cold", "warm"]  # whether weights came from memory or from the last cache


class Measurement(Struct, frozen=True, gc=False, omit_defaults=True):
    seconds: float
    timing: Timing
    at: float  # Unix time; measurements that were interleaved share it
    sizes: SymbolValues = ()  # of an open variant: the value of each of its symbols


class Trial(Struct, frozen=True, gc=False):  # read by the thousand, and part of no cycle
    """One schedule of one kernel that was built, checked and timed on one device.

    The fields are those of an exported line. See docs/reference/formats.md.

    code: A hash of the generated code.
    generator: A hash of the compiler that last produced that code.
    cost_s: The tuning time that the trial took.
    error: Its error, as a share of the output's largest magnitude.
    detail: Why it failed, if it did.
    """

    task: str
    variant: str
    device: Device
    schedule: Json
    status: Status
    code: str
    generator: str
    at: float
    cost_s: float = 0.0
    error: float = 0.0
    detail: str = ""
    measurements: tuple[Measurement, ...] = ()

    @property
    def seconds(self) -> float | None:
        """The fastest plausible measurement, or `None` for a trial that has none, such as a failed one.

        With open sizes, a measurement is the mean over the sizes at which it was timed.
        """
        return min((measurement.seconds for measurement in plausible_measurements(self)), default=None)


class PrecisionCost(Struct, frozen=True, omit_defaults=True):
    """What one site comes to in one precision."""

    seconds: float  # inside the model, with its conversions, for a mean request
    error: float = 0.0  # the root mean square of what it adds to the outputs, as a share of their largest magnitude
    group: int = 0  # sites with the same number were measured together


class FrontPoint(Struct, frozen=True, omit_defaults=True):
    """The fastest mixture of precisions that the search knows for one tolerance."""

    precisions: dict[str, int]  # how many sites have each
    seconds: float
    tolerance: float  # the least that admits it, by the plan's measure
    is_measured: bool = False  # whether the error is from a run, or else predicted from those of the sites


class PrecisionFindings(Struct, frozen=True, omit_defaults=True):
    """What the search of precisions measured. Its times compare only with each other. Compiling does not need it."""

    sites: list[dict[str, PrecisionCost]]  # by a site's number, then by precision, with "float32" among them
    front: list[FrontPoint]  # the slowest first, which is float32
    generator: str = ""
    samples: str = ""  # a hash of the requests that it ran; empty for noise


class Tolerated(Struct, frozen=True, omit_defaults=True):
    """What a plan has if it was tuned for a tolerance."""

    limit: float
    measure: str  # the metric's name, after "mean " if it was averaged over the requests
    error: float  # that the last check found
    samples: int  # the real requests that it was checked on; 0 if it was noise
    precisions: dict[str, str] = {}  # by a site's number
    calibration: Calibration | None = None  # its sites go by number too
    findings: PrecisionFindings | None = None


class StoredPlan(Struct, frozen=True):
    """The schedules with which a whole model was checked and timed.

    model: A hash that identifies the model.
    exact: Whether it was tuned with `exact`.
    at: When it was stored, as a Unix time.
    seconds: The latency of the whole model.
    tolerated: `None`, unless it was tuned for a tolerance. Then it has `limit`, `measure`, `error` and `samples`.
    """

    model: str  # a hash of its kernels and weights; then any tolerance, so that no earlier release finds the plan
    exact: bool
    device: Device
    at: float
    seconds: float
    error_limit: float  # no schedule may have more error than this: the check found it too much
    kernels: dict[str, tuple[Json, str]]  # by variant: the schedule, and the hash of its code
    generator: str
    layouts: dict[str, str] = {}  # where the search has changed them; by a site's number, as the hash ignores names
    structure: str = ""  # a hash of the model's operators before any pass, which is the same for every pipeline
    pipeline: tuple[str, ...] = ()  # the flags that changed the default pipeline, such as "--pass NAME"
    tolerated: Tolerated | None = None


def rounds_of(measurements: Iterable[Measurement]) -> dict[tuple[float, Timing], dict[SymbolValues, float]]:
    """Return, for each round's `at` and `timing`, the seconds at each size."""
    rounds: dict[tuple[float, Timing], dict[SymbolValues, float]] = {}
    for measurement in measurements:
        rounds.setdefault((measurement.at, measurement.timing), {})[measurement.sizes] = measurement.seconds
    return rounds


def plausible_measurements(trial: Trial, flops: int = 0, sizes: SymbolValues | None = None) -> list[Measurement]:
    """Return the measurements that hardware could give for that much work.

    Earlier releases stored 1 ns where a clock gave zero. For an open variant, these are the measurements at `sizes`,
    or else the mean of each round.
    """
    least = back_end_named(trial.device.target).least_seconds(flops)
    plausible = [measurement for measurement in trial.measurements if measurement.seconds >= least]
    if sizes is not None:
        return [measurement for measurement in plausible if measurement.sizes == sizes]
    if not any(measurement.sizes for measurement in plausible):
        return plausible
    rounds = rounds_of(plausible).items()
    return [Measurement(sum(times.values()) / len(times), timing, at) for (at, timing), times in rounds]


def is_mistimed(trial: Trial, flops: int = 0) -> bool:
    """Whether a verified trial has no plausible time."""
    return trial.status == "ok" and not plausible_measurements(trial, flops)
