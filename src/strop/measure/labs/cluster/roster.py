"""Which of a cluster's workers build, and which are the devices of a run, as they come and go."""

import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from distributed import Client

from strop.errors import StropError
from strop.measure.labs.cluster import tasks
from strop.measure.labs.cluster.tasks import BUILD, DEVICE, Role
from strop.targets import Device, Target

_FRESH_SECONDS = 0.5
_FIRST_WAIT_SECONDS = 10
_GATHERING_SECONDS = 1  # for devices that were started together with the first to arrive


@dataclass(frozen=True)
class _Member:
    name: str
    slots: dict[Role, int]  # tasks that it takes at once
    best_target: str = ""
    offer: tuple[Target, Device] | None = None

    @property
    def kind(self) -> tuple[Device, str, str] | None:
        return self.offer and (self.offer[1], self.offer[0].system, self.offer[0].full_name)


class Roster:
    """It waits for a builder and a device, and from then on admits only devices of the commonest kind."""

    def __init__(self, client: Client, target: str | None, threads: int | None, notify: Callable[[str], None]) -> None:
        self._client = client
        self._wanted = (target, threads)
        self._notify = notify
        self._members: dict[str, _Member] = {}  # by address
        self._refusals: dict[str, str] = {}
        self._chosen: _Member | None = None
        self._lock = threading.Lock()
        self._read_at = 0.0
        self._await_both_roles()
        self.target, self.device = self._choose()

    def offering(self, role: Role) -> dict[str, int]:
        """Slots by address, as last seen."""
        return {address: member.slots[role] for address, member in self._members.items() if member.slots.get(role)}

    def refresh(self) -> None:
        with self._lock:
            if time.monotonic() - self._read_at < _FRESH_SECONDS:
                return
            present = self._client.scheduler_info(n_workers=-1)["workers"]
            members = {address: member for address, member in self._members.items() if address in present}
            new = [address for address, info in present.items() if address not in members and _slots(info)]
            answers = self._client.run(tasks.describe, *self._wanted, workers=new, on_error="return") if new else {}
            for address, answer in answers.items():
                if not isinstance(answer, OSError):  # or it is leaving, or will be asked again
                    members[address] = self._admitted(self._vetted(address, present[address], answer))
            if self._chosen:
                for address in self._members.keys() - members.keys():
                    self._notify(f"the worker {self._members[address].name} has left.")
            self._members = members
            self._read_at = time.monotonic()

    def shortage(self, role: Role) -> str:
        """What to tell the user when no worker has a role."""
        what = "builds" if role == BUILD else f"is a device like {self.device}" if self._chosen else "is a device"
        command = f'dask worker {self._client.scheduler.address} --resources "{role}=1"'
        refusals = "".join(f"\n{refusal}" for refusal in self._refusals.values())
        return f"no worker of the cluster {what}. Start one with: {command}{refusals}"

    def _await_both_roles(self) -> None:
        until = time.monotonic() + _FIRST_WAIT_SECONDS
        has_waited = False
        self.refresh()
        while missing := [role for role in (DEVICE, BUILD) if not self.offering(role)]:
            if time.monotonic() > until:
                raise StropError(self.shortage(missing[0]))
            time.sleep(_FRESH_SECONDS)
            self.refresh()
            has_waited = True
        if has_waited:
            time.sleep(_GATHERING_SECONDS)
            self.refresh()

    def _choose(self) -> tuple[Target, Device]:
        """Devices for which the target is their best come before those that merely run it."""
        devices = [self._members[address] for address in self.offering(DEVICE)]
        if not devices:
            raise StropError(self.shortage(DEVICE))
        counts = Counter(member.kind for member in devices)

        def merit(member: _Member) -> tuple[bool, int, str]:
            assert member.offer
            return member.best_target == member.offer[0].name, counts[member.kind], str(member.kind)

        self._chosen = max(devices, key=merit)
        self._members = {address: self._admitted(member) for address, member in self._members.items()}
        assert self._chosen.offer
        return self._chosen.offer

    def _vetted(self, address: str, info: Any, answer: Any) -> _Member:
        name = address if info["name"] == address else f"{info['name']} ({address})"
        slots = _slots(info)
        if isinstance(answer, BaseException) or answer[0] != tasks.version():
            fault = f"cannot run Strop ({answer})" if isinstance(answer, BaseException) else f"has {answer[0]}"
            self._refuse(name, f"is refused: it {fault}. Install {tasks.version()} there, as here.")
            return _Member(name, {})
        best_target, offer = pickle.loads(answer[1])
        if not offer and slots.pop(DEVICE, 0):
            self._refuse(name, f"is left out as a device: it is {best_target}, and cannot run {self._wanted[0]}.")
        return _Member(name, slots, best_target, offer)

    def _admitted(self, member: _Member) -> _Member:
        if self._chosen and member.kind != self._chosen.kind and member.slots.pop(DEVICE, 0):
            assert member.offer and self._chosen.offer
            own, chosen = (f"{device} on {target.system}" for target, device in (member.offer, self._chosen.offer))
            if own == chosen:  # a virtual machine may hide extensions
                own, chosen = member.offer[0].full_name, self._chosen.offer[0].full_name
            remedy = "Choose with --target or --threads"
            self._refuse(member.name, f"is left out as a device: it is {own}, not {chosen}. {remedy}.")
        return member

    def _refuse(self, name: str, why: str) -> None:
        self._refusals[name] = f"the worker {name} {why}"
        self._notify(self._refusals[name])

    def has_any(self, addresses: Collection[str]) -> bool:
        self.refresh()
        return any(address in self._members for address in addresses)


def _slots(info: Any) -> dict[Role, int]:
    offered = {role: min(int(info["resources"].get(role, 0)), info["nthreads"]) for role in (BUILD, DEVICE)}
    return {role: 1 if role == DEVICE else count for role, count in offered.items() if count > 0}
