"""Two templates that use every row of the manual's table, searched by a strategy that uses every row of its own."""

import json
import math
from dataclasses import dataclass, replace

import numpy as np
import onnx

import strop
from strop import extend

seen = {}


def tiles(workload):
    (rows, _), (_, columns) = (x.shape for x in workload.task.inputs)
    assert workload.threads == 1 and not workload.cold and workload.variant.task is workload.task
    return extend.register_tiles(workload.target, rows, columns)[:2]


def in_panels(weights, panels):
    return panels.pack(weights[None])


@dataclass(frozen=True)
class Product(extend.Template):
    @classmethod
    def applies(cls, variant):
        task = variant.task
        if not isinstance(task.op, extend.MatMul) or variant.has_blocks or not extend.is_float32(variant):
            return False
        return variant.output.dtype == "float32" and variant.inputs[1].constant and len(variant.output.shape) == 2


@dataclass(frozen=True)
class Packed(Product):
    """The built-in register tile, on weights that are packed at compile time.

    for each panel (parallel), and each tile of rows: accumulate
    """

    template = "packed"

    tile: extend.RegisterTile = extend.knob(tiles, "rows x vectors")
    unroll: int = extend.knob([1, 4], "steps in one turn", least=1)

    def estimate(self, workload):
        target = workload.target
        assert target.registers >= 16 and 0 < target.l1_bytes <= target.l2_bytes <= target.l3_bytes
        return workload.task.flops / target.lanes / self.unroll

    def emit(self, k, io):
        a, b = io.inputs[:2]
        (height, depth), width = a.shape, b.shape[1]
        panels = extend.Panels(depth, width, self.tile.vectors * io.target.lanes, io.target.lanes)
        weights = k.packed(1, extend.Packing(in_panels, (panels,), panels.size))
        for (number,) in k.parallel(panels.count):
            for columns in k.tile(width, panels.width, number):
                panel = k.pin(weights + panels.offset(0, columns))
                for rows in k.tiles(height, self.tile.rows):
                    sums = extend.Sums(k, (rows.size, columns.size), panel, panels, None, io.target)
                    sums.accumulate([a.at(row, 0) for row in rows.indices()], depth, a.strides[1], 0, self.unroll)
                    io.finish(sums.results([(row,) for row in rows.indices()], columns.start), 1)


@dataclass(frozen=True)
class Dots(Product):
    """One dot product at a time, from a copy of the row.

    for each row (parallel): copy it; for each column: sum the lanes
    """

    template = "dots"

    lanes: int = extend.knob([2, 4], "floats in a vector")
    guard: bool = extend.knob([False, True], "whether a branch is used")
    style: str = extend.knob(["fma"], "how products are added")

    def emit(self, k, io):
        a, b = io.inputs[:2]
        (height, depth), width = a.shape, b.shape[1]
        assert np.dtype(io.variant.output.dtype).itemsize == 4 and a.start.dtype == "float32"
        for (row,) in k.parallel(height):
            copy = k.scratch("row", depth, "private")
            for step in k.loop(depth):
                k.store(copy + step, a.at(row, step).load())
            for column in k.loop(width + 1 if self.guard else width):
                with k.when(column < width):
                    total = k.register(extend.with_lanes(extend.constant(0, "float32"), self.lanes))
                    for steps in k.tiles(depth, self.lanes):
                        left = k.let((copy + steps.start).load(steps.size))
                        right = b.load((steps.start, column), 0, steps.size)
                        k.assign(total, extend.fma(left, right, total))
                    assert total.dtype == "float32" and total.lanes == self.lanes
                    result = sum(extend.lane(total, n) for n in range(self.lanes))
                    result = extend.where(result < 1e30, extend.maximum(result, -1e30), result)
                    io.finish([(result, (row, column))], axis=1)


class OwnFirst(extend.Strategy):
    name = "own_first"

    def candidates(self):
        space = self.space
        assert {Packed, Dots} <= set(space.choices) and len(space) > 8
        drawn = space.draw(self.random)
        assert drawn in space and space.estimate(drawn) > 0 and space.promising[0].knobs
        workload = space.workload
        assert extend.Workload(workload.variant, workload.target, 1, False).task.id == workload.task.id
        packed = next(schedule for schedule in space if schedule.template == "packed")
        yield packed
        yield Dots(4, True, "fma")
        yield from space.neighbours(packed)
        yield replace(packed, unroll=2)

    def learn(self, seconds):
        super().learn(seconds)
        assert all(0 < self.seconds[schedule] < math.inf for schedule in self.leaders())
        seen.update(seconds)


model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    layer (float[7, 24] x) => (float[7, 21] y) {
        product = MatMul(x, weights)
        y = Relu(product)
    }
""")
weights = np.random.default_rng(0).standard_normal((24, 21), np.float32)
model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))

plugins = [Packed, Dots, OwnFirst]
knobs = extend.Knobs(Packed, add={"unroll": [2]})
rounds = []
options = {"plugins": plugins, "threads": 1}
result = strop.tune(
    model, trials=6, tuner="own_first", knobs=knobs, repeat=1, min_repeat_ms=0.1, progress=rounds.append, **options
)
trials = list(strop.Database().trials(strop.tasks(model)[0].id))
assert {trial.status for trial in trials} == {"ok"}, [trial.detail for trial in trials]
assert {"packed", "dots"} <= {trial.schedule["template"] for trial in trials}
assert result.trials == len(trials) and seen and rounds[-1].trials <= result.trials

# With only one template's trials on record, compiling must use that template.
x = np.random.default_rng(1).standard_normal((7, 24), np.float32)
for name in ("packed", "dots"):
    lines = [json.loads(line) for line in strop.Database().lines()]
    with open(f"{name}.jsonl", "w") as file:
        for line in lines:
            if line["schedule"]["template"] == name:
                print(json.dumps({**line, "plans": []}), file=file)
    assert strop.explain(model, "product", db=f"{name}.jsonl", **options).schedule.startswith(name)
    (y,) = strop.compile(model, db=f"{name}.jsonl", strict=True, **options).run(None, {"x": x})
    np.testing.assert_allclose(y, np.maximum(x @ weights, 0), atol=1e-4)
