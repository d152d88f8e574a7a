"""`strop.bench`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from strop.api.compiling import fixed_model, is_compiled, seeded_feeds
from strop.api.devices import Devices, place_of
from strop.api.extensions.plugins import Plugins, options_of
from strop.api.tasks import as_names, checked_seconds
from strop.codegen.feeds import check_names
from strop.compiler.prepare import Dims, Names, Shapes, with_shapes_of
from strop.errors import InputError
from strop.export.toolchain import scratch_folder
from strop.frontends.onnx import Source
from strop.frontends.onnx.interface import write_cut
from strop.frontends.onnx.source import load_source
from strop.graph.pipeline import Pipeline
from strop.ir.dtypes import DType
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.report.peers.bench import Comparison, compare, time_on
from strop.report.peers.engines import check_peers
from strop.runtime import Model
from strop.system.files import PathLike


def bench(
    model: Source,
    *,
    vs: str | Sequence[str] = (),
    time: float = 5,
    inputs: Mapping[str, Array] | None = None,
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
    seed: int = 0,
    device: Devices = None,
) -> Comparison:
    """Time a model or a `.strop` file for `time` seconds, and compare its speed and outputs with those of `vs`.

    vs: any of "onnxruntime", "openvino" and "ncnn". Each engine runs in a process of its own, and they take turns.
    device: where to time it, such as "ssh://user@host". Peers run only here.
    """
    peers = list(dict.fromkeys(name.lower() for name in as_names(vs, ",")))
    seconds = checked_seconds(time)
    if peers and device:
        raise InputError(f"{peers[0]} cannot run on another device. Leave out --vs, or run strop bench there.")
    check_peers(peers)
    if peers and is_compiled(model):
        raise InputError(f"{peers[0]} cannot run a .strop file. Give the ONNX model to compare with it.")
    options = options_of(
        with_shapes_of(inputs, shapes), target, threads, exact, dims, outputs, opt_level, pipeline, plugins
    )
    with place_of(options, device, target, threads) as place:
        compiled = fixed_model(model, place, db, target, threads)
        if inputs:
            check_names(inputs, compiled._inputs, compiled._signature)
        feeds = {name: inputs[name] for name in compiled._inputs} if inputs else seeded_feeds(compiled, seed)
        if place.worker:
            return time_on(place.worker, place.options.device, compiled._program, compiled.threads, feeds, seconds)
    with scratch_folder() as folder:
        saved = folder / "model.strop"
        compiled.save(saved)
        original = _file_for_peers(model, compiled, bool(outputs), folder / "model.onnx") if peers else None
        return compare(saved, original, feeds, peers, compiled.threads, seconds)


def _file_for_peers(model: Source, compiled: Model, is_cut: bool, spare: Path) -> Path:
    """Return the user's ONNX file, or else write one that peers can read at `spare`."""
    loaded = load_source(model)
    has_linked_data = len(loaded.files) > 1 and loaded.path and loaded.path.is_symlink()  # which peers may refuse
    if is_cut or has_linked_data:
        outputs = {y.name: TensorType(tuple(y.shape), DType.of(y.dtype)) for y in compiled.get_outputs()}
        write_cut(loaded, outputs, spare)
    elif loaded.path:
        return loaded.path
    else:
        spare.write_bytes(loaded.whole_proto().SerializeToString())
    return spare
