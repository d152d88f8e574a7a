"""One schedule of one variant, as object code."""

import hashlib
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import llvmlite

from strop.codegen.machine import object_code
from strop.codegen.render import render
from strop.compiler.cache import cached_code
from strop.graph.task import Variant
from strop.ir.loops import LoopKernel, Packing
from strop.schedules import Schedule
from strop.targets import Target


@dataclass(frozen=True)
class BuiltKernel:
    digest: str
    code: bytes
    stages: tuple[tuple[str, int], ...]  # each function's symbol, and its number of work items
    packings: dict[int, Packing]
    shared_bytes: int
    private_bytes: int


class Rendered:
    """A kernel as LLVM IR, which gives its hash at a fraction of the cost of building it."""

    def __init__(self, kernel: LoopKernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.module = render(kernel, target)
        self.digest = self.module.digest

    def build(self, cached: bool = False) -> BuiltKernel:
        """Only a model's own kernels are `cached`: a tuner's candidates would crowd them out."""
        kernel, make = self.kernel, partial(object_code, self.module.text, self.target)
        code = cached_code(self.digest, self.target, make) if cached else make()
        stages = tuple(zip(self.module.symbols, (stage.items for stage in kernel.stages)))
        return BuiltKernel(self.digest, code, stages, kernel.packings, kernel.shared_bytes, kernel.private_bytes)


def build(variant: Variant, schedule: Schedule, target: Target, cached: bool = False) -> BuiltKernel:
    return Rendered(schedule.lower(variant, target), target).build(cached)


def code_digest(variant: Variant, schedule: Schedule, target: Target) -> str:
    return Rendered(schedule.lower(variant, target), target).digest


@cache
def generator_digest() -> str:
    """Changes whenever generated code might. While it is the same, a stored code digest needs no check."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    root = Path(__file__).parent.parent
    for package in ("targets", "ir", "ops", "graph", "schedules", "codegen"):
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
