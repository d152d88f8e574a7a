"""Whose records a cross-compile uses."""

from strop.codegen.back_ends import back_end_of
from strop.compiler.prepare import Options
from strop.errors import InputError
from strop.records.exchange import open_records
from strop.system.files import PathLike
from strop.targets import Device, can_run, resolve_target
from strop.targets.facts import caches_of, is_emulated, with_caches
from strop.targets.names import parse_target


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
    with open_records(db) as store:
        known = sorted({device for _, _, device, _ in store.series()}, key=str)
    fitting = [x for x in known if (not has_target or x.target == options.target.name) and threads in (None, x.threads)]
    if name is not None:
        exact = [x for x in fitting if str(x).casefold() == str(name).casefold()]
        if not (fitting := exact or [x for x in fitting if str(name).casefold() in str(x).casefold()]):
            raise InputError(
                f"the records have no device like {name!r} with these options."
                + (f" Give a part of one of these:{_listed(known)}" if known else " Tune with --device first.")
            )
    else:
        fitting = [x for x in fitting if not is_emulated(x)]
        if not fitting:
            return options
    if len(fitting) > 1:
        raise InputError(
            f"the records have several such devices. Name one, by any part, with --records-of:{_listed(fitting)}"
        )
    (device,) = fitting
    chosen = options.target if has_target else resolve_target(device.target + "-linux" * bool(caches_of(device)))
    return options.on(with_caches(chosen, caches_of(device)), device)


def _listed(devices: list[Device]) -> str:
    return "".join(f"\n  {device}" for device in devices)
