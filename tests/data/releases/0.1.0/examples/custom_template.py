"""A template for matrix products, which competes with the built-in ones.

python examples/custom_template.py [TRIALS]
strop tune MODEL --plugin examples/custom_template.py
"""

import sys
from dataclasses import dataclass

import strop
from strop import extend


@dataclass(frozen=True)
class OuterProducts(extend.Template):
    """A matrix product as a sum of outer products, with both matrices read in place.

    for each tile of rows (parallel), and each run of columns:
        for each step of the depth: add a column of a times a row of b
    """

    template = "outer_products"

    rows: int = extend.knob([1, 2, 4, 6], "rows held in registers")
    vectors: int = extend.knob([1, 2], "vectors of columns held in registers")

    @classmethod
    def applies(cls, variant):
        are_matrices = all(len(x.shape) == 2 for x in variant.task.inputs)
        return isinstance(variant.task.op, extend.MatMul) and are_matrices and extend.is_float32(variant)

    def emit(self, k, io):
        a, b = io.inputs[:2]
        (height, depth), width = a.shape, b.shape[1]
        for (number,) in k.parallel(-(-height // self.rows)):
            for rows in k.tile(height, self.rows, number):
                for columns in k.tiles(width, self.vectors * io.target.lanes):
                    zero = extend.with_lanes(extend.constant(0, "float32"), columns.size)
                    sums = [(k.register(zero), (row, columns.start)) for row in rows.indices()]
                    for step in k.loop(depth):
                        weights = k.let(b.load((step, columns.start), axis=1, lanes=columns.size))
                        for total, (row, _) in sums:
                            k.assign(total, extend.fma(a.at(row, step).load(), weights, total))
                    io.finish(sums, axis=1)  # applies the fused steps, and stores


def main(trials=40):
    task = strop.task("matmul", (13, 64), (64, 50))
    strop.tune(task, plugins=OuterProducts, trials=trials)
    for trial in sorted(strop.Database().trials(task.id), key=lambda trial: trial.seconds or float("inf")):
        print(trial.status, trial.schedule)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
