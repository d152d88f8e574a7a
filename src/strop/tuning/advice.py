"""What to tell the user about a run that was slow, or that did not do all that was asked."""

import warnings
from collections.abc import Collection, Iterable, Mapping

from strop.templates.template import Override, knob_text
from strop.tuning.variant_search import VariantSearch

_CROWDED = "Another run of Strop shared this machine, and much of the time went to waiting. One at a time is quicker."
_NO_TRIAL = (
    "The time ran out before any trial ended, so this run tuned nothing. "
    "Give a longer --time: it includes the time to read the models."
)
_CROWDED_SHARE = 0.5  # of the time worked
_SLOW_TRIAL = 0.3  # seconds
# Short of both, the mean time of a trial is mostly the start of the workers.
_TELLING_TRIALS = 30
_TELLING_SECONDS = 30
_REMEDIES = {
    "search": "choosing them. Try --no-transfer, or `strop db prune`",
    "verify": "checking large outputs. Narrow the search with --top, or tune a smaller input first, which transfers",
    "measure": "timing them. Lower --repeat, --number and --min-repeat-ms, or narrow the search with --top",
}


def warn_of_untried_values(overrides: Iterable[Override], searches: Collection[VariantSearch]) -> None:
    """Name each knob value from `Knobs` that has had no trial on any task, and say why."""
    named = [schedule for search in searches for schedule in search.space.named]
    tried = [s for search in searches for s in search.space.named if s not in search.untried_named]
    for override in overrides:
        offered = {s.knobs[override.knob] for s in named if s.template == override.template}
        reached = {s.knobs[override.knob] for s in tried if s.template == override.template}
        if missed := [value for value in override.values if value not in reached]:
            values = f"{override.template} {override.knob}={', '.join(map(knob_text, missed))}"
            reason = "the budget ended first. Give more"
            if offered.isdisjoint(missed):
                reason = "no selected task can use it. `strop explain` lists a kernel's templates"
            warnings.warn(f"{values} was not tried, because {reason}.", stacklevel=1)


def about_waiting(waited: float, worked: float) -> str:
    return _CROWDED if waited > _CROWDED_SHARE * worked else ""


def about_trials(spent: Mapping[str, float], trials: int, ran_out: bool, build_remedy: str) -> str:
    """`spent` holds the search's seconds, by activity."""
    if ran_out and not trials:
        return _NO_TRIAL
    seconds = sum(spent.values())
    is_telling = trials >= _TELLING_TRIALS or seconds >= _TELLING_SECONDS
    if not trials or not is_telling or seconds / trials < _SLOW_TRIAL:
        return ""
    remedies = _REMEDIES | {"build": build_remedy}
    return f"Trials took {seconds / trials:.2g} s each, mostly in {remedies[max(spent, key=spent.__getitem__)]}."
