"""What a run needs for itself: threads, scratch and an arena. Runs that overlap each take their own."""

import ctypes
import weakref

from strop.codegen.cpu.native import Library, Pool
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, Program
from strop.system.forking import call_in_forked_child
from strop.system.memory import address, allocate


class Workspace:
    """It serves one program at a time, and grows to fit each that it meets."""

    pool: Pool

    def __init__(self) -> None:
        self.user: object = None  # stands for the program that it is set up for, without keeping that alive
        self._pool_needs = (-1, -1)
        self._arena = allocate(0)

    def set_up(self, user: object, program: Program, library: Library, threads: int) -> None:
        self.user, manifest = None, program.manifest
        needs = manifest.private_bytes, max((len(call.arguments) for call in manifest.calls), default=0)
        private_bytes, arguments = map(max, needs, self._pool_needs)
        if (private_bytes, arguments) != self._pool_needs:
            self.pool, self._pool_needs = Pool(library, threads, private_bytes, arguments), (private_bytes, arguments)
        if manifest.arena_bytes > self._arena.size:
            self._arena = allocate(manifest.arena_bytes)
        first_check = FIRST_INPUT + len(manifest.inputs) + len(manifest.outputs)
        self.failed = ctypes.create_string_buffer(len(manifest.checks))
        self.regions = (ctypes.c_void_p * (first_check + len(manifest.checks)))()
        self.regions[WEIGHTS], self.regions[ARENA] = address(program.weights), address(self._arena)
        self.regions[first_check:] = [ctypes.addressof(self.failed) + at for at in range(len(self.failed))]
        self.user = user


class Workspaces:
    """Those of one model, or of all the shapes of one. List operations are atomic, so no lock is needed."""

    def __init__(self) -> None:
        self.idle: list[Workspace] = []
        _all.add(self)


_all: weakref.WeakSet[Workspaces] = weakref.WeakSet()


def _forget_threads() -> None:
    """Threads do not survive a fork, so a child starts new pools."""
    for workspaces in _all:
        workspaces.idle.clear()


call_in_forked_child(_forget_threads)
