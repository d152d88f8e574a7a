"""`strop.bench`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from strop.api.compiling import fixed_model, is_compiled, seeded_feeds
from strop.api.tasks import as_names, checked_seconds
from strop.compiler.prepare import Dims, Names, Options, Shapes, with_shapes_of
from strop.errors import InputError
from strop.files import PathLike
from strop.frontend import Source
from strop.frontend.interface import write_cut
from strop.frontend.source import load_source
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.report.bench import Comparison, compare
from strop.report.engines import check_peers
from strop.runtime import Model
from strop.runtime.feeds import check_names


def bench(
    model: Source,
    *,
    vs: str | Sequence[str] = (),
    time: float = 5,
    inputs: Mapping[str, Array] | None = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int = 3,
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    seed: int = 0,
) -> Comparison:
    """Time a model or a `.strop` file for `time` seconds, and compare its speed and outputs with those of `vs`.

    vs: any of "onnxruntime", "openvino" and "ncnn". Each engine runs in a process of its own, and they take turns.
    """
    peers, seconds = list(dict.fromkeys(name.lower() for name in as_names(vs, ","))), checked_seconds(time)
    check_peers(peers)
    if peers and is_compiled(model):
        raise InputError(f"{peers[0]} cannot run a .strop file. Give the ONNX model to compare with it.")
    options = Options.of(with_shapes_of(inputs, shapes), target, threads, exact, dims, outputs, opt_level)
    compiled = fixed_model(model, options, db, target, threads)
    if inputs:
        check_names(inputs, compiled._inputs, compiled._signature)
    feeds = {name: inputs[name] for name in compiled._inputs} if inputs else seeded_feeds(compiled, seed)
    with TemporaryDirectory(prefix="strop-") as folder:
        compiled.save(saved := Path(folder, "model.strop"))
        original = _file_for_peers(model, compiled, bool(outputs), Path(folder, "model.onnx")) if peers else None
        return compare(saved, original, feeds, peers, compiled.threads, seconds)


def _file_for_peers(model: Source, compiled: Model, is_cut: bool, spare: Path) -> Path:
    loaded = load_source(model)
    has_linked_data = loaded.outside and loaded.path and loaded.path.is_symlink()  # which peers may refuse
    if is_cut or has_linked_data:
        write_cut(loaded, {y.name: TensorType(tuple(y.shape), y.dtype) for y in compiled.get_outputs()}, spare)
    elif loaded.path:
        return loaded.path
    else:
        spare.write_bytes(loaded.proto.SerializeToString())
    return spare
