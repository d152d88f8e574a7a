"""The determinant, by Gaussian elimination with partial pivoting, in double precision where there is any."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT64
from strop.ir.expr import apply, cast, constant, equal, where
from strop.ir.loops import Array, View
from strop.ir.sizes import equals
from strop.ir.tensor import Tensor, placeholder
from strop.ops.base import require
from strop.ops.procedure import Procedure


@dataclass(frozen=True)
class Determinant(Procedure):
    kind: ClassVar[str] = "determinant"

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        require(x.rank >= 2 and equals(x.shape[-1], x.shape[-2]), f"{x.type} does not end in square matrices")
        return placeholder(x.shape[:-2], x.dtype)

    def evaluate(self, *arrays: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.linalg.det(arrays[0].astype(FLOAT64)), arrays[0].dtype)

    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        (x,) = inputs
        size = inputs[0].shape[-1]
        wide = k.widest_float
        rows = View(k.scratch("rows", size * size, "private", wide), (size, size), (size, 1))
        for matrix in k.parallel(*output.shape):
            for at in k.grid(rows.shape):
                k.store(rows.at(*at), cast(x.at(*matrix, *at).load(), wide))
            result = k.register(constant(1, wide))
            for diagonal in k.loop(size):
                best = k.register(diagonal, "best")
                for row in k.loop(size, diagonal + 1):
                    candidate = apply("abs", rows.at(row, diagonal).load())
                    largest = apply("abs", rows.at(best, diagonal).load())
                    k.assign(best, where(candidate > largest, row, best))
                for column in k.loop(size, diagonal):
                    upper = k.let(rows.at(diagonal, column).load())
                    lower = k.let(rows.at(best, column).load())
                    k.store(rows.at(diagonal, column), lower)
                    k.store(rows.at(best, column), upper)
                pivot = k.let(rows.at(diagonal, diagonal).load())
                k.assign(result, result * where(equal(best, diagonal), pivot, -pivot))
                for row in k.loop(size, diagonal + 1):
                    below = k.let(rows.at(row, diagonal).load())
                    factor = k.let(where(equal(below, 0), 0, below / pivot))
                    for column in k.loop(size, diagonal + 1):
                        rest = rows.at(row, column).load() - factor * rows.at(diagonal, column).load()
                        k.store(rows.at(row, column), rest)
            k.store(output.at(*matrix), cast(result, x.start.dtype))
