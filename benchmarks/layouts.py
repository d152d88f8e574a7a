"""What the layout search gained: a tuned model beside itself in the usual layouts, timed in turns.

    python benchmarks/layouts.py model.onnx --db tuning.db --threads 1

The usual layouts get the fastest trial of each kernel, whatever its error, and the joint kernels that won alone.
"""

import argparse
import time

import numpy as np
from arguments import MODEL_HELP, duration

from strop.codegen.space import Space
from strop.compiler.accuracy import seeded_inputs
from strop.compiler.driver import compile_plan, compile_prepared
from strop.compiler.plan import Choice, choose, choose_joints, laid_out, leaders
from strop.compiler.prepare import Options, prepare
from strop.records.exchange import open_records
from strop.runtime import Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--db", required=True)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=duration, default=4)
    args = parser.parse_args()
    options = Options.of(threads=args.threads)
    usual, choices = prepare(args.model, options), {}
    with open_records(args.db) as store:
        if not (layouts := laid_out(usual, options, store).layouts):
            print(f"{usual.name}: the search kept the usual layouts")
            return
        for workload in usual.workloads(options):
            trials = store.trials(variant=workload.variant.id, device=options.device)
            best = (Choice(schedule, "best", seconds) for schedule, _, seconds in leaders(Space(workload), trials))
            choices[workload.variant] = next(best, None) or choose(workload, options, store)
        choices |= choose_joints(usual, choices, options, store, None)
    programs = (
        compile_plan(usual.joined(choices), choices, options),
        compile_prepared(usual, options, args.db, False)[0],
    )
    models, feeds = [Model(program, args.threads) for program in programs], seeded_inputs(usual.graph.inputs, 0)

    def latency(model: Model) -> float:
        model.run(None, feeds)
        start = time.perf_counter()
        model.run(None, feeds)
        return time.perf_counter() - start

    ratios, end = [], time.monotonic() + args.seconds
    while time.monotonic() < end:
        ratios.append(latency(models[0]) / latency(models[1]))
    low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    changed = ", ".join(f"{list(layouts.values()).count(name)} {name}" for name in sorted(set(layouts.values())))
    print(f"{usual.name}: {changed}; {median:.3f}x as fast (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    main()
