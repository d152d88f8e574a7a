"""From `--device` to stations: workers whose functions run native code on that device."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import ParamSpec, TypeVar

from strop.errors import InputError, StropError
from strop.measure.machine_lock import MachineLock
from strop.measure.machines.agent.address import DeviceAddress, parse_address
from strop.measure.machines.agent.machine import attach, meet
from strop.measure.process import CallFailed, DeviceLost, Worker
from strop.targets import TARGETS, Device, Target, can_run, default_threads, host_device, resolve_target
from strop.targets.facts import Facts
from strop.targets.host import checked_threads, host_facts
from strop.targets.host_gpus import names_gpu
from strop.targets.names import parse_target

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Connected:
    """Identical devices. `options.on(target, device)` gives the options for them.

    A station runs `kernels.consult_oracle`, `verify` and `time_kernels`, `models.*` and `peaks.measure_peaks` on its
    device. Its `call` reconnects and repeats by itself; it raises `Interrupted` if the connection is cut every time,
    and `DeviceLost` if the device stays away. Time spent on transfers does not count against a call's time-out.
    """

    target: Target
    device: Device
    stations: list[Worker]
    facts: list[Facts]  # of each station


def as_specs(device: str | Sequence[str] | None) -> list[str]:
    """From a caller's `device=`."""
    specs = [] if device is None else list(device) if isinstance(device, list | tuple) else [device]
    if not all(isinstance(spec, str) for spec in specs):
        raise InputError(f"{device!r} is not a device. Write it like 'ssh://user@host', or give a list of such.")
    return list(map(str, specs))


@contextmanager
def connect(specs: Sequence[str], target: str | None, threads: int | None) -> Iterator[Connected]:
    """A station for each spec; with none, one for this machine. `target` and `threads` are as the user gave them."""
    if not specs:
        resolved = resolve_target(target)
        if not can_run(resolved):
            raise InputError(
                f"this machine cannot run code for {resolved.name} on {resolved.system}. Leave out --target."
            )
        device = host_device(resolved, checked_threads(threads, default_threads()))
        with closing(Worker()) as station:
            yield Connected(resolved, device, [station], [host_facts()])
        return
    if names_gpu(target or ""):
        raise InputError(
            "--device reaches only processors. For another machine's GPU, run Strop there, "
            "or start a Dask worker there and tune with --cluster."
        )
    addresses, named = list(map(parse_address, specs)), TARGETS.get(parse_target(target or "")[0])
    checked_threads(threads, 1)
    if twice := [
        x.spec for at, x in enumerate(addresses) if x.is_ssh and x.command in [y.command for y in addresses[:at]]
    ]:
        raise InputError(f"{twice[0]} is given twice, and would spoil its own timings. Give it once.")
    with ExitStack() as stack:
        stations = [stack.enter_context(closing(Worker(spec))) for spec in specs]
        with ThreadPoolExecutor(len(stations)) as logins:
            try:
                facts = list(logins.map(partial(_meet, named.architecture if named else None), stations, addresses))
            except BaseException:
                for station in stations:
                    station.interrupt()
                raise
        targets = [each.target(target) for each in facts]
        devices = [Device(x.name, y.name, checked_threads(threads, x.cores)) for x, y in zip(facts, targets)]
        for spec, other in zip(specs, devices):
            if other != devices[0]:
                is_threads = (other.processor, other.target) == (devices[0].processor, devices[0].target)
                raise InputError(
                    f"only identical devices can share work, but {specs[0]} is {devices[0]}, and {spec} is {other}. "
                    + ("Give --threads." if is_threads else "Use each in a command of its own.")
                )
        yield Connected(targets[0], devices[0], stations, facts)


def _meet(architecture: str | None, station: Worker, address: DeviceAddress) -> Facts:
    try:
        facts = station.call(math.inf, meet, address, architecture)
    except CallFailed as failure:
        raise DeviceLost(f"cannot use {address.spec}: {failure}. Try again, or run strop doctor.") from None
    station.attachment = partial(attach, address, facts)
    return facts


def on_station(station: Worker | None, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For work whose failure ends the command. With no station, it is done in this process.

    On this machine, it has the machine to itself.
    """
    try:
        with nullcontext() if station and station.attachment else MachineLock().alone():
            if station is None:
                return function(*args, **kwargs)
            result = station.call(math.inf, _or_error, partial(function, *args, **kwargs))
    except CallFailed as failure:
        assert station
        raise StropError(f"the run on {station.name} failed: {failure}. Check it with strop doctor --device.") from None
    if isinstance(result, StropError):
        raise result
    return result


def _or_error(function: Callable[[], T]) -> T | StropError:
    try:
        return function()
    except StropError as error:
        return error
