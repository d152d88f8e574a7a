"""A program whose object code is loaded into this process, and the threads and memory that its runs need."""

import ctypes
import math
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.cpu import dims
from strop.codegen.cpu.draws import Draws
from strop.codegen.cpu.late_outputs import LateOutput
from strop.codegen.cpu.main import code_of, pool_of, raise_for_status
from strop.codegen.cpu.native import LoadedMain, ThreadPool
from strop.codegen.cpu.watcher import Watcher
from strop.codegen.feeds import checked_array, checked_feeds, checked_open_array, contiguous, open_feeds
from strop.codegen.interface import raise_if_terminated
from strop.codegen.program import Program
from strop.errors import InputError
from strop.graph import limits
from strop.graph.courses import Course
from strop.ir.dtypes import INDEX
from strop.ir.host import OK, OUT_OF_MEMORY, STOPPED
from strop.ir.loops import Array
from strop.ir.sizes import maybe, value_of
from strop.ir.tensor import Shape, TensorType
from strop.system.forking import call_in_forked_child
from strop.system.memory import LEAST_RECYCLED_BYTES, RecycledArrays, address, borrow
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


class _Workspace:
    """What one run needs for itself: a pool, buffers and dims. Runs that overlap each take their own."""

    def __init__(self, pool: ThreadPool) -> None:
        self.pool = pool
        self.pool_address = ctypes.c_void_p(pool.address)  # ctypes passes this sooner than an int
        self.watcher = Watcher()
        pool.watch(self.watcher.hook)
        self.buffers: Any = None
        self.dims: Any = None  # if the program has open sizes
        self.copied_from: object = None  # the first buffers of the program that last ran here
        self.input_shapes: list[Shape] | None = None  # that the dims hold, and that `main` has accepted
        self.late_outputs: list[tuple[int, LateOutput]] = []  # each with its place among the outputs
        self.awaiting_offers: list[LateOutput] = []


class Workspaces:
    """Those of one model, or of all the shapes of one. List operations are atomic, so no lock is needed."""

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
        self._inputs = dict(manifest.inputs)
        self._signature = manifest.signature
        self._is_open = manifest.is_open
        self._is_random = manifest.is_random
        self._ranks = [len(tensor.shape) for tensor in self._inputs.values()]
        self._input_words = struct.Struct(f"{sum(self._ranks)}q")  # of their shapes, in the dims
        self._layout = dims.layout_of(manifest)
        self._declared = manifest.input_shapes()

        # A slot is a buffer's number, its name, its shape and its dtype. Open shapes lie in a slice of the dims.
        names = [name for name, _ in (*manifest.inputs, *manifest.outputs)]
        tensors = [tensor for _, tensor in (*manifest.inputs, *manifest.outputs)]
        shapes: list[Any] = dims.shape_slices(tensors) if self._is_open else [tensor.shape for tensor in tensors]
        slots = list(zip(range(len(tensors)), names, shapes, (tensor.dtype.numpy for tensor in tensors)))
        self._input_slots = slots[: len(self._inputs)]
        self._output_slots = [
            (number, self._allocator(name, tensors[number]), shape, dtype)
            for number, name, shape, dtype in slots[len(self._inputs) :]
        ]
        self._late_slots = [(at, self._output_slots[at]) for at in manifest.late_outputs]
        self._output_slots = [slot for at, slot in enumerate(self._output_slots) if at not in manifest.late_outputs]
        addresses = [0] * len(slots) + [address(block) for block in program.weight_blocks]
        self._first_buffers = (ctypes.c_void_p * len(addresses))(*addresses)
        is_runnable = can_run(target) and not missing_extensions(target.extensions)
        self._main = self._loaded() if is_runnable else None
        if self._main and self._is_open:
            self._prepare_first_run(self._main)

    def _allocator(self, name: str, output: TensorType) -> Callable[..., Array]:
        """Return the function that makes an output's array, given its shape and dtype."""
        if maybe(output.nbytes >= LEAST_RECYCLED_BYTES):
            return self._workspaces.outputs[name].empty
        return np.empty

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
        workspace = self._new_workspace()
        self._furnish(workspace)
        requests = sorted(manifest.expected, key=math.prod)
        upper_quartile = len(requests) * 3 // 4
        for request in (requests[0], requests[upper_quartile]) if requests else ():
            for _, name, words, _ in self._input_slots:
                workspace.dims[words] = [value_of(dim, request) for dim in self._inputs[name].shape]
            main.call(workspace.pool_address, None, workspace.dims)  # if it refuses, the first run will say why
        self._workspaces.idle.append(workspace)

    def _furnish(self, workspace: _Workspace) -> None:
        """Give a workspace the buffers and the dims of this program."""
        workspace.copied_from = None  # in case Ctrl-C comes before the last line
        workspace.buffers = type(self._first_buffers).from_buffer_copy(self._first_buffers)
        workspace.dims = None
        workspace.input_shapes = None
        if self._is_open:
            workspace.dims = (ctypes.c_int64 * self._layout.length)()
            workspace.dims[dims.ALLOWED_BYTES] = limits.MOST_BYTES - self._program.weights.size
            workspace.dims[dims.KEPT_BYTES] = _KEPT_BYTES
        workspace.late_outputs = []
        for position, (number, empty, shape_words, dtype) in self._late_slots:
            capacity_word = self._layout.capacities + position
            late = LateOutput(workspace.buffers, number, workspace.dims, capacity_word, shape_words, dtype, empty)
            workspace.late_outputs.append((position, late))
        workspace.awaiting_offers = [late for _, late in workspace.late_outputs]
        workspace.copied_from = self._first_buffers

    def _checked(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Return the inputs as arrays of the right types and ranks, or raise an error that says what is wrong."""
        if self._is_open:
            return open_feeds(feeds, self._program.manifest)
        return dict(zip(self._inputs, checked_feeds(feeds, self._inputs, self._signature)))

    def run(
        self,
        feeds: Mapping[str, ArrayLike],
        run_options: object = None,
        is_checked: bool = True,
        times: Array | None = None,
    ) -> list[Array]:
        """`times` gets the nanoseconds of each kernel."""
        main = self._main or self._loaded()
        idle = self._workspaces.idle
        held: dict[str, Any]  # until the run ends, whatever happens to the caller's dict
        held = feeds.copy() if type(feeds) is dict and len(feeds) == len(self._input_slots) else self._checked(feeds)
        if run_options is not None:
            raise_if_terminated(run_options)
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        status = OK
        try:
            if workspace.copied_from is not self._first_buffers:
                self._furnish(workspace)
            buffers = workspace.buffers
            sizes = workspace.dims
            if sizes is not None:
                self._set_up_run(main, workspace, held)

            for number, name, shape, dtype in self._input_slots:
                array: Any = held.get(name)
                if type(array) is np.ndarray and array.dtype is dtype and (sizes is not None or array.shape == shape):
                    try:
                        buffers[number] = start = _address_of(borrow(array))
                        if not start % dtype.itemsize:
                            continue
                    except TypeError:
                        pass
                held[name] = array = self._as_kernels_read(name, held)
                buffers[number] = address(array)

            outputs = []
            for number, empty, shape, dtype in self._output_slots:
                array = empty(shape if sizes is None else sizes[shape], dtype)
                outputs.append(array)
                buffers[number] = _address_of(borrow(array))

            workspace.watcher.run_options = run_options
            if times is None:
                status = main.call(workspace.pool_address, buffers, sizes)
            else:
                with workspace.pool.timing(times.size) as nanoseconds:
                    status = main.call(workspace.pool_address, buffers, sizes)
                times[:] = nanoseconds
            if status:
                self._raise_for_status(status, workspace, held, is_checked)
            for position, late in workspace.late_outputs:
                outputs.insert(position, late.take(workspace.awaiting_offers))
        except BaseException as error:
            workspace.copied_from = None  # its buffers may be in any state
            if isinstance(error, MemoryError) and workspace.dims is not None and workspace.watcher.error is None:
                raise self._size_error(OUT_OF_MEMORY, workspace, held) from None
            raise
        finally:
            if workspace.watcher.error is None and status not in _MEMORY_STATUSES:
                idle.append(workspace)
            else:
                workspace.pool.close()  # it may hold a large part of all memory
        return outputs

    def _as_kernels_read(self, name: str, held: Mapping[str, Any]) -> Array:
        if held.get(name) is None:
            self._checked(held)  # raises, and names what is missing
        if self._is_open:
            return contiguous(checked_open_array(name, held[name], self._inputs[name].dtype, self._declared[name]))
        return checked_array(name, held[name], self._inputs[name])

    def _set_up_run(self, main: LoadedMain, workspace: _Workspace, held: dict[str, Any]) -> None:
        """Fill in the dims for a run with open sizes."""
        try:
            shapes = [*map(_shape_of, map(held.get, self._inputs))]
        except TypeError:
            shapes = self._checked_shapes(held)
        if shapes != workspace.input_shapes:
            self._check_sizes(main, workspace, held, shapes)
        while workspace.awaiting_offers:
            workspace.awaiting_offers.pop().offer()
        if self._is_random:
            draws = self._workspaces.draws
            workspace.dims[self._layout.seed] = draws.seed
            workspace.dims[self._layout.run] = next(draws.runs)

    def _checked_shapes(self, held: dict[str, Any]) -> list[Shape]:
        """Turn the inputs into arrays of the right ranks, and return their shapes."""
        for name, tensor in self._inputs.items():
            if held.get(name) is None:
                self._checked(held)  # raises, and names what is missing
            held[name] = checked_open_array(name, held[name], tensor.dtype, self._declared[name])
        return [held[name].shape for name in self._inputs]

    def _check_sizes(self, main: LoadedMain, workspace: _Workspace, held: dict[str, Any], shapes: list[Shape]) -> None:
        """Have `main` check the inputs' sizes and write the outputs'."""
        sizes = workspace.dims
        if [*map(len, shapes)] != self._ranks:
            shapes = self._checked_shapes(held)  # which takes one element for a scalar
        self._input_words.pack_into(sizes, _FIRST_SIZE_BYTE, *chain(*shapes))
        sizes[dims.ONLY_SIZES] = 1
        status = main.call(workspace.pool_address, None, sizes)
        sizes[dims.ONLY_SIZES] = 0
        if status:
            raise self._size_error(status, workspace, held)
        workspace.input_shapes = shapes

    def _raise_for_status(
        self, status: int, workspace: _Workspace, held: Mapping[str, Array], is_checked: bool
    ) -> None:
        if status == STOPPED:
            raise workspace.watcher.error or KeyboardInterrupt  # a second signal may have cut the watcher short
        if status < 0:
            raise self._size_error(status, workspace, held)
        raise_for_status(status, self._program.manifest, is_checked)

    def _size_error(self, status: int, workspace: _Workspace, held: Mapping[str, Array]) -> InputError:
        shapes = {name: array.shape for name, array in self._checked(held).items()}  # which refuses a wrong shape
        return dims.run_error(status, self._program.manifest, shapes, workspace.dims)

    def last_course(self) -> Course:
        return dims.course_of(self._program.manifest, self._workspaces.idle[-1].dims)

    def time_kernels(self, feeds: Mapping[str, ArrayLike]) -> Array:
        nanoseconds = np.empty(len(self._program.manifest.calls))
        self.run(feeds, is_checked=False, times=nanoseconds)
        return nanoseconds * 1e-9
