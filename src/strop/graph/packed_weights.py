"""Bring matrices into the encoding of `ops/packed.py`, and put such matrices side by side.

All results are deferred, and codes are converted a few panels at a time. So no weight ever takes more than its packed
size, also while compiling.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from strop.graph.deferred import computed, deferred
from strop.graph.graph import Constant, Value
from strop.graph.narrow import NARROW_DTYPES, holds
from strop.ir.dtypes import BFLOAT16, FLOAT32, INT8, UINT8, DType
from strop.ir.loops import Array, ceil_div, round_up
from strop.ir.tensor import TensorType
from strop.ops.packed import PANEL, WORD, Encoding
from strop.system.memory import release_pages

# Takes an array in a file's own form and some columns. It returns their codes, a byte each, as (columns, depth).
CodeReader: TypeAlias = Callable[[Array, range], Array]

_CHUNK = 1 << 18  # codes that are converted at once; their temporary arrays then stay in the cache
_BYTE_BLOCK = 32  # floats that share a scale when they are rounded to bytes
_BYTE_ZERO = 128
_byte_scales: WeakKeyDictionary[Constant, Constant] = WeakKeyDictionary()


class PackedMatrix(NamedTuple):
    encoding: Encoding
    tensors: tuple[Constant, ...]  # the codes, the scales and perhaps the zero points

    @classmethod
    def of(cls, encoding: Encoding, inputs: Sequence[Value]) -> "PackedMatrix":
        """Return the matrix among the inputs of a `PackedMatMul` or a `PackedGather`."""
        tensors = [x for x in inputs[1 : 1 + encoding.tensors] if isinstance(x, Constant)]
        assert len(tensors) == encoding.tensors
        return cls(encoding, tuple(tensors))


def split_fields(packed: Array, bits: int) -> Array:
    """Return the fields of 2, 4 or 8 bits along the last axis, a byte each. A byte's low bits come first."""
    if bits == UINT8.bits:
        return packed
    groups = UINT8.bits // bits
    wide = packed.astype(f"<u{groups}")
    spread = wide.copy()
    for group in range(1, groups):
        spread |= wide << group * (UINT8.bits - bits)
    return np.asarray(spread.view(np.uint8) & 2**bits - 1)


def pack_matrix(
    encoding: Encoding, source: Constant, read_codes: CodeReader, scales: Constant, zeros: Constant | None = None
) -> PackedMatrix:
    """Pack the codes that are read from `source`.

    `scales` and `zeros` hold a value for each block, column by column. Without `zeros`, the encoding has the zero
    point. Both are stored in the smallest form that is exact.
    """
    encoding = replace(encoding, block=min(encoding.block, encoding.depth))  # the rest would be stored and multiplied
    codes = deferred(TensorType(encoding.codes_shape, UINT8), partial(_codes, encoding, read_codes), [source])
    tensors = [codes, _in_panels(encoding, scales, _scale_dtype(_read(scales)))]
    if zeros is None:
        return PackedMatrix(encoding, tuple(tensors))
    values = _read(zeros)
    with np.errstate(invalid="ignore"):
        are_codes = np.array_equal(values.astype(UINT8) & 2**encoding.bits - 1, values)
    if are_codes and values.min() == values.max():
        return PackedMatrix(replace(encoding, zero=int(values.flat[0])), tuple(tensors))
    tensors.append(_in_panels(encoding, zeros, UINT8 if are_codes else FLOAT32))
    return PackedMatrix(replace(encoding, zero=None), tuple(tensors))


def pack_integers(integers: Constant, scales: Constant, zeros: Constant, block: int) -> PackedMatrix:
    """Pack `(integers - zeros) * scales`, in as few bits as hold the integers. Those are bytes, as (columns, depth).

    `scales` and `zeros` broadcast to (columns, blocks).
    """
    columns, depth = integers.shape
    array = integers.array
    least, most = int(array.min()), int(array.max())
    release_pages(array)
    spans = ((bits, low) for bits in (2, 4, 8) for low in (0, -(2 ** (bits - 1))))
    bits, low = next((bits, low) for bits, low in spans if low <= least and most < low + 2**bits)
    encoding = Encoding(bits, block, depth, columns)

    def read_codes(array: Array, part: range) -> Array:
        return array[part.start : part.stop].view(np.uint8) + np.uint8(-low)

    def for_each_block(parameter: Constant, added: int) -> Constant:
        shape = columns, encoding.blocks
        return deferred(TensorType(shape), lambda x: np.broadcast_to(x.astype(FLOAT32) + added, shape), [parameter])

    return pack_matrix(encoding, integers, read_codes, for_each_block(scales, 0), for_each_block(zeros, -low))


def pack_floats(source: Constant, dtype: DType) -> PackedMatrix:
    """Pack a matrix of floats, as (depth, columns), in a type that holds them all."""
    encoding = Encoding.of_floats(dtype, *source.shape)
    bits = DType.integer(dtype.bits)  # NumPy moves integers far faster than bfloat16

    def arrange(matrix: Array) -> Array:
        codes = np.zeros((encoding.panels, encoding.blocks * encoding.block, PANEL), bits)
        step = ceil_div(_CHUNK, PANEL * encoding.depth)
        for first in range(0, encoding.panels, step):
            part = codes[first : first + step, : encoding.depth]
            columns = matrix[:, first * PANEL : (first + step) * PANEL].astype(dtype.numpy, copy=False).view(bits)
            if columns.shape[1] % PANEL:
                columns = _padded(columns, (0, len(part) * PANEL))
            part[...] = columns.reshape(encoding.depth, -1, PANEL).swapaxes(0, 1)
        return codes.view(dtype.numpy).reshape(encoding.codes_shape)

    return PackedMatrix(encoding, (deferred(TensorType(encoding.codes_shape, dtype), arrange, [source]),))


def rounded_to_bytes(floats: PackedMatrix, source: Constant) -> PackedMatrix:
    """Round a matrix of finite floats to 8 bits. Each block's largest magnitude becomes 127 steps, or a little less.

    The scales are found once for each `source`, which is any constant that stands for these weights.
    """
    depth = floats.encoding.depth
    encoding = Encoding(INT8.bits, min(_BYTE_BLOCK, round_up(depth, WORD)), depth, floats.encoding.columns, _BYTE_ZERO)
    if source not in _byte_scales:
        _byte_scales[source] = computed(partial(_scales_of_bytes, encoding), floats.tensors)
    scales = _byte_scales[source]
    codes = deferred(TensorType(encoding.codes_shape, UINT8), partial(_bytes, encoding), [*floats.tensors, scales])
    return PackedMatrix(encoding, (codes, scales))


def _in_blocks(encoding: Encoding, floats: Array) -> Iterator[tuple[slice, Array]]:
    """Yield a few panels of packed floats at a time, in float32, as (panels, blocks, block, 16) of another encoding."""
    step = ceil_div(_CHUNK, PANEL * encoding.depth)
    for first in range(0, encoding.panels, step):
        panels = slice(first, first + step)
        part = floats[panels].astype(FLOAT32, copy=False)
        part = part.reshape(len(part), -1, PANEL)[:, : encoding.depth]
        part = _padded(part, (0, encoding.blocks * encoding.block, 0))
        yield panels, part.reshape(len(part), encoding.blocks, encoding.block, PANEL)


def _scales_of_bytes(encoding: Encoding, floats: Array) -> Array:
    """They are in bfloat16, which has the range of any weights. Rounding them up keeps every code within a byte."""
    scales = np.empty(encoding.scales_shape, BFLOAT16.numpy)
    for panels, blocks in _in_blocks(encoding, floats):
        steps = np.abs(blocks).max(2) * np.float32((1 + BFLOAT16.epsilon / 2) / INT8.max)
        scales[panels] = np.maximum(steps, np.float32(FLOAT32.smallest_normal))
    return scales


def _bytes(encoding: Encoding, floats: Array, scales: Array) -> Array:
    codes = np.empty(encoding.codes_shape, np.uint8)
    for panels, blocks in _in_blocks(encoding, floats):
        steps = np.rint(blocks / scales[panels, :, None].astype(FLOAT32)) + _BYTE_ZERO
        lines = steps.astype(np.uint8).reshape(len(steps), encoding.blocks, encoding.lines, WORD, PANEL)
        for byte in range(WORD):  # NumPy is far slower at moving so short an axis
            codes[panels, ..., byte] = lines[:, :, :, byte]
    return codes


def _read(constant: Constant) -> Array:
    """Return a copy, so that the pages of a file need not stay in memory."""
    array = constant.array
    values = array.astype(FLOAT32)
    release_pages(array)
    return values


def _codes(encoding: Encoding, read_codes: CodeReader, source: Array) -> Array:
    codes = np.empty(encoding.codes_shape, np.uint8)
    words = codes.view(np.uint32)[..., 0]
    step = ceil_div(_CHUNK, PANEL * encoding.depth)
    for first in range(0, encoding.panels, step):
        part = words[first : first + step]
        columns = range(encoding.columns)[first * PANEL : (first + step) * PANEL]
        fields = _padded(read_codes(source, columns), (len(part) * PANEL, encoding.blocks * encoding.block))
        fields = _padded(fields.reshape(-1, encoding.block), (0, encoding.block_steps))
        groups = fields.view(np.uint32).reshape(-1, encoding.groups)
        merged = groups[:, 0].copy()
        for group in range(1, encoding.groups):
            merged |= groups[:, group] << group * encoding.bits
        part[...] = np.moveaxis(merged.reshape(len(part), PANEL, encoding.blocks, encoding.lines), 1, -1)
    return codes


def _padded(array: Array, least_shape: Sequence[int]) -> Array:
    """Return a contiguous array that is filled up with zeros."""
    pads = [(0, max(least - size, 0)) for size, least in zip(array.shape, least_shape)]
    return np.ascontiguousarray(np.pad(array, pads) if np.any(pads) else array)


def _scale_dtype(scales: Array) -> DType:
    return next((dtype for dtype in NARROW_DTYPES if holds(dtype, scales)), FLOAT32)


def _in_panels(encoding: Encoding, parameter: Constant, dtype: DType) -> Constant:
    def arrange(array: Array) -> Array:
        by_column = array.reshape(encoding.columns, encoding.blocks)
        panels = _padded(by_column, (encoding.panels * PANEL, 0)).reshape(encoding.panels, PANEL, encoding.blocks)
        return np.ascontiguousarray(panels.swapaxes(1, 2)).astype(dtype.numpy, copy=False)

    return deferred(TensorType(encoding.scales_shape, dtype), arrange, [parameter])


def unpacked(matrix: PackedMatrix) -> Constant:
    """Return the weights in float32, as (columns, depth)."""
    encoding = matrix.encoding

    def unpack(codes: Array, scales: Array, zeros: Array | None = None) -> Array:
        shifts = np.arange(0, UINT8.bits, encoding.bits, dtype=np.uint8)[:, None]
        fields = (np.moveaxis(codes, 3, 1)[..., None, :] >> shifts) & 2**encoding.bits - 1
        fields = fields.reshape(encoding.panels, PANEL, encoding.blocks, -1)[..., : encoding.block]
        weights = np.array(encoding.levels, FLOAT32)[fields] if encoding.levels else fields.astype(FLOAT32)
        weights -= encoding.zero if zeros is None else zeros.swapaxes(1, 2)[..., None]
        weights *= scales.astype(FLOAT32).swapaxes(1, 2)[..., None]
        return np.ascontiguousarray(weights.reshape(encoding.panels * PANEL, -1)[: encoding.columns, : encoding.depth])

    return deferred(TensorType((encoding.columns, encoding.depth)), unpack, matrix.tensors)


def joined(matrices: Sequence[PackedMatrix], alternate: bool = False) -> PackedMatrix:
    """Put matrices side by side, each from the start of a panel. Their panels follow one another, or `alternate`.

    They must have the same type of codes, bits, block, depth and levels.
    """
    panels = sum(matrix.encoding.panels for matrix in matrices)
    last = matrices[-1].encoding
    unused = 0 if alternate else last.panels * PANEL - last.columns
    zeros = {matrix.encoding.zero for matrix in matrices}
    encoding = replace(last, columns=panels * PANEL - unused, zero=zeros.pop() if len(zeros) == 1 else None)

    def join(*arrays: Array) -> Array:
        if len({array.dtype for array in arrays}) > 1:
            arrays = tuple(array.astype(FLOAT32) for array in arrays)
        return np.stack(arrays, 1).reshape(panels, *arrays[0].shape[1:]) if alternate else np.concatenate(arrays)

    tensors = []
    for number in range(encoding.tensors):
        parts = [_with_zeros(matrix)[number] for matrix in matrices]
        dtypes = {part.dtype for part in parts}
        dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32
        tensors.append(deferred(TensorType((panels, *parts[0].shape[1:]), dtype), join, parts))
    return PackedMatrix(encoding, tuple(tensors))


def with_alternating_halves(matrix: PackedMatrix) -> PackedMatrix:
    """Have the panels of its left half alternate with those of its right half."""

    def alternate(array: Array) -> Array:
        return np.stack(np.split(array, 2), 1).reshape(array.shape)

    return PackedMatrix(matrix.encoding, tuple(deferred(x.type, alternate, [x]) for x in matrix.tensors))


def _with_zeros(matrix: PackedMatrix) -> tuple[Constant, ...]:
    """Return its tensors, with one of zero points even if they are all the same."""
    encoding = matrix.encoding
    if encoding.zero is None:
        return matrix.tensors
    return *matrix.tensors, Constant.of(np.broadcast_to(np.uint8(encoding.zero), encoding.scales_shape))
