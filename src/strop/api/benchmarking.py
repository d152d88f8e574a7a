"""`strop.bench`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from strop.api.compiling import is_compiled, open_model, seeded_feeds
from strop.api.tasks import as_names, checked_seconds
from strop.compiler.prepare import Shapes, with_shapes_of
from strop.errors import InputError
from strop.files import PathLike
from strop.frontend import Source, load_proto
from strop.ir.loops import Array
from strop.report.bench import Comparison, compare
from strop.report.engines import check_peers


def bench(
    model: Source,
    *,
    vs: str | Sequence[str] = (),
    time: float = 5,
    inputs: Mapping[str, Array] | None = None,
    shapes: Shapes | None = None,
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    seed: int = 0,
) -> Comparison:
    """Time a model or a `.strop` file for `time` seconds, and compare its speed and outputs with those of `vs`.

    vs: "onnxruntime", "openvino" or both. Each engine runs in a process of its own, and they take turns.
    """
    peers, seconds = list(dict.fromkeys(name.lower() for name in as_names(vs, ","))), checked_seconds(time)
    check_peers(peers)
    if peers and is_compiled(model):
        raise InputError(f"{peers[0]} cannot run a .strop file. Give the ONNX model to compare with it.")
    compiled = open_model(model, with_shapes_of(inputs, shapes), target, threads, db, exact)
    with TemporaryDirectory(prefix="strop-") as folder:
        saved, original = Path(folder, "model.strop"), Path(folder, "model.onnx")
        compiled.save(saved)
        if isinstance(model, str | os.PathLike) and os.path.isfile(model):
            original = Path(model)
        elif peers:
            original.write_bytes(load_proto(model).SerializeToString())
        return compare(saved, original, inputs or seeded_feeds(compiled, seed), peers, compiled.threads, seconds)
