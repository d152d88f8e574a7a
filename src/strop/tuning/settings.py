"""How a tuning run is to go."""

import math
from dataclasses import dataclass, field
from numbers import Integral

from strop.errors import InputError
from strop.measure.work.stopwatch import Timer
from strop.tuning.selection import Selection
from strop.tuning.strategies.tuners import Tuner, tuner_name


@dataclass(frozen=True)
class Settings:
    seconds: float = math.inf
    trials: float = math.inf
    selection: Selection = field(default_factory=Selection)
    tuner: Tuner = "xgb"
    transfer: bool = True
    early_stopping: int | None = None
    seed: int = 0
    timer: Timer = field(default_factory=Timer)

    def __post_init__(self) -> None:
        tuner_name(self.tuner)
        for name, least in (("trials", 0), ("early_stopping", 1), ("seed", 0)):
            value = getattr(self, name)
            if value not in (None, math.inf) and not (isinstance(value, Integral) and int(value) >= least):
                raise InputError(f"{name} must be a whole number from {least} up, not {value!r}.")

    @property
    def is_open_ended(self) -> bool:
        """With no budget, a run ends when more would not pay."""
        return self.seconds == self.trials == math.inf
