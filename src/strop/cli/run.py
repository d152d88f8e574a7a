"""`strop run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from strop.cli import options as o


def run(
    model: o.RunnableArgument,
    inputs: o.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write the outputs as .npz.")] = None,
    *,
    options: o.ModelOptions,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Run a model once, on --inputs or else on seeded noise."""
    from strop.api.compiling import fixed_model, seeded_feeds
    from strop.cli.arrays import read_arrays, write_arrays
    from strop.cli.output import print_json, print_table
    from strop.compiler.prepare import Options, with_shapes_of
    from strop.files import refuse_to_replace

    feeds = read_arrays(inputs)
    if output:
        refuse_to_replace(output, [model, inputs])
    options["shapes"] = with_shapes_of(feeds, options["shapes"])
    compiled = fixed_model(model, Options.of(**options), db, options["target"], options["threads"])
    arrays = compiled.run(None, seeded_feeds(compiled, seed) if feeds is None else feeds)
    described = compiled.get_outputs()
    if output:
        write_arrays(output, {info.name: array for info, array in zip(described, arrays)})
    if as_json:
        print_json({"outputs": described})
        return
    ranges = ([f"{array.min():.6g}", f"{array.max():.6g}"] if array.size else ["", ""] for array in arrays)
    rows = ((info.name, info.dtype, info.shape, *span) for info, span in zip(described, ranges))
    print_table(("Output", "Type", "Shape", ">Least", ">Greatest"), rows)
