"""Kernels that show what a processor can do at best."""

from functools import reduce
from operator import add

from strop.codegen.interface import Probe
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32, INT32, DType
from strop.ir.expr import Expr, block_dot, constant, dot, fma, regrouped, with_lanes
from strop.ir.loops import Pointer
from strop.ir.matrices import MatrixDot, MatrixLoad, MatrixShape, matrix_registers
from strop.targets import Target
from strop.targets.dots import Dot
from strop.targets.target import KIB, MIB

_CALLS = 7
_STEPS = 100_000
_EMULATED_STEPS = 1000
_SPARE_REGISTERS = 4
_MATRIX_CHAINS = 4
_STREAMS = 4  # that each thread reads side by side
_LEAST_READ_BYTES = 16 * MIB  # in one call, or starting the threads would count


def arithmetic(target: Target, threads: int, is_emulated: bool) -> Probe:
    """Return a kernel that keeps one independent chain of multiply-adds in nearly every register."""
    lanes = target.lanes
    chains = target.registers - _SPARE_REGISTERS
    steps = _EMULATED_STEPS if is_emulated else _STEPS
    k = KernelBuilder(arguments=1)
    source = k.argument(0, FLOAT32, "source")
    for _ in k.parallel(threads):
        factor, *sums = (k.register((source + number * lanes).load(lanes)) for number in range(chains + 1))
        for _ in k.loop(steps):
            for total in sums:
                k.assign(total, fma(total, factor, factor))
        k.store(k.scratch("result", lanes, "private"), reduce(add, sums))
    return Probe(k.finish(), input_bytes=4 * KIB, amount=2 * lanes * chains * steps * threads, calls=_CALLS)


def narrow_products(target: Target, row: Dot, threads: int, is_emulated: bool) -> Probe:
    """Return a kernel of nothing but one dot instruction for integers, or for floats of 16 bits."""
    steps = _EMULATED_STEPS if is_emulated else _STEPS
    if row.burst:
        row = target.dot(row.left, row.right, accumulator=row.left)
    k = KernelBuilder(arguments=1)
    source = k.argument(0, row.accumulator, "source")
    for _ in k.parallel(threads):
        dots = (_matrix_chains if row.rows else _vector_chains)(k, target, row, source, steps)
    amount = 2 * dots * target.lanes_of(row.accumulator) * row.products * threads
    return Probe(k.finish(), input_bytes=4 * KIB, amount=amount, calls=_CALLS)


def _vector_chains(k: KernelBuilder, target: Target, row: Dot, source: Pointer, steps: int) -> int:
    """Write a chain of products in nearly every register, and return how many vectors of sums are computed."""
    lanes = target.lanes_of(row.accumulator)
    chains = target.registers - _SPARE_REGISTERS
    multiply = block_dot if row.rows_at_once > 1 else dot
    elements = lanes * row.products // row.rows_at_once

    def operand(vector: Expr, dtype: DType) -> Expr:
        return with_lanes(regrouped(vector, row.inputs_as or dtype), elements)

    factor, *sums = (k.register((source + number * lanes).load(lanes)) for number in range(chains + 1))
    for _ in k.loop(steps):
        for total in sums:  # each is its own operand, or LLVM would multiply once, before the loop
            k.assign(total, multiply(operand(total, row.left), operand(factor, row.right), total))
    result = reduce(add, (regrouped(total, INT32) for total in sums))
    k.store(k.scratch("result", result.lanes, "private", INT32), result)
    return chains * steps


def _matrix_chains(k: KernelBuilder, target: Target, row: Dot, source: Pointer, steps: int) -> int:
    """Do the same in the matrix unit. Each of its instructions counts for a vector in each row, for each word."""
    lanes = target.lanes
    turns = steps // _MATRIX_CHAINS
    operands = [MatrixShape(row.rows, lanes * row.products, dtype) for dtype in (row.left, row.right)]
    shapes = [*operands, *[MatrixShape(row.rows, lanes, row.accumulator)] * _MATRIX_CHAINS]
    with matrix_registers(k, shapes) as (left, right, *sums):
        for register in (left, right, *sums):
            k.append(MatrixLoad(register, source, constant(lanes)))
        for _ in k.loop(turns):
            for total in sums:
                k.append(MatrixDot(total, left, right))
    return _MATRIX_CHAINS * turns * row.rows * lanes


def reading(target: Target, threads: int, nbytes: int) -> Probe:
    """Return a kernel that sums a block of that size, again and again."""
    lanes = target.lanes
    passes = max(_LEAST_READ_BYTES // nbytes, 1)
    # The length of a stream. It is not a power of two, or all streams would use the same sets of the cache.
    vectors = nbytes // (FLOAT32.bytes * lanes * threads * _STREAMS) - 2
    k = KernelBuilder(arguments=1)
    source = k.argument(0, FLOAT32, "source")
    for (thread,) in k.parallel(threads):
        starts = [source + (thread * _STREAMS + stream) * vectors * lanes for stream in range(_STREAMS)]
        sums = [k.register(start.load(lanes)) for start in starts * 2]  # two for each stream
        for _, pair in k.grid([passes, vectors // 2]):
            for number, total in enumerate(sums):
                stream, in_pair = divmod(number, 2)
                k.assign(total, total + (starts[stream] + (2 * pair + in_pair) * lanes).load(lanes))
        k.store(k.scratch("result", lanes, "private"), reduce(add, sums))
    return Probe(k.finish(), input_bytes=nbytes, amount=passes * nbytes, calls=_CALLS)
