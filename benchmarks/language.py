#!/usr/bin/env python3
"""Measure language models beside other engines, and print the tables in Markdown.

    python benchmarks/language.py smollm2_q4/model.onnx --threads 1,2 \\
        --genai-python genai/bin/python --llama-bench llama.cpp/bin/llama-bench --gguf smollm2-Q4_0.gguf

Strop is untuned. Each engine has a process of its own and the same threads, and is stopped while another is timed.
They take turns, and a ratio is the median of those within each round.

The parts:
    plain     the loop that feeds each `present` back as its `past`, against ONNX Runtime
    state     a state in place, against onnxruntime-genai and llama.cpp if they are given, and the machine's bandwidth
    accuracy  the logits of a greedy generation, against ONNX Runtime's with float32 activations
    startup   compiling with no cache, loading a saved file, and memory
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Protocol

import numpy as np
from arguments import model_name, name_list, thread_list
from engine_process import EngineProcess
from markdown_tables import hardware, heading, row
from programs import Recipe
from speed_tables import label, speed_tables
from speeds import GENAI, LLAMA, ONNX_RUNTIME, UNTUNED, Speeds, in_turns, speeds_of_rounds

import strop
from strop.compiler.accuracy import BUDGET, relative_error
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.frontends.onnx.source import load_source
from strop.ir.loops import Array
from strop.ir.substitution import at_sizes
from strop.measure.work.peaks import measure_memory_rate
from strop.ops.indexing import Gather
from strop.ops.packed import PackedGather
from strop.report.peers.agreement import referee_outputs
from strop.report.peers.engines import EngineSetup, check_peers
from strop.targets import resolve_target

ENGINE = Path(__file__).with_name("language_engine.py")
MEGABYTE = 1e6
TEXT = "The river rises in the mountains of the north, and on its way to the sea it passes"
FLASH_ATTENTION = ("on", "off")  # llama.cpp gets the better of these in each case
LONG_ROUNDS = 3  # at the long context, which llama-bench must read anew in each round


class Case(NamedTuple):
    """A prompt of so many `tokens` if there is no context, and else so many steps."""

    context: int
    tokens: int

    def __str__(self) -> str:
        return f"Decoding after {self.context:,}" if self.context else f"Prompt of {self.tokens}"


class LanguageModel:
    """An ONNX file, what its inputs mean, and the files that are made for it in `folder`."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path = path
        self.folder = folder
        self.name = model_name(str(path))
        self.database = folder / "empty.db"
        self.database.touch()
        self.file_bytes = sum(file.stat().st_size for file in load_source(path).files)

        prepared = prepare(path, Options.of())
        self.expected = prepared.expected
        self.caches = prepared.graph.caches
        self.is_quantized = prepared.signature.is_quantized
        decoder = self.expected.decoder
        if not decoder or not decoder.new or not decoder.vocabulary or decoder.switches:
            sys.exit(f"error: {path} must take any number of tokens and a cache, and give `logits`.")
        self.decoder = decoder
        # A step reads a few rows of a table, and all of every other constant.
        kernels = (k for k in prepared.graph.kernels if not isinstance(k.variant.task.op, Gather | PackedGather))
        storages = {place.storage for kernel in kernels for place in kernel.inputs}
        self.read_bytes = sum(storage.type.nbytes for storage in storages if storage.role == "constant")

        caches = [
            {"past": cache.past, "present": cache.present, "shape": past.shape, "dtype": str(past.dtype)}
            for cache, past in zip(self.caches, self._pasts(0))
        ]
        names = {name: getattr(decoder, name) for name in ("tokens", "vocabulary", "masks", "positions")}
        self.interface = folder / "interface.json"
        self.interface.write_text(json.dumps({"caches": caches, **names}))

    def _pasts(self, length: int) -> list[Any]:
        request = self.decoder.with_lengths(self.expected.requests[0], new=1, past=length)
        return [at_sizes(self.expected.inputs[cache.past], request) for cache in self.caches]

    def cache_bytes(self, length: int) -> int:
        return sum(past.nbytes for past in self._pasts(length))

    def built(self, threads: int) -> Path:
        saved = self.folder / f"{threads}.strop"
        if not saved.exists():
            Recipe(self.path, threads).compile(self.database).save(saved)
        return saved

    def opening_words(self) -> list[int]:
        """Return the tokens of a text if the model's tokeniser is beside it, and else any."""
        file = self.path.with_name("tokenizer.json")
        if not file.exists():
            return list(np.random.default_rng(0).integers(0, self.decoder.vocabulary, 16).tolist())
        from tokenizers import Tokenizer

        return list(Tokenizer.from_file(str(file)).compile().encode(TEXT).ids)


# The engines


class Timed(Protocol):
    def seconds(self, case: Case) -> float: ...


class Engine(EngineProcess):
    """A process of language_engine.py."""

    def __init__(
        self, way: str, path: Path, model: LanguageModel, threads: int, python: str = sys.executable, **variables: str
    ) -> None:
        super().__init__(way, [python, ENGINE, way, path, str(threads), model.interface], variables)
        self.import_s: float = self.answer()
        self.bytes_after_import = self.resident_bytes()
        self.load_s: float = self.ask()

    def seconds(self, case: Case) -> float:
        return float(self.ask("decode", *case) if case.context else self.ask("prompt", case.tokens))


class LlamaBench:
    """llama.cpp's own benchmark, which is started for each turn. It warms up, and computes only the last logits."""

    def __init__(self, program: Path, gguf: Path, threads: int) -> None:
        self._command = [str(program), "--model", str(gguf), "--threads", str(threads), "--output", "json"]
        self.flash_attention: dict[Case, str] = {}
        self.version = ""  # known after a turn

    def seconds(self, case: Case) -> float:
        if case in self.flash_attention:
            return self._seconds(case, self.flash_attention[case])
        seconds, self.flash_attention[case] = min(
            (self._seconds(case, setting), setting) for setting in FLASH_ATTENTION
        )
        return seconds

    def _seconds(self, case: Case, flash_attention: str) -> float:
        prompt, steps = (0, case.tokens) if case.context else (case.tokens, 0)
        sizes = ["--n-prompt", str(prompt), "--n-gen", str(steps), "--n-depth", str(case.context)]
        command = [*self._command, *sizes, "--flash-attn", flash_attention, "--repetitions", "2"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"error: llama-bench failed:\n{done.stderr}")
        (result,) = json.loads(done.stdout)
        self.version = f"commit {result['build_commit']}"
        return float(min(result["samples_ns"]) / 1e9)


class BesideMemory:
    """Measures the memory's bandwidth just before each turn of an engine, as the best of several reads."""

    def __init__(self, engine: Timed, threads: int) -> None:
        self._engine = engine
        self._threads = threads
        self.turns: dict[Case, list[tuple[float, float]]] = {}  # bytes a second, and the engine's seconds

    def seconds(self, case: Case) -> float:
        rate = measure_memory_rate(resolve_target(), self._threads)
        seconds = self._engine.seconds(case)
        self.turns.setdefault(case, []).append((rate, seconds))
        return seconds

    def share(self, case: Case, bytes_a_step: int) -> float:
        return statistics.median(bytes_a_step * case.tokens / seconds / rate for rate, seconds in self.turns[case])

    def usual_rate(self, case: Case) -> float:
        return statistics.median(rate for rate, _ in self.turns[case])


# Speed


def race(model: LanguageModel, threads: int, engines: Mapping[str, Timed], case: Case, rounds: int) -> Speeds:
    times = in_turns(list(engines), lambda name, _: [engines[name].seconds(case)], rounds)
    speeds = speeds_of_rounds(model.name, threads, times)
    speeds.case = str(case)
    speeds.tokens = case.tokens
    return speeds


def in_plain_loop(model: LanguageModel, threads: int, options: argparse.Namespace) -> list[Speeds]:
    with ExitStack() as stack:
        ways = {UNTUNED: ("load", model.built(threads)), ONNX_RUNTIME: ("onnxruntime", model.path)}
        engines = {name: stack.enter_context(closing(Engine(*way, model, threads))) for name, way in ways.items()}
        cases = (Case(0, options.prompt), Case(options.prompt, options.steps))
        results = [race(model, threads, engines, case, options.rounds) for case in cases]
    for speeds in results:
        speeds.versions[ONNX_RUNTIME] = version(ONNX_RUNTIME)
    return results


def with_state(model: LanguageModel, threads: int, options: argparse.Namespace) -> list[Speeds]:
    versions = {}
    with ExitStack() as stack:
        ours = Engine("load+state", model.built(threads), model, threads)
        memory = BesideMemory(stack.enter_context(closing(ours)), threads)
        engines: dict[str, Timed] = {UNTUNED: memory}
        if options.genai_python:
            genai = Engine("genai", model.path, model, threads, options.genai_python)
            engines[GENAI] = stack.enter_context(closing(genai))
            versions[GENAI] = installed_version(options.genai_python, GENAI)
        llama = LlamaBench(options.llama_bench, options.gguf, threads) if options.llama_bench else None
        if llama:
            engines[LLAMA] = llama
        results = {case: race(model, threads, engines, case, rounds) for case, rounds in state_cases(options).items()}
    if llama:
        versions[LLAMA] = llama.version
    for case, speeds in results.items():
        speeds.versions = versions
        speeds.extras = bandwidth_columns(case, model, memory)
    return list(results.values())


def installed_version(python: str, package: str) -> str:
    program = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.check_output([python, "-c", program], text=True).strip()


def state_cases(options: argparse.Namespace) -> dict[Case, int]:
    """Return the cases with their numbers of rounds."""
    cases = dict.fromkeys([Case(0, options.prompt), Case(options.prompt, options.steps)], options.rounds)
    if options.long:
        cases[Case(options.long, options.steps)] = min(options.rounds, LONG_ROUNDS)
    return cases


def bandwidth_columns(case: Case, model: LanguageModel, memory: BesideMemory) -> dict[str, float]:
    """Return how much of the memory's bandwidth Strop's steps use. A prompt is limited by arithmetic instead."""
    if not case.context:
        return {}
    with_cache = model.read_bytes + model.cache_bytes(case.context + case.tokens // 2)
    return {
        "Memory GB/s": memory.usual_rate(case) / 1e9,
        "% used by weights": 100 * memory.share(case, model.read_bytes),
        "% with the cache": 100 * memory.share(case, with_cache),
    }


# The tables


def plain_table(models: Sequence[LanguageModel], options: argparse.Namespace) -> Iterator[str]:
    runs = (in_plain_loop(model, threads, options) for model in models for threads in options.threads)
    yield from speed_tables([speeds for run in runs for speeds in run])
    yield f"The plain loop. Decoding is {options.steps} steps, and every position of a prompt gets logits."


def state_table(models: Sequence[LanguageModel], options: argparse.Namespace) -> Iterator[str]:
    runs = (with_state(model, threads, options) for model in models for threads in options.threads)
    yield from speed_tables([speeds for run in runs for speeds in run])
    yield f"A state in place. Decoding is {options.steps} steps."
    if options.genai_python:
        yield "onnxruntime-genai computes logits for every position of a prompt, and the others only for the last."
    if options.llama_bench:
        yield "llama.cpp has a cache of float16 and picks no tokens. Each of its turns is the better of two runs."


def accuracy_table(models: Sequence[LanguageModel], options: argparse.Namespace) -> Iterator[str]:
    yield from heading("Model", "Engine", "RMS error", "Over ONNX Runtime's", "Largest error", "Same likeliest token")
    threads = max(options.threads)
    for model in models:
        prompt = model.opening_words()
        ways = {
            ONNX_RUNTIME: ("onnxruntime", model.path),
            "Strop, plain loop": ("load", model.built(threads)),
            "Strop, state": ("load+state", model.built(threads)),
        }
        saved = model.folder / "logits.npy"
        tokens: list[int] = []
        logits = {}
        for name, (way, path) in ways.items():
            with closing(Engine(way, path, model, threads)) as engine:
                tokens = engine.ask("generate", prompt, options.accuracy_steps, tokens, str(saved))
            logits[name] = np.load(saved)
        reference = logits[ONNX_RUNTIME]
        if model.is_quantized:
            reference = unrounded_logits(model, [*prompt, *tokens[:-1]], threads)[-len(tokens) :]
        errors = {name: math.sqrt(np.mean(np.square(own - reference, dtype=float))) for name, own in logits.items()}
        for name, own in logits.items():
            ratio = f"{errors[name] / errors[ONNX_RUNTIME]:.2f}x" if errors[ONNX_RUNTIME] else "-"
            largest = max(relative_error([got], [want]) for got, want in zip(own, reference))
            same = np.mean(own.argmax(-1) == reference.argmax(-1))
            yield row(model.name, label(name), f"{errors[name]:.3g}", ratio, f"{largest:.1e}", f"{same:.1%}")
    yield f"\nThe logits of {options.accuracy_steps} steps, on the tokens that ONNX Runtime picks."
    yield "They are compared with ONNX Runtime's when it keeps all activations in float32."
    yield f"The largest error is a share of a step's largest logit. A float32 model's budget is {BUDGET:.0e}."


def unrounded_logits(model: LanguageModel, tokens: Sequence[int], threads: int) -> Array:
    expected = model.expected
    request = model.decoder.with_lengths(expected.requests[0], new=len(tokens), past=0)
    feeds = {**expected.noise(request, seed=0), model.decoder.tokens: np.array([tokens])}
    open_axes = {(axis.input, axis.axis) for axis in expected.sizes.axes}
    outputs = referee_outputs(EngineSetup(str(model.path), feeds, threads, open_axes, is_optimised=False), [feeds])
    if not outputs:
        sys.exit(f"error: ONNX Runtime cannot run {model.path} with float32 activations.")
    return np.asarray(outputs[0]["logits"][0])


def startup_table(models: Sequence[LanguageModel], options: argparse.Namespace) -> Iterator[str]:
    memory = ("MB after the imports", "MB at the end", "Growth over weights and cache", "Peak MB")
    yield from heading("Model", "Way", "The call, s", "The imports, s", *memory)
    threads = max(options.threads)
    case = Case(options.prompt, options.steps)
    notes = []
    for model in models:
        cache_bytes = model.cache_bytes(sum(case))
        ways = {
            "strop.compile, no cache": ("compile+state", model.path),
            "strop.load": ("load+state", model.built(threads)),
            ONNX_RUNTIME: ("onnxruntime", model.path),
        }
        for name, (way, path) in ways.items():
            with TemporaryDirectory() as cache:
                variables = {"STROP_CACHE": cache, "STROP_DB": str(model.database)}
                with closing(Engine(way, path, model, threads, sys.executable, **variables)) as engine:
                    engine.seconds(case)
                    before, after, peak = engine.bytes_after_import, engine.resident_bytes(), engine.peak_bytes()
            growth = (after - before) / (model.file_bytes + cache_bytes)
            cells = (f"{before / MEGABYTE:.0f}", f"{after / MEGABYTE:.0f}", f"{growth:.2f}x", f"{peak / MEGABYTE:.0f}")
            yield row(model.name, label(name), f"{engine.load_s:.2f}", f"{engine.import_s:.2f}", *cells)
        sizes = f"{model.file_bytes / MEGABYTE:.0f} MB of ONNX files, and a cache of {cache_bytes / MEGABYTE:.1f} MB"
        notes.append(f"{model.name}: {sizes}.")
    yield f"\nResident memory, after a prompt of {case.context} and {case.tokens} steps. Strop uses a state."
    yield from notes


PARTS: dict[str, Callable[[Sequence[LanguageModel], argparse.Namespace], Iterator[str]]] = {
    "plain": plain_table,
    "state": state_table,
    "accuracy": accuracy_table,
    "startup": startup_table,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", type=Path, nargs="+", metavar="MODEL.onnx")
    add("--parts", type=name_list, default=list(PARTS), metavar="PART,...", help="(all)")
    add("--threads", type=thread_list, default=[1, 2], metavar="N,...", help="(1,2)")
    add(
        "--genai-python",
        metavar="PYTHON",
        help="that has onnxruntime-genai; the model's folder needs genai_config.json",
    )
    add("--llama-bench", type=Path, metavar="PROGRAM", help="of a llama.cpp that is built for this processor")
    add("--gguf", type=Path, metavar="FILE", help="the same model, for llama-bench")
    add("--prompt", type=int, default=128, metavar="TOKENS", help="also the context of decoding (128)")
    add("--steps", type=int, default=32, metavar="N", help="of decoding, in one turn (32)")
    add("--long", type=int, default=2048, metavar="TOKENS", help="the long context; 0 for none (2048)")
    add("--rounds", type=int, default=5, metavar="N", help=f"(5, and at most {LONG_ROUNDS} at the long context)")
    add("--accuracy-steps", type=int, default=200, metavar="N", help="(200)")
    return parser


def parse_options() -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args()
    if not PARTS.keys() >= set(options.parts):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if min(options.prompt, options.steps, options.rounds, options.accuracy_steps, options.long + 1) < 1:
        parser.error("--prompt, --steps, --rounds and --accuracy-steps must be at least 1, and --long at least 0")
    if bool(options.llama_bench) != bool(options.gguf) or (options.gguf and len(options.models) > 1):
        parser.error("--llama-bench and --gguf go together, and with one model")
    for file in filter(None, (options.genai_python, options.llama_bench, options.gguf)):
        if not os.path.isfile(file):
            parser.error(f"{file} is not a file")
    return options


def main() -> None:
    options = parse_options()
    with ExitStack() as stack:
        try:
            if options.parts != ["state"]:
                check_peers(["onnxruntime"])
            folders = (Path(stack.enter_context(TemporaryDirectory(prefix="strop-language-"))) for _ in options.models)
            models = list(map(LanguageModel, options.models, folders))
            for part in options.parts:
                for line in PARTS[part](models, options):
                    print(line, flush=True)
                print()
        except strop.StropError as error:
            sys.exit(f"error: {error}")
    print(f"{hardware()}.")


if __name__ == "__main__":
    main()
