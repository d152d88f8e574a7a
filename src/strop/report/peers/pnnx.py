"""Convert an ONNX model to ncnn's format with pnnx, ncnn's own converter."""

import importlib.metadata
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from strop.errors import StropError
from strop.ir.loops import Array
from strop.system.processes import run_program

_TYPES = {"float": "f", "int": "i", "uint": "u"}
_NO_BATCH_AXIS = 233  # as ncnn spells it


@dataclass(frozen=True)
class Blob:
    """An input or output as ncnn knows it."""

    name: str
    batch_axis: int  # which ncnn holds apart from the others


@dataclass(frozen=True)
class Converted:
    graph: Path
    weights: Path
    inputs: dict[str, Blob]  # by their names in the ONNX model
    outputs: dict[str, Blob]


def convert(path: str, feeds: Mapping[str, Array], folder: Path) -> Converted:
    """Write the model into `folder`, in float32 and for the shapes of `feeds`."""
    model = onnx.load(path)
    onnx.save(model, folder / "model.onnx")  # pnnx writes beside its input
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value.name for value in model.graph.input if value.name not in stored]
    shapes = ",".join(_describe(feeds[name]) for name in inputs)

    # The package imports PyTorch, which its program does not need.
    program = str(importlib.metadata.distribution("pnnx").locate_file("pnnx/pnnx"))
    command = [program, "model.onnx", "fp16=0", f"inputshape={shapes}"]
    done = run_program(command, folder)
    example = folder / "model_ncnn.py"
    if done.status != 0 or not example.exists():
        last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise StropError(": ".join([f"pnnx could not convert it (status {done.status})", *last_words]))

    script = example.read_text("utf-8")
    return Converted(
        folder / "model.ncnn.param",
        folder / "model.ncnn.bin",
        {name: _blob(f"in{i}", script) for i, name in enumerate(inputs)},
        {value.name: _blob(f"out{i}", script) for i, value in enumerate(model.graph.output)},
    )


def _describe(array: Array) -> str:
    """As in `[1,3,224,224]f32`."""
    dtype = re.sub(r"^[a-z]+", lambda kind: _TYPES.get(kind[0], kind[0]), array.dtype.name)
    return f"[{','.join(map(str, array.shape))}]{dtype}"


def _blob(name: str, script: str) -> Blob:
    """pnnx says which axis it took for the batch only in the example script that it writes."""
    found = re.search(rf"\b{name}\.numpy\(.*batch_index=(\d+)", script)
    return Blob(name, int(found[1]) if found else _NO_BATCH_AXIS)
