"""The results of compare.py as Markdown."""

import argparse
import platform
import statistics
from collections.abc import Iterator, Sequence

from compare_runs import TUNED, UNTUNED, Failure, Result
from markdown_tables import hardware, heading, row

from strop.compiler.accuracy import BUDGET
from strop.report.peers.bench import Comparison
from strop.report.tables import milliseconds

RIVALS = ("onnxruntime", "openvino")


def speed_table(results: Sequence[Result], builds: Sequence[str], peers: Sequence[str]) -> Iterator[str]:
    """Latencies, then each build's speed over each peer, for results with the same thread count."""
    engines = [*builds, *peers]
    opponents: dict[str, Sequence[str]] = {peer: [peer] for peer in peers}
    if set(RIVALS) <= set(peers):
        opponents[f"the better of {' and '.join(RIVALS)}"] = RIVALS
    columns = {f"{build} vs {label}": (build, others) for build in builds for label, others in opponents.items()}
    columns |= {f"{build} vs {builds[0]}": (build, builds[:1]) for build in builds[1:]}
    yield from heading("Model", *(f"{engine} ms" for engine in engines), *columns, *(f"{b} error" for b in builds))
    ratios = [[ratio(result.comparison, *column) for column in columns.values()] for result in results]
    for result, speedups in zip(results, ratios):
        timings = [result.comparison.timing(engine) for engine in engines]
        yield row(
            result.model,
            *(milliseconds(timing.median_s) if timing else "refused" for timing in timings),
            *map(ratio_cell, speedups),
            *(error_cell(result.comparison, build, peers) for build in builds),
        )
    yield row("Geometric mean", *[""] * len(engines), *map(mean_cell, zip(*ratios)), *[""] * len(builds))


def ratio(comparison: Comparison, build: str, others: Sequence[str]) -> float | None:
    """A build's speed over the fastest of the others that ran the model."""
    return min((match.speedup for other in others if (match := comparison.match(other, build))), default=None)


def scaling_table(results: Sequence[Result], engines: Sequence[str]) -> Iterator[str]:
    """Each engine's speed on two threads over its speed on one; nothing unless some model has both."""
    single = {result.model: result.comparison for result in results if result.threads == 1}
    gains = {
        result.model: [gain(single[result.model], result.comparison, engine) for engine in engines]
        for result in results
        if result.threads == 2 and result.model in single
    }
    if gains:
        yield "## Two threads over one\n"
        yield from heading("Model", *engines)
        yield from (row(model, *map(ratio_cell, values)) for model, values in gains.items())
        yield row("Geometric mean", *map(mean_cell, zip(*gains.values())))
        yield "\nThe two thread counts are timed at different moments, so these include the machine's drift.\n"


def gain(before: Comparison, after: Comparison, engine: str) -> float | None:
    old, new = before.timing(engine), after.timing(engine)
    return old.median_s / new.median_s if old and new else None


def ratio_cell(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def error_cell(comparison: Comparison, build: str, peers: Sequence[str]) -> str:
    errors = [match.error for peer in peers if (match := comparison.match(peer, build))]
    return f"{max(errors):.1e}" if errors else "unchecked"


def mean_cell(column: Sequence[float | None]) -> str:
    ratios, models = [value for value in column if value is not None], len(column)
    if not ratios:
        return ""
    coverage = f" ({len(ratios)} of {models})" if len(ratios) < models else ""
    return f"**{statistics.geometric_mean(ratios):.2f}x**{coverage}"


def cost_table(results: Sequence[Result], builds: Sequence[str]) -> Iterator[str]:
    """What it took to get each build."""
    yield from heading(
        "Model",
        *(f"{build} {step} s" for build in builds for step in ("compile", "load")),
        *(("Trials", "Trials/s", "Tune command s") if TUNED in builds else ()),
    )
    for result in results:
        load_s = {timing.name: timing.load_s for timing in result.comparison.timings}
        cells = [f"{times[build]:.2f}" for build in builds for times in (result.compile_s, load_s)]
        if tuning := result.tuning:
            rate = tuning.trials / tuning.seconds if tuning.trials else 0
            cells += [str(tuning.trials), f"{rate:.1f}", f"{tuning.wall_s:.1f}"]
        yield row(result.model, *cells)


def problems(results: Sequence[Result], failures: Sequence[Failure]) -> Iterator[str]:
    for failure in failures:
        yield f"- {failure.model}, threads={failure.threads}: FAILED: {failure.reason}"
    for result in results:
        where = f"- {result.model}, threads={result.threads}"
        for refusal in result.comparison.refusals:
            yield f"{where}: no result from {refusal.name}: {refusal.reason}"
        for match in result.comparison.matches:
            if not match.within_budget:
                yield f"{where}: OVER BUDGET: {match.name} differs from {match.peer} by {match.error:.1e}"


def markdown(results: Sequence[Result], failures: Sequence[Failure], options: argparse.Namespace) -> Iterator[str]:
    builds = [UNTUNED, TUNED] if options.time else [UNTUNED]
    for threads in options.threads:
        if group := [result for result in results if result.threads == threads]:
            yield f"## {threads} thread{'s' * (threads != 1)}\n"
            yield from speed_table(group, builds, options.vs)
            yield ""
            yield from cost_table(group, builds)
            yield ""
    yield from scaling_table(results, [*builds, *options.vs])
    if lines := list(problems(results, failures)):
        yield from ["## Problems\n", *lines, ""]
    tuned = f"Tuned for {options.time:g} s from an empty database. " if options.time else ""
    yield f"{tuned}A ratio above 1 means that the first is faster; it is a median over interleaved rounds."
    yield f"Error is the worst against any peer, as a share of the largest output (budget {BUDGET:.0e};"
    yield "for a quantised model, three times as much as ONNX Runtime differs from itself).\n"
    yield f"{hardware()}. " + ", ".join(f"{name} {version}" for name, version in versions(results).items())


def versions(results: Sequence[Result]) -> dict[str, str]:
    return {"Python": platform.python_version()} | {
        "strop" if timing.name in result.compile_s else timing.name: timing.version
        for result in results
        for timing in result.comparison.timings
    }
