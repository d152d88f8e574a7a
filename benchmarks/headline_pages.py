"""Write the saved figures into the manual.

A page has a section for them between `<!-- figures: NAME -->` and `<!-- end -->`. NAME is a part, or `headline`.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from headline_data import Figures, MeasuredPart
from headline_picture import draw
from markdown_tables import heading, row
from speed_tables import label, mean_cell, speed_tables
from speeds import LLAMA, ONNX_RUNTIME, OPENVINO, TUNED, UNTUNED, Speeds

from strop.errors import InputError
from strop.system.files import replacing

PAGES = (Path("README.md"), Path("docs", "benchmarks.md"))
PICTURE = Path("docs", "pictures", "speed.svg")
NOT_MEASURED = "Not measured yet."

_SECTION = re.compile(r"(<!-- figures: (\S+) -->\n)(?:(?!<!-- figures:).)*?(<!-- end -->)", re.DOTALL)
_PICTURE_TEXT = "The speed of float32 models in ONNX Runtime, OpenVINO and Strop, untuned and tuned"
_HEADLINE_PEERS = (ONNX_RUNTIME, OPENVINO, LLAMA)


def write_pages(figures: Figures, root: Path) -> None:
    for path, text in page_texts(figures, root).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(text.encode())


def page_texts(figures: Figures, root: Path) -> dict[Path, str]:
    """Return what the picture, and each page that is there, should hold."""

    def filled(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        section = headline_section(figures) if name == "headline" else part_section(figures.parts.get(name))
        return f"{opening}{section}\n{closing}"

    texts = {root / PICTURE: _picture(figures.parts.get("float32"))}
    for path in (root / page for page in PAGES):
        if path.exists():
            text = path.read_text("utf-8")
            texts[path], sections = _SECTION.subn(filled, text)
            if sections != text.count("<!-- figures:"):
                raise InputError(f"{path} has a section of figures that does not end. Add <!-- end --> after it.")
    return texts


def part_section(part: MeasuredPart | None) -> str:
    if not part or not (part.results or part.failures):
        return NOT_MEASURED
    setting = part.setting
    versions = {"Strop": f"{setting.strop} (commit {part.commit})" if part.commit else setting.strop}
    for result in part.results:
        versions |= {label(peer): version for peer, version in result.versions.items()}
    lines = list(speed_tables(part.results))
    if part.failures:
        lines += [*map(str, part.failures), ""]
    lines.append(f"Measured on {part.date} by `{setting.command}`.")
    lines.append(f"Hardware: {setting.hardware}.")
    lines.append(f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}.")
    return "\n".join(lines) + "\n"


def headline_section(figures: Figures) -> str:
    rows = list(_headline_rows(figures))
    if not rows:
        return NOT_MEASURED
    peers = [peer for peer in _HEADLINE_PEERS if any(peer in x.seconds for _, _, results in rows for x in results)]
    lines = [f"![{_PICTURE_TEXT}]({PICTURE.as_posix()})\n"] if "float32" in figures.parts else []
    lines += heading("Strop's speed", *(f"Over {label(peer)}" for peer in peers))
    for title, build, results in rows:
        lines.append(row(title, *(_headline_cell(results, build, peer) for peer in peers)))
    machines = dict.fromkeys(part.setting.hardware for part in figures.parts.values() if part.results)
    threads = _thread_counts([result for _, _, results in rows for result in results])
    lines.append("\nThe engines take turns, with the same number of threads.")
    lines.append(f"Each figure is a geometric mean over the models, on {threads}.")
    lines.append(f"Hardware: {'; '.join(machines)}.")
    return "\n".join(lines) + "\n"


def _headline_cell(results: Sequence[Speeds], build: str, peer: str) -> str:
    """A language model meets each peer in only one of its two ways to run."""
    met = [result for result in results if not result.tokens or peer in result.seconds]
    return mean_cell([result.over(build, [peer]) for result in met]).replace("**", "")


def _headline_rows(figures: Figures) -> Iterator[tuple[str, str, list[Speeds]]]:
    """Yield each row's title, its build, and the results that it sums up."""
    parts = {name: part for name, part in figures.parts.items() if part.results}
    if part := parts.get("float32"):
        yield f"{_models(part)} in float32, untuned", UNTUNED, part.results
        yield f"The same, tuned for {_option(part, '--time')} s", TUNED, part.results
    if part := parts.get("tolerance"):
        tolerance = f"`--tolerance {_option(part, '--tolerance')}`"
        yield f"{_models(part)} with {tolerance}, tuned for {_option(part, '--time')} s", TUNED, part.results
    if part := parts.get("int8"):
        yield f"{_models(part)} in int8, untuned", UNTUNED, part.results
    if part := parts.get("streams"):
        yield f"{_models(part)} on requests of changing sizes, untuned", UNTUNED, part.results

    plain, with_state = (parts[name].results if name in parts else [] for name in ("language", "state"))
    # One language model stands for all: the first that more peers can run, if there is one.
    model = next((result.model for result in [*with_state, *plain]), None)
    cases = dict.fromkeys(result.case for result in plain if result.model == model)
    for case, activity in zip(cases, ("reading a prompt", "writing")):
        results = [result for result in [*plain, *with_state] if (result.model, result.case) == (model, case)]
        yield f"The language model {model}, {activity}, untuned", UNTUNED, results


def _picture(part: MeasuredPart | None) -> str:
    if not part or not part.results:
        return draw([], NOT_MEASURED, "")
    processor = part.setting.hardware.split(", ")[0]
    caption = f"Float32, geometric mean over {_thread_counts(part.results)}. {processor}. Higher is faster."
    return draw(part.results, caption, _option(part, "--time"))


def _models(part: MeasuredPart) -> str:
    count = len({result.model for result in part.results})
    return "1 model" if count == 1 else f"{count} models"


def _thread_counts(results: Sequence[Speeds]) -> str:
    counts = sorted({result.threads for result in results})
    return "1 thread" if counts == [1] else f"{' and '.join(map(str, counts))} threads"


def _option(part: MeasuredPart, flag: str) -> str:
    """Return the last value that the part's command gives to a flag."""
    words = shlex.split(part.setting.command)
    return dict(pairwise(words))[flag]
