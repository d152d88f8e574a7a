"""From a model and the records to a program."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from strop.codegen.program import Accuracy
from strop.codegen.space import needs_trial
from strop.compiler.build import BuiltKernel, Rendered, build_together, rebuilt_within_limits
from strop.compiler.choice import Choice
from strop.compiler.guarding import with_guard
from strop.compiler.link import link
from strop.compiler.options import Options
from strop.compiler.plan import Plan, allowed_plans, choose_plan, stored_narrowing, warn_of_other_pipeline
from strop.compiler.prepare import Prepared, prepare
from strop.compiler.safe_precisions import SafePrecisions, safe_precisions
from strop.compiler.tolerance import tolerance_text
from strop.compiler.weights import SharedWeights
from strop.errors import Listing, NotTunedError, UnsupportedError
from strop.graph.graph import Graph
from strop.graph.kernels import KernelGraph
from strop.graph.task import Variant
from strop.records import RecordStore
from strop.records.exchange import open_records
from strop.runtime import Program
from strop.system.files import PathLike
from strop.system.footprint import fewer_collections
from strop.targets import Target
from strop.templates import Schedule

if TYPE_CHECKING:
    from strop.frontends.onnx.source import Source


def compile_model(
    source: "Source | Graph", options: Options, db: PathLike | None, strict: bool
) -> tuple[Program, list[Choice]]:
    """The program, and the choice that was made for each of its kernels."""
    return compile_prepared(prepare(source, options), options, db, strict)


def compile_prepared(
    model: Prepared, options: Options, db: PathLike | None, strict: bool, shared: SharedWeights | None = None
) -> tuple[Program, list[Choice]]:
    model = model_on_record(model, options, db)
    plan = plan_on_record(model, options, db)
    if strict:
        _require_tuned(model.name, plan, options)
    program = compile_plan(model, with_guard(model, plan, options), options, shared)
    return program, [plan.choices[kernel.variant] for kernel in plan.joined.kernels]


def model_on_record(model: Prepared, options: Options, db: PathLike | None) -> Prepared:
    if not options.tolerance and not model.forced_precisions:
        return model
    with open_records(db) as store:
        return narrowed_on_record(model, options, store)


def narrowed_on_record(model: Prepared, options: Options, store: RecordStore) -> Prepared:
    """Return the model in the precisions of the fastest plan that its tolerance allows, or else in safe ones."""
    tolerance = options.tolerance
    if model.signature.accuracy or not (tolerance or model.forced_precisions):
        return model
    plans = allowed_plans(model, options, store)
    if tolerance is None:
        accuracy = Accuracy(None, "forced", None, 0, {})
    elif any(stored.tolerated for stored in plans):
        narrowing = stored_narrowing(model, plans[0])
        model = model.narrowed(narrowing.precisions, narrowing.calibration)
        checked = plans[0].tolerated
        error, samples = (checked.error, checked.samples) if checked else (None, 0)
        tuned_for = tolerance_text(checked.limit, checked.measure) if checked else None
        accuracy = Accuracy(str(tolerance), "tuned", error, samples, {}, tuned_for)
    else:
        safe = untuned_precisions(model, options, store)
        model = model.narrowed(safe.precisions)
        accuracy = Accuracy(str(tolerance), "default", safe.error, safe.samples, {})
    accuracy = msgspec.structs.replace(accuracy, precisions=model.precisions)
    return replace(model, signature=msgspec.structs.replace(model.signature, accuracy=accuracy))


def untuned_precisions(model: Prepared, options: Options, store: RecordStore) -> SafePrecisions:
    """Return the precisions that a model gets if no plan was tuned for its tolerance. This compiles and runs it."""

    def compile(candidate: Prepared, options: Options) -> Program:
        return compile_plan(candidate, choose_plan(candidate, options, store), options)

    return safe_precisions(model, options, compile)


def plan_on_record(model: Prepared, options: Options, db: PathLike | None) -> Plan:
    with open_records(db) as store, fewer_collections():
        warn_of_other_pipeline(model, options, store)
        return choose_plan(model, options, store)


def compile_plan(model: Prepared, plan: Plan, options: Options, shared: SharedWeights | None = None) -> Program:
    schedules = {variant: plan.schedules[variant] for variant in plan.joined.variants()}
    built = build_all(plan.joined, schedules, options.target)
    program = link(plan.joined, schedules, built, options.target, options.threads, shared)
    return replace(program, manifest=msgspec.structs.replace(program.manifest, signature=model.signature))


def build_all(graph: KernelGraph, schedules: Mapping[Variant, Schedule], target: Target) -> dict[Variant, BuiltKernel]:
    """Build some of a graph's variants. One that the target cannot run is refused by the names of its nodes."""

    def render(variant: Variant) -> Rendered:
        with _naming_nodes(graph, variant, target):
            return Rendered(schedules[variant].lower(variant, target), target)

    with fewer_collections():
        codes = build_together(map(render, schedules), len(schedules), target)
    built = {}
    for (variant, schedule), code in zip(schedules.items(), codes):
        with _naming_nodes(graph, variant, target):
            built[variant] = rebuilt_within_limits(code, variant, schedule, target)
    return built


@contextmanager
def _naming_nodes(graph: KernelGraph, variant: Variant, target: Target) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        kernel = next(k for k in graph.kernels if k.variant == variant)
        nodes = kernel.nodes or [kernel.name]
        named = f"{'nodes' if len(nodes) > 1 else 'node'} {', '.join(map(repr, nodes))}"
        raise UnsupportedError(f"{target.name} cannot run the kernel of {named}: {error}.") from None


def _require_tuned(name: str, plan: Plan, options: Options) -> None:
    by_reason: dict[str, list[str]] = {}
    for kernel in plan.joined.kernels:
        choice = plan.choices[kernel.variant]
        if choice.miss and needs_trial(kernel.variant):
            by_reason.setdefault(choice.why_missed, []).append(f"{kernel.name} (task {kernel.variant.task.id})")
    if not by_reason:
        return
    count = sum(len(names) for names in by_reason.values())
    listings = {reason: Listing(names, shown=3) for reason, names in by_reason.items()}
    device = options.device_for(*(variant.task for variant in plan.schedules))
    lines = [f"{count} kernel(s) of {name} are not tuned for {device}:"]
    lines += [f"  {reason}: {kernels}" for reason, kernels in listings.items()]
    lines.append("Run `strop tune` on the model with the same options.")
    raise NotTunedError("\n".join(lines)).quoting(*listings.values())
