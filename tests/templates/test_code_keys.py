"""Of the schedules that share a key, only one is built."""

from dataclasses import dataclass
from typing import ClassVar

import pytest

from strop.extend import Space, Template, Workload, knob
from strop.graph.standard import make_task, standard_variant
from strop.ir.tensor import TensorType
from strop.targets import TARGETS
from strop.templates.auto import Auto

VARIANT = standard_variant(make_task("matmul", [TensorType((8, 16)), TensorType((16, 24))], {}))
WORKLOAD = Workload(VARIANT, TARGETS["avx2"])


@dataclass(frozen=True)
class Sized(Template):
    template: ClassVar[str] = "sized"

    size: int = knob([1, 2, 4, 8], "rows")

    @classmethod
    def applies(cls, variant):
        return True

    def emit(self, k, io):
        raise NotImplementedError


@pytest.mark.parametrize("method", ["code_key", "essence"])
def test_a_template_may_override_either_name(method):
    capped = type("Capped", (Sized,), {method: lambda self, workload: min(self.size, 2)})
    kept = Space(WORKLOAD).distinct(map(capped, [1, 2, 4, 8]))
    assert [schedule.size for schedule in kept] == [1, 2]


def test_the_older_name_gives_a_built_in_key():
    schedule = Auto(*(values[0] for values in Auto.choices(WORKLOAD).values()))
    assert schedule.essence(WORKLOAD) == schedule.code_key(WORKLOAD) != schedule
