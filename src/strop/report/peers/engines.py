"""The engines that can be compared, each loaded at its fastest float32 settings.

To add a peer, write its loader and list it in PEERS under the name of its Python module.
"""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import TypeAlias

from strop.errors import InputError, StropError
from strop.extras import how_to_install
from strop.ir.loops import Array
from strop.runtime import load

STROP = "strop"
REFEREE = "onnxruntime"  # decides who is wrong when Strop and another peer disagree

Feeds: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class EngineSetup:
    """What to load. Every engine is told the sizes that Strop was compiled for, and no others."""

    path: str
    feeds: Feeds  # of one request
    threads: int
    open_axes: Container[tuple[str, int]] = ()  # whose sizes differ between requests: the input, and the axis
    is_optimised: bool = True  # if not, the referee runs each node as it is written, and ignores `accuracy_level`
    keeps_float32: bool = True  # if not, OpenVINO picks bfloat16 or float16 on some processors

    def known_sizes(self, name: str) -> list[int | None]:
        return [None if (name, axis) in self.open_axes else size for axis, size in enumerate(self.feeds[name].shape)]


@dataclass(frozen=True)
class LoadedEngine:
    """A loaded model. `bind` takes a request's inputs, and returns the call that is timed."""

    version: str
    output_names: Sequence[Iterable[str]]  # an engine may know one output by several names
    bind: Callable[[Feeds], Callable[[], Sequence[Array]]]
    is_quantized: bool = False  # only Strop tells


Loader: TypeAlias = Callable[[EngineSetup], LoadedEngine]
PeerLoader: TypeAlias = Callable[[ModuleType, EngineSetup], LoadedEngine]


def _load_strop(setup: EngineSetup) -> LoadedEngine:
    model = load(setup.path, threads=setup.threads)
    version = importlib.metadata.version(STROP)
    is_quantized = model._signature.is_quantized
    if model._signature.structured_outputs:  # which are no arrays, so the program's own tensors are taken
        tensors = [[name] for name in model._outputs]
        return LoadedEngine(version, tensors, lambda feeds: partial(model._loaded_program.run, feeds), is_quantized)
    # An output with no name is not compared. ONNX Runtime leaves anything in the spare rows of a window-sized cache.
    windows = {cache.present for cache in model._program.manifest.caches if cache.window}
    names = [[] if output.name in windows else [output.name] for output in model.get_outputs()]
    return LoadedEngine(version, names, lambda feeds: partial(model.run, None, feeds), is_quantized)


def _load_onnxruntime(ort: ModuleType, setup: EngineSetup) -> LoadedEngine:
    options = ort.SessionOptions()
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if setup.is_optimised else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = setup.threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    source: str | bytes = setup.path
    if not setup.is_optimised:
        from strop.frontends.onnx.interface import without_accuracy_levels  # imports onnx, which timed engines do not

        source = without_accuracy_levels(Path(setup.path)) or source
        folder = os.path.dirname(os.path.abspath(setup.path))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    create = partial(ort.InferenceSession, source, options, providers=["CPUExecutionProvider"])
    session = create()

    sizes: dict[str, set[int | None]] = defaultdict(set)
    for value in session.get_inputs():
        for dimension, size in zip(value.shape, setup.known_sizes(value.name)):
            if isinstance(dimension, str):
                sizes[dimension].add(size)
    # Some exporters give unrelated dimensions one name.
    known = {dimension: seen for dimension, seen in sizes.items() if len(seen) == 1 and None not in seen}
    for dimension, seen in known.items():
        options.add_free_dimension_override_by_name(dimension, *seen)
    if known:
        session = create()

    names = [output.name for output in session.get_outputs()]
    return LoadedEngine(ort.__version__, [[name] for name in names], lambda feeds: partial(session.run, names, feeds))


def _load_openvino(ov: ModuleType, setup: EngineSetup) -> LoadedEngine:
    threads = setup.threads
    core = ov.Core()
    model = core.read_model(setup.path)
    # OpenVINO drops inputs that nothing reads.
    used = [name for port in model.inputs for name in port.get_names() if name in setup.feeds]
    if model.is_dynamic():
        shapes = {name: [-1 if size is None else size for size in setup.known_sizes(name)] for name in used}
        model.reshape({name: ov.PartialShape(shape) for name, shape in shapes.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if setup.keeps_float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    compiled = core.compile_model(model, "CPU", settings)
    if compiled.get_property("INFERENCE_NUM_THREADS") < threads:
        # The latency hint stops at one thread a core, while the other engines use all that were asked for.
        compiled = core.compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
    request = compiled.create_infer_request()

    def bind(feeds: Feeds) -> Callable[[], Sequence[Array]]:
        inputs = {name: feeds[name] for name in used}
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return LoadedEngine(ov.__version__.partition("-")[0], [port.get_names() for port in compiled.outputs], bind)


def _load_ncnn(ncnn: ModuleType, setup: EngineSetup) -> LoadedEngine:
    from strop.report.peers.pnnx import convert  # imports onnx, which the other engines' processes can do without

    if setup.open_axes:
        raise StropError("its converter takes fixed shapes. Give --shapes to compare with it")
    net = ncnn.Net()
    options = net.opt
    options.num_threads = setup.threads
    options.use_vulkan_compute = False
    options.use_winograd_convolution = options.use_sgemm_convolution = options.use_packing_layout = True
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = False
    options.use_bf16_packed = options.use_bf16_storage = False
    with TemporaryDirectory() as folder:
        model = convert(setup.path, setup.feeds, Path(folder))
        if net.load_param(str(model.graph)) or net.load_model(str(model.weights)):
            raise StropError("it cannot load what pnnx made of the model")

    def bind(feeds: Feeds) -> Callable[[], Sequence[Array]]:
        inputs = {}
        for name, blob in model.inputs.items():
            if blob.name in net.input_names():
                array = feeds[name].astype("int32" if feeds[name].dtype.kind in "iu" else "float32", order="C")
                inputs[blob.name] = ncnn.Mat(array, batch_index=blob.batch_axis).clone()  # into ncnn's own alignment
        return partial(run, inputs)

    def run(inputs: Mapping[str, object]) -> list[Array]:
        outputs = []
        with net.create_extractor() as extractor:
            for name, mat in inputs.items():
                extractor.input(name, mat)
            for name, blob in model.outputs.items():
                status, mat = extractor.extract(blob.name)
                if status:
                    raise StropError(f"it could not compute {name!r} (status {status})")
                outputs.append(mat.numpy(batch_index=blob.batch_axis))
        return outputs

    return LoadedEngine(ncnn.__version__, [[name] for name in model.outputs], bind)


PEERS: Mapping[str, PeerLoader] = {"onnxruntime": _load_onnxruntime, "openvino": _load_openvino, "ncnn": _load_ncnn}


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def check_peers(peers: Iterable[str]) -> None:
    """Raise InputError unless every peer is known and installed. Imports none of them."""
    remedy = how_to_install("bench")
    for peer in peers:
        if peer not in PEERS:
            raise InputError(f"unknown peer {peer!r}: choose from {', '.join(PEERS)}. {remedy}")
        if peer == "ncnn":
            for module in ("ncnn", "pnnx"):
                if not is_installed(module):  # no extra can list pnnx without bringing in PyTorch
                    raise InputError(f"{module} is not installed: run pip install --no-deps ncnn pnnx")
        if not is_installed(peer):
            raise InputError(f"{peer} is not installed. {remedy}")


def import_engine(name: str) -> Loader:
    """Import an engine with its usage reporting off. This changes the process, so only workers call it."""
    if name == STROP:
        return _load_strop
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Importing openvino reports the import through this package, and uses a stub if it cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return partial(PEERS[name], importlib.import_module(name))
