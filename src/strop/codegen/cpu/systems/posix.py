"""What Linux and macOS have in common."""

from typing import ClassVar

from strop.codegen.cpu.systems.interface import SystemBuilder
from strop.ir.dtypes import INDEX, INT32, POINTER
from strop.ir.expr import Expr, Index, cast, equal, where
from strop.ir.functions import NULL, Argument, FunctionBuilder, Routine, c_int
from strop.ir.loops import Pointer

_READ_AND_WRITE = 3  # PROT_READ | PROT_WRITE
_MAP_FAILED = -1
_NO_FILE = -1


class PosixBuilder(SystemBuilder):
    clock: ClassVar[int]  # the argument of clock_gettime
    rough_clock: ClassVar[int]
    private_anonymous: ClassVar[int]  # MAP_PRIVATE | MAP_ANONYMOUS
    page_size_name: ClassVar[int]  # _SC_PAGESIZE
    page_count_name: ClassVar[int]  # _SC_PHYS_PAGES

    def nanoseconds(self) -> Expr:
        return self._time(self.clock)

    def rough_nanoseconds(self) -> Expr:
        return self._time(self.rough_clock)

    def _time(self, clock: int) -> Expr:
        time = self.stack(2, INDEX)
        self.call_external("clock_gettime", INT32, c_int(clock), time)
        return self.let(time.load() * 1_000_000_000 + (time + 1).load())

    def physical_memory(self) -> Expr:
        page_bytes = self.call_external("sysconf", INDEX, c_int(self.page_size_name))
        pages = self.call_external("sysconf", INDEX, c_int(self.page_count_name))
        return self.let(page_bytes * pages)

    def map_memory(self, nbytes: Index) -> Expr:
        settings = map(c_int, (_READ_AND_WRITE, self.private_anonymous, _NO_FILE))
        address = self.call_external("mmap", POINTER, NULL, nbytes, *settings, 0)
        return self.let(where(equal(cast(address, INDEX), _MAP_FAILED), NULL, address))

    def unmap_memory(self, address: Expr, nbytes: Index) -> None:
        self.call_external("munmap", INT32, address, nbytes)

    def start_thread(self, function: Routine, argument: Expr, number: Expr) -> Expr:
        handle = self.stack(1, POINTER)
        error = self.call_external("pthread_create", INT32, handle, NULL, self.address_of(function), argument)
        return self.let(where(equal(error, 0), handle.load(), NULL))

    def join_thread(self, handle: Expr) -> None:
        self.call_external("pthread_join", INT32, handle, NULL)

    def yield_core(self) -> None:
        self.call_external("sched_yield", INT32)

    def create_lock(self, mutex: Pointer, condition: Pointer) -> None:
        self.call_external("pthread_mutex_init", INT32, mutex, NULL)
        self.call_external("pthread_cond_init", INT32, condition, NULL)

    def destroy_lock(self, mutex: Pointer, condition: Pointer) -> None:
        self.call_external("pthread_cond_destroy", INT32, condition)
        self.call_external("pthread_mutex_destroy", INT32, mutex)

    def lock(self, mutex: Pointer) -> None:
        self.call_external("pthread_mutex_lock", INT32, mutex)

    def unlock(self, mutex: Pointer) -> None:
        self.call_external("pthread_mutex_unlock", INT32, mutex)

    def wait(self, condition: Pointer, mutex: Pointer) -> None:
        self.call_external("pthread_cond_wait", INT32, condition, mutex)

    def wake_all(self, condition: Pointer) -> None:
        self.call_external("pthread_cond_broadcast", INT32, condition)


def formatted(f: FunctionBuilder, room: int, pattern: Argument, *values: Argument) -> Expr:
    """Return the text that `printf` would write, cut to `room` bytes. It lasts until the function returns."""
    text = f.stack(room)
    f.call_external("snprintf", INT32, text, room, pattern, *values, variadic_from=3)
    return text.address
