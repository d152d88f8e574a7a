"""Windows 10 and later, on x86-64. Everything here comes from kernel32.dll, and the constants have its names."""

from collections.abc import Iterator
from contextlib import contextmanager

from strop.codegen.cpu.systems.interface import SystemBuilder
from strop.ir.dtypes import BOOL, INDEX, INT32, POINTER, UINT16, UINT32
from strop.ir.expr import FALSE, TRUE, Expr, Index, apply, cast, constant, equal, maximum, minimum, where
from strop.ir.functions import (
    NULL,
    Argument,
    Field,
    FunctionBuilder,
    Routine,
    Structure,
    c_int,
    is_null,
    moved,
    routine,
)
from strop.ir.loops import Pointer
from strop.targets.features import ArmFeature

_MEM_COMMIT_AND_RESERVE = 0x3000
_MEM_RELEASE = 0x8000
_PAGE_READWRITE = 4
_INFINITE = -1
_CREATE_SUSPENDED = 4
_STACK_SIZE_PARAM_IS_A_RESERVATION = 0x10000
_GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS = 4
_XSTATE_MASK_AMX = 3 << 17
_ALL_PROCESSOR_GROUPS = 0xFFFF
_RELATION_PROCESSOR_CORE = 0
_JOB_OBJECT_CPU_RATE_CONTROL_INFORMATION = 15
_CPU_RATE_HARD_CAP = 0x5  # this and the next include the flag that enables them
_CPU_RATE_MIN_MAX = 0x11
_WHOLE_CPU_RATE = 10_000

_SECOND = 1_000_000_000
_STACK_BYTES = 8 << 20  # addresses only. Without this, the program that uses a library would decide
_EXIT_MILLISECONDS = 20
_EVERY_GROUP = -1


class _MemoryStatus(Structure):  # MEMORYSTATUSEX
    length = Field(INT32)
    total_physical = Field(INDEX)
    _rest = Field(INDEX, 6)


class _GroupAffinity(Structure):  # GROUP_AFFINITY
    mask = Field(INDEX)
    group = Field(UINT16)
    _reserved = Field(UINT16, 3)


class _Core(Structure):  # SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX
    _relationship = Field(INT32)
    size = Field(INT32)
    _details = Field(INDEX, 3)
    mask = Field(INDEX)
    group = Field(UINT16)


class _Thread(Structure):
    handle = Field(POINTER)  # these two are adjacent, so that one call waits for either
    has_returned = Field(POINTER)  # an event
    function = Field(POINTER)
    argument = Field(POINTER)
    module = Field(POINTER)  # the DLL or program that holds this code; null inside Python
    float_modes = Field(INT32)  # MXCSR


class WindowsBuilder(SystemBuilder):
    charges_unused_pages = True

    def nanoseconds(self) -> Expr:
        answers = self.stack(2, INDEX)
        self.call_external("QueryPerformanceCounter", INT32, answers)
        self.call_external("QueryPerformanceFrequency", INT32, answers + 1)
        ticks = answers.load()
        frequency = (answers + 1).load()
        seconds = self.let(ticks / frequency)  # apart from the rest, or the product would overflow
        return self.let(seconds * _SECOND + (ticks - seconds * frequency) * _SECOND / frequency)

    def rough_nanoseconds(self) -> Expr:
        return self.let(self.call_external("GetTickCount64", INDEX) * 1_000_000)

    def usable_cores(self) -> Expr:
        return maximum(minimum(self.call(_allowed_cores), self.call(_cpu_quota)), 1)

    def has_arm_feature(self, feature: ArmFeature) -> Expr:
        return FALSE

    def request_matrix_unit(self) -> Expr:
        """A Windows that knows AMX turns it on at a thread's first use."""
        return _has_bits(self.call_external("GetEnabledXStateFeatures", INDEX), _XSTATE_MASK_AMX)

    def physical_memory(self) -> Expr:
        status = _MemoryStatus(self.stack(_MemoryStatus.nbytes).address)
        self.store(status.length, c_int(_MemoryStatus.nbytes))
        self.call_external("GlobalMemoryStatusEx", INT32, status.address)
        return self.let(status.total_physical.load())

    def map_memory(self, nbytes: Index) -> Expr:
        settings = map(c_int, (_MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE))
        return self.call_external("VirtualAlloc", POINTER, NULL, nbytes, *settings)

    def unmap_memory(self, address: Expr, nbytes: Index) -> None:
        self.call_external("VirtualFree", INT32, address, 0, c_int(_MEM_RELEASE))

    def ask_for_huge_pages(self, address: Expr, nbytes: Index) -> None:
        """They need a privilege that ordinary accounts lack."""

    def start_thread(self, function: Routine, argument: Expr, number: Expr) -> Expr:
        return self.call(_start_thread, self.address_of(function), argument, number)

    def join_thread(self, handle: Expr) -> None:
        self.call(_join_thread, handle)

    def yield_core(self) -> None:
        self.call_external("SwitchToThread", INT32)

    def create_lock(self, mutex: Pointer, condition: Pointer) -> None:
        """Zeros are a slim lock that is free, and a condition variable on which nobody waits."""

    def destroy_lock(self, mutex: Pointer, condition: Pointer) -> None:
        """They own nothing."""

    def lock(self, mutex: Pointer) -> None:
        self.call_external("AcquireSRWLockExclusive", None, mutex)

    def unlock(self, mutex: Pointer) -> None:
        self.call_external("ReleaseSRWLockExclusive", None, mutex)

    def wait(self, condition: Pointer, mutex: Pointer) -> None:
        self.call_external("SleepConditionVariableSRW", INT32, condition, mutex, c_int(_INFINITE), c_int(0))

    def wake_all(self, condition: Pointer) -> None:
        self.call_external("WakeAllConditionVariable", None, condition)


def _succeeds(f: FunctionBuilder, function: str, *arguments: Argument) -> Expr:
    return ~equal(f.call_external(function, INT32, *arguments), 0)


def _has_bits(value: Expr, bits: int) -> Expr:
    return equal(apply("and", value, bits), bits)


# Threads. Each holds a reference to the DLL that it runs in, so `FreeLibrary` never takes code from under it.


@routine(POINTER, POINTER, INDEX, returns=POINTER)
def _start_thread(f: SystemBuilder, function: Expr, argument: Expr, number: Expr) -> None:
    thread = _Thread(f.map_memory(_Thread.nbytes))
    f.return_if(is_null(thread.address), NULL)
    f.store(thread.function, function)
    f.store(thread.argument, argument)
    f.call_external("llvm.x86.sse.stmxcsr", None, thread.float_modes)
    f.store(thread.has_returned, f.call_external("CreateEventW", POINTER, NULL, c_int(1), c_int(0), NULL))
    with f.when(~is_null(thread.has_returned.load())):
        flags = c_int(_CREATE_SUSPENDED | _STACK_SIZE_PARAM_IS_A_RESERVATION)
        start = f.address_of(_thread_main)
        handle = f.call_external("CreateThread", POINTER, NULL, _STACK_BYTES, start, thread.address, flags, NULL)
        with f.when(~is_null(handle)):
            f.store(thread.handle, handle)
            by_address = c_int(_GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS)
            f.call_external("GetModuleHandleExW", INT32, by_address, start, thread.module)
            with f.when(f.call(_needs_placing)):
                f.call(_place_in_group, handle, number)
            f.call_external("ResumeThread", INT32, handle)
            f.return_(thread.address)
        f.call_external("CloseHandle", INT32, thread.has_returned.load())
    f.unmap_memory(thread.address, _Thread.nbytes)
    f.return_(NULL)


@routine(POINTER, returns=INT32)
def _thread_main(f: FunctionBuilder, address: Expr) -> None:
    thread = _Thread(address)
    # As on other systems, it treats subnormal numbers as its creator does. Otherwise results would vary between runs.
    f.call_external("llvm.x86.sse.ldmxcsr", None, thread.float_modes)
    f.call_address(thread.function.load(), POINTER, thread.argument.load())
    module = f.let(thread.module.load())
    with f.when(~is_null(module)):
        f.call_external("SetEvent", INT32, thread.has_returned.load())
        f.call_external("FreeLibraryAndExitThread", None, module, c_int(0))
    f.return_(c_int(0))


@routine(POINTER)
def _join_thread(f: SystemBuilder, address: Expr) -> None:
    """Wait until the thread's function has returned, and only briefly until the thread has ended.

    No thread can end while another holds the loader's lock, as the destructor of a static object in a DLL does.
    """
    thread = _Thread(address)
    f.call_external("WaitForMultipleObjects", INT32, c_int(2), thread.handle, c_int(0), c_int(_INFINITE))
    f.call_external("WaitForSingleObject", INT32, thread.handle.load(), c_int(_EXIT_MILLISECONDS))
    f.call_external("CloseHandle", INT32, thread.handle.load())
    f.call_external("CloseHandle", INT32, thread.has_returned.load())
    f.unmap_memory(address, _Thread.nbytes)


# Processors. Windows puts them in groups of at most 64, and a mask has the bits of one group.


@routine(returns=BOOL)
def _needs_placing(f: FunctionBuilder) -> None:
    """Before Windows 11 and Server 2022, all threads stay in their process's group unless they are moved."""
    f.return_if(f.call_external("GetActiveProcessorGroupCount", UINT16) <= 1, FALSE)
    f.return_if(~equal(f.call(_restricted_mask), 0), FALSE)
    kernel32 = f.call_external("GetModuleHandleA", POINTER, "kernel32.dll")
    came_with_windows_11 = f.call_external("GetProcAddress", POINTER, kernel32, "SetThreadSelectedCpuSetMasks")
    f.return_if(is_null(came_with_windows_11), TRUE)
    f.return_(FALSE)


@routine(POINTER, INDEX)
def _place_in_group(f: SystemBuilder, thread: Expr, number: Expr) -> None:
    """Give each core of the caller's group one thread, then each core of the next group, and so on."""
    groups = f.let(cast(f.call_external("GetActiveProcessorGroupCount", UINT16), INDEX))
    all_cores = f.let(maximum(f.call(_count_cores, _EVERY_GROUP, -1), 1))
    rest = f.register(number - number / all_cores * all_cores)
    group = f.register(f.call(_own_group))
    for _ in f.loop(groups):
        f.assign(rest, rest - f.call(_count_cores, group, -1))
        with f.when(rest < 0):
            affinity = _GroupAffinity(f.stack(_GroupAffinity.nbytes).address)
            f.store(affinity.mask, constant(0))
            f.store(Pointer(affinity.group.address, INDEX), group)  # with zeros in the reserved fields
            with _each_core(f) as core, f.when(equal(cast(core.group.load(), INDEX), group)):
                f.store(affinity.mask, affinity.mask.load() | core.mask.load())
            f.call_external("SetThreadGroupAffinity", INT32, thread, affinity.address, NULL)
            f.return_()
        f.assign(group, where(equal(group + 1, groups), 0, group + 1))


@routine(returns=INDEX)
def _allowed_cores(f: FunctionBuilder) -> None:
    mask = f.call(_restricted_mask)
    with f.when(equal(mask, 0)):
        f.return_(f.call(_count_cores, _EVERY_GROUP, -1))
    f.return_(f.call(_count_cores, f.call(_own_group), mask))


@routine(returns=INDEX)
def _restricted_mask(f: FunctionBuilder) -> None:
    """Return the processors to which the user or a job has confined this process, or 0 if it is not confined."""
    of_process = f.stack(1, INDEX)
    of_system = f.stack(1, INDEX)
    process = f.call_external("GetCurrentProcess", POINTER)
    f.return_if(~_succeeds(f, "GetProcessAffinityMask", process, of_process, of_system), 0)
    f.return_(where(equal(of_process.load(), of_system.load()), 0, of_process.load()))


@routine(returns=INDEX)
def _own_group(f: FunctionBuilder) -> None:
    affinity = _GroupAffinity(f.stack(_GroupAffinity.nbytes).address)
    thread = f.call_external("GetCurrentThread", POINTER)
    f.return_if(~_succeeds(f, "GetThreadGroupAffinity", thread, affinity.address), 0)
    f.return_(cast(affinity.group.load(), INDEX))


@routine(INDEX, INDEX, returns=INDEX)
def _count_cores(f: SystemBuilder, group: Expr, mask: Expr) -> None:
    """Count the physical cores of a group, or of `_EVERY_GROUP`, that have a hardware thread in the mask."""
    count = f.register(constant(0))
    with _each_core(f) as core:
        is_in_group = equal(group, _EVERY_GROUP) | equal(cast(core.group.load(), INDEX), group)
        with f.when(is_in_group & ~equal(apply("and", core.mask.load(), mask), 0)):
            f.assign(count, count + 1)
    f.return_(count)


@contextmanager
def _each_core(f: SystemBuilder) -> Iterator[_Core]:
    query = "GetLogicalProcessorInformationEx"
    length = f.stack(1, INT32)
    f.store(length, c_int(0))
    f.call_external(query, INT32, c_int(_RELATION_PROCESSOR_CORE), NULL, length)  # fails, and tells the length
    nbytes = f.let(cast(length.load(), INDEX))
    cores = f.map_memory(nbytes)
    with f.when(~is_null(cores)):
        offset = f.register(constant(0))
        with f.when(_succeeds(f, query, c_int(_RELATION_PROCESSOR_CORE), cores, length)), f.forever():
            f.break_if(offset >= cast(length.load(), INDEX))
            core = _Core(f.let(moved(cores, offset)))
            f.assign(offset, offset + cast(core.size.load(), INDEX))
            yield core
        f.unmap_memory(cores, nbytes)


@routine(returns=INDEX)
def _cpu_quota(f: FunctionBuilder) -> None:
    """Return the number of processors that the process's job allows, rounded up. `docker run --cpus` sets that."""
    processors = cast(f.call_external("GetActiveProcessorCount", UINT32, c_int(_ALL_PROCESSOR_GROUPS)), INDEX)
    control = f.stack(2, UINT32)
    question = c_int(_JOB_OBJECT_CPU_RATE_CONTROL_INFORMATION)
    has_answer = _succeeds(f, "QueryInformationJobObject", NULL, question, control, c_int(UINT32.nbytes(2)), NULL)
    f.return_if(~has_answer, processors)
    flags = cast(control.load(), INDEX)
    rates = cast((control + 1).load(), INDEX)
    highest_rate = where(_has_bits(flags, _CPU_RATE_MIN_MAX), apply("shr", rates, 16), _WHOLE_CPU_RATE)
    rate = where(_has_bits(flags, _CPU_RATE_HARD_CAP), rates, highest_rate)
    f.return_((processors * rate + _WHOLE_CPU_RATE - 1) / _WHOLE_CPU_RATE)
