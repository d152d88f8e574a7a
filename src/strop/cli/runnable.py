"""A model to run, from an ONNX file or a compiled one."""

from collections.abc import Mapping
from pathlib import Path

import strop
from strop.compiler.accuracy import seeded_inputs
from strop.ir.loops import Array
from strop.ir.tensor import Shape, TensorType
from strop.runtime.file import is_program


def is_compiled(model: str) -> bool:
    return model.lower().endswith(".strop") or (Path(model).is_file() and is_program(model))


def open_model(
    model: str, shapes: Mapping[str, Shape], target: str | None, threads: int | None, db: Path | None, exact: bool
) -> strop.Model:
    if is_compiled(model):
        return strop.load(model, threads=threads)
    return strop.compile(model, shapes=shapes, target=target, threads=threads, db=db, exact=exact)


def seeded_feeds(model: strop.Model, seed: int) -> dict[str, Array]:
    return seeded_inputs({x.name: TensorType(tuple(x.shape), x.dtype) for x in model.get_inputs()}, seed)
