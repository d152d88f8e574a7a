"""The host function: the part of a program that allocates memory and launches its kernels.

Python, a C library and the agent on a device all run a program by calling

    int64 main(void *pool, void **buffers, int64 *dims)

`pool` holds the threads and the memory that last from run to run. `buffers` and `dims` are the addresses and the
sizes of one run. The result is `OK`, or says what went wrong. In between, `main` may branch and loop like any function:

    host = HostBuilder()
    rows = host.dim(0)
    temporary = host.allocate(0, rows * row_bytes)
    for _ in host.loop(host.dim(1)):
        host.launch(0, symbol("relu"), rows, host.argument_list([host.buffer(0), temporary]))
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import Expr, Index, Var, constant, maximum
from strop.ir.functions import FunctionBuilder, Return, Routine, StackMemory
from strop.ir.loops import ALIGNMENT, FunctionStatement, Pointer, Statement, round_up

MAIN = "strop_main"  # its symbol

# What `main` returns. FIRST_ERROR + n stands for the program's own error number n, such as an index out of range.
# A status below STOPPED refuses the run's sizes.
STOPPED = -1  # the pool was asked to stop the run, and the outputs are undefined
OK = 0
OUT_OF_MEMORY = 1
FIRST_ERROR = 2

UNKNOWN_CYCLES = 0  # a launch then uses all threads
MOST_CYCLES = 1 << 48  # a longer time counts as this
BY_CYCLES = 0  # in the place of a launch's number of threads
# A launch that serves the kernels from n to n + m gives `n + m * MORE_KERNELS` as its kernel. They share its time.
MORE_KERNELS = 1 << 32
SIBLING_SCRATCH_BYTES = ALIGNMENT  # that such a launch takes from the start of each thread's scratch


class CallCycles(NamedTuple):
    """The estimated time of a kernel's call on one thread."""

    least: int = UNKNOWN_CYCLES
    an_element: float = 0.0  # of those of its operands whose size is open

    def at(self, open_elements: int) -> int:
        return max(self.least, int(min(self.an_element * open_elements, MOST_CYCLES)))


def cycles_of_round(cycles: Expr, rounds: Expr) -> Expr:
    """Return the part of a call's cycles that each round of a stage gets. Rounding up keeps them known or unknown."""
    return (cycles + rounds - 1) / maximum(rounds, 1)


class Allocate(FunctionStatement, frozen=True):
    """Bind `var` to at least `nbytes` that start on a page. If there are none, `main` returns `OUT_OF_MEMORY`.

    The pool keeps each numbered block for later runs. It replaces one that is too small, or that has long been far too
    large. So the contents are undefined, and the address holds until the same block is allocated again.
    """

    var: Var
    block: Expr
    nbytes: Expr


class UseScratch(FunctionStatement, frozen=True):
    """In the launches that follow, thread n has its private scratch at `address + n * stride`."""

    address: Expr
    stride: Expr


class Copy(FunctionStatement, frozen=True):
    """Copy some bytes, which may be none, to a place that does not overlap them."""

    destination: Expr
    source: Expr
    nbytes: Expr


class StopIfAsked(FunctionStatement, frozen=True):
    """Return `STOPPED` if the pool has been asked to stop the run.

    From such a request on, launches and copies do nothing. So only a loop needs this, since it might not end.
    """


class LaunchStage(FunctionStatement, frozen=True):
    """Run all work items of one stage on the pool's threads, and wait for them. There may be none."""

    kernel: Expr  # when a run is timed, the time counts towards the kernel of this number
    stage: Expr  # the address of its function
    items: Expr
    arguments: Expr  # the address of the list of its arguments
    cycles: Expr  # that it would take on one thread. They tell how many threads are worth it, and how large a claim
    threads: Expr  # that may take part, or `BY_CYCLES`
    private_bytes: Expr  # of scratch for each. If that is over the stride, fewer threads divide all the scratch


class HostFunction(Struct, frozen=True):
    buffers: Var
    dims: Var
    threads: Var  # in the pool
    body: list[Statement]
    routines: tuple[Routine, ...]  # that it uses, and that belong in its object


class HostBuilder(FunctionBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.buffers = Var(POINTER, 1, "buffers")
        self.dims = Var(POINTER, 1, "dims")
        self.threads = Var(INDEX, 1, "threads", low=1)
        self._arguments = Var(POINTER, 1, "arguments")
        self._most_arguments = 0

    def finish(self) -> HostFunction:
        # Whole cache lines, since other threads read the list while this one uses the stack around it.
        arguments = StackMemory(self._arguments, round_up(POINTER.nbytes(self._most_arguments), ALIGNMENT))
        body = [arguments, *self._body, Return(constant(OK))]
        return HostFunction(self.buffers, self.dims, self.threads, body, tuple(dict.fromkeys(self.routines_used)))

    def buffer(self, number: Index) -> Expr:
        return self.let((Pointer(self.buffers, POINTER) + number).load(), "buffer")

    def dim(self, number: Index) -> Expr:
        return self.let((Pointer(self.dims, INDEX) + number).load(), "dim")

    def allocate(self, block: Index, nbytes: Index) -> Expr:
        var = Var(POINTER, 1, "block")
        self._body.append(Allocate(var, constant(block), constant(nbytes)))
        return var

    def use_scratch(self, address: Expr, stride: Index) -> None:
        self._body.append(UseScratch(address, constant(stride)))

    def copy(self, destination: Expr, source: Expr, nbytes: Expr) -> None:
        self._body.append(Copy(destination, source, nbytes))

    def stop_if_asked(self) -> None:
        self._body.append(StopIfAsked())

    def argument_list(self, arguments: Sequence[Expr]) -> Expr:
        """Return the address of a list of these addresses and indices. The next list takes its place."""
        self._most_arguments = max(self._most_arguments, len(arguments))
        for position, argument in enumerate(arguments):
            self.store(Pointer(self._arguments, argument.dtype, constant(position)), argument)
        return self._arguments

    def launch(
        self,
        kernel: Index,
        stage: Expr,
        items: Index,
        arguments: Expr,
        *,
        cycles: Index = UNKNOWN_CYCLES,
        threads: Index = BY_CYCLES,
        private_bytes: Index = 0,
    ) -> None:
        needs = map(constant, (cycles, threads, private_bytes))
        self._body.append(LaunchStage(constant(kernel), stage, constant(items), arguments, *needs))
