"""`strop bench`."""

from typing import Annotated

from typer import Option

import strop
from strop.cli import options as o
from strop.errors import StropError


def bench(
    model: o.RunnableArgument,
    vs: Annotated[
        str,
        Option(
            "--vs",
            metavar="PEERS",
            help="The engines to compare with: any of `onnxruntime,openvino,ncnn`. If --outputs cuts the model, "
            "they get the same cut. ncnn needs `pip install --no-deps ncnn pnnx`.",
        ),
    ] = "",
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
    """Measure a model's latency, alone or beside other engines.

    A model with open sizes is timed on a stream of requests, each served once. A language model is timed on prompts and
    on single steps, in tokens a second.

    With --vs, the outputs are compared too, for every request in --inputs. The exit status is 1 if they differ by more
    than the tolerance. Two cases are only reported: an engine that cannot run the model, and an engine that differs
    while Strop agrees with ONNX Runtime.

    \b
    Example:
        strop bench zoo:resnet18 --time 5s

    With --json, each of `timings` has `name`, `median_s` and `total_s`. Each of `matches` has `peer`, `speedup` and
    `error`.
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
