"""The file of recorded spaces, which `record_spaces.py` writes and `replay.py` reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from strop.codegen.cpu.back_end import CpuBackEnd
from strop.codegen.space import Space
from strop.compiler.limits import Peaks
from strop.graph.task import Json, Task, Variant
from strop.targets import TARGETS, Device, Target
from strop.templates import Schedule, Workload
from strop.templates.ranking import Choices
from strop.templates.template import knob_fields


class RecordedSpace(Struct):
    task: Json
    variant: Json
    cold: bool
    trial_cost_s: float
    choices: dict[str, dict[str, list[Any]]]  # by template and knob
    microseconds: list[float]  # in the order of the space

    @classmethod
    def of(cls, space: Space, seconds: Sequence[float], trial_cost_s: float) -> RecordedSpace:
        variant = space.workload.variant
        choices = {
            t.template: {name: list(values) for name, values in knobs.items()} for t, knobs in space.choices.items()
        }
        times = [round(time * 1e6, 1) for time in seconds]
        return cls(
            variant.task.to_json(), variant.to_json(), space.workload.cold, round(trial_cost_s, 4), choices, times
        )


class Recording(Struct):
    device: Device
    caches: tuple[int, int, int]  # the bytes of each level
    peaks: Peaks
    spaces: list[RecordedSpace]

    @property
    def target(self) -> Target:
        l1_bytes, l2_bytes, l3_bytes = self.caches
        return dataclasses.replace(TARGETS[self.device.target], l1_bytes=l1_bytes, l2_bytes=l2_bytes, l3_bytes=l3_bytes)

    def restored(self, recorded: RecordedSpace) -> tuple[Space, dict[Schedule, float]]:
        """The space, and each schedule's seconds."""
        variant = Variant.from_json(Task.from_json(recorded.task), recorded.variant)
        choices: Choices = {
            template: {
                field.name: [msgspec.convert(value, field.type) for value in knobs.get(field.name, [field.default])]
                for field in knob_fields(template)
            }
            for template in CpuBackEnd.templates
            if (knobs := recorded.choices.get(template.template))
        }
        space = Space(Workload(variant, self.target, self.device.threads, recorded.cold), choices=choices)
        return space, {schedule: time * 1e-6 for schedule, time in zip(space, recorded.microseconds, strict=True)}
