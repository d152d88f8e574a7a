"""Command-line options that several of these scripts take."""

import argparse
import math
from pathlib import Path

import onnx

from strop.frontends.onnx import Binding, load_proto
from strop.frontends.onnx.inputs import share_of
from strop.ir.tensor import Shape

MODEL_HELP = "an .onnx file or zoo:NAME"


def name_list(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def thread_list(text: str) -> list[int]:
    counts = list(map(int, name_list(text)))
    if min(counts) < 1:
        raise ValueError(text)
    return counts


def duration(text: str) -> float:
    seconds = float(text.removesuffix("s"))
    if not 0 <= seconds < math.inf:
        raise ValueError(text)
    return seconds


def named_shape(text: str) -> tuple[str, Shape]:
    name, sizes = text.rsplit(":", 1)
    return name, tuple(map(int, sizes.split("x")))


def named_size(text: str) -> tuple[str, int]:
    name, size = text.rsplit("=", 1)
    return name, int(size)


def add_shape_options(parser: argparse.ArgumentParser) -> None:
    add, scope = parser.add_argument, "for each model that has it open; repeatable"
    add("--shapes", type=named_shape, action="append", default=[], metavar="NAME:1x3x8x8", help=f"an input, {scope}")
    add("--dim", type=named_size, action="append", default=[], metavar="NAME=N", help=f"a dimension, {scope}")


def binding_for(onnx_file: Path, options: argparse.Namespace) -> Binding:
    """The shapes and dimensions that this model needs, since one set of options serves a whole folder."""
    if not options.shapes and not options.dim:
        return Binding()
    graph = onnx.load(onnx_file, load_external_data=False).graph
    return share_of(graph, Binding(dict(options.shapes), dims=dict(options.dim)))


def as_file(source: str, folder: Path) -> Path:
    """Peers need a file, so a model from the zoo is written into `folder`."""
    if not source.startswith("zoo:"):
        return Path(source)
    onnx.save(load_proto(source), path := folder / f"{source.removeprefix('zoo:')}.onnx")
    return path


def model_name(source: str) -> str:
    """Exporters call every file model.onnx, so such a model takes the name of its folder."""
    if source.startswith("zoo:"):
        return source
    path = Path(source).absolute()
    return path.parent.name if path.stem == "model" else path.stem
