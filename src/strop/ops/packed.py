"""Operators on packed weights: a matrix product, and the lookup of an embedding.

Columns lie in *panels* of 16. With 2, 4 or 8 bits, a weight is `(code - zero) * scale`. Along the depth of each column,
a *block* of weights shares one scale and one zero point. A matrix is two or three tensors, which kernels read as they
are:

    codes    uint8 (panels, blocks, lines, 16, 4)
    scales   (panels, blocks, 16), in float32, float16 or bfloat16
    zeros    (panels, blocks, 16), in uint8 or float32; absent if all blocks have the same

A *line* is 64 bytes: a word of 4 bytes for each column. With 4 bits, the low halves of a word's bytes are the codes at
depths k to k + 3, and their high halves those at k + 4 to k + 7. So a mask and a shift give two operands of a dot
instruction, on vectors of any width. With 2 bits a word has four such *groups*, and with 8 bits one.

Codes that only fill up a block's last line, the last block or the last panel mean nothing.

Weights of 16 or 32 bits are floats, and have neither scales nor zero points. Their one tensor is filled up with zeros:

    codes    (panels, blocks, block, 16), in float16, bfloat16 or float32
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

from msgspec import Struct

from strop.ir.dtypes import FLOAT16, FLOAT32, HALF_DTYPES, INT8, INT64, UINT8, DType
from strop.ir.expr import Expr, Index, apply, cast, constant, equal, maximum, ravel, unravel, where
from strop.ir.loops import ceil_div, round_up
from strop.ir.sizes import equals
from strop.ir.tensor import Indices, Shape, Tensor, TensorType, compute, reduce
from strop.ops.base import Op, require
from strop.ops.epilogue import EpilogueStep, apply_epilogue
from strop.ops.indexing import data_index
from strop.ops.precision import Narrowable
from strop.ops.reduction import reduce_axes

PANEL = 16  # columns
WORD = 4  # bytes of one column in a line
_BITS = (2, 4, 8, 16, 32)
_FLOAT_BLOCK = 64  # weights
LEAST_PEAK = 2.0**-100  # a block of activations is rounded as if it reached this, so that no division overflows

T = TypeVar("T")


class Encoding(Struct, frozen=True, omit_defaults=True):
    """How a matrix of `depth` rows and `columns` columns is packed."""

    bits: int
    block: int
    depth: int
    columns: int
    zero: int | None = None  # of all blocks; None if there is a tensor of them
    levels: tuple[float, ...] = ()  # if given, a weight is `levels[code] * scale`, and `zero` is 0

    @classmethod
    def of_floats(cls, dtype: DType, depth: int, columns: int) -> "Encoding":
        """A block is then only what kernels take in one piece. It fills whole lines, and all are about as long."""
        blocks = ceil_div(depth, _FLOAT_BLOCK)
        return cls(dtype.bits, round_up(ceil_div(depth, blocks), WORD), depth, columns, zero=0)

    @property
    def has_floats(self) -> bool:
        return self.bits > UINT8.bits

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, PANEL)

    @property
    def blocks(self) -> int:
        return ceil_div(self.depth, self.block)

    @property
    def groups(self) -> int:
        """The number of codes in a byte."""
        return UINT8.bits // self.bits

    @property
    def line_steps(self) -> int:
        """The number of each column's weights in a line."""
        return WORD * UINT8.bits // self.bits

    @property
    def lines(self) -> int:
        """The number of lines in a block."""
        return ceil_div(self.block, self.line_steps)

    @property
    def block_steps(self) -> int:
        """The number of each column's weights in a block, with those that only fill its last line."""
        return self.lines * self.line_steps

    @property
    def block_shape(self) -> Shape:
        """The axes of a position in a block: its line, its group and its byte or, for floats, just one."""
        return (self.block,) if self.has_floats else (self.lines, self.groups, WORD)

    @property
    def codes_shape(self) -> Shape:
        if self.has_floats:
            return self.panels, self.blocks, self.block, PANEL
        return self.panels, self.blocks, self.lines, PANEL, WORD

    @property
    def scales_shape(self) -> Shape:
        return self.panels, self.blocks, PANEL

    @property
    def tensors(self) -> int:
        """How many of an operator's inputs hold the matrix."""
        if self.has_floats:
            return 1
        return 3 if self.zero is None else 2

    def check(self, weights: Sequence[Tensor]) -> None:
        self._check_fields()
        require(len(weights) == self.tensors, f"these packed weights are {self.tensors} tensors, not {len(weights)}")
        shapes = (self.codes_shape, self.scales_shape, self.scales_shape)
        code_dtypes = {FLOAT32.bits: (FLOAT32,), FLOAT16.bits: HALF_DTYPES}.get(self.bits, (UINT8,))
        dtypes = (code_dtypes, (FLOAT32, *HALF_DTYPES), (UINT8, FLOAT32))
        for tensor, shape, allowed in zip(weights, shapes, dtypes):
            require(tensor.shape == shape and tensor.dtype in allowed, f"{tensor.type} does not fit {self}")

    def _check_fields(self) -> None:
        """A task file may have been edited."""
        require(self.bits in _BITS, f"packed weights have 2, 4, 8, 16 or 32 bits, not {self.bits}")
        require(min(self.block, self.depth, self.columns) > 0, "the block, the depth and the columns must be positive")
        require(self.zero is None or 0 <= self.zero <= UINT8.max, f"the zero point {self.zero} does not fit a byte")
        require(self.zero == 0 or not (self.has_floats or self.levels), "floats and levels have the zero point 0")
        require(len(self.levels) in (0, 2**self.bits), f"codes of {self.bits} bits need {2**self.bits} levels")
        require(not self.has_floats or self.block % self.line_steps == 0, f"the blocks of {self} do not fill lines")

    def weight(self, weights: Sequence[Tensor], panel: Index, lane: Index, position: Sequence[Index]) -> Expr:
        """Return one weight as a float32. Its `position` along the depth is a block, and then a position in it."""
        if self.has_floats:
            return cast(weights[0][panel, *position, lane], FLOAT32)
        codes, scales, *zeros = weights
        block, line, group, byte = position
        shift = cast(constant(group) * self.bits, UINT8)
        code = apply("and", apply("shr", codes[panel, block, line, lane, byte], shift), 2**self.bits - 1)
        scale = cast(scales[panel, block, lane], FLOAT32)
        if self.levels:
            level = constant(self.levels[0], FLOAT32)
            for number, other in enumerate(self.levels[1:], 1):
                level = where(equal(code, number), constant(other, FLOAT32), level)
            return level * scale
        zero = constant(self.zero, FLOAT32) if self.zero is not None else cast(zeros[0][panel, block, lane], FLOAT32)
        return (cast(code, FLOAT32) - zero) * scale


class ProductInputs(NamedTuple, Generic[T]):
    """The inputs of a `PackedMatMul`, by name."""

    x: T
    codes: T
    scales: T | None
    zeros: T | None
    gains: T | None


@dataclass(frozen=True)
class PackedMatMul(Narrowable):
    """Inputs: x (*batch, rows, depth) in float32, the packed weights and, with an `epsilon`, gains (depth,).

    epsilon: x first goes through an RMS normalisation, `x * gains / sqrt(mean(x * x) + epsilon)`.
    rounds: each block of a row is rounded to int8. With `peak` for its largest magnitude, an element becomes
        `round(element * (127 / peak))` steps of `peak / 127`. With a normalisation, the elements are `x * gains`, and
        the division by the root comes afterwards. So no sum precedes a rounding, and all kernels round alike.
    gate: the weights are two matrices whose panels alternate, and the output has half of the columns. These steps
        compute it from the product with the first (result 0) and that with the second (input 0).
    """

    kind: ClassVar[str] = "packed_matmul"

    encoding: Encoding
    rounds: bool = False
    epsilon: float | None = None
    gate: tuple[EpilogueStep, ...] = ()

    @property
    def columns(self) -> int:
        """Those of the output."""
        return self.encoding.columns // 2 if self.gate else self.encoding.columns

    def named(self, inputs: Sequence[T]) -> ProductInputs[T]:
        """Name the inputs. Those of an epilogue may follow."""
        scales = None if self.encoding.has_floats else inputs[2]
        zeros = inputs[3] if self.encoding.zero is None else None
        gains = None if self.epsilon is None else inputs[1 + self.encoding.tensors]
        return ProductInputs(inputs[0], inputs[1], scales, zeros, gains)

    def define(self, *inputs: Tensor) -> Tensor:
        encoding = self.encoding
        x = inputs[0]
        weights = inputs[1:] if self.epsilon is None else inputs[1:-1]
        encoding.check(weights)
        problem = f"{x.type} cannot be multiplied by a matrix of {encoding.depth} rows"
        require(x.dtype == FLOAT32 and x.rank >= 2 and equals(x.shape[-1], encoding.depth), problem)
        require(not (self.rounds and encoding.has_floats), "only weights of integers meet rounded inputs")
        require(not self.gate or encoding.columns % (2 * PANEL) == 0, "a gate needs pairs of whole panels")
        outer = x.shape[:-1]
        left = self._left_operand(x, self.named(inputs).gains)

        def term(i: Indices, r: Indices) -> Expr:
            *row, panel, lane = i
            return left[*row, *r] * encoding.weight(weights, panel, lane, r)

        sums = reduce("sum", (*outer, encoding.panels, PANEL), left.shape[len(outer) :], term, "sums")

        def element(i: Indices) -> Expr:
            *row, column = i
            panel = column // PANEL
            lane = column % PANEL
            if not self.gate:
                return sums[*row, panel, lane]
            return apply_epilogue(self.gate, sums[*row, 2 * panel, lane], lambda _: sums[*row, 2 * panel + 1, lane])

        return compute((*outer, self.columns), element, self.kind)

    def _left_operand(self, x: Tensor, gains: Tensor | None) -> Tensor:
        """Return what the weights multiply, with its depth cut into blocks and the axes of their positions."""
        encoding = self.encoding
        outer = x.shape[:-1]
        rank = len(outer)
        in_block = encoding.block_shape
        gained = x
        if gains is not None:
            require(gains.type == TensorType((encoding.depth,)), f"the gains {gains.type} do not fit {x.type}")
            gained = compute(x.shape, lambda i: x[i] * gains[i[-1]], "gained")

        def in_blocks(i: Indices) -> Expr:
            offset = ravel(i[rank + 1 :], in_block)
            return where(offset < encoding.block, gained.padded((*i[:rank], i[rank] * encoding.block + offset), 0), 0)

        left = compute((*outer, encoding.blocks, *in_block), in_blocks, "blocks")
        if self.rounds:
            left = _rounded(left, range(rank + 1, left.rank))
        epsilon = self.epsilon
        if epsilon is None:
            return left
        squares = reduce_axes("sum", compute(x.shape, lambda i: x[i] * x[i]), (rank,))
        roots = compute(outer, lambda i: apply("sqrt", squares[*i, 0] / encoding.depth + epsilon), "roots")
        return compute(left.shape, lambda i: left[i] * (1 / roots[i[:rank]]), "normalized")

    def flops(self, *inputs: TensorType) -> int:
        return 2 * inputs[0].size * self.encoding.columns


def _rounded(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Round to the 255 steps that cover the largest magnitude along these axes."""
    peaks = reduce_axes("max_or_nan", compute(x.shape, lambda i: apply("abs", x[i])), tuple(axes))

    def element(i: Indices) -> Expr:
        peak = maximum(peaks[i], LEAST_PEAK)
        return apply("round", x[i] * (INT8.max / peak)) * (peak / INT8.max)

    return compute(x.shape, element, "rounded")


@dataclass(frozen=True)
class PackedGather(Op):
    """Inputs: indices and the packed weights. The output (*indices, depth) has the columns that the indices name.

    So an embedding and an output head that are tied read the same tensors. An index that is out of range gives zeros.
    """

    kind: ClassVar[str] = "packed_gather"

    encoding: Encoding

    def define(self, *inputs: Tensor) -> Tensor:
        indices, *weights = inputs
        encoding = self.encoding
        encoding.check(weights)
        require(indices.dtype.is_integer, f"indices must be integers, not {indices.dtype}")

        def element(i: Indices) -> Expr:
            index = cast(indices[i[:-1]], INT64)
            is_inside = (index >= -encoding.columns) & (index < encoding.columns)
            column = data_index(index, encoding.columns)
            position = (i[-1] // encoding.block, *unravel(i[-1] % encoding.block, encoding.block_shape))
            return where(is_inside, encoding.weight(weights, column // PANEL, column % PANEL, position), 0)

        return compute((*indices.shape, encoding.depth), element, self.kind)

    def flops(self, *inputs: TensorType) -> int:
        return 2 * self.output_type(*inputs).size
