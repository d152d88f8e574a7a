"""Show what Strop does, beside ONNX Runtime, in about a minute. `make demo` runs this."""

import argparse
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx

import strop
from strop.cli.options import parse_duration
from strop.frontends.onnx import zoo

PEER = "onnxruntime"
TIMING_SECONDS = 2
TOLERANCE = 2e-3
TEXT_SIZES = {"batch": (1, 4), "sequence": (8, 128)}


class Demo:
    """Prints a line for each way of running a model."""

    def __init__(self, database: Path) -> None:
        self.database = database
        self.answers_agree = True

    def heading(self, title: str) -> None:
        print(f"\n{title}")
        print(f"  {'':32}{'Strop':>11}{'ONNX Runtime':>15}{'Speed':>8}{'Difference':>12}", flush=True)

    def compare(self, label: str, model: str | Path, **options: Any) -> None:
        comparison = strop.bench(model, vs=PEER, time=TIMING_SECONDS, db=self.database, **options)
        match = comparison.match(PEER)
        if match is None:
            print(f"  {label:32}ONNX Runtime cannot run it: {comparison.refusals[0].reason}", flush=True)
            return
        ours, theirs = (1000 * timing.median_s for timing in comparison.timings)
        line = f"  {label:32}{ours:8.2f} ms{theirs:12.2f} ms{match.speedup:7.2f}x{match.error:12.0e}"
        if not match.within_budget:
            self.answers_agree = False
            line += f", above the {comparison.budget:.0e} allowed"
        print(line, flush=True)


def show_tuning(demo: Demo, model: str, seconds: float, report: Path) -> None:
    demo.heading(model)
    demo.compare("Untuned", model)
    result = strop.tune(model, time=seconds, db=demo.database)
    demo.compare(f"Tuned: {result.trials} trials in {result.seconds:.0f} s", model)
    demo.compare(f"With a tolerance of {TOLERANCE}", model, tolerance=TOLERANCE)
    strop.write_report(model, report, time=TIMING_SECONDS / 4, db=demo.database)


def show_open_sizes(demo: Demo, folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    plain = folder / "text_encoder.onnx"
    quantised = folder / "text_encoder_int8.onnx"
    onnx.save(zoo.build("text_encoder"), plain)
    logging.disable(logging.WARNING)  # the quantiser advises steps that this model does not need
    quantize_dynamic(plain, quantised)
    logging.disable(logging.NOTSET)

    demo.heading("zoo:text_encoder, compiled once for requests of 1 to 4 texts with 8 to 128 tokens")
    demo.compare("Untuned", plain, dims=TEXT_SIZES)
    demo.compare("Untuned, quantised to int8", quantised, dims=TEXT_SIZES)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="show this model in the place of the built-in ones")
    parser.add_argument("--time", default="15s", help="how long to tune (%(default)s)")
    parser.add_argument("--report", type=Path, default=Path("build/demo.html"), help="the page to write (%(default)s)")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    options.report.parent.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", ".* so there are no tuning records")
    try:
        # The database is new each time, or "Untuned" would use the trials of the demo before.
        with tempfile.TemporaryDirectory() as scratch:
            demo = Demo(Path(scratch, "tuning.db"))
            show_tuning(demo, options.model or "zoo:resnet18", parse_duration(options.time), options.report)
            if not options.model:
                show_open_sizes(demo, Path(scratch))
    except strop.StropError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

    print("\nDifference is the largest between the two engines' outputs, as a share of the largest output.")
    print(f"To see what tuning did to each layer, open {options.report}.")
    print("To use Strop in your own program, write `import strop.ort as ort` for `import onnxruntime as ort`.")
    return 0 if demo.answers_agree else 1


if __name__ == "__main__":
    sys.exit(main())
