"""How `device=` and `records_of=` change a caller's options."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from strop.compiler.options import Options
from strop.compiler.records_of import for_recorded_device
from strop.errors import InputError
from strop.system.files import PathLike
from strop.targets.facts import Facts

if TYPE_CHECKING:
    from strop.measure.process import Worker

Devices: TypeAlias = str | Sequence[str] | None


@dataclass(frozen=True)
class RunPlace:
    """Where a model runs: on a worker's device, or with none in this process."""

    options: Options
    worker: "Worker | None" = None
    facts: Facts | None = None


def specs_of(device: Devices) -> list[str]:
    if device is None:  # the usual case, which then does not wait for the import
        return []
    from strop.measure.labs.devices import as_specs

    return as_specs(device)


@contextmanager
def place_of(options: Options, device: Devices, target: str | None, threads: int | None) -> Iterator[RunPlace]:
    """Connect to the device, if any; of several, the first is used. `target` and `threads` are the caller's own."""
    specs = specs_of(device)
    if not specs:
        yield RunPlace(options)
        return
    from strop.measure.labs.devices import connect

    with connect(specs, target, threads) as connected:
        yield RunPlace(options.on(connected.target, connected.device), connected.workers[0], connected.facts[0])


def building_for(
    options: Options,
    device: Devices,
    records_of: str | None,
    target: str | None,
    threads: int | None,
    db: PathLike | None,
) -> Options:
    """Return the options for the device that is given, named, or implied by the target. No connection stays open."""
    if not specs_of(device):
        return for_recorded_device(options, db, records_of, target, threads)
    if records_of is not None:
        raise InputError("--device and --records-of each name a device. Give one of them.")
    with place_of(options, device, target, threads) as place:
        return place.options
