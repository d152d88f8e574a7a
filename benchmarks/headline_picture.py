"""The picture of speed in the README. It is plain SVG, so the same figures always give the same file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from statistics import geometric_mean

from speed_tables import label
from speeds import ONNX_RUNTIME, OPENVINO, TUNED, UNTUNED, Speeds

# The peers are grey and Strop is blue. The picture has a background of its own, so it suits dark pages too.
_COLOURS = {ONNX_RUNTIME: "#c3c8cf", OPENVINO: "#7d8590", UNTUNED: "#79b8f3", TUNED: "#0b5cad"}
_INK = "#1f2328"
_FAINT_INK = "#59636e"
_GRID = "#e4e7eb"

_HEIGHT = 380
_LEFT = 48
_RIGHT_MARGIN = 16
_TOP = 100  # of the bars' area
_BOTTOM = 340
_GROUP_WIDTH = 96
_BAR_WIDTH = 20
_LEAST_WIDTH = 720
_LEGEND_STEP = 160


def draw(results: Sequence[Speeds], caption: str, tuning_seconds: str) -> str:
    """Draw a group of bars for each model, and one for all. A bar is an engine's speed over ONNX Runtime's."""
    groups = _groups([result for result in results if ONNX_RUNTIME in result.seconds])
    width = max(_LEFT + _GROUP_WIDTH * len(groups) + _RIGHT_MARGIN, _LEAST_WIDTH)
    title = "Speed, as a multiple of ONNX Runtime's"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {_HEIGHT}" width="{width}" height="{_HEIGHT}"'
        ' font-family="Helvetica, Arial, sans-serif" role="img">',
        f"<title>{title}</title>",
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{_HEIGHT - 1}" rx="8" fill="#fff" stroke="#d1d9e0"/>',
        _text(_LEFT, 30, title, 18, anchor="start", weight="bold"),
        _text(_LEFT, 51, caption, 13, anchor="start", colour=_FAINT_INK),
    ]
    if groups:
        lines += _legend(list(groups["Geometric mean"]), tuning_seconds)
        lines += _bars(groups, width)
    return "\n".join([*lines, "</svg>\n"])


def _groups(results: Sequence[Speeds]) -> dict[str, dict[str, float]]:
    """Return each engine's speed, by model."""
    by_model = {x.model: [result for result in results if result.model == x.model] for x in results}
    if results:
        by_model["Geometric mean"] = list(results)
    groups = {}
    for name, group in by_model.items():
        engines = [engine for engine in _COLOURS if all(_speed(result, engine) for result in group)]
        groups[name] = {engine: geometric_mean(_speed(result, engine) for result in group) for engine in engines}
    return groups


def _speed(result: Speeds, engine: str) -> float:
    """Return 0 if the engine has no result. Only builds have ratios, so a peer's speed is found through one."""
    if engine in result.ratios:
        return result.ratios[engine][ONNX_RUNTIME]
    ratios = result.ratios[UNTUNED]
    return ratios[ONNX_RUNTIME] / ratios.get(engine, math.inf)


def _legend(engines: Sequence[str], tuning_seconds: str) -> Iterator[str]:
    names = {UNTUNED: "Strop, untuned", TUNED: f"Strop, tuned for {tuning_seconds} s"}
    for number, engine in enumerate(engines):
        x = _LEFT + number * _LEGEND_STEP
        yield f'<rect x="{x}" y="66" width="14" height="14" fill="{_COLOURS[engine]}"/>'
        yield _text(x + 20, 78, names.get(engine) or label(engine), 14, anchor="start")


def _bars(groups: Mapping[str, Mapping[str, float]], width: int) -> Iterator[str]:
    fastest = max(speed for speeds in groups.values() for speed in speeds.values())
    scale = (_BOTTOM - _TOP) / (1.04 * fastest)
    right = width - _RIGHT_MARGIN
    for tick in range(0, math.floor(fastest) + 1, math.ceil(fastest / 6)):
        y = _BOTTOM - tick * scale
        yield f'<path d="M{_LEFT} {y:.1f}H{right}" stroke="{_GRID if tick else _FAINT_INK}"/>'
        yield _text(_LEFT - 8, y + 4, f"{tick}x", 13, anchor="end", colour=_FAINT_INK)

    for number, (name, speeds) in enumerate(groups.items()):
        middle = _LEFT + (number + 0.5) * _GROUP_WIDTH
        for place, engine in enumerate(_COLOURS):
            if engine not in speeds:
                continue
            x = middle + (place - len(_COLOURS) / 2) * _BAR_WIDTH
            height = speeds[engine] * scale
            y = _BOTTOM - height
            box = f'x="{x:.1f}" y="{y:.1f}" width="{_BAR_WIDTH - 1}" height="{height:.1f}"'
            yield f'<rect {box} fill="{_COLOURS[engine]}"/>'
            if engine != ONNX_RUNTIME:
                weight = "bold" if engine == TUNED else "normal"
                yield _text(x + _BAR_WIDTH / 2, y - 4, f"{speeds[engine]:.1f}", 12, weight=weight)
        is_mean = number == len(groups) - 1
        yield _text(middle, _BOTTOM + 20, name, 12.5, weight="bold" if is_mean else "normal")


def _text(
    x: float, y: float, words: str, size: float, anchor: str = "middle", weight: str = "normal", colour: str = _INK
) -> str:
    style = f'font-size="{size}" font-weight="{weight}" text-anchor="{anchor}" fill="{colour}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'
