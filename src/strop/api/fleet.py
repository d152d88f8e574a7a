"""How lists of targets, devices and recorded devices become the options of each program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from strop.api.devices import Devices, building_for, place_of, specs_of
from strop.codegen.back_ends import back_end_named
from strop.compiler.options import Options
from strop.compiler.records_of import recorded_targets
from strop.errors import InputError
from strop.system.files import PathLike
from strop.targets import resolve_target
from strop.targets.facts import Facts
from strop.targets.lists import Targets, name_here, preference, split_targets

RecordsOf: TypeAlias = str | Sequence[str] | None


def first_target(targets: Targets) -> str | None:
    return next(iter(split_targets(targets)), None)


def building_for_each(
    options: Options, device: Devices, records_of: RecordsOf, targets: Targets, threads: int | None, db: PathLike | None
) -> list[Options]:
    """Return the options of each program, as `building_for` does for one. `options` are for the `first_target`.

    Each target is built for the device that suits it, if any is given. With no targets, each device brings its own.
    """
    names = split_targets(targets)
    specs = specs_of(device)
    texts = _as_list(records_of)
    if specs and texts:
        raise InputError("--device and --records-of each name a device. Give one of them.")
    given = list(map(str, specs or texts))

    def built(name: str | None, places: Sequence[str]) -> Options:
        own = replace(options, target=resolve_target(name))
        if specs:
            return building_for(own, places, None, name, threads, db)
        return building_for(own, None, places[0] if places else None, name, threads, db)

    if not names:
        return _one_for_each_target([built(None, [place]) for place in given] or [built(None, [])])
    if len(names) == 1 and len(texts) <= 1:
        return [built(names[0], given)]
    places = _devices_for(names, specs, options) if specs else _records_for(names, given, db)
    for place in given:
        if place not in places.values():
            raise InputError(
                f"{place!r} is the device of none of the targets {', '.join(names)}. "
                "Add its target, or leave it out. A target is built for only one device."
            )
    return _one_for_each_target([built(name, [places[name]] if name in places else []) for name in names])


def _as_list(records_of: RecordsOf) -> list[object]:
    if records_of is None:
        return []
    return list(records_of) if isinstance(records_of, list | tuple) else [records_of]


def _devices_for(names: Sequence[str], specs: Sequence[str], options: Options) -> Mapping[str, str]:
    """Give each target the least capable device that runs it, since better ones will pick a better target."""
    machines = {}
    for spec in specs:
        with place_of(options, spec, None, None) as place:
            assert place.facts
            machines[spec] = place.facts
    places = {}
    for name in names:
        able = [spec for spec in specs if _runs(machines[spec], name)]
        if able:
            places[name] = max(able, key=lambda spec: preference(machines[spec].target()))
    return places


def _runs(machine: Facts, name: str) -> bool:
    if not back_end_named(name).can_cross_compile:
        return False
    resolve_target(name)  # which refuses a name that is misspelt
    try:
        return machine.target(name).extensions <= machine.features
    except InputError:
        return False


def _records_for(names: Sequence[str], texts: Sequence[str], db: PathLike | None) -> Mapping[str, str]:
    """Give each target a recorded device that was tuned for it. Where several were, they are dealt out in order."""
    tuned = {text: recorded_targets(db, text) for text in texts}
    fitting = {name: [text for text in texts if resolve_target(name).name in tuned[text]] for name in names}
    places: dict[str, str] = {}
    for name in sorted(filter(fitting.get, fitting), key=lambda name: len(fitting[name])):  # the least choice first
        unused = [text for text in fitting[name] if text not in places.values()]
        places[name] = (unused or fitting[name])[0]
    return places


def _one_for_each_target(each: Sequence[Options]) -> list[Options]:
    by_name: dict[str, Options] = {}
    for options in each:
        name = name_here(options.target)
        first = by_name.setdefault(name, options)
        if first.device != options.device:
            raise InputError(
                f"a model has one program for each target, but both {first.device} and {options.device} ask for "
                f"{name}. Leave one out: it will run the other's code."
            )
    return list(by_name.values())
