"""`strop bench`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from strop.cli import options as o
from strop.errors import InputError, StropError


def bench(
    model: o.RunnableArgument,
    vs: Annotated[str, Option("--vs", metavar="PEERS", help="onnxruntime, openvino or both, with a comma.")] = "",
    time: Annotated[str, Option("--time", metavar="DURATION", help="How long to measure.")] = "5s",
    inputs: o.Inputs = None,
    shapes: o.ShapeTexts = None,
    target: o.TargetName = None,
    threads: o.Threads = None,
    db: o.Db = None,
    exact: o.Exact = False,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Measure a model's latency, beside other engines, and check that they agree."""
    from strop.cli.arrays import read_inputs
    from strop.cli.output import console, print_json
    from strop.cli.runnable import is_compiled, open_model, seeded_feeds
    from strop.frontend import load_proto
    from strop.report.bench import compare
    from strop.report.engines import check_peers
    from strop.report.tables import comparison_table

    peers = list(dict.fromkeys(name.strip().lower() for name in vs.split(",") if name.strip()))
    seconds = o.parse_duration(time)
    check_peers(peers)
    if peers and is_compiled(model):
        raise InputError(f"{peers[0]} cannot run a .strop file. Give the ONNX model to compare with it.")
    feeds, bound = read_inputs(inputs, o.parse_shapes(shapes))
    compiled = open_model(model, bound, target, threads, db, exact)
    with TemporaryDirectory(prefix="strop-") as folder:
        saved, original = Path(folder, "model.strop"), Path(model)
        compiled.save(saved)
        if peers and not original.is_file():
            original = Path(folder, "model.onnx")
            original.write_bytes(load_proto(model).SerializeToString())
        result = compare(saved, original, feeds or seeded_feeds(compiled, seed), peers, compiled.threads, seconds)
    if as_json:
        print_json(result)
    else:
        console().print(comparison_table(result))
    if not result.within_budget:
        raise StropError("the outputs disagree by more than the accuracy budget. Compare again with --exact.")
