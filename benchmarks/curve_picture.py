"""The picture that curve.py draws."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(budgets: Sequence[float], speeds: Mapping[str, Sequence[float]], threads: int, path: Path) -> None:
    """A line for each model, of its latency as a share of ONNX Runtime's after each budget."""
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, values), marker in zip(speeds.items(), cycle("os^Dv")):
        axes.plot(budgets, [1 / speed for speed in values], marker=marker, markersize=4, label=name)
    axes.axhline(1, color="0.4", linestyle="--", linewidth=1, label="ONNX Runtime")
    axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
    axes.set_xlabel(f"Seconds of tuning, on {threads} thread{'s' * (threads != 1)}")
    axes.set_ylabel("Latency, as a share of ONNX Runtime's")
    axes.set_ylim(0, 1.1 / min(1, *map(min, speeds.values())))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "strop"}):
        figure.savefig(path, metadata={"Date": None})
