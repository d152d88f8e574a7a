#!/usr/bin/env python3
"""Speed against tuning time: tune in steps from an empty database, and time every step's build beside ONNX Runtime.

Prints Markdown, and draws an SVG. Exits with status 1 if any outputs are outside the accuracy budget.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from arguments import MODEL_HELP, add_shape_options, as_file, binding_for, duration, model_name, name_list
from curve_picture import draw
from markdown_tables import hardware, heading, row
from programs import Recipe

from strop.api.compiling import seeded_feeds
from strop.errors import StropError
from strop.report.peers.bench import SideBySide
from strop.report.peers.comparison import PeerResult
from strop.report.peers.engines import check_peers

PEER = "onnxruntime"


def measure(source: str, options: argparse.Namespace, folder: Path) -> list[PeerResult]:
    """A match against the peer for each budget. All are timed together, so drift cannot pass for progress."""
    onnx_file = as_file(source, folder)
    recipe = Recipe(onnx_file, options.threads, binding_for(onnx_file, options))
    database = folder / "tuning.db"
    builds = {}
    for spent, budget in zip([0, *options.budgets], options.budgets):
        print(f"{model_name(source)}, {budget:g} s", file=sys.stderr, flush=True)
        if budget > spent:
            recipe.tune(budget - spent, database)
        model = recipe.compile(database)
        model.save(path := folder / f"{budget:g}.strop")
        builds[path.stem] = path
    comparison = SideBySide(builds, onnx_file, [PEER], options.threads, options.seconds).repeat(seeded_feeds(model, 0))
    if comparison.refusals:
        raise StropError(f"{PEER} refused {source}: {comparison.refusals[0].reason}")
    return [match for match in comparison.matches if match.peer == PEER]


def budget_list(text: str) -> list[float]:
    return sorted({0, *map(duration, name_list(text))})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="MODEL", help=MODEL_HELP)
    add("--svg", type=Path, required=True, metavar="FILE", help="the picture, which is drawn again after every model")
    add("--budgets", type=budget_list, default="0,5,15,30,60", help="cumulative seconds of tuning (%(default)s)")
    add("--threads", type=int, default=2, help="(%(default)s)")
    add("--seconds", type=duration, default="20", help="seconds for each model's comparison (%(default)s)")
    add_shape_options(parser)
    options = parser.parse_args()
    check_peers([PEER])
    options.svg.parent.mkdir(parents=True, exist_ok=True)

    speeds: dict[str, list[float]] = {}
    is_accurate = True
    print(*heading("Speed over ONNX Runtime", *(f"{budget:g} s" for budget in options.budgets), "Error"), sep="\n")
    for source in options.sources:
        with TemporaryDirectory(prefix="strop-curve-") as folder:
            matches = measure(source, options, Path(folder))
        name, error = model_name(source), max(match.error for match in matches)
        speeds[name] = [match.speedup for match in matches]
        is_accurate &= all(match.within_budget for match in matches)
        print(row(name, *(f"{speed:.2f}x" for speed in speeds[name]), f"{error:.1e}"), flush=True)
        draw(options.budgets, speeds, options.threads, options.svg)
    print(f"\n{hardware()}.")
    return 0 if is_accurate else 1


if __name__ == "__main__":
    sys.exit(main())
