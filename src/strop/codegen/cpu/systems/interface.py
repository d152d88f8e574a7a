"""What each operating system must provide. Every method writes the code that does the thing, and does nothing now."""

from abc import ABC, abstractmethod

from strop.ir.expr import Expr, Index
from strop.ir.functions import FunctionBuilder, Routine, c_int
from strop.ir.loops import Pointer
from strop.targets.features import ArmFeature

LOCK_WORDS = 16  # room for a mutex or a condition variable on any system


class SystemBuilder(FunctionBuilder, ABC):
    charges_unused_pages = False  # whether mapped memory counts against a limit before it is touched

    def __init__(self, architecture: str) -> None:
        super().__init__()
        self._architecture = architecture

    def pause(self) -> None:
        """Tell the processor that this thread is spinning."""
        if self._architecture == "x86_64":
            self.call_external("llvm.x86.sse2.pause", None)
        else:
            self.call_external("llvm.aarch64.hint", None, c_int(1))  # YIELD

    @abstractmethod
    def nanoseconds(self) -> Expr:
        """Read a clock that never goes back."""

    @abstractmethod
    def rough_nanoseconds(self) -> Expr:
        """Read such a clock that is many times quicker to read, and that ticks at least every 16 ms."""

    @abstractmethod
    def usable_cores(self) -> Expr:
        """Count the physical cores that the process may keep busy. There is at least one."""

    @abstractmethod
    def has_arm_feature(self, feature: ArmFeature) -> Expr:
        """Ask whether the processor has a feature. On x86-64 the processor itself answers, with `cpuid`."""

    @abstractmethod
    def request_matrix_unit(self) -> Expr:
        """Ask that this process may use AMX, and return whether it may."""

    @abstractmethod
    def physical_memory(self) -> Expr:
        """Return the bytes of the machine's memory."""

    @abstractmethod
    def map_memory(self, nbytes: Index) -> Expr:
        """Return zeroed pages, or null if there are none."""

    @abstractmethod
    def unmap_memory(self, address: Expr, nbytes: Index) -> None: ...

    @abstractmethod
    def ask_for_huge_pages(self, address: Expr, nbytes: Index) -> None:
        """The system may ignore the request."""

    @abstractmethod
    def start_thread(self, function: Routine, argument: Expr, number: Expr) -> Expr:
        """Run `void *function(void *argument)` in a new thread. Return its handle, or null if the system refuses.

        `number` is its place among the threads that will work together, of which the caller is 0.
        """

    @abstractmethod
    def join_thread(self, handle: Expr) -> None: ...

    @abstractmethod
    def yield_core(self) -> None:
        """Let another thread run on this core, if one is waiting for it."""

    @abstractmethod
    def create_lock(self, mutex: Pointer, condition: Pointer) -> None:
        """Set up a mutex and a condition variable, in `LOCK_WORDS` of zeroed memory each."""

    @abstractmethod
    def destroy_lock(self, mutex: Pointer, condition: Pointer) -> None: ...

    @abstractmethod
    def lock(self, mutex: Pointer) -> None: ...

    @abstractmethod
    def unlock(self, mutex: Pointer) -> None: ...

    @abstractmethod
    def wait(self, condition: Pointer, mutex: Pointer) -> None:
        """Give up the mutex, sleep, and lock it again. The thread may wake for no reason."""

    @abstractmethod
    def wake_all(self, condition: Pointer) -> None: ...
