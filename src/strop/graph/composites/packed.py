"""Products and lookups with weights in fields of 2, 4 or 8 bits, which have a scale for each block of a row.

Constant weights stay packed (see `ops/packed.py`). Weights that only a run gives are expanded in that run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from strop.graph.builder import GraphBuilder, require_dtype
from strop.graph.composites.quantization import IN_FLOAT32_WARNING, along_axis, dequantize
from strop.graph.deferred import as_constant, deferred
from strop.graph.graph import Constant, Value
from strop.graph.packed_weights import PackedMatrix, pack_integers, pack_matrix, split_fields, unpacked
from strop.ir.dtypes import FLOAT32, UINT8
from strop.ir.loops import Array, ceil_div
from strop.ir.sizes import equals
from strop.ir.tensor import Shape, TensorType
from strop.ops import Gather
from strop.ops.base import require, require_equal
from strop.ops.packed import Encoding, PackedGather, PackedMatMul


@dataclass(frozen=True)
class FieldMatrix:
    """A matrix as files hold it: one column after another, each in bytes whose low bits come first.

    The zero points are floats or, column by column, fields like the weights. By default they are the middle field.
    """

    encoding: Encoding
    fields: Value
    scales: Value
    zeros: Value | None = None

    def __post_init__(self) -> None:
        encoding = self.encoding
        require_dtype(self.scales, (FLOAT32,))
        self._require_fields(require_dtype(self.fields, (UINT8,)), encoding.depth, encoding.blocks * encoding.block)
        for parameter in filter(None, (self.scales, self.zeros)):
            if parameter.dtype == UINT8:
                self._require_fields(parameter, encoding.blocks, encoding.blocks)
            else:
                count = encoding.columns * encoding.blocks
                require(equals(parameter.type.size, count), f"{parameter.type} must hold {count} values, one a block")

    def _require_fields(self, packed: Value, count: int, padded_count: int) -> None:
        """Longer rows would have another number of bits or of values, and be misread."""
        encoding = self.encoding
        rows = encoding.columns
        row_bytes = packed.type.size // rows
        problem = f"{packed.type} does not hold {rows} rows of {count} values in {encoding.bits} bits"
        require(equals(packed.type.size % rows, 0), problem)
        require(row_bytes >= ceil_div(count, encoding.groups), problem)
        require(row_bytes <= ceil_div(padded_count, encoding.groups), problem)

    def packed(self, order: Array | None = None) -> PackedMatrix | None:
        """Return None unless all parts are constants. `order` lists the positions along the depth anew."""
        encoding = self.encoding
        fields = as_constant(self.fields)
        scales = as_constant(self.scales)
        zeros = as_constant(self.zeros) if self.zeros else None
        if fields is None or scales is None or (self.zeros and zeros is None):
            return None

        def read(count: int, array: Array, columns: range) -> Array:
            rows = array.reshape(encoding.columns, -1)[columns.start : columns.stop]
            return split_fields(rows, encoding.bits)[:, :count]

        def read_codes(array: Array, columns: range) -> Array:
            codes = read(encoding.depth, array, columns)
            return codes if order is None else codes[:, order]

        if zeros and zeros.dtype == UINT8:
            read_zeros = partial(read, encoding.blocks, columns=range(encoding.columns))
            zeros = deferred(TensorType((encoding.columns, encoding.blocks), UINT8), read_zeros, [zeros])
        return pack_matrix(encoding, fields, read_codes, scales, zeros)

    def expanded(self, g: GraphBuilder, blocks: Value | None = None) -> Value:
        """Return the weights in float32, as (columns, depth). `blocks` has the block of each position of the depth."""
        g.warn(IN_FLOAT32_WARNING)
        encoding = self.encoding
        blocks = blocks or g.apply("div", g.positions(encoding.depth), encoding.block)

        def split(packed: Value, count: int) -> Value:
            return first_fields(
                g, g.reshape(packed, (encoding.columns, packed.type.size // encoding.columns)), encoding.bits, count
            )

        def for_each_weight(parameter: Value) -> Value:
            if parameter.dtype == UINT8:
                parameter = g.cast(split(parameter, encoding.blocks), FLOAT32)
            return g.emit(Gather(1), g.reshape(parameter, (encoding.columns, encoding.blocks)), blocks)

        codes = g.cast(split(self.fields, encoding.depth), FLOAT32)
        zeros = for_each_weight(self.zeros) if self.zeros else g.scalar(encoding.zero or 0, FLOAT32)
        return g.apply("mul", g.apply("sub", codes, zeros), for_each_weight(self.scales))


def first_fields(g: GraphBuilder, packed: Value, bits: int, count: int) -> Value:
    """Return the first `count` fields along the last axis, a byte each. A byte's low bits come first."""
    *outer, width = packed.shape
    groups = UINT8.bits // bits
    require(width * groups >= count, f"{packed.type} is too small for rows of {count} values")
    if groups > 1:
        shifts = g.constant(np.arange(0, UINT8.bits, bits, dtype=np.uint8))
        fields = g.apply("and", g.apply("shift_right", g.reshape(packed, (*packed.shape, 1)), shifts), 2**bits - 1)
        packed = g.reshape(fields, (*outer, width * groups))
    return g.slice(packed, {len(outer): range(count)})


def packed_product(g: GraphBuilder, x: Value, matrix: PackedMatrix, rounds: bool = False) -> Value:
    """Return `x @ matrix`. If it `rounds`, each block of `x` is first rounded to int8."""
    rows = g.reshape(x, (1, *x.shape)) if len(x.shape) == 1 else x
    product = g.emit(PackedMatMul(matrix.encoding, rounds), rows, *matrix.tensors)
    return g.reshape(product, (*x.shape[:-1], matrix.encoding.columns))


def field_product(g: GraphBuilder, x: Value, matrix: FieldMatrix, rounds: bool, blocks: Value | None) -> Value:
    """Return `x @ matrix`. If given, `blocks` says to which block each position along the depth belongs.

    Where those blocks have the usual sizes, the depth is sorted by them, in the weights and in `x`.
    """
    encoding = matrix.encoding
    order = None
    if blocks:
        require(blocks.shape == (encoding.depth,), f"{blocks.type} must name a block for {encoding.depth} positions")
        g.check_between(blocks, 0, encoding.blocks - 1, "block's number")
        known = g.contents(blocks)
        usual = np.arange(encoding.depth) // encoding.block
        if known is None or not np.array_equal(np.sort(known), usual):
            return g.matmul(x, g.transpose_matrices(matrix.expanded(g, blocks)))
        order = None if np.array_equal(known, usual) else np.argsort(known, kind="stable")
    packed = matrix.packed(order)
    if packed is None:
        return g.matmul(x, g.transpose_matrices(matrix.expanded(g, blocks)))
    if order is not None:
        require(bool(x.shape) and equals(x.shape[-1], encoding.depth), f"{x.type} must have rows of {encoding.depth}")
        x = g.emit(Gather(len(x.shape) - 1), x, g.constant(order))
    return packed_product(g, x, packed, rounds)


def matrix_of_levels(
    fields: Constant, scales: Constant, levels: Sequence[float], columns: int, depth: int, block: int
) -> PackedMatrix:
    """Pack a matrix whose 4-bit fields pick from 16 levels. A byte's high bits come first.

    Fields and blocks run on from one column into the next, so the blocks are cut where any column ends.
    """
    count = columns * depth
    require(fields.type.size * 2 >= count, f"{fields.type} is too small for {count} weights")
    require(scales.type.size * block >= count, f"{scales.type} is too small for {ceil_div(count, block)} scales")
    encoding = Encoding(4, math.gcd(block, depth), depth, columns, 0, tuple(levels))

    def read_codes(array: Array, part: range) -> Array:
        start = part.start * depth
        pairs = array.reshape(-1)[start // 2 : ceil_div(part.stop * depth, 2)]  # a panel starts on a whole byte
        return split_fields(pairs << 4 | pairs >> 4, 4)[: len(part) * depth].reshape(-1, depth)

    def repeat(array: Array) -> Array:
        return np.repeat(array, block // encoding.block)[: columns * encoding.blocks]

    return pack_matrix(
        encoding, fields, read_codes, deferred(TensorType((columns * encoding.blocks,)), repeat, [scales])
    )


def transposed_product(g: GraphBuilder, x: Value, matrix: PackedMatrix) -> Value:
    """Return `x @ transpose(matrix)`. The blocks then lie across the sum, so the weights are expanded."""
    g.warn(IN_FLOAT32_WARNING)
    return g.matmul(x, unpacked(matrix))


@dataclass(frozen=True)
class BlockTable:
    """A quantised tensor of any rank, with a scale and a zero point for each `block` along `block_axis`.

    With fewer than 8 `bits`, a byte of the data or of the zero points holds several fields along the last axis.
    """

    data: Value
    scales: Value
    zeros: Value
    bits: int
    block_axis: int
    block: int

    @property
    def shape(self) -> Shape:
        return *self.data.shape[:-1], self.data.shape[-1] * UINT8.bits // self.bits

    def check(self) -> None:
        """One zero point may serve all blocks."""
        blocks = list(self.shape)
        blocks[self.block_axis] = ceil_div(blocks[self.block_axis], self.block)
        require_equal(self.scales.shape, tuple(blocks), f"the scales must be {blocks}, not {self.scales.type}")
        blocks[-1] = ceil_div(blocks[-1] * self.bits, UINT8.bits)
        if self.zeros.shape:
            require_equal(self.zeros.shape, tuple(blocks), f"the zero points must be {blocks}, not {self.zeros.type}")

    def packed_rows(self) -> PackedMatrix | None:
        """Return its rows as the columns of a matrix, or None unless it is a constant one with blocks in its rows."""
        data, scales, zeros = map(as_constant, (self.data, self.scales, self.zeros))
        if not (data and scales and zeros) or (len(self.shape), self.block_axis) != (2, 1) or not data.type.size:
            return None
        if self.bits == UINT8.bits:
            return pack_integers(data, scales, zeros, self.block)
        columns, depth = self.shape
        if zeros.shape:
            return FieldMatrix(Encoding(self.bits, self.block, depth, columns), data, scales, zeros).packed()
        return FieldMatrix(Encoding(self.bits, self.block, depth, columns, int(zeros.array)), data, scales).packed()


def gather_blocks(g: GraphBuilder, table: BlockTable, indices: Value, axis: int) -> Value:
    """Return `numpy.take(table, indices, axis)` in float32. An index that is out of range gives zeros."""
    table.check()
    matrix = table.packed_rows() if axis == 0 else None
    if matrix:
        return g.emit(PackedGather(matrix.encoding), indices, *matrix.tensors)
    last = len(table.shape) - 1
    extent = table.shape[axis]
    require(table.bits == UINT8.bits or axis != last, "fields that share bytes cannot be gathered one by one")
    indices = g.apply("where", g.apply("less", indices, 0), g.apply("add", indices, extent), indices)

    def picked(x: Value, positions: Value, bits: int, count: int) -> Value:
        part = g.emit(Gather(axis), x, positions)
        return part if bits == UINT8.bits else first_fields(g, part, bits, count)

    data = picked(table.data, indices, table.bits, table.shape[last])

    def for_each_element(parameter: Value, bits: int) -> Value:
        if not parameter.shape:
            return parameter
        if axis == table.block_axis:
            return picked(parameter, g.apply("div", indices, table.block), bits, table.scales.shape[last])
        block_axis = table.block_axis + (len(indices.shape) - 1 if table.block_axis > axis else 0)
        return along_axis(g, picked(parameter, indices, bits, table.scales.shape[last]), data, block_axis, table.block)

    values = dequantize(g, data, for_each_element(table.scales, UINT8.bits), for_each_element(table.zeros, table.bits))
    is_inside = g.apply("and", g.apply("not", g.apply("less", indices, 0)), g.apply("less", indices, extent))
    return g.apply("where", g.reshape(is_inside, (*indices.shape, *[1] * (last - axis))), values, g.scalar(0, FLOAT32))
