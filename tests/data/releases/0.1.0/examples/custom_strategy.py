"""A search strategy. It only proposes schedules; Strop builds, verifies, times and stores them.

python examples/custom_strategy.py [TRIALS]
strop tune MODEL --plugin examples/custom_strategy.py --tuner climb
"""

import sys

import strop
from strop import extend


class HillClimb(extend.Strategy):
    name = "climb"

    def candidates(self):
        for leader in self.leaders():  # the fastest first
            neighbours = self.space.neighbours(leader)
            self.random.shuffle(neighbours)
            yield from neighbours
        yield from self.space.promising  # where to start


def main(trials=30):
    result = strop.tune(strop.task("matmul", (24, 40), (40, 56)), tuner=HillClimb, trials=trials)
    print(result.trials, "trials:", result.models[0].kernels[0].schedule)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
