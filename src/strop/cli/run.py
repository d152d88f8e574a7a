"""`strop run`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

import strop
from strop.cli import options as o
from strop.errors import InputError

if TYPE_CHECKING:
    from strop.api.running import Outputs

_HEADINGS = ("Output", "Type", "Shape", ">Least", ">Greatest")


def run(
    model: o.RunnableArgument,
    inputs: o.Inputs = None,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="PATH",
            help="Write the outputs to this `.npz` file. For a folder of requests, name a new or empty folder. "
            "Each request's outputs get that request's file name.",
        ),
    ] = None,
    *,
    options: o.ModelOptions,
    device: o.Devices = None,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Run a model once, and summarise its outputs.

    If --inputs names a folder, each request in it is run.

    \b
    Example:
        strop run resnet18.strop -o outputs.npz

    With --json, each of `outputs` has `name`, `shape` and `dtype`. For a folder, each of `requests` has a `name` and
    such `outputs`.
    """
    from strop.cli.output import print_json, print_table
    from strop.compiler.samples import request_files, write_arrays
    from strop.system.files import refuse_to_replace

    files = request_files(inputs) if inputs and os.path.isdir(inputs) else []
    if output and files:
        _make_empty_folder(output)
    elif output:
        refuse_to_replace(output, o.input_files([model, inputs], options, db))
    returned = strop.run(model, cast(Path, inputs), device=device, db=db, **options, seed=seed)

    if not files:
        outputs = cast("Outputs", returned)
        if output:
            write_arrays(output, dict(outputs))
        if as_json:
            print_json({"outputs": _described(outputs)})
        else:
            print_table(_HEADINGS, _rows(outputs))
        return
    by_file = dict(zip((file.name for file in files), cast("list[Outputs]", returned)))
    if output:
        for name, outputs in by_file.items():
            write_arrays(output / name, dict(outputs))
    if as_json:
        print_json({"requests": [{"name": name, "outputs": _described(outputs)} for name, outputs in by_file.items()]})
    else:
        print_table(("Request", *_HEADINGS), ((name, *row) for name in by_file for row in _rows(by_file[name])))


def _make_empty_folder(path: Path) -> None:
    """The outputs take their requests' file names, so a folder with files in it may be that of some requests."""
    try:
        path.mkdir(exist_ok=True)
        is_empty = not os.listdir(path)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}. Choose another output.") from None
    if not is_empty:
        raise InputError(f"{path} is not empty, and its files could be lost. Give a new folder for the outputs.")


def _described(outputs: "Outputs") -> list["strop.TensorInfo"]:
    return [strop.TensorInfo(name, list(array.shape), array.dtype.name) for name, array in outputs]


def _rows(outputs: "Outputs") -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for name, array in outputs:
        extremes = [f"{array.min():.6g}", f"{array.max():.6g}"] if array.size else ["", ""]
        rows.append((name, array.dtype.name, list(array.shape), *extremes))
    return rows
