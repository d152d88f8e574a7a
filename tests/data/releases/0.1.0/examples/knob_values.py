"""Set and extend the values of a built-in template's knobs, for one task.

python examples/knob_values.py [TRIALS]
"""

import sys

import strop
from strop import extend


def main(trials=20):
    task = strop.task("matmul", (48, 96), (96, 64))
    knobs = extend.Knobs("matmul", tasks=task.id, set={"unroll": [8, 16]}, add={"tile": [(2, 2), (3, 1)]})
    strop.tune(task, knobs=knobs, trials=trials)
    for trial in strop.Database().trials(task.id):
        print(trial.schedule)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
