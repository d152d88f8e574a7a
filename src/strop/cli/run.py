"""`strop run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import strop
from strop.cli import options as o


def run(
    model: o.RunnableArgument,
    inputs: o.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write the outputs as .npz.")] = None,
    *,
    options: o.ModelOptions,
    device: o.Devices = None,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Run a model once, on --inputs or else on seeded noise."""
    from strop.cli.arrays import read_arrays, write_arrays
    from strop.cli.output import print_json, print_table
    from strop.runtime import TensorInfo
    from strop.system.files import refuse_to_replace

    feeds = read_arrays(inputs)
    if output:
        refuse_to_replace(output, o.input_files([model, inputs], options, db))
    results = strop.run(model, feeds, device=device, db=db, **options, seed=seed)
    described = [TensorInfo(name, list(array.shape), array.dtype.name) for name, array in results]
    if output:
        write_arrays(output, dict(results))
    if as_json:
        print_json({"outputs": described})
        return
    rows = []
    for info, (_, array) in zip(described, results):
        extremes = [f"{array.min():.6g}", f"{array.max():.6g}"] if array.size else ["", ""]
        rows.append((info.name, info.dtype, info.shape, *extremes))
    print_table(("Output", "Type", "Shape", ">Least", ">Greatest"), rows)
