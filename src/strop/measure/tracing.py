"""Run a model on its expected requests, to learn what their data decides."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from strop.codegen.program import Program
from strop.compiler.driver import compile_plan
from strop.compiler.options import Options
from strop.compiler.plan import Plan, choose_plan
from strop.compiler.prepare import Prepared
from strop.compiler.samples import Feeds
from strop.errors import ShapeError
from strop.graph.courses import Course
from strop.records import RecordStore

# `measure.work.models.trace_program`, on some device.
TraceCall: TypeAlias = Callable[[Program, int, Sequence[Feeds]], list[Course | ShapeError]]


def traced(
    model: Prepared, options: Options, store: RecordStore, call: TraceCall, seed: int, plan: Plan | None = None
) -> Prepared:
    """Return the model with the courses that its requests take. Made-up requests that it refuses are left out.

    A caller that has chosen the model's `plan` already gives it.
    """
    if not model.graph.sizes.decided:
        return model
    program = compile_plan(model, plan or choose_plan(model, options, store), options)
    expected = model.expected
    feeds = expected.feeds(seed) if options.feeds is None else [options.feeds]
    results = call(program, options.threads, feeds)
    for number, result in enumerate(results):
        if isinstance(result, ShapeError) and options.feeds is not None:
            raise result
        if isinstance(result, ShapeError) and expected.samples:
            with expected.samples[number].named_in_errors():
                raise result
    courses = [result for result in results if isinstance(result, Course)]
    if not courses:
        raise refusal_of_noise(model.name, results[0])
    return model.taking(courses)


def refusal_of_noise(model: str, error: object) -> ShapeError:
    return ShapeError(
        f"{model} cannot run on made-up inputs, since their values decide its sizes. Give real requests with --inputs."
        f"\nWith noise, {error}"
    )
