"""`strop.bench`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path

from strop.api.devices import Devices, place_of
from strop.api.extensions.plugins import Plugins, options_of
from strop.api.models import ExampleInputs, TorchModel, as_source
from strop.api.runnable import is_compiled, runnable_model
from strop.api.tasks import as_names, checked_seconds
from strop.codegen.feeds import check_names
from strop.compiler.expected import ExpectedSizes
from strop.compiler.options import Dims, Names, Options, Shapes
from strop.compiler.samples import Feeds, Inputs
from strop.compiler.tolerance import DEFAULT_TOLERANCE, ToleranceLike
from strop.errors import InputError
from strop.export.toolchain import scratch_folder
from strop.frontends.onnx import Source
from strop.frontends.onnx.interface import write_cut
from strop.frontends.onnx.source import copy_of
from strop.frontends.onnx.writing import write_model
from strop.frontends.sources import load_model
from strop.graph.pipeline import Pipeline
from strop.measure.tracing import refusal_of_noise
from strop.report.peers.bench import SideBySide
from strop.report.peers.comparison import Comparison
from strop.report.peers.engines import STROP, check_peers
from strop.report.peers.on_device import AloneOnDevice
from strop.runtime import Model
from strop.runtime.time_limit import TimeLimit
from strop.system.files import PathLike

_MOST_REQUESTS = 2000  # in a stream of noise
_MOST_REFUSED = 32  # of the first made-up requests, before real ones are asked for


def bench(
    model: Source | TorchModel,
    *,
    example_inputs: ExampleInputs = None,
    vs: str | Sequence[str] = (),
    time: float = 5,
    inputs: Inputs = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    tolerance: ToleranceLike = None,
    seed: int = 0,
    device: Devices = None,
) -> Comparison:
    """Measure the latency of a model or a `.strop` file, alone or beside other engines.

    With open sizes, each engine serves the same stream of requests, each once. They come from `inputs`, or else are
    noise. Without `inputs`, a language model repeats a few prompts and steps, and its timings give tokens a second.
    Outputs are compared for every request in `inputs`, even those that are not timed.

    vs: The engines whose speed and outputs to compare: any of `"onnxruntime"`, `"openvino"` and `"ncnn"`. Each runs in
        a process of its own, and they take turns.
    time: How many seconds to measure for.
    seed: The seed of the noise.
    device: The machine to measure on, such as `"ssh://user@host"`. Other engines run only on this machine.

    The other arguments are those of `strop.compile`.
    """
    peers = list(dict.fromkeys(name.lower() for name in as_names(vs, ",")))
    seconds = checked_seconds(time)
    if peers and device:
        raise InputError(f"{peers[0]} cannot run on another device. Leave out --vs, or run strop bench there.")
    check_peers(peers)
    options = options_of(shapes, target, threads, exact, dims, outputs, opt_level, pipeline, plugins, inputs, tolerance)
    model = as_source(model, example_inputs, options)
    if peers and is_compiled(model):
        raise InputError(f"{peers[0]} cannot run a .strop file. Give the ONNX model to compare with it.")
    if peers:
        model = load_model(model)  # only once, since a .pt2 file is slow to read
    with place_of(options, device, target, threads) as place:
        compiled, expected = runnable_model(model, place, db, target, threads)
        structured = (*compiled._signature.structured_inputs, *compiled._signature.structured_outputs)
        if peers and structured:
            raise InputError(f"--vs compares plain tensors, and {structured[0].name!r} is not one. Leave out --vs.")
        requests = _requests(compiled, expected, options, seed, runs_here=not place.worker)
        if place.worker:
            alone = AloneOnDevice(place.worker, place.options.device, compiled._program, compiled.threads, seconds)
            return _timed(alone, requests, expected, options)

    if peers and compiled._signature.is_quantized and _is_generation(expected, options):
        requests = (_with_real_past(compiled, expected, feeds, seed) for feeds in requests)
    with scratch_folder() as folder:
        saved = folder / "model.strop"
        compiled.save(saved)
        original = _file_for_peers(model, compiled, bool(outputs), folder / "model.onnx") if peers else None
        budget = options.tolerance or DEFAULT_TOLERANCE
        untimed = requests if options.has_inputs else ()  # what the timing leaves of them, since this is an iterator
        side_by_side = SideBySide({STROP: saved}, original, peers, compiled.threads, seconds, budget, untimed)
        return _timed(side_by_side, requests, expected, options)


def _timed(
    engines: SideBySide | AloneOnDevice, requests: Iterator[Feeds], expected: ExpectedSizes, options: Options
) -> Comparison:
    """Time the engines in the way that suits the requests."""
    if options.feeds or not expected.sizes.axes:
        return engines.repeat(next(requests))
    if _is_generation(expected, options):
        generation = list(requests)
        timed = engines.generation(generation, replace(expected, requests=tuple(map(expected.request_of, generation))))
    else:
        timed = engines.stream(requests, expected)
    return replace(timed, open_dims=expected.open_dims)


def _is_generation(expected: ExpectedSizes, options: Options) -> bool:
    """Whether the requests are a language model's made-up prompts and steps."""
    return bool(expected.decoder) and not options.has_inputs


def _requests(model: Model, expected: ExpectedSizes, options: Options, seed: int, runs_here: bool) -> Iterator[Feeds]:
    """Return the user's requests, or else noise."""
    if options.feeds:
        check_names(options.feeds, model._inputs, model._signature)
        return iter([{name: options.feeds[name] for name in model._inputs}])
    if options.hints.samples:
        return map(expected.arrays_of, options.hints.samples)
    count = len(expected.requests) if _is_generation(expected, options) else _MOST_REQUESTS
    noise: Iterator[Feeds] = islice(expected.noise_stream(seed), count)
    # Plain noise has only the tokens 0 and 1, on which a text model magnifies its roundings many times.
    is_quantized_text = model._signature.is_quantized and bool(expected.table_rows)
    if model.accuracy or is_quantized_text:
        noise = map(expected.lifelike, noise, repeat(seed))
    return _those_that_run(model, noise) if expected.sizes.decided and runs_here else noise


def _with_real_past(model: Model, expected: ExpectedSizes, feeds: Feeds, seed: int) -> Feeds:
    """Fill a request's caches by running a prompt. With noise in them, one rounding can change every output."""
    decoder = expected.decoder
    assert decoder
    request = expected.request_of(feeds)
    past = decoder.lengths(request).past
    prompt = decoder.with_lengths(request, new=past, past=0)
    if not past or not decoder.new or expected.sizes.unmet(prompt):
        return feeds
    caches = model._program.manifest.caches
    presents = model.run([cache.present for cache in caches], expected.noise(prompt, seed + 1))
    return {**feeds, **{cache.past: present for cache, present in zip(caches, presents)}}


def _those_that_run(model: Model, noise: Iterator[Feeds]) -> Iterator[Feeds]:
    """Noise may pick a branch that its sizes do not suit, or ask for a size that cannot be."""
    has_run = False
    refusal = None
    for count, feeds in enumerate(noise, 1):
        try:
            model.run(None, feeds, TimeLimit())
        except InputError as error:
            refusal = error
            if count == _MOST_REFUSED and not has_run:
                break
        else:
            has_run = True
            yield feeds
    if not has_run:
        raise refusal_of_noise("the model", refusal)


def _file_for_peers(model: Source, compiled: Model, is_cut: bool, spare: Path) -> Path:
    """Return the user's ONNX file, or else write one that peers can read at `spare`."""
    loaded = load_model(model)
    has_linked_data = len(loaded.files) > 1 and loaded.path and loaded.path.is_symlink()  # which peers may refuse
    if is_cut or has_linked_data:
        write_cut(loaded, compiled._outputs, spare)
    elif loaded.path:
        return loaded.path
    else:
        write_model(copy_of(loaded.proto), spare)
    return spare
