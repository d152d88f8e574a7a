"""The stage of a run in which models try other layouts. `layouts` does the trying, for one model."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from strop.compiler.prepare import Options, Prepared
from strop.errors import DatabaseError, StropError
from strop.graph.catalog import Catalog, Entry, ModelTraits
from strop.graph.task import Variant
from strop.templates import Space
from strop.templates.auto import Auto
from strop.templates.space import needs_trial
from strop.tuning.campaign import Campaign
from strop.tuning.layouts import LayoutSearch, Prospects, Relaid
from strop.tuning.rehearsal import Rehearsal
from strop.tuning.subject import Subject

_FIRST_SHARE = 0.35  # of the search's budget, before other layouts are tried
_FIRST_TRIALS = 24  # a variant: enough for a layout to compete


def head_start(deadline: float, trials: float, variants: int) -> tuple[float, int]:
    """Until when, and for how many trials, today's layouts are tuned first, so that they compete at their best."""
    now = time.monotonic()
    return now + _FIRST_SHARE * (deadline - now), int(min(_FIRST_SHARE * trials, _FIRST_TRIALS * variants))


@dataclass(frozen=True)
class LayoutStage:
    options: Options
    campaigns: Mapping[Variant, Campaign]
    rehearse: Callable[[Subject], tuple[Prepared, Rehearsal]]
    try_out: Callable[[Sequence[Entry], float, int], None]  # tunes until a moment, with so many trials a variant

    def run(self, shares: Mapping[Subject, float], deadline: float) -> Iterator[tuple[Subject, Relaid]]:
        """The models for which other layouts won, each within its seconds."""
        for subject, seconds in shares.items():
            if time.monotonic() + seconds < deadline and (found := self._other_layouts(subject, seconds)):
                yield subject, found

    def _other_layouts(self, subject: Subject, seconds: float) -> Relaid | None:
        def probe(models: Sequence[Prepared], until: float) -> None:
            """Only automatic schedules need it. A template does well with what the same kernel has found so far."""
            entries = [entry for model in models for entry in Catalog.of(subject.member.name, model.graph)]
            new = [entry for entry in entries if entry.variant not in subject.before and needs_trial(entry.variant)]
            doubtful = [e for e in new if Auto in Space(self.options.workload(e.variant, ModelTraits())).choices]
            self.try_out(doubtful, until, _FIRST_TRIALS)

        deadline = time.monotonic() + seconds
        try:
            model, rehearsal = self.rehearse(subject)
            search = LayoutSearch(Prospects(model, self.options), rehearsal, self.campaigns)
            return search.run(subject.sound_plan(self.campaigns), probe, deadline)
        except DatabaseError:
            raise
        except StropError as error:
            warnings.warn(f"{subject.member.name} keeps its layouts: {error}", stacklevel=1)
            return None
