"""A lab that builds on this machine, and measures on devices that it reaches over SSH or through a command."""

from collections.abc import Sequence
from dataclasses import replace

from strop.compiler.build import BuiltKernel, build_through_cache
from strop.compiler.limits import Peaks
from strop.measure import trial
from strop.measure.labs.lab import KernelKey
from strop.measure.labs.pipelined import PipelinedLab
from strop.measure.labs.workers import Workers
from strop.measure.process import DeviceLost, Interrupted, Worker
from strop.measure.trial import BUILD_SECONDS, Activity, Round
from strop.targets import Target, default_threads

_BUILDERS_A_DEVICE = 4
_MOST_CUTS = 3  # rounds in a row, after which a connection counts as lost


def builders_for(devices: int) -> list[Worker]:
    return [Worker() for _ in range(min(default_threads(), _BUILDERS_A_DEVICE * devices))]


class RemoteLab(PipelinedLab):
    def __init__(self, target: Target, builders: Sequence[Worker], devices: Sequence[Worker]) -> None:
        """It closes the builders. The devices' workers are left to whoever connected them."""
        super().__init__(target)
        self._builders = Workers(builders)
        self._devices = Workers(devices)
        self._cuts = dict.fromkeys(devices, 0)

    def parallelism(self, activity: Activity) -> int:
        workers = self._builders if activity == "build" else self._devices
        return max(len(workers.all), 1)

    def device(self) -> Worker:
        return self._devices.first()

    def peaks(self, threads: int, with_integers: bool = False) -> Peaks:
        while True:
            device = self.device()
            try:
                return super().peaks(threads, with_integers)
            except DeviceLost as loss:
                self._leave_out(device, str(loss))

    def release_memory(self) -> None:
        self._devices.release_memory()

    def close(self) -> None:
        self.lock.deadline = 0  # for threads that are waiting
        self._builders.interrupt()
        self._devices.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for builder in self._builders.all:
            builder.close()

    def _build_one(self, key: KernelKey) -> BuiltKernel:
        with self._builders.borrowed() as builder, self.lock.shared():
            return builder.call(BUILD_SECONDS, build_through_cache, *key, self.target)

    def _build_round(self, round: Round) -> None:
        with self._builders.borrowed() as builder, self.lock.shared(round.deadline):
            builder.renew_if_worn()
            trial.build_round(builder, round)

    def _measure_round(self, round: Round) -> None:
        built = round.outcomes
        while True:
            # Each attempt starts afresh, so that no time from one device is compared with those from the next.
            round.outcomes = [replace(outcome, spent=dict(outcome.spent)) for outcome in built]
            with self._devices.borrowed() as device:
                try:
                    trial.measure_round(device, round)
                except DeviceLost as loss:
                    self._leave_out(device, str(loss))
                except Interrupted as cut:
                    self._cuts[device] += 1
                    if self._cuts[device] >= _MOST_CUTS:
                        self._leave_out(device, f"The connection to {device.name} keeps being cut: {cut}")
                else:
                    self._cuts[device] = 0
                    return

    def _leave_out(self, device: Worker, reason: str) -> None:
        self._devices.remove(device, reason)
        if self._devices.all:
            self._notices.put(f"{device.name} is left out, and the other devices take its work. {reason}")
