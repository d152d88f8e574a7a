"""What layouts and strips gained: a tuned model beside itself without each, timed in turns.

    python benchmarks/layouts.py model.onnx --db tuning.db --threads 1

The usual layouts get the fastest trial of each kernel, whatever its error, and the joint kernels that won alone.
"""

import argparse
import time
from collections import Counter

import numpy as np
from arguments import MODEL_HELP, duration

from strop.codegen.space import Space
from strop.compiler.accuracy import seeded_inputs
from strop.compiler.choice import Choice, choose, fastest_first
from strop.compiler.driver import compile_plan
from strop.compiler.options import Options
from strop.compiler.plan import Plan, choose_joints, choose_plan
from strop.compiler.prepare import Prepared, prepare
from strop.records import RecordStore
from strop.records.exchange import open_records
from strop.runtime import Model


def usual_plan(model: Prepared, options: Options, store: RecordStore) -> Plan:
    choices = {}
    for workload in options.workloads(model.graph):
        trials = store.trials(variant=workload.variant.id, device=options.device)
        best = (Choice(timed.schedule, "trial", timed.seconds) for timed in fastest_first(Space(workload), trials))
        choices[workload.variant] = next(best, None) or choose(workload, options, store)
    choices |= choose_joints(model.graph, choices, options, store, None)
    return Plan({}, model.graph, {variant: choice.schedule for variant, choice in choices.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--db", required=True)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=duration, default=4)
    args = parser.parse_args()
    options = Options.of(threads=args.threads)
    model = prepare(args.model, options)
    with open_records(args.db) as store:
        tuned = choose_plan(model, options, store)
        others = {}
        if tuned.layouts:
            changed = Counter(tuned.layouts.values())
            others[", ".join(f"{count} {name}" for name, count in changed.items())] = usual_plan(model, options, store)
    if tuned.joints:
        others[f"{len(tuned.joints)} joint variants"] = tuned.without_joints()
    if not others:
        print(f"{model.name}: tuning kept the usual layouts, and joined no kernels")
    feeds = seeded_inputs(model.graph.inputs, 0)

    def latency(model: Model) -> float:
        model.run(None, feeds)
        start = time.perf_counter()
        model.run(None, feeds)
        return time.perf_counter() - start

    for change, other in others.items():
        without, with_it = (Model(compile_plan(model, plan, options), args.threads) for plan in (other, tuned))
        ratios = []
        end = time.monotonic() + args.seconds
        while time.monotonic() < end:
            ratios.append(latency(without) / latency(with_it))
        low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75])
        print(f"{model.name}: {change}; {median:.3f}x as fast (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    main()
