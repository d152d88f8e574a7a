"""The compiled programs of one part of a graph: one for each set of weights that it is called with."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress
from typing import TypeAlias

import torch

from strop.api.torch.snapshot import Snapshot, digest_of, unmap_parameters
from strop.api.torch.tensors import address_of, as_array, borrowed_array
from strop.ir.loops import Array
from strop.runtime import Model

Weights: TypeAlias = Sequence[torch.Tensor]
Addresses: TypeAlias = tuple[int, ...]
Compiler: TypeAlias = Callable[[dict[str, Array], dict[str, Array]], Model]  # from the weights to compile in, and feeds

_WORTHWHILE_CALLS = 50  # a program that serves fewer was not worth compiling
_MOST_WASTED = 3  # programs in a row, after which the weights that change are fed like inputs
_MOST_PROGRAMS = 128  # enough for the blocks of a model, if each is compiled by itself and they share a graph


class _Program:
    def __init__(self, model: Model, snapshot: Snapshot) -> None:
        self.model = model
        self.snapshot = snapshot
        self.calls = 0
        self.storages: list[weakref.ref[torch.UntypedStorage]] = []  # whose end also ends the program


class _Freezing:
    """A choice of the weights to compile in, and the programs that follow it."""

    def __init__(self, count: int, fed: Collection[int]) -> None:
        self.fed = sorted(fed)
        self.is_frozen = [at not in fed for at in range(count)]
        self.frozen = list(compress(range(count), self.is_frozen))
        self.programs: dict[Addresses, _Program] = {}
        self.lost: list[tuple[Addresses, int, int]] = []  # programs, each with its freed weight and its calls
        self.calls = 0
        self.fed_digests: list[bytes] = []

    def select(self, weights: Weights) -> Weights:
        return list(compress(weights, self.is_frozen)) if self.fed else weights

    def lose(self, addresses: Addresses, freed: int, _: object) -> None:
        program = self.programs.pop(addresses, None)
        if program:
            self.lost.append((addresses, freed, program.calls))

    def moved(self, old: Addresses, new: Addresses) -> set[int]:
        return {at for at, before, now in zip(self.frozen, old, new) if before != now}


class Programs:
    """Modules of one class share a graph, so the weights' addresses tell which program to run.

    A program is compiled again when its weights change. Weights that keep changing are fed in each call instead,
    until they come to rest.
    """

    def __init__(self, names: Sequence[str], compiler: Compiler, freeze: bool) -> None:
        self._names = names
        self._compiler = compiler
        self._freeze = freeze
        self._freezing = _Freezing(len(names), () if freeze else range(len(names)))
        self._patience = _WORTHWHILE_CALLS
        self._wasted = 0
        self._restless: set[int] = set()  # the weights that have wasted those programs
        self._lock = threading.Lock()

    def run(self, feeds: dict[str, Array], weights: Weights) -> list[Array]:
        if self._freezing.fed and self._freeze:
            self._freeze_if_at_rest(weights)
        freezing = self._freezing
        frozen = freezing.select(weights)
        program = freezing.programs.get(tuple(map(address_of, frozen)))
        if program is None or not program.snapshot.looks_current(frozen):
            with self._lock:
                program = self._current_program(feeds, weights)
                freezing = self._freezing
        program.calls += 1
        if freezing.fed:
            feeds = feeds | self._fed_arrays(freezing, weights)
        return program.model.run(None, feeds)

    def _fed_arrays(self, freezing: _Freezing, weights: Weights) -> dict[str, Array]:
        return {self._names[at]: as_array(weights[at]) for at in freezing.fed}

    def _current_program(self, feeds: dict[str, Array], weights: Weights) -> _Program:
        freezing = self._freezing
        frozen = freezing.select(weights)
        addresses = tuple(map(address_of, frozen))
        program = freezing.programs.get(addresses)
        if program:
            changed = program.snapshot.changed(frozen)
            if not changed:
                return program
            del freezing.programs[addresses]
            self._note_end(program.calls, {freezing.frozen[at] for at in changed})
            del program  # before its successor takes as much memory
        while freezing.lost:
            old, freed, calls = freezing.lost.pop()
            self._note_end(calls, {freed, *freezing.moved(old, addresses)})
        if len(freezing.programs) >= _MOST_PROGRAMS:
            self._feed_too(set().union(*(freezing.moved(old, addresses) for old in list(freezing.programs))))
        elif self._wasted >= _MOST_WASTED:
            self._feed_too(self._restless)
        return self._new_program(feeds, weights)

    def _note_end(self, calls: int, changed: set[int]) -> None:
        if calls < self._patience:
            self._wasted += 1
            self._restless |= changed
        else:
            self._wasted = 0
            self._restless = set()

    def _feed_too(self, positions: set[int]) -> None:
        self._choose({*self._freezing.fed, *positions})

    def _choose(self, fed: Collection[int]) -> None:
        self._freezing.programs.clear()
        self._freezing = _Freezing(len(self._names), fed)
        self._wasted = 0
        self._restless = set()

    def _new_program(self, feeds: dict[str, Array], weights: Weights) -> _Program:
        freezing = self._freezing
        frozen = freezing.select(weights)
        unmap_parameters(frozen)
        snapshot = Snapshot(frozen)
        # The compiler's garbage must not keep a weight alive, since its end tells that it has been replaced.
        constants = {self._names[at]: borrowed_array(weights[at]) for at in freezing.frozen}
        model = self._compiler(constants, feeds | self._fed_arrays(freezing, weights))
        program = _Program(model, snapshot)
        addresses = tuple(map(address_of, frozen))
        for at in freezing.frozen:
            program.storages.append(weakref.ref(weights[at].untyped_storage(), partial(freezing.lose, addresses, at)))
        freezing.programs[addresses] = program
        return program

    def _freeze_if_at_rest(self, weights: Weights) -> None:
        """Look at the fed weights now and then, and compile them in again if they are as at the last look."""
        with self._lock:
            freezing = self._freezing
            freezing.calls += 1
            if freezing.calls % self._patience:
                return
            digests = [digest_of(weights[at]) for at in freezing.fed]
            if digests == freezing.fed_digests:
                self._choose(())
                self._patience *= 2  # so that weights which only pause cannot keep the compiler busy
            freezing.fed_digests = digests
