"""Build one schedule of one variant, and tell whether its code has changed since it was measured."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType
from uuid import uuid4

import llvmlite

from strop.codegen.back_ends import back_end_of
from strop.codegen.kernel import BuiltKernel, Module
from strop.errors import UnsupportedError
from strop.graph.task import Variant
from strop.ir.loops import LoopKernel
from strop.targets import Target
from strop.templates import Schedule

__all__ = [
    "BuiltKernel",
    "Rendered",
    "build",
    "build_through_cache",
    "build_together",
    "code_digest",
    "fits",
    "generator_digest",
    "generator_of",
    "rebuilt_within_limits",
]

_GENERATOR_PACKAGES = ("targets", "ir", "ops", "graph", "templates", "codegen")  # all that decide what code is made


class Rendered:
    """A kernel as text. That gives its digest at a fraction of the cost of building it."""

    def __init__(self, kernel: LoopKernel, target: Target) -> None:
        self.kernel = kernel
        self._back_end = back_end_of(target)
        self.module = self._back_end.render(kernel)
        self.digest = self.module.digest + _digest_of_users_packings(kernel) + _digest_of_threads(kernel)

    def build(self) -> BuiltKernel:
        """Build it alone. It is not cached, since a tuner's candidates would crowd out the kernels of models."""
        return replace(self._back_end.build(self.kernel, self.module), digest=self.digest)


def build_together(kernels: Iterable[Rendered], count: int, target: Target) -> list[BuiltKernel]:
    """Build the `count` kernels of a model, through the cache. `kernels` may render each only when it is asked for."""
    digests = []

    def each() -> Iterator[tuple[LoopKernel, Module]]:
        for rendered in kernels:
            digests.append(rendered.digest)
            yield rendered.kernel, rendered.module

    built = back_end_of(target).build_together(each(), count)
    return [replace(kernel, digest=digest) for kernel, digest in zip(built, digests)]


def _digest_of_users_packings(kernel: LoopKernel) -> str:
    """Return what to add to a kernel's digest, since its code does not show a change to a user's packing function."""
    functions = [packing.function for packing in kernel.packings.values()]
    fingerprints = [_fingerprint(function) for function in functions if not function.__module__.startswith("strop.")]
    if not fingerprints:
        return ""
    return "+" + hashlib.sha256(repr(fingerprints).encode()).hexdigest()[:12]


def _digest_of_threads(kernel: LoopKernel) -> str:
    """The same code on another number of threads needs a trial of its own."""
    counts = [stage.launch_threads for stage in kernel.stages]
    return "*" + ",".join(map(str, counts)) if any(counts) else ""


def _fingerprint(value: object) -> object:
    """Return plain data that changes when a function is edited. It is also applied to the function's constants."""
    code = value if isinstance(value, CodeType) else getattr(value, "__code__", None)
    if code is None:
        return value if isinstance(value, int | float | str | tuple) else type(value).__name__
    return code.co_code, code.co_names, list(map(_fingerprint, code.co_consts))


def build(variant: Variant, schedule: Schedule, target: Target) -> BuiltKernel:
    return Rendered(schedule.lower(variant, target), target).build()


def build_through_cache(variant: Variant, schedule: Schedule, target: Target) -> BuiltKernel:
    """For a kernel of a whole model, which a later run or `compile` is likely to need again."""
    (built,) = build_together([Rendered(schedule.lower(variant, target), target)], 1, target)
    return built


def rebuilt_within_limits(kernel: BuiltKernel, variant: Variant, schedule: Schedule, target: Target) -> BuiltKernel:
    """Return the kernel, built again with lower limits if the device turns out to need that."""
    back_end = back_end_of(target)
    while stricter := back_end.stricter_target(kernel):  # this ends, as `build` refuses what exceeds the new limits
        kernel = build(variant, schedule, stricter)
    return kernel


@lru_cache(maxsize=4096)
def fits(variant: Variant, schedule: Schedule, target: Target) -> bool:
    """Return whether a schedule is within the limits of the device."""
    return not back_end_of(target).may_refuse_kernels or bool(code_digest(variant, schedule, target))


def code_digest(variant: Variant, schedule: Schedule, target: Target) -> str:
    """Return the digest of the code that a schedule gives today, or "" if it gives none."""
    try:
        return Rendered(schedule.lower(variant, target), target).digest
    except UnsupportedError:
        return ""
    except Exception:
        if schedule.is_built_in():
            raise
        return ""  # a user's template has been edited, and no longer takes these knobs


def generator_of(schedule: Schedule) -> str:
    """Return an id of the source that generates a schedule's code. While it is the same, a stored digest still holds.

    A user's template may be edited at any time, so its id lasts only as long as its class stays loaded.
    """
    return generator_digest() if schedule.is_built_in() else _random_id(type(schedule))


@cache
def _random_id(template: type) -> str:
    return uuid4().hex[:16]


@cache
def generator_digest() -> str:
    """Return a hash of Strop's own source, which changes whenever generated code might."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    root = Path(__file__).parent.parent
    for package in _GENERATOR_PACKAGES:
        for path in sorted((root / package).rglob("*")):
            if path.suffix in (".py", ".wgsl"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
