"""`Speeds` as Markdown. The columns follow from what was measured."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from markdown_tables import heading, row
from speeds import (
    BUILDS,
    FLOAT32,
    ONNX_RUNTIME,
    ONNX_RUNTIME_INT8,
    OPENVINO,
    OPENVINO_NARROW,
    TUNED,
    UNTUNED,
    Errors,
    Speeds,
)

from strop.report.tables import milliseconds

_LABELS = {
    UNTUNED: "Untuned",
    TUNED: "Tuned",
    FLOAT32: "Strop's float32",
    ONNX_RUNTIME: "ONNX Runtime",
    OPENVINO: "OpenVINO",
    ONNX_RUNTIME_INT8: "ONNX Runtime's int8",
    OPENVINO_NARROW: "OpenVINO's narrow",
}

Ratio = tuple[str, Sequence[str]]  # a build, over the fastest of some other engines


def label(engine: str) -> str:
    return _LABELS.get(engine, engine)


def speed_tables(results: Sequence[Speeds]) -> Iterator[str]:
    """Yield the speeds, then the errors if there is a tolerance, and then any notes. A blank line follows each."""
    if not results:
        return
    yield from _speed_table(results)
    yield ""
    if any(result.errors for result in results):
        yield from _error_table(results)
        yield ""
    notes = _distinct(f"- {x.model}, threads={x.threads}: {note}" for x in results for note in x.notes)
    if notes:
        yield from notes
        yield ""


def _speed_table(results: Sequence[Speeds]) -> Iterator[str]:
    engines = _distinct(engine for result in results for engine in result.seconds)
    ratios = _ratio_columns(engines)
    extras = _distinct(name for result in results for name in result.extras)
    has_cases = any(result.case for result in results)
    has_errors = any(result.error is not None for result in results)
    unit = "tokens/s" if results[0].tokens else "ms"

    names = ["Model", "Case"] if has_cases else ["Model"]
    times = [f"{label(engine)} {unit}" for engine in engines]
    last = ["Error", *extras] if has_errors else extras
    yield from heading(*names, "Threads", *times, *ratios, *last)
    for result in results:
        cells = [result.model, result.case] if has_cases else [result.model]
        cells.append(str(result.threads))
        cells += [_time_cell(result, engine) for engine in engines]
        cells += [ratio_cell(result.over(*ratio)) for ratio in ratios.values()]
        if has_errors:
            cells.append("" if result.error is None else f"{result.error:.1e}")
        cells += [f"{result.extras[name]:.1f}" if name in result.extras else "" for name in extras]
        yield row(*cells)

    if has_cases or not ratios:  # a mean over prompts and steps would mean nothing
        return
    counts = _distinct(str(result.threads) for result in results)
    groups = {count: [result for result in results if str(result.threads) == count] for count in counts}
    groups[" and ".join(counts)] = list(results)
    for threads, group in groups.items():
        means = [mean_cell([result.over(*ratio) for result in group]) for ratio in ratios.values()]
        yield row("Geometric mean", threads, *[""] * len(times), *means, *[""] * len(last))


def _ratio_columns(engines: Sequence[str]) -> dict[str, Ratio]:
    """Return the ratios by their headings: the last build over each peer, and every build over its main rival."""
    builds = [build for build in (UNTUNED, TUNED) if build in engines]
    peers = [engine for engine in engines if engine not in BUILDS]
    if FLOAT32 in engines:
        rivals, rival_name = [FLOAT32], label(FLOAT32)
    elif len(peers) > 1:
        rivals, rival_name = peers, "the fastest peer"
    elif peers:
        rivals, rival_name = peers, label(peers[0])
    else:
        return {f"Tuned over {UNTUNED}": (TUNED, [UNTUNED])} if TUNED in builds else {}
    columns: dict[str, Ratio] = {}
    for peer in peers:
        if [peer] != rivals:
            columns[f"{label(builds[-1])} over {label(peer)}"] = (builds[-1], [peer])
    for build in builds:
        columns[f"{label(build)} over {rival_name}"] = (build, rivals)
    return columns


def _time_cell(result: Speeds, engine: str) -> str:
    if engine not in result.seconds:
        return "not run"
    seconds = result.seconds[engine]
    return f"{result.tokens / seconds:,.0f}" if result.tokens else milliseconds(seconds)


def _error_table(results: Sequence[Speeds]) -> Iterator[str]:
    engines = _distinct(engine for result in results for engine in result.errors)
    yield from heading("Errors", "Threads", *map(label, engines))
    for result in results:
        yield row(result.model, str(result.threads), *(_errors_cell(result.errors.get(name)) for name in engines))
    yield "\nEach cell has the median error, the largest error, and how many inputs are within the tolerance."


def _errors_cell(errors: Errors | None) -> str:
    return f"{errors.median:.1e}, {errors.largest:.1e}, {errors.within_tolerance}/{errors.inputs}" if errors else ""


def ratio_cell(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def mean_cell(column: Sequence[float | None]) -> str:
    """Return the geometric mean. If a peer did not run everything, the cell says how much it covers."""
    ratios = [ratio for ratio in column if ratio is not None]
    if not ratios:
        return ""
    coverage = f" ({len(ratios)} of {len(column)})" if len(ratios) < len(column) else ""
    return f"**{statistics.geometric_mean(ratios):.2f}x**{coverage}"


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
