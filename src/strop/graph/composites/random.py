"""Random operators. Each call makes a draw of its own, which is new in every run and in every turn of a loop.

`seed` is the node's own, or None if the node follows the model's.
"""

from typing import Literal

from strop.graph.builder import GraphBuilder
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT32, FLOAT64, DType
from strop.ir.sizes import Dim, symbol
from strop.ir.tensor import Shape
from strop.ops import Reduce
from strop.ops.control import Draw
from strop.ops.cumulative import Cumulative
from strop.ops.random import KEY_TYPE, CountAtMost, Random


def uniform(g: GraphBuilder, shape: Shape, dtype: DType, seed: int | None) -> Value:
    """Return numbers from 0 up to but without 1."""
    return _drawn(g, "uniform", shape, dtype, seed)


def normal(g: GraphBuilder, shape: Shape, dtype: DType, seed: int | None) -> Value:
    """Return numbers with a mean of 0 and a variance of 1."""
    return _drawn(g, "normal", shape, dtype, seed)


def _drawn(
    g: GraphBuilder, distribution: Literal["uniform", "normal"], shape: Shape, dtype: DType, seed: int | None
) -> Value:
    numbers = tuple(g.new_symbol("key", 0) for _ in range(KEY_TYPE.size))
    g.emit(Draw(numbers, seed))
    key = g.sizes([symbol(number) for number in numbers])
    return g.emit(Random(distribution, shape, dtype), key)


def bernoulli(g: GraphBuilder, probabilities: Value, seed: int | None) -> Value:
    """Return bools, each true with its probability."""
    return g.apply("less", uniform(g, probabilities.shape, probabilities.dtype, seed), probabilities)


def multinomial(g: GraphBuilder, logits: Value, samples: Dim, seed: int | None) -> Value:
    """Return, for each row of logits, some positions in it. Each is drawn with the probability of the row's softmax."""
    rows, classes = logits.shape
    g.require(classes > 0, "there are no classes to choose from")
    weights = g.apply("exp", g.apply("sub", logits, g.emit(Reduce("max", (1,)), logits)))
    ends = g.emit(Cumulative("sum", 1), g.cast(weights, FLOAT64))  # a float32 sum would lose the rare classes
    totals = g.reshape(g.pick(ends, 1, classes - 1), (rows, 1))
    thresholds = g.apply("mul", uniform(g, (rows, samples), FLOAT64, seed), totals)
    return g.emit(CountAtMost(), ends, thresholds)


def dropout(g: GraphBuilder, x: Value, ratio: Value, seed: int | None) -> tuple[Value, Value]:
    """Set a share of the elements to 0, and scale the others to keep the mean. Also return which were kept."""
    is_valid = g.apply("and", g.apply("less", ratio, 1), g.apply("not", g.apply("less", ratio, 0)))
    g.check(g.apply("not", is_valid), "the ratio is out of range. Keep it at least 0 and below 1")
    kept = g.apply("less_or_equal", g.cast(ratio, FLOAT32), uniform(g, x.shape, FLOAT32, seed))
    scale = g.apply("reciprocal", g.apply("sub", g.scalar(1, x.dtype), g.cast(ratio, x.dtype)))
    return g.apply("where", kept, g.apply("mul", x, scale), g.scalar(0, x.dtype)), kept
