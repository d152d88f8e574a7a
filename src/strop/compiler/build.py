"""One schedule of one variant, as object code."""

import hashlib
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType
from uuid import uuid4

import llvmlite

from strop.codegen.cpu.machine import object_code
from strop.codegen.gpu.render import scratch_bytes
from strop.codegen.render import render
from strop.codegen.cpu.cache import cached_code
from strop.errors import UnsupportedError
from strop.graph.task import Variant
from strop.ir.loops import LoopKernel, Packing
from strop.targets import Target
from strop.templates import Schedule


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
        # Object code does not show a change to a user's packing function.
        foreign = [p.function for p in kernel.packings.values() if not p.function.__module__.startswith("strop.")]
        if foreign:
            self.digest += "+" + hashlib.sha256(repr(list(map(_fingerprint, foreign))).encode()).hexdigest()[:12]

    def build(self, cached: bool = False) -> BuiltKernel:
        """Only a model's own kernels are `cached`: a tuner's candidates would crowd them out."""
        kernel, make = self.kernel, partial(object_code, self.module.text, self.target)
        stages = tuple(zip(self.module.symbols, (stage.items for stage in kernel.stages)))
        if self.target.gpu:  # its driver compiles the text
            return BuiltKernel(
                self.digest, self.module.text.encode(), stages, kernel.packings, scratch_bytes(kernel), 0
            )
        code = cached_code(self.digest, self.target, make) if cached else make()
        return BuiltKernel(self.digest, code, stages, kernel.packings, kernel.shared_bytes, kernel.private_bytes)


def _fingerprint(function: object) -> object:
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        return function if isinstance(function, int | float | str | tuple) else type(function).__name__
    return code.co_code, code.co_names, list(map(_fingerprint, code.co_consts))


def build(variant: Variant, schedule: Schedule, target: Target, cached: bool = False) -> BuiltKernel:
    return Rendered(schedule.lower(variant, target), target).build(cached)


@lru_cache(maxsize=4096)
def fits(variant: Variant, schedule: Schedule, target: Target) -> bool:
    """Whether it is within the limits of the device. A CPU has none."""
    return not target.gpu or bool(code_digest(variant, schedule, target))


def code_digest(variant: Variant, schedule: Schedule, target: Target) -> str:
    try:
        return Rendered(schedule.lower(variant, target), target).digest
    except UnsupportedError:
        return ""
    except Exception:
        if schedule.is_built_in():
            raise
        return ""  # a user's template has been edited, and no longer takes these knobs


def generator_of(schedule: Schedule) -> str:
    """A user's template may be edited at any time, so its code is trusted only as long as its class stays loaded."""
    return generator_digest() if schedule.is_built_in() else _loading_of(type(schedule))


@cache
def _loading_of(template: type) -> str:
    return uuid4().hex[:16]


@cache
def generator_digest() -> str:
    """Changes whenever generated code might. While it is the same, a stored code digest needs no check."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    root = Path(__file__).parent.parent
    for package in ("targets", "ir", "ops", "graph", "templates", "codegen"):
        for path in sorted(path for kind in ("py", "wgsl") for path in (root / package).rglob(f"*.{kind}")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
