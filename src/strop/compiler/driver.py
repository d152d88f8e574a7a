"""Compile a prepared model with the schedules that were chosen for it."""

from collections.abc import Mapping

from strop.compiler.build import build
from strop.compiler.link import link
from strop.compiler.plan import MISSES, Choice
from strop.compiler.prepare import Options, Prepared
from strop.errors import NotTunedError
from strop.graph.task import Variant
from strop.runtime import Program

_MISSES_SHOWN = 10


def compile_plan(model: Prepared, choices: Mapping[Variant, Choice], options: Options) -> Program:
    schedules = {variant: choice.schedule for variant, choice in choices.items()}
    built = {variant: build(variant, schedule, options.target) for variant, schedule in schedules.items()}
    return link(model.graph, schedules, built, options.target, options.threads)


def require_tuned(model: Prepared, choices: Mapping[Variant, Choice], options: Options) -> None:
    missed = [kernel for kernel in model.graph.kernels if choices[kernel.variant].is_miss]
    if missed:
        lines = [f"{len(missed)} kernel(s) of {model.name} are not tuned for {options.device}:"]
        for kernel in missed[:_MISSES_SHOWN]:
            lines.append(f"  {kernel.name} (task {kernel.variant.task.id}): {MISSES[choices[kernel.variant].basis]}")
        lines += [f"  and {len(missed) - _MISSES_SHOWN} more"] * (len(missed) > _MISSES_SHOWN)
        raise NotTunedError("\n".join([*lines, "Run `strop tune` on the model with the same options."]))
