"""How a C library calls a host function that has `dims`. `controls.h.in` and `seed.h.in` describe what it exports."""

from collections.abc import Iterator
from contextlib import contextmanager

from strop.codegen.cpu import dims
from strop.codegen.cpu.pool import strop_pool_interrupt
from strop.codegen.cpu.systems import SystemBuilder
from strop.codegen.program import Manifest
from strop.export.calls import Handle, c_status, entry_symbol, holding
from strop.export.interface import SizeStatus, StateStatus, Status, has_fixed_shapes
from strop.ir.dtypes import INDEX, INT32, POINTER, UINT8
from strop.ir.expr import TRUE, Expr, apply, cast, constant, equal, where, within
from strop.ir.functions import NULL, Routine, c_int, is_null
from strop.ir.host import MAIN, STOPPED
from strop.ir.loops import Pointer


class OpenRuns:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.layout = dims.layout_of(manifest)
        self._status = Routine("status_of_main", (POINTER, INDEX), INT32, self._status_of_main)
        self.routines = [
            Routine(entry_symbol("set_memory_limit"), (POINTER, INDEX), INT32, self._set_memory_limit),
            Routine(entry_symbol("stop"), (POINTER,), None, self._stop),
        ]
        if manifest.is_random:
            self.routines.append(Routine(entry_symbol("seed"), (POINTER, INDEX), INT32, self._seed))

    def dims_of(self, handle: Handle) -> Pointer:
        after_weights = handle.buffers + (len(self._manifest.inputs) + len(self._manifest.outputs) + 1)
        return Pointer(after_weights.address, INDEX)

    def furnish(self, f: SystemBuilder, handle: Handle) -> Expr:
        """Make a new handle ready for runs, and return whether there was memory for that."""
        words = self.dims_of(handle)
        f.store(words + dims.ALLOWED_BYTES, f.physical_memory())
        if self._manifest.is_random:  # handles of one moment differ in their addresses
            f.store(words + self.layout.seed, apply("xor", f.nanoseconds(), cast(handle.address, INDEX)))
        if not has_fixed_shapes(self._manifest):
            return TRUE
        sizes = (size for _, tensor in self._manifest.inputs for size in tensor.shape)
        for word, size in enumerate(sizes, dims.FIRST_SIZE):
            f.store(words + word, constant(size))
        return equal(self.call_main(f, handle, NULL), Status.OK)

    @contextmanager
    def holding_to_run(self, f: SystemBuilder, address: Expr) -> Iterator[Handle]:
        """Hold a handle. A request to stop that came before the block is forgotten."""
        with holding(f, Handle(address)) as handle:
            f.call_external(strop_pool_interrupt.name, None, handle.pool.load(), 0)
            yield handle

    def call_main(self, f: SystemBuilder, handle: Handle, buffers: Expr) -> Expr:
        """Return the library's status."""
        words = self.dims_of(handle)
        return f.call(self._status, words, f.call_external(MAIN, INDEX, handle.pool.load(), buffers, words))

    def run(self, f: SystemBuilder, handle: Handle) -> Expr:
        """Run on the handle's buffers, and return the library's status."""
        status = self.call_main(f, handle, handle.buffers.address)
        if self._manifest.is_random:
            runs = self.dims_of(handle) + self.layout.run
            f.store(runs, runs.load() + 1)
        return status

    def _status_of_main(self, f: SystemBuilder, address: Expr, status: Expr) -> None:
        """It finds the cause as `run_error` does. `interface.py` numbers the texts."""
        manifest = self._manifest
        sizes = manifest.sizes
        f.return_if(status >= 0, c_status(status))
        f.return_if(equal(status, STOPPED), c_int(SizeStatus.ERROR_STOPPED))
        if manifest.caches:
            is_in_place = (Pointer(address, INDEX) + self.layout.room).load() > 0
            f.return_if(is_in_place & equal(status, dims.WRONG_SHAPE), c_int(StateStatus.ERROR_STATE_BATCH))
        unmet = f.let(dims.FIRST_UNMET - status)
        first_unmet = SizeStatus.ERROR_SHAPE - len(manifest.inputs)
        f.return_if(within(unmet, len(sizes.requirements)), cast(first_unmet - unmet, INT32))

        if sizes.decided:
            words = Pointer(address, INDEX)
            checks = Pointer((words + self.layout.checks).address, UINT8)
            for check in f.loop(len(manifest.checks)):
                f.return_if((checks + check).load() > 0, cast(check + Status.ERROR_INPUT.value, INT32))
            first_later = Status.ERROR_INPUT + len(manifest.checks)
            f.return_if(unmet >= 0, cast(first_later + unmet - len(sizes.requirements), INT32))
            latest = f.let((words + self.layout.latest).load() - 1 - len(sizes.axes))
            with f.when(latest >= 0):
                is_negative = (words + self.layout.decided + latest).load() < 0
                f.return_if(is_negative, cast(first_later + len(sizes.later) + latest, INT32))
        f.return_(c_int(SizeStatus.ERROR_TOO_LARGE))

    # What the library exports

    def _set_memory_limit(self, f: SystemBuilder, address: Expr, nbytes: Expr) -> None:
        with holding(f, Handle(address)) as handle:
            f.store(self.dims_of(handle) + dims.ALLOWED_BYTES, below_ceiling(nbytes))
        f.return_(c_int(Status.OK))

    def _stop(self, f: SystemBuilder, address: Expr) -> None:
        f.return_if(is_null(address))
        f.call_external(strop_pool_interrupt.name, None, Handle(address).pool.load(), 1)

    def _seed(self, f: SystemBuilder, address: Expr, seed: Expr) -> None:
        with holding(f, Handle(address)) as handle:
            words = self.dims_of(handle)
            f.store(words + self.layout.seed, seed)
            f.store(words + self.layout.run, constant(0))
        f.return_(c_int(Status.OK))


def below_ceiling(nbytes: Expr) -> Expr:
    """Return a caller's `size_t` as a number that `main` can compare with. SIZE_MAX arrives as -1."""
    return where(within(nbytes, dims.BYTES_CEILING), nbytes, dims.BYTES_CEILING)
