"""`strop bench`."""

from typing import Annotated

from typer import Option

import strop
from strop.cli import options as o
from strop.errors import StropError


def bench(
    model: o.RunnableArgument,
    vs: Annotated[str, Option("--vs", metavar="PEERS", help="Any of onnxruntime,openvino,ncnn.")] = "",
    time: Annotated[str, Option("--time", metavar="DURATION", help="How long to measure.")] = "5s",
    inputs: o.Inputs = None,
    *,
    options: o.ModelOptions,
    device: o.Devices = None,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Measure a model's latency.

    With --vs, other engines are timed beside it, and their outputs are compared.
    A model with open sizes serves a stream of requests, each once.
    A language model is timed on prompts and on single steps, in tokens a second.
    """
    from strop.cli.output import console, print_json, say, say_open_dims
    from strop.report.tables import comparison_table

    seconds = o.parse_duration(time)
    result = strop.bench(model, vs=vs, time=seconds, inputs=inputs, device=device, db=db, **options, seed=seed)
    if as_json:
        print_json(result)
    else:
        console().print(comparison_table(result))
        say_open_dims({"the requests": result.open_dims})
        if result.device:
            say(f"On {result.device}.", "dim")
    if not result.within_budget and options["tolerance"]:
        raise StropError("the outputs disagree by more than the tolerance. Tune for it on these inputs.")
    if not result.within_budget:
        raise StropError("the outputs disagree by more than the accuracy budget. Compare again with --exact.")
