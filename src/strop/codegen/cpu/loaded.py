"""A program whose object code is loaded into this process, and the threads and memory that its runs need."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.cpu import dims
from strop.codegen.cpu.draws import Draws
from strop.codegen.cpu.late_outputs import LateOutput
from strop.codegen.cpu.main import code_of, pool_of, raise_for_status
from strop.codegen.cpu.native import LoadedMain, ThreadPool
from strop.codegen.cpu.size_errors import run_error
from strop.codegen.cpu.slots import Slots
from strop.codegen.cpu.watcher import Watcher
from strop.codegen.interface import raise_if_terminated
from strop.codegen.program import Program
from strop.errors import InputError
from strop.graph import limits
from strop.graph.courses import Course
from strop.ir.dtypes import INDEX
from strop.ir.host import OK, OUT_OF_MEMORY, STOPPED
from strop.ir.loops import Array
from strop.ir.sizes import value_of
from strop.ir.tensor import Shape
from strop.system.forking import call_in_forked_child
from strop.system.memory import RecycledArrays, address, borrow
from strop.targets import Target, can_run
from strop.targets.host import host_facts, missing_extensions

_shape_of: Any = vars(np.ndarray)["shape"].__get__  # raises TypeError for anything but an array
_address_of = ctypes.addressof
_MEMORY_STATUSES = frozenset({STOPPED, OUT_OF_MEMORY, dims.OVER_LIMIT})  # of runs that may have grown without end
_FIRST_SIZE_BYTE = dims.FIRST_SIZE * INDEX.bytes
_KEPT_BYTES = 1 << 20  # gets a huge page, so that small sizes cause no page faults after the first run


def require_runnable(target: Target) -> None:
    if not can_run(target):
        built_for = f"{target.name} on {target.system}"
        raise InputError(f"this machine cannot run code for {built_for}. Compile the model again here.")
    if missing_extensions(target.extensions):
        host_facts().require_extensions(target)


class NoRoomError(Exception):
    """A run in place needs more rows in its caches, and has changed none that are in use."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class BoundCaches(Protocol):
    """The caches of one run in place."""

    def bind(self, buffers: Any, sizes: Any, bound: object) -> object:
        """Write their addresses, their shapes and the settings.

        Return a token for what they then hold. `bound` is the one from the last run with these buffers, or None.
        """

    def note_rows(self, sizes: Any) -> None:
        """Read how many rows a run that has succeeded leaves in them."""


class _Workspace:
    """What one run needs for itself: a pool, buffers and dims. Runs that overlap each take their own."""

    def __init__(self, pool: ThreadPool) -> None:
        self.pool = pool
        self.pool_address = ctypes.c_void_p(pool.address)  # ctypes passes this sooner than an int
        self.watcher = Watcher()
        pool.watch(self.watcher.hook)
        self.buffers: Any = None
        self.dims: Any = None  # if the program has open sizes
        self.bound_caches: object = None  # see `BoundCaches.bind`
        self.slots: Slots | None = None  # that all these are made for
        self.input_shapes: list[Shape] | None = None  # that the dims hold, and that `main` has accepted
        self.late_outputs: list[tuple[int, LateOutput]] = []  # each with its place among the outputs
        self.awaiting_offers: list[LateOutput] = []


class Workspaces:
    """Those of one model, or of several that share them. List operations are atomic, so no lock is needed."""

    def __init__(self) -> None:
        self.idle: list[_Workspace] = []
        self.outputs: dict[str, RecycledArrays] = defaultdict(RecycledArrays)
        self.draws = Draws()
        _all.add(self)


_all: weakref.WeakSet[Workspaces] = weakref.WeakSet()


def _part_from_parent() -> None:
    """Threads do not survive a fork, so a child starts new pools."""
    for workspaces in _all:
        workspaces.idle.clear()
        workspaces.draws.part_from_parent()


call_in_forked_child(_part_from_parent)


class NativeProgram:
    """A processor's `LoadedProgram`. Small models spend most of a call here, so right arrays take the shortest way."""

    def __init__(self, program: Program, target: Target, threads: int, workspaces: Workspaces) -> None:
        manifest = program.manifest
        self._program = program
        self._target = target
        self._threads = threads
        self._workspaces = workspaces
        self._is_open = manifest.is_open
        self._is_random = manifest.is_random
        self._layout = dims.layout_of(manifest)
        self._slots = Slots(manifest, workspaces.outputs)
        addresses = [0] * (len(manifest.inputs) + len(manifest.outputs))
        addresses += [address(block) for block in program.weight_blocks]
        self._first_buffers = (ctypes.c_void_p * len(addresses))(*addresses)
        is_runnable = can_run(target) and not missing_extensions(target.extensions)
        self._main = self._loaded() if is_runnable else None
        if self._main and self._is_open:
            self._prepare_first_run(self._main)

    @cached_property
    def _slots_in_place(self) -> Slots:
        manifest = self._program.manifest
        caches = {name for cache in manifest.caches for name in (cache.past, cache.present)}
        return Slots(manifest, self._workspaces.outputs, left_out=caches)

    def _loaded(self) -> LoadedMain:
        require_runnable(self._target)
        return LoadedMain(code_of(self._program))

    def _new_workspace(self) -> _Workspace:
        return _Workspace(ThreadPool(pool_of(self._program), self._threads))

    def _prepare_first_run(self, main: LoadedMain) -> None:
        """Start the threads, and allocate enough for three quarters of the requests that are expected.

        Only a block that replaces another has room to grow and keep its pages. So the smallest request goes first.
        """
        manifest = self._program.manifest
        try:
            workspace = self._workspaces.idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        self._furnish(workspace, self._slots)
        requests = sorted(manifest.expected, key=math.prod)
        upper_quartile = len(requests) * 3 // 4
        smallest_and_large = [requests[0], requests[upper_quartile]] if requests else []
        for request in smallest_and_large:
            for _, name, words, _ in self._slots.inputs:
                workspace.dims[words] = [value_of(dim, request) for dim in self._slots.types[name].shape]
            main.call(workspace.pool_address, None, workspace.dims)  # if it refuses, the first run will say why
        self._workspaces.idle.append(workspace)

    def _furnish(self, workspace: _Workspace, slots: Slots) -> None:
        """Give a workspace the buffers and the dims of this program."""
        workspace.slots = None  # in case Ctrl-C comes before the last line
        workspace.buffers = type(self._first_buffers).from_buffer_copy(self._first_buffers)
        workspace.dims = None
        workspace.input_shapes = workspace.bound_caches = None
        if self._is_open:
            workspace.dims = (ctypes.c_int64 * self._layout.length)()
            workspace.dims[dims.ALLOWED_BYTES] = limits.MOST_BYTES - self._program.weights.size
            workspace.dims[dims.KEPT_BYTES] = _KEPT_BYTES
        workspace.late_outputs = []
        for position, (number, empty, shape_words, dtype) in slots.late_outputs:
            capacity_word = self._layout.capacities + number - len(self._program.manifest.inputs)
            late = LateOutput(workspace.buffers, number, workspace.dims, capacity_word, shape_words, dtype, empty)
            workspace.late_outputs.append((position, late))
        workspace.awaiting_offers = [late for _, late in workspace.late_outputs]
        workspace.slots = slots

    def run(
        self,
        feeds: Mapping[str, ArrayLike],
        run_options: object = None,
        is_checked: bool = True,
        times: Array | None = None,
        caches: BoundCaches | None = None,
    ) -> list[Array]:
        """`times` gets the nanoseconds of each kernel. With `caches`, the feeds and the results leave those out."""
        slots = self._slots if caches is None else self._slots_in_place
        main = self._main or self._loaded()
        idle = self._workspaces.idle
        held: dict[str, Any]  # until the run ends, whatever happens to the caller's dict
        held = feeds.copy() if type(feeds) is dict and len(feeds) == len(slots.inputs) else slots.checked(feeds)
        if run_options is not None:
            raise_if_terminated(run_options)
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        status = OK
        try:
            if workspace.slots is not slots:
                self._furnish(workspace, slots)
            buffers = workspace.buffers
            sizes = workspace.dims
            if sizes is not None:
                self._set_up_run(main, workspace, slots, held, caches)

            for number, name, shape, dtype in slots.inputs:
                array: Any = held.get(name)
                if type(array) is np.ndarray and array.dtype is dtype and (sizes is not None or array.shape == shape):
                    try:
                        buffers[number] = start = _address_of(borrow(array))
                        if not start % dtype.itemsize:
                            continue
                    except (TypeError, ValueError):  # it is read-only, or of bfloat16, which is no buffer
                        pass
                held[name] = array = slots.as_kernels_read(name, held)
                buffers[number] = address(array)

            outputs = []
            for number, empty, shape, dtype in slots.outputs:
                array = empty(shape if sizes is None else sizes[shape], dtype)
                outputs.append(array)
                try:
                    buffers[number] = _address_of(borrow(array))
                except ValueError:
                    buffers[number] = address(array)
            if slots.presents:
                slots.presents.add_to(outputs, buffers, sizes)

            workspace.watcher.run_options = run_options
            if times is None:
                status = main.call(workspace.pool_address, buffers, sizes)
            else:
                with workspace.pool.timing(times.size) as nanoseconds:
                    status = main.call(workspace.pool_address, buffers, sizes)
                times[:] = nanoseconds
            if status:
                self._raise_for_status(status, workspace, slots, held, is_checked)
            if caches:
                caches.note_rows(sizes)
            for position, late in workspace.late_outputs:
                outputs.insert(position, late.take(workspace.awaiting_offers))
        except BaseException as error:
            workspace.slots = None  # its buffers may be in any state
            if isinstance(error, MemoryError) and workspace.dims is not None and workspace.watcher.error is None:
                raise self._size_error(OUT_OF_MEMORY, workspace, slots, held) from None
            raise
        finally:
            if workspace.watcher.error is None and status not in _MEMORY_STATUSES:
                idle.append(workspace)
            else:
                workspace.pool.close()  # it may hold a large part of all memory
        return outputs

    def _set_up_run(
        self, main: LoadedMain, workspace: _Workspace, slots: Slots, held: dict[str, Any], caches: BoundCaches | None
    ) -> None:
        """Fill in the dims for a run with open sizes. `main` checks the inputs' sizes, and writes the outputs'."""
        sizes = workspace.dims
        try:
            shapes = [*map(_shape_of, map(held.get, slots.types))]
        except TypeError:
            shapes = slots.checked_shapes(held)
        if caches or shapes != workspace.input_shapes:
            if [*map(len, shapes)] != slots.ranks:
                shapes = slots.checked_shapes(held)  # which takes one element for a scalar
            if caches:
                for (_, _, words, _), shape in zip(slots.inputs, shapes):
                    sizes[words] = shape
                workspace.bound_caches = caches.bind(workspace.buffers, sizes, workspace.bound_caches)
            else:
                slots.input_words.pack_into(sizes, _FIRST_SIZE_BYTE, *chain(*shapes))
            sizes[dims.ONLY_SIZES] = 1
            status = main.call(workspace.pool_address, None, sizes)
            sizes[dims.ONLY_SIZES] = 0
            if status:
                raise self._size_error(status, workspace, slots, held)
            workspace.input_shapes = shapes
        while workspace.awaiting_offers:
            workspace.awaiting_offers.pop().offer()
        if self._is_random:
            draws = self._workspaces.draws
            sizes[self._layout.seed] = draws.seed
            sizes[self._layout.run] = next(draws.runs)

    def _raise_for_status(
        self, status: int, workspace: _Workspace, slots: Slots, held: Mapping[str, Array], is_checked: bool
    ) -> None:
        if status == STOPPED:
            raise workspace.watcher.error or KeyboardInterrupt  # a second signal may have cut the watcher short
        if status < 0:
            raise self._size_error(status, workspace, slots, held)
        raise_for_status(status, self._program.manifest, is_checked)

    def _size_error(self, status: int, workspace: _Workspace, slots: Slots, held: Mapping[str, Array]) -> Exception:
        manifest = self._program.manifest
        if status == dims.NO_ROOM:
            return NoRoomError(workspace.dims[self._layout.needed_room])
        shapes = dims.input_shapes_in(manifest, workspace.dims)  # of which those of caches are known only there
        shapes |= {name: array.shape for name, array in slots.checked(held).items()}  # which refuses a wrong shape
        return run_error(status, manifest, shapes, workspace.dims)

    def last_course(self) -> Course:
        return dims.course_of(self._program.manifest, self._workspaces.idle[-1].dims)

    def time_kernels(self, feeds: Mapping[str, ArrayLike]) -> Array:
        nanoseconds = np.empty(len(self._program.manifest.calls))
        self.run(feeds, is_checked=False, times=nanoseconds)
        return nanoseconds * 1e-9
