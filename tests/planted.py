"""A template whose schedules misbehave on purpose. It is a module of its own so that workers can import it."""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.dtypes import FLOAT32
from strop.ir.expr import constant
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.register_tile import RegisterTile
from strop.templates.template import Template, knob

# What each fault is recorded as.
FAULTS = {
    "wrong_value": "wrong",
    "writes_nothing": "wrong",
    "overruns_scratch": "wrong",
    "reads_past_input": "crashed",
    "writes_past_output": "crashed",
    "writes_input": "crashed",
    "hangs": "timeout",
    "raises": "build_error",
}


@dataclass(frozen=True)
class Planted(Template):
    template: ClassVar[str] = "planted"

    fault: str = knob(list(FAULTS), "what goes wrong")

    @classmethod
    def applies(cls, variant):
        return DirectConv.applies(variant)

    def estimate(self, workload):
        return 1e6 if self.fault != "wrong_value" else 1.0  # which makes a wrong one the default

    def emit(self, k, io):
        if self.fault == "raises":
            raise ValueError("planted")
        if self.fault != "writes_nothing":
            DirectConv(RegisterTile(2, 1), 8, "check", 2, False).emit(k, io)
        x, y = io.inputs[0].start, io.output.start
        last = [size - 1 for size in io.output.shape]
        for _ in k.parallel(1):
            match self.fault:
                case "wrong_value":
                    k.store(io.output.at(*last), io.output.at(*last).load() + 0.01)
                case "overruns_scratch":
                    k.store(k.scratch("small", 16, "private") + 16, constant(0, FLOAT32))
                case "reads_past_input":
                    k.store(y, (io.inputs[0].at(*(size - 1 for size in io.inputs[0].shape)) + 1).load())
                case "writes_past_output":
                    k.store(io.output.at(*last) + 1, constant(0, FLOAT32))
                case "writes_input":
                    k.store(x, constant(0, FLOAT32))
                case "hangs":
                    for _ in k.loop(1 << 60):
                        k.store(y, y.load() * 0.5 + 1)


@dataclass(frozen=True)
class PlantedNarrow(Template):
    """The default of every narrow matrix product. In int16 it crashes, and in other precisions it is a little off."""

    template: ClassVar[str] = "planted_narrow"
    precisions: ClassVar[frozenset[str]] = TiledMatMul.precisions

    @classmethod
    def applies(cls, variant):
        return bool(variant.task.precision) and TiledMatMul.applies(variant)

    def estimate(self, workload):
        return 1.0

    def emit(self, k, io):
        TiledMatMul(RegisterTile(4, 2), 48, 2, False, 0).emit(k, io)
        first = io.output.start
        for _ in k.parallel(1):
            if io.variant.task.precision.name == "int16":
                k.store(first + (1 << 44), constant(0, FLOAT32))
            else:
                k.store(first, first.load() + 0.5)
