"""One schedule of one variant, as object code."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite

from strop.codegen.machine import object_code
from strop.codegen.render import render
from strop.graph.task import Variant
from strop.ir.loops import Packing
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


def build(variant: Variant, schedule: Schedule, target: Target) -> BuiltKernel:
    kernel = schedule.lower(variant, target)
    module = render(kernel, target)
    stages = tuple(zip(module.symbols, (stage.items for stage in kernel.stages)))
    code = object_code(module.text, target)
    return BuiltKernel(
        module.digest, code, stages, kernel.packings, kernel.shared_bytes, kernel.private_bytes
    )


def code_digest(variant: Variant, schedule: Schedule, target: Target) -> str:
    """The digest that `build` would give, at a fraction of its cost."""
    return render(schedule.lower(variant, target), target).digest


@cache
def generator_digest() -> str:
    """Changes whenever generated code might. While it is the same, a stored code digest needs no check."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    root = Path(__file__).parent.parent
    for package in ("targets", "ir", "ops", "graph", "schedules", "codegen"):
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
