"""From `--device` to workers whose functions run native code on that device."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import ParamSpec, TypeVar

from strop.codegen.back_ends import back_end_named
from strop.errors import InputError, StropError
from strop.measure.machine_lock import MachineLock
from strop.measure.machines.agent.address import DeviceAddress, parse_address
from strop.measure.machines.agent.machine import attach, meet
from strop.measure.process import CallFailed, DeviceLost, Worker, or_error
from strop.system.signals import map_on
from strop.targets import Device, Target, can_run, default_threads, host_device, resolve_target
from strop.targets.facts import Facts
from strop.targets.host import checked_threads, host_facts
from strop.targets.names import parse_target
from strop.targets.target import target_named

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Connected:
    """Identical devices. `options.on(target, device)` gives the options for them.

    A worker runs `kernels.consult_oracle`, `verify` and `time_kernels`, `models.*` and `peaks.measure_peaks` on its
    device. Its `call` reconnects and repeats by itself; it raises `Interrupted` if the connection is cut every time,
    and `DeviceLost` if the device stays away. Time spent on transfers does not count against a call's time-out.
    """

    target: Target
    device: Device
    workers: list[Worker]
    facts: list[Facts]  # of each worker


def as_specs(device: str | Sequence[str] | None) -> list[str]:
    """From a caller's `device=`."""
    specs = [] if device is None else list(device) if isinstance(device, list | tuple) else [device]
    if not all(isinstance(spec, str) for spec in specs):
        raise InputError(f"{device!r} is not a device. Write it like 'ssh://user@host', or give a list of such.")
    return list(map(str, specs))


def require_runnable(target: Target) -> None:
    if not can_run(target):
        raise InputError(f"this machine cannot run code for {target.name} on {target.system}. Leave out --target.")


@contextmanager
def connect(specs: Sequence[str], target: str | None, threads: int | None) -> Iterator[Connected]:
    """Start a worker for each device; with none, one for this machine. `target` and `threads` are the user's."""
    if not specs:
        resolved = resolve_target(target)
        require_runnable(resolved)
        device = host_device(resolved, checked_threads(threads, default_threads()))
        with closing(Worker()) as worker:
            yield Connected(resolved, device, [worker], [host_facts()])
        return
    if not back_end_named(target).makes_object_code:
        raise InputError(
            "--device reaches only processors. For another machine's GPU, run Strop there, "
            "or start a Dask worker there and tune with --cluster."
        )
    addresses = list(map(parse_address, specs))
    name, _ = parse_target(target or "")
    architecture = None if name == "native" else target_named(name).architecture
    checked_threads(threads, 1)  # before any login
    for position, address in enumerate(addresses):
        if address.is_ssh and any(address.command == earlier.command for earlier in addresses[:position]):
            raise InputError(f"{address.spec} is given twice, and would spoil its own timings. Give it once.")
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(spec))) for spec in specs]
        facts = _meet_all(architecture, workers, addresses)
        targets = [machine.target(target) for machine in facts]
        devices = [
            Device(machine.name, its_target.name, checked_threads(threads, machine.cores))
            for machine, its_target in zip(facts, targets)
        ]
        _require_identical(specs, devices)
        shared = min(targets, key=lambda own: len(own.extensions))  # a virtual machine may hide some
        yield Connected(shared, devices[0], workers, facts)


def _require_identical(specs: Sequence[str], devices: Sequence[Device]) -> None:
    first = devices[0]
    for spec, other in zip(specs, devices):
        if other != first:
            only_threads_differ = (other.processor, other.target) == (first.processor, first.target)
            remedy = "Give --threads" if only_threads_differ else "Use each in a command of its own"
            raise InputError(
                f"only identical devices can share work, but {specs[0]} is {first}, and {spec} is {other}. {remedy}."
            )


def _meet_all(architecture: str | None, workers: Sequence[Worker], addresses: Sequence[DeviceAddress]) -> list[Facts]:
    """Log in to all devices at once. If one fails, the others are not waited for."""
    with ThreadPoolExecutor(len(workers)) as logins:
        try:
            return map_on(logins, lambda pair: _meet(architecture, *pair), zip(workers, addresses))
        except BaseException:
            for worker in workers:
                worker.interrupt()
            raise


def _meet(architecture: str | None, worker: Worker, address: DeviceAddress) -> Facts:
    try:
        facts = worker.call(math.inf, meet, address, architecture)
    except CallFailed as failure:
        raise DeviceLost(f"cannot use {address.spec}: {failure}. Try again, or run strop doctor.") from None
    worker.attachment = partial(attach, address, facts)
    return facts


def on_device(worker: Worker | None, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For work whose failure ends the command. With no worker, it is done in this process.

    On this machine, it has the machine to itself.
    """
    try:
        with nullcontext() if worker and worker.attachment else MachineLock().alone():
            if worker is None:
                return function(*args, **kwargs)
            result = worker.call(math.inf, or_error, StropError, partial(function, *args, **kwargs))
    except CallFailed as failure:
        assert worker
        raise StropError(f"the run on {worker.name} failed: {failure}. Check it with strop doctor --device.") from None
    if isinstance(result, StropError):
        raise result
    return result
