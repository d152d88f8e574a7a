"""Generated code in a process on Windows."""

import ctypes
import faulthandler
import gc
import sys
import threading
import time
from ctypes import CFUNCTYPE, byref, c_int64, c_uint64, c_void_p
from functools import partial

import pytest
from portable import windows_only

from strop.codegen.cpu.functions import render_functions
from strop.codegen.cpu.machine import object_code
from strop.codegen.cpu.native import LoadedObjects
from strop.codegen.cpu.systems import system_builder
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import cast
from strop.ir.functions import build_functions, routine
from strop.system import host
from strop.targets import resolve_target

pytestmark = [pytest.mark.wine, windows_only("its calling convention and its loader")]
WORDS = 60_000  # far more than the one page by which a stack grows


@routine(INDEX, INDEX, INDEX, INDEX, INDEX, returns=INDEX)
def deep_frame(f, *digits):
    room = f.stack(WORDS, INDEX)
    for place, digit in enumerate(digits):
        f.store(room + place * (WORDS // len(digits)), digit)
    f.call_external("SwitchToThread", None, room)  # so that the memory cannot be left out
    number = sum((room + place * (WORDS // len(digits))).load() * 10**place for place in range(len(digits)))
    f.return_(number + cast(room.address, INDEX) % 64)


@routine(POINTER, returns=INDEX)
def call_back(f, function):
    f.return_(f.call_address(function, INDEX) + 1)


@routine(returns=INDEX)
def cores(f):
    f.return_(f.usable_cores())


@routine(returns=INDEX)
def nanoseconds(f):
    f.return_(f.nanoseconds())


def load(function):
    target = resolve_target()
    text = render_functions(build_functions([function], partial(system_builder, target)), target)
    code = LoadedObjects([object_code(text, target)], [function.name])
    call = CFUNCTYPE(c_int64, *[c_int64] * len(function.parameters))(code[function.name])
    call.code = code
    return call


def test_a_large_frame_on_a_fresh_stack_is_aligned_and_keeps_the_arguments():
    results = []
    thread = threading.Thread(target=lambda: results.append(load(deep_frame)(1, 2, 3, 4, 5)))
    thread.start()
    thread.join()
    assert results == [54321]


def test_windows_can_walk_the_stack_until_the_code_is_freed():
    lookup = ctypes.WinDLL("kernel32").RtlLookupFunctionEntry
    lookup.restype = c_void_p
    call = load(call_back)
    start = c_void_p(call.code[call_back.name])
    assert lookup(start, byref(c_uint64()), None)
    faulthandler.disable()  # it would report the fault as fatal
    try:
        with pytest.raises(OSError, match="access violation"):  # ctypes's handler lies beyond the generated frame
            call(0)
    finally:
        faulthandler.enable(sys.__stderr__)
    del call
    gc.collect()
    assert not lookup(start, byref(c_uint64()), None)


def test_generated_code_counts_the_cores_as_python_does():
    assert load(cores)() == host.usable_cores()


def test_the_clock_is_the_systems_in_nanoseconds():
    read = load(nanoseconds)
    assert time.perf_counter_ns() - 100 <= read() <= time.perf_counter_ns() + 100
