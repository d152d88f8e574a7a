"""From a model and the records to a program."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec

from strop.compiler.build import BuiltKernel, build
from strop.compiler.link import link
from strop.compiler.plan import Choice, laid_out, plan, warn_of_other_pipeline
from strop.compiler.prepare import Options, Prepared, prepare
from strop.compiler.weights import SharedWeights
from strop.compiler.work_groups import with_fitting_groups
from strop.errors import Listing, NotTunedError, UnsupportedError
from strop.frontends.onnx import Source
from strop.frontends.onnx.source import Loaded
from strop.graph.task import Variant
from strop.records.exchange import open_records
from strop.runtime import Program
from strop.system.files import PathLike
from strop.targets import Target
from strop.templates import Schedule
from strop.templates.space import needs_trial


def compile_model(
    source: Source | Loaded, options: Options, db: PathLike | None, strict: bool
) -> tuple[Program, list[Choice]]:
    """The program, and the choice that was made for each of its kernels."""
    return compile_prepared(prepare(source, options), options, db, strict)


def compile_prepared(
    model: Prepared, options: Options, db: PathLike | None, strict: bool, shared: SharedWeights | None = None
) -> tuple[Program, list[Choice]]:
    with open_records(db) as store:
        warn_of_other_pipeline(model, options, store)
        model = laid_out(model, options, store)
        choices = plan(model, options, store)
    model = model.joined(choices)
    if strict:
        _require_tuned(model, choices, options)
    return compile_plan(model, choices, options, shared), [choices[kernel.variant] for kernel in model.graph.kernels]


def compile_plan(
    model: Prepared, choices: Mapping[Variant, Choice], options: Options, shared: SharedWeights | None = None
) -> Program:
    schedules = {variant: choices[variant].schedule for variant in model.graph.variants()}
    built = build_all(model, schedules, options.target)
    program = link(model.graph, schedules, built, options.target, options.threads, shared)
    return replace(program, manifest=msgspec.structs.replace(program.manifest, signature=model.signature))


def build_all(model: Prepared, schedules: Mapping[Variant, Schedule], target: Target) -> dict[Variant, BuiltKernel]:
    built = {}
    for variant, schedule in schedules.items():
        try:
            code = build(variant, schedule, target, cached=True)
            built[variant] = with_fitting_groups(code, variant, schedule, target)
        except UnsupportedError as error:
            nodes = next(kernel.nodes or [kernel.name] for kernel in model.graph.kernels if kernel.variant == variant)
            named = f"node{'s' * (len(nodes) > 1)} {', '.join(map(repr, nodes))}"
            raise UnsupportedError(f"{target.name} cannot run the kernel of {named}: {error}.") from None
    return built


def _require_tuned(model: Prepared, choices: Mapping[Variant, Choice], options: Options) -> None:
    by_reason: dict[str, list[str]] = {}
    for kernel in model.graph.kernels:
        choice = choices[kernel.variant]
        if choice.is_miss and needs_trial(kernel.variant):
            by_reason.setdefault(choice.why_missed, []).append(f"{kernel.name} (task {kernel.variant.task.id})")
    if not by_reason:
        return
    count = sum(len(names) for names in by_reason.values())
    listings = {reason: Listing(names, shown=3) for reason, names in by_reason.items()}
    lines = [f"{count} kernel(s) of {model.name} are not tuned for {options.device}:"]
    lines += [f"  {reason}: {kernels}" for reason, kernels in listings.items()]
    lines.append("Run `strop tune` on the model with the same options.")
    raise NotTunedError("\n".join(lines)).quoting(*listings.values())
