"""Which of a model's programs a machine runs. There is one for each target, and the best comes first."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from strop.codegen.back_ends import back_end_named, back_end_of, target_of
from strop.codegen.program import Manifest, Program
from strop.errors import InputError, Listing, StropError
from strop.targets import Target, resolve_target
from strop.targets.lists import Targets, name_here, split_targets
from strop.targets.names import parse_target


class _Candidate(NamedTuple):
    number: int  # of the program
    built_for: Target
    runs_on: Target


def names_of(manifests: Sequence[Manifest]) -> tuple[str, ...]:
    return tuple(name_here(target_of(manifest)) for manifest in manifests)


def best_here(
    manifests: Sequence[Manifest], read: Callable[[int], Program], wanted: Targets = None, name: str = "the model"
) -> Program:
    """Return the best program that this machine runs, ready to load. `read` gets a program by its number.

    wanted: the targets that a user allows; by default any.
    """
    names = split_targets(wanted)
    if len(manifests) == 1 and len(names) <= 1:  # then its back end says best what is wrong
        program = read(0)
        back_end = back_end_of(target_of(program.manifest))
        return back_end.place(program, back_end.target_here(names[0] if names else None))
    for own in names:
        if back_end_named(own).can_cross_compile:
            parse_target(own)  # a name that is misspelt is an error, and not a target that the model lacks

    refusals: dict[Target, StropError] = {}
    candidates = []
    allowed_names: Sequence[str | None] = [*names] or [None]
    for number, built_for in enumerate(map(target_of, manifests)):
        for allowed in allowed_names:
            try:
                candidates.append(_Candidate(number, built_for, back_end_of(built_for).target_here(allowed)))
            except StropError as error:
                refusals[built_for] = error
    # Software that stands in for a GPU is far slower than the processor's own code.
    for candidate in sorted(candidates, key=lambda x: back_end_of(x.runs_on).is_simulated):
        program = read(candidate.number)
        try:
            return back_end_of(candidate.built_for).place(program, candidate.runs_on)
        except InputError as error:
            refusals[candidate.built_for] = error
    raise _none_runs(name, manifests, names, refusals)


def _none_runs(
    name: str, manifests: Sequence[Manifest], wanted: Sequence[str], refusals: dict[Target, StropError]
) -> InputError:
    held = Listing(names_of(manifests), shown=12)
    if wanted:
        cause = f"It has none for {' or '.join(wanted)} that this machine runs."
        remedy = "Name no target, or compile the model again."
    else:
        cause = "This machine runs none of it."
        remedy = f"Compile the model again, with {resolve_target().name} among its targets."
    # Why a processor refuses is plain from the names. A GPU may only lack a driver.
    reasons = []
    if not wanted or not all(back_end_named(own).can_cross_compile for own in wanted):
        reasons = [f"\n  {target.name}: {error}" for target, error in refusals.items() if target.own_device]
    return InputError(f"{name} has code for {held}. {cause} {remedy}{''.join(reasons)}").quoting(held)


def programs_for(programs: Sequence[Program], targets: Sequence[Target], name: str) -> list[Program]:
    """Return the best program for each of these targets, or with none all. This machine need not run any."""
    manifests = [program.manifest for program in programs]
    built = list(map(target_of, manifests))
    numbers = set()
    for target in targets:
        fitting = [number for number, x in enumerate(built) if target.covers(x) and target.system == x.system]
        if not fitting:
            raise InputError(
                f"{name} is already compiled, for {', '.join(names_of(manifests))} and not for {name_here(target)}. "
                "Name a target that it has, or compile the ONNX model again."
            )
        numbers.add(fitting[0])
    return [program for number, program in enumerate(programs) if number in numbers or not targets]
