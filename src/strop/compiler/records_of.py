"""Whose records a cross-compile uses."""

from strop.codegen.back_ends import back_end_of
from strop.compiler.options import Options
from strop.errors import InputError
from strop.records.exchange import open_records
from strop.system.files import PathLike
from strop.targets import Device, can_run, resolve_target
from strop.targets.facts import caches_of, is_emulated, with_caches, without_extensions
from strop.targets.names import parse_target
from strop.targets.target import FULL_NAMES


def for_recorded_device(
    options: Options, db: PathLike | None, name: str | None, target: str | None, threads: int | None
) -> Options:
    """For the device in the records whose description holds `name`; or with only a target, for that target's device.

    `target` and `threads` are as the caller gave them. For a target that this machine runs, other devices' records
    are used only by name, and so are an emulator's always.
    """
    has_target = not back_end_of(options.target).can_cross_compile or parse_target(target or "")[0] != "native"
    if name is None and can_run(options.target):
        return options
    known = _recorded_devices(db)
    fitting = [x for x in known if threads in (None, x.threads)]
    if has_target:
        fitting = [x for x in fitting if without_extensions(x).target == options.target.name]
    if name is not None:
        fitting = _named(fitting, name, known)
    else:
        fitting = [x for x in fitting if not is_emulated(x)]
        if not fitting:
            return options
    devices = sorted(set(map(without_extensions, fitting)), key=str)
    if len(devices) > 1:
        raise InputError(
            f"the records have several such devices. Name one, by any part, with --records-of:{_listed(devices)}"
        )
    (device,) = devices
    chosen = options.target
    if not has_target:  # then its integer kernels get the best extensions with which it has been tuned
        names = {x.target for x in fitting}
        best = next((name for name in FULL_NAMES if name in names), device.target)
        chosen = resolve_target(f"{best}-linux" if caches_of(device) else best)
    return options.on(with_caches(chosen, caches_of(device), device.processor), device)


def recorded_targets(db: PathLike | None, name: str) -> set[str]:
    """Return the targets, without extensions, of the devices in the records whose descriptions hold `name`."""
    known = _recorded_devices(db)
    return {without_extensions(device).target for device in _named(known, name, known)}


def _recorded_devices(db: PathLike | None) -> list[Device]:
    with open_records(db) as store:
        return sorted({device for _, _, device, _ in store.series()}, key=str)


def _named(devices: list[Device], name: str, known: list[Device]) -> list[Device]:
    exact = [x for x in devices if str(x).casefold() == str(name).casefold()]
    if named := exact or [x for x in devices if str(name).casefold() in str(x).casefold()]:
        return named
    raise InputError(
        f"the records have no device like {name!r} with these options."
        + (f" Give a part of one of these:{_listed(known)}" if known else " Tune with --device first.")
    )


def _listed(devices: list[Device]) -> str:
    return "".join(f"\n  {device}" for device in devices)
