"""How a run's budget is shared between the search, other layouts and the checks of whole models."""

import math
import time
from collections.abc import Collection, Mapping, Sequence

from strop.graph.task import Variant
from strop.targets.gpu import Gpu
from strop.tuning.campaign import Campaign
from strop.tuning.settings import Settings
from strop.tuning.subject import Subject

_CHECK_SHARE = 0.35  # of a time budget, the most that whole-model checks may take
_TIMING_SHARE = 0.06  # of a time budget, for timing whole models
_LAYOUT_SHARE = 0.3  # of the search's budget
_TRIALS_FOR_LAYOUTS = 12  # a variant: the least budget with which other layouts are tried
_PROBE_SECONDS = 8


class TimePlan:
    """Its moments are on the monotonic clock. `in_memory` says that the models need not be read again."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.start = time.monotonic()
        self.end = self.start + settings.seconds
        self.checks: dict[Subject, float] = {}  # the seconds that are set aside for each
        self.why_unchecked: dict[Subject, str] = {}
        self.compiled: set[Variant] = set()  # by a GPU's driver, in this run

    @property
    def reserved(self) -> float:
        """The seconds of the checks that are still to come."""
        return sum(self.checks.values())

    @property
    def search_deadline(self) -> float:
        return self.end - self.reserved

    def can_profile(self, subject: Subject, gpu: Gpu | None) -> bool:
        """A GPU has to compile the whole model first, and one in software may take a minute to run it."""
        seconds = self.settings.seconds
        return (
            not gpu or seconds == math.inf or (not gpu.is_cpu and subject.compile_seconds() <= _CHECK_SHARE * seconds)
        )

    def reserve_checks(
        self,
        subjects: Sequence[Subject],
        selected: Collection[Variant],
        campaigns: Mapping[Variant, Campaign],
        in_memory: bool,
    ) -> None:
        """Set seconds aside, afresh, for each model that the budget lets be checked."""
        self.checks, allowance = {}, _CHECK_SHARE * min(self.settings.seconds, 2 * (self.end - time.monotonic()))
        share = _TIMING_SHARE * self.settings.seconds / len(subjects)
        if self.settings.trials < math.inf:
            share = min(share, 0.01 * self.settings.trials / len(subjects))
        for subject in subjects:
            needs = subject.check_seconds(share, in_memory, campaigns)
            least, most = (seconds + subject.compile_seconds(self.compiled) for seconds in needs)
            is_touched = self.settings.inputs is not None or any(
                variant in selected for variant in (*subject.before, *subject.joint_catalog.entries)
            )
            if subject.member.model is None:
                self.why_unchecked[subject] = "it holds only tasks"
            elif not is_touched:
                self.why_unchecked[subject] = "none of its tasks was selected"
            elif least > allowance:
                more = math.ceil((least - allowance) / _CHECK_SHARE)
                self.why_unchecked[subject] = f"that needs about {more} s more of --time"
            else:
                self.checks[subject] = min(most, allowance)
                allowance -= self.checks[subject]

    def layout_shares(self, promising: Collection[Subject], variants: int, in_memory: bool) -> dict[Subject, float]:
        """The seconds for the other layouts of each model that will be checked, as far as the budget reaches."""
        allowance, shares = _LAYOUT_SHARE * (self.search_deadline - time.monotonic()), dict[Subject, float]()
        for subject in filter(promising.__contains__, self.checks):
            least = subject.layout_seconds(in_memory=in_memory)
            if least <= allowance and self.settings.trials >= _TRIALS_FOR_LAYOUTS * variants:
                shares[subject] = min(allowance, 3 * least + _PROBE_SECONDS)
                allowance -= shares[subject]
        return shares
