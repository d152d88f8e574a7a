#!/usr/bin/env python3
"""Measure every headline figure beside its peers, and write the tables and the picture of the manual.

    python benchmarks/headline.py FOLDER --brief     see that every part runs, and change no page
    python benchmarks/headline.py FOLDER             measure everything afresh
    python benchmarks/headline.py FOLDER --resume    go on with a run that was stopped
    python benchmarks/headline.py                    only write the pages again from the saved figures

docs/benchmarks.md says what FOLDER holds. The figures and the pages are saved after every measurement.
Exits with status 1 if a measurement fails or is left undone, or if outputs are outside the accuracy budget.
"""

import argparse
import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import date
from importlib.metadata import version
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from arguments import model_name, name_list, thread_list
from headline_data import Figures, MeasuredPart, Setting, read_figures, write_figures
from headline_pages import part_section, write_pages
from headline_parts import PARTS, Job
from markdown_tables import hardware
from speeds import Failure

from strop.errors import InputError

ROOT = Path(__file__).resolve().parents[1]
HOW_TO_GO_ON = "Run the same command with --resume to go on."


def find_models(options: argparse.Namespace) -> dict[str, list[Path]]:
    """Return the models of each chosen part that has any, and report the other parts."""
    found = {}
    for name, part in PARTS.items():
        if name not in options.parts:
            continue
        models = part.models(options.models)
        if models:
            found[name] = models[:1] if options.brief else models
        else:
            folder = options.models / part.folder
            print(f"The part {name} is left as it was: {folder} has no model for it.", file=sys.stderr)
    if not found:
        raise InputError(f"{options.models} has no model to measure. docs/benchmarks.md shows the folder's layout.")
    return found


def begin_parts(figures: Figures, names: Sequence[str], options: argparse.Namespace) -> None:
    """Drop these parts' old figures at once, so that a later --resume cannot take them for this run's."""
    for name in names:
        setting = Setting(PARTS[name].command(options.brief), hardware(), version("strop"), platform.python_version())
        earlier = figures.parts.get(name)
        if not options.resume or not earlier:
            figures.parts[name] = MeasuredPart(setting, date.today().isoformat(), present_commit())
        elif earlier.setting == setting:
            earlier.failures.clear()  # they are tried again
        else:
            raise InputError(
                f"the part {name} was begun on other hardware, or with other options or versions. "
                f"Measure it afresh: give --parts {name} without --resume."
            )


def present_commit() -> str:
    try:
        done = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    except OSError:
        return ""
    return done.stdout.strip()


def measure_parts(figures: Figures, models: Mapping[str, Sequence[Path]], options: argparse.Namespace) -> bool:
    """Return whether there was time for everything. A measurement is taken to last as long as the longest so far."""
    start = time.monotonic()
    longest = 0.0
    for name, paths in models.items():
        measured = figures.parts[name]
        thread_counts = options.threads or PARTS[name].options(paths[0], options.brief).threads
        for path, threads in product(paths, thread_counts):
            model = model_name(str(path))
            if measured.has(model, threads):
                continue
            begun = time.monotonic()
            if begun - start + longest > 60 * options.minutes:
                return False
            print(f"{(begun - start) / 60:4.1f} min: {name}, {model}, threads={threads}", file=sys.stderr, flush=True)
            measure_one(name, path, threads, measured, options)
            write_figures(figures, options.output)
            write_pages(figures, options.output)
            longest = max(longest, time.monotonic() - begun)
        print(f"## {name}\n\n{part_section(measured)}", flush=True)
    return True


def measure_one(name: str, path: Path, threads: int, measured: MeasuredPart, options: argparse.Namespace) -> None:
    part = PARTS[name]
    with TemporaryDirectory(prefix="strop-headline-") as scratch:
        job = Job(path, threads, Path(scratch), options.keep, options.genai_python, options.llama_bench)
        try:
            measured.results += part.measure(job, part.options(path, options.brief))
        except (Exception, SystemExit) as error:  # one bad model or engine must not cost the other figures
            measured.failures.append(Failure.of(model_name(str(path)), threads, error))
            print(measured.failures[-1], file=sys.stderr)


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    add = parser.add_argument
    add("models", type=Path, nargs="?", metavar="FOLDER")
    add("--parts", type=name_list, default=list(PARTS), metavar="PART,...", help=f"of {', '.join(PARTS)} (all)")
    add("--resume", action="store_true", help="keep the saved figures, and measure only what they lack")
    add("--brief", action="store_true", help="time one model of each part for a moment; its figures mean nothing")
    add("--threads", type=thread_list, metavar="N,...", help="(each part's own, which is usually 1,2)")
    add("--minutes", type=float, default=math.inf, help="start no measurement that would end after this time")
    add("--keep", type=Path, metavar="FOLDER", help="keep the tuning databases here")
    add("--genai-python", type=Path, metavar="PYTHON", help="a Python that has onnxruntime-genai")
    add("--llama-bench", type=Path, metavar="PROGRAM", help="of a llama.cpp that is built for this processor")
    add("--output", type=Path, metavar="FOLDER", help="write the figures and pages here, and not in this repository")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    if options.models and not options.models.is_dir():
        parser.error(f"{options.models} is not a folder")
    for file in filter(None, (options.genai_python, options.llama_bench)):
        if not file.is_file():
            parser.error(f"{file} is not a file")
    return options


def run(options: argparse.Namespace) -> int:
    figures = read_figures(options.output)
    if not options.models:
        write_pages(figures, options.output)
        return 0
    models = find_models(options)
    begin_parts(figures, list(models), options)
    options.keep.mkdir(parents=True, exist_ok=True)
    write_pages(figures, options.output)  # a page that lacks a marker should not wait for the first model
    write_figures(figures, options.output)
    if not measure_parts(figures, models, options):
        print(f"The {options.minutes:g} minutes are too few for the rest. {HOW_TO_GO_ON}", file=sys.stderr)
        return 1
    parts = [figures.parts[name] for name in models]
    is_accurate = all(result.is_accurate for part in parts for result in part.results)
    return 0 if is_accurate and not any(part.failures for part in parts) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options = parse_options(parser)
    os.environ["STROP_CACHE"] = "off"  # compile times are those of a first meeting
    with TemporaryDirectory(prefix="strop-headline-") as scratch:
        options.keep = options.keep or Path(scratch)
        options.output = options.output or (Path(scratch) if options.brief else ROOT)
        try:
            return run(options)
        except (InputError, OSError) as error:
            parser.error(str(error))
        except KeyboardInterrupt:
            print(f"Stopped. {HOW_TO_GO_ON}", file=sys.stderr)
            return 130


if __name__ == "__main__":
    sys.exit(main())
