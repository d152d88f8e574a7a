"""The parts of headline.py: for each, the models, the script that measures them, and that script's options."""

import argparse
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import compare
import language
import precision
import streams
from speeds import GENAI, LLAMA, UNTUNED, Speeds

from strop.report.peers.engines import is_installed

_TEXT_SIZES = "--dim batch_size=1 --dim sequence_length=128"


@dataclass(frozen=True)
class Job:
    """One model on one number of threads."""

    model: Path
    threads: int
    scratch: Path  # an empty folder
    databases: Path  # where the tuning databases are kept
    genai_python: Path | None
    llama_bench: Path | None

    def database(self, kind: str) -> Path:
        return self.databases / f"{self.model.stem}-{self.threads}-{kind}.db"


@dataclass(frozen=True)
class Part:
    folder: str  # inside the folder of models
    pattern: str  # of its models there
    script: ModuleType
    flags: str
    brief_flags: str  # which override those, to show quickly that everything runs
    measure: Callable[[Job, argparse.Namespace], list[Speeds]]
    needs: Callable[[Path], bool] = lambda _: True  # whether a model has the files that this part needs beside it

    def models(self, folder: Path) -> list[Path]:
        return sorted(filter(self.needs, (folder / self.folder).glob(self.pattern)))

    def command(self, is_brief: bool) -> str:
        flags = f"{self.flags} {self.brief_flags}" if is_brief else self.flags
        return f"{self.script.__name__}.py {flags}"

    def options(self, model: Path, is_brief: bool) -> argparse.Namespace:
        """Return the options as the script would read them from its own command line."""
        _, *flags = shlex.split(self.command(is_brief))
        parser: argparse.ArgumentParser = self.script.make_parser()
        return parser.parse_args([*flags, "--", str(model)])


def _drop_missing_peers(options: argparse.Namespace, packages: dict[str, str] | None = None) -> list[str]:
    """Leave only the installed peers in the options, and return a note for each other."""
    needed = {peer: packages[peer] if packages else peer for peer in options.vs}
    options.vs = [peer for peer, package in needed.items() if is_installed(package)]
    return [f"{package} is not installed" for peer, package in needed.items() if peer not in options.vs]


def _fixed_shapes(job: Job, options: argparse.Namespace) -> list[Speeds]:
    notes = _drop_missing_peers(options)
    database = job.scratch / "tuning.db"
    result = compare.measure(str(job.model), job.threads, options, job.scratch, database)
    if options.time:
        shutil.copy(database, job.database("float32"))
    speeds = result.speeds
    speeds.extras["Compile s"] = result.compile_s[UNTUNED]
    speeds.notes += notes
    return [speeds]


def _stream(job: Job, options: argparse.Namespace) -> list[Speeds]:
    notes = _drop_missing_peers(options)
    speeds = streams.beside_peers(streams.load_stream(job.model, job.scratch, options), job.threads, options)
    if not job.model.with_suffix("").is_dir():
        notes.append("its requests are noise, at sizes that Strop picks")
    speeds.notes += notes
    return [speeds]


def _plain_loop(job: Job, options: argparse.Namespace) -> list[Speeds]:
    return language.in_plain_loop(language.LanguageModel(job.model, job.scratch), job.threads, options)


def _gguf_beside(model: Path) -> Path | None:
    return min(model.parent.glob("*.gguf"), default=None)


def _is_for_genai(model: Path) -> bool:
    return model.with_name("genai_config.json").exists()


def _with_state(job: Job, options: argparse.Namespace) -> list[Speeds]:
    options.gguf = _gguf_beside(job.model)
    options.llama_bench = job.llama_bench if options.gguf else None
    options.genai_python = job.genai_python if _is_for_genai(job.model) else None
    results = language.with_state(language.LanguageModel(job.model, job.scratch), job.threads, options)
    if not options.genai_python:
        results[0].notes.append(f"{GENAI} did not run: it needs --genai-python and a genai_config.json")
    if not options.llama_bench:
        results[0].notes.append(f"{LLAMA} did not run: it needs --llama-bench and a .gguf file")
    return results


def _has_real_inputs(model: Path) -> bool:
    return (model.with_suffix("") / "unseen").is_dir()


def _at_tolerance(job: Job, options: argparse.Namespace) -> list[Speeds]:
    notes = _drop_missing_peers(options, precision.NARROW_PEERS)
    options.inputs = job.model.with_suffix("")
    if job.database("float32").exists():  # the float32 part has spent that tuning time already
        options.float_db = job.database("float32")
    speeds = precision.measure(str(job.model), job.threads, options, job.scratch)
    shutil.copy(job.scratch / "tuned.db", job.database(f"{options.tolerance:g}"))
    speeds.notes += notes
    return [speeds]


def _streams_part(folder: str, flags: str) -> Part:
    return Part(folder, "*.onnx", streams, f"--parts peers --tune 0 {flags}", "--requests 2", _stream)


def _tolerance_part(flags: str) -> Part:
    flags += f" --float-time 60 --seconds 3 {_TEXT_SIZES}"
    brief = "--time 1 --float-time 0 --seconds 0"
    return Part("float32", "*.onnx", precision, flags, brief, _at_tolerance, _has_real_inputs)


_BRIEF_LANGUAGE = "--prompt 4 --steps 2 --long 0 --rounds 1"

# The most important come first, in case a run is cut short.
PARTS = {
    "float32": Part(
        "float32", "*.onnx", compare, f"--time 60 --seconds 5 {_TEXT_SIZES}", "--time 1 --seconds 0", _fixed_shapes
    ),
    "int8": Part("int8", "*.onnx", compare, f"--time 0 --seconds 3 {_TEXT_SIZES}", "--seconds 0", _fixed_shapes),
    "streams": _streams_part("streams", "--requests 60"),
    "language": Part("language", "*/model.onnx", language, "--parts plain --rounds 5", _BRIEF_LANGUAGE, _plain_loop),
    "state": Part(
        "language",
        "*/model.onnx",
        language,
        "--parts state --rounds 5",
        _BRIEF_LANGUAGE,
        _with_state,
        needs=lambda model: bool(_gguf_beside(model)) or _is_for_genai(model),
    ),
    "tolerance": _tolerance_part("--tolerance 2e-3 --time 30 --vs openvino-narrow"),
    "branches": _streams_part("branches", "--requests 30 --vs onnxruntime"),
    "loose-tolerance": _tolerance_part("--tolerance 5e-2 --time 45 --vs onnxruntime-int8 --threads 2"),
}
