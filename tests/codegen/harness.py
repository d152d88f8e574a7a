"""Run one kernel so that any stray access shows.

Every buffer lies against a page that faults, inputs are read-only, and whatever holds no data is
poisoned. A stray access past a buffer's end therefore kills the test run: `pytest -v` names the test.
"""

import ctypes
import random
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import as_strided

from strop.codegen.cpu.host import pool_object
from strop.codegen.cpu.native import LoadedMain, LoadedObjects, ThreadPool
from strop.codegen.cpu.repeater import repeater_buffers, repeater_dims, repeater_object
from strop.codegen.space import Space
from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.host import OK
from strop.ir.loops import round_up
from strop.ir.tensor import TensorType
from strop.system.memory import PAGE_BYTES, address, allocate_guarded, make_read_only
from strop.targets import TARGETS, can_run, resolve_target
from strop.templates import Workload
from strop.templates.auto import Auto

NATIVE = resolve_target()
# The last one executes AVX-512's tile shapes on any processor, as LLVM splits vectors that are too wide.
RUNNABLE = [*filter(can_run, map(resolve_target, TARGETS)), replace(NATIVE, lanes=16, registers=32)]

NAN, HUGE = 0xFF, 0x7F  # as float32; a maximum passes over the first, and a zero weight hides the second
_STAGE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * 2, ctypes.c_int64)
_NEVER_STOP = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(lambda _: False)


class Guarded:
    """Poisoned bytes with a guard right after them, or else right before."""

    def __init__(self, nbytes, poison, at_end):
        self.pages, self.poison = allocate_guarded(nbytes), poison
        self.pages[:] = poison
        start = self.pages.size - nbytes if at_end else 0
        self.bytes = self.pages[start : start + nbytes]
        self.address = address(self.pages) + start

    def freeze(self):
        make_read_only(self.pages)


class GuardedTensor(Guarded):
    def __init__(self, operand, poison, at_end):
        width = np.dtype(operand.dtype).itemsize
        self.shape, shape, strides = operand.shape, operand.shape, operand.strides
        if operand.block:
            shape = (shape[0], shape[1] // operand.block, operand.block, *shape[2:])
            strides = (*strides[:2], 1, *strides[2:])
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
        span = (sum(map(abs, reaches)) + 1) * all(operand.shape)
        first = -sum(reach for reach in reaches if reach < 0) * all(operand.shape)
        super().__init__(span * width, poison, at_end)
        self.array = as_strided(self.bytes.view(operand.dtype)[first:], shape, [stride * width for stride in strides])
        self.address += first * width

    def take(self):
        """The contents, after checking that nothing around or between them was written."""
        contents = self.array.copy().reshape(self.shape)
        self.array.view(f"u{self.array.itemsize}")[...] = int.from_bytes(bytes([self.poison]) * self.array.itemsize)
        assert (self.pages == self.poison).all(), "the kernel wrote outside its output"
        return contents


def _arguments(variant, built, arrays, poison, at_end):
    """The inputs, the output and the shared scratch."""
    buffers = []
    for number, (operand, array) in enumerate(zip(variant.inputs, arrays, strict=True)):
        if number in built.packings:
            array = built.packings[number](array).reshape(-1)
            operand = Operand.dense(TensorType(array.shape, array.dtype.name))
        buffers.append(GuardedTensor(operand, poison, at_end))
        buffers[-1].array[...] = np.broadcast_to(array, operand.shape).reshape(buffers[-1].array.shape)
        buffers[-1].freeze()
    output = GuardedTensor(variant.output, poison, at_end)
    return [*buffers, output, Guarded(built.shared_bytes, poison, at_end)]


def _run_item_by_item(library, built, arguments):
    """In shuffled pieces, each like a thread's first, with fresh poison in private scratch."""
    pointers = (ctypes.c_void_p * len(arguments))(*arguments)
    private, shuffler = Guarded(built.private_bytes, NAN, at_end=True), random.Random(0)
    launches = [stage for stage in built.stages for _ in range(dict(built.rounds).get(stage[0], 1))]
    for symbol, items in launches:
        cuts = sorted({0, items, *shuffler.sample(range(items), min(items, 12))})
        for first, end in shuffler.sample(list(pairwise(cuts)), len(cuts) - 1):
            private.bytes[:] = NAN
            _STAGE(library[symbol])(pointers, private.address, first, end, _NEVER_STOP, None, 1)


@cache
def _repeater(target):
    return LoadedMain([repeater_object(target)])


def _run_on_pool(library, built, arguments, target, threads):
    stride = round_up(built.private_bytes, PAGE_BYTES)
    scratch = Guarded(threads * stride, HUGE, at_end=True)
    stages = [library[symbol] for symbol, _ in built.stages]
    buffers = np.array(repeater_buffers(scratch.address, stages, arguments))
    dims = np.array(repeater_dims(built, stride, [False] * len(arguments), [0]))
    pool = ThreadPool(pool_object(target), threads)
    assert _repeater(target).call(pool.address, address(buffers), address(dims)) == OK


def run_kernel(variant, schedule, target, arrays, threads=1):
    """The kernel's output, which must depend on neither poison, placement nor the order of work items."""
    return run_built(variant, build(variant, schedule, target), target, arrays, threads)


def comparable(array):
    """NumPy's assertions do not know the NaN of bfloat16."""
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def run_built(variant, built, target, arrays, threads=1):
    """For open sizes, give `variant.at(sizes)` and `built.at(sizes)`."""
    library = LoadedObjects([built.code], dict(built.stages))
    first = _arguments(variant, built, arrays, NAN, at_end=True)
    _run_item_by_item(library, built, [*(buffer.address for buffer in first), *built.symbol_values])
    second = _arguments(variant, built, arrays, HUGE, at_end=False)
    _run_on_pool(library, built, [buffer.address for buffer in second], target, threads)
    result = first[-2].take()
    np.testing.assert_array_equal(comparable(second[-2].take()), comparable(result), "two runs of the kernel differ")
    return result


def run_backwards(variant, built, arrays):
    """As one thread that takes each stage's items from the back. Zeros in its scratch may pass for what it holds."""
    library = LoadedObjects([built.code], dict(built.stages))
    buffers = _arguments(variant, built, arrays, NAN, at_end=True)
    arguments = [*(buffer.address for buffer in buffers), *built.symbol_values]
    pointers = (ctypes.c_void_p * len(arguments))(*arguments)
    private = Guarded(built.private_bytes, 0, at_end=True)
    for symbol, items in built.stages:
        for item in reversed(range(items)):
            _STAGE(library[symbol])(pointers, private.address, item, item + 1, _NEVER_STOP, None, item == items - 1)
    return buffers[-2].take()


def plain_variant(op, *arrays, constants=()):
    """Row-major operands and no fused steps."""
    task = Task(op, tuple(TensorType(array.shape, array.dtype.name) for array in arrays))
    inputs = (Operand.dense(tensor, constant=at in constants) for at, tensor in enumerate(task.inputs))
    return Variant(task, tuple(inputs), Operand.dense(task.output))


def automatic(variant, target):
    workload = Workload(variant, target)
    return Space(workload, choices={Auto: Auto.choices(workload)}).promising[0]


def run_op(op, *arrays, target=NATIVE):
    variant = plain_variant(op, *arrays)
    return run_kernel(variant, automatic(variant, target), target, arrays)
