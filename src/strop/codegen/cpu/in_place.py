"""Runs of a loaded program that append to its caches where they lie."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.cpu import dims
from strop.codegen.cpu.loaded import NativeProgram, NoRoomError
from strop.codegen.cpu.room import CacheForm, Room, finish, room_for
from strop.codegen.program import Manifest
from strop.errors import InputError, ShapeError
from strop.ir.loops import Array


class NativeCaches:
    """A processor's `CachesInPlace`. A step has dozens of caches and little time, so it binds them all at once."""

    def __init__(self, manifest: Manifest, program: NativeProgram, least_room: int) -> None:
        self._caches = manifest.caches
        self._program = program
        self._least_room = least_room
        self._layout = dims.layout_of(manifest)

        inputs = {name: number for number, (name, _) in enumerate(manifest.inputs)}
        outputs = {name: number for number, (name, _) in enumerate(manifest.outputs, len(inputs))}
        shapes = dims.shape_slices(tensor for _, tensor in (*manifest.inputs, *manifest.outputs))
        pasts = [inputs[cache.past] for cache in self._caches]
        presents = [outputs[cache.present] for cache in self._caches]
        self._past_slots = np.array(pasts)
        self._present_slots = np.array(presents)
        self._shape_words = np.concatenate([np.arange(shapes[x].start, shapes[x].stop) for x in pasts])
        self._past_row_words = np.array([shapes[x].start + cache.axis for x, cache in zip(pasts, self._caches)])
        self._present_row_words = np.array([shapes[x].start + cache.axis for x, cache in zip(presents, self._caches)])

        self._room = Room([], 0)
        self._shapes = np.empty(0, np.int64)  # of all the pasts in a row, as they were when they were filled
        # Of the run that is under way:
        self._rows = np.empty(0, np.int64)
        self._last_rows = 0

    def fill(self, tensors: Mapping[str, Array]) -> Array:
        arrays = [tensors[cache.past] for cache in self._caches]
        used = [array.shape[cache.axis] for array, cache in zip(arrays, self._caches)]
        forms = [
            CacheForm(array.shape[: cache.axis], array.shape[cache.axis + 1 :], array.dtype.newbyteorder("="))
            for array, cache in zip(arrays, self._caches)
        ]
        self._room = Room(forms, self._room_for(max(used)), self._room.block)
        self._shapes = np.array([size for array in arrays for size in array.shape], np.int64)
        if any(used):
            for view, array in zip(self._room.views(used), arrays):
                view[...] = array
        return np.array(used, np.int64)

    def views(self, rows: Array) -> dict[str, Array]:
        return {cache.past: view for cache, view in zip(self._caches, self._room.views(rows.tolist()))}

    def run(
        self, rows: Array, feeds: Mapping[str, ArrayLike], run_options: object, last_only: bool
    ) -> tuple[list[Array], Array]:
        self._rows = rows
        self._last_rows = 1 if last_only else 0
        first_room = self._room.rows
        try:
            while True:
                try:
                    return self._program.run(feeds, run_options, caches=self), self._rows
                except NoRoomError as lack:
                    needed = lack.rows
                self._move(Room(self._room.forms, self._room_for(needed), self._room.block))
        except InputError:
            if self._room.rows > first_room:  # a prompt that is refused must not leave its memory behind
                with suppress(ShapeError):
                    self._move(Room(self._room.forms, first_room))
            raise

    def bind(self, addresses: Array, words: Array) -> None:
        addresses[self._past_slots] = addresses[self._present_slots] = self._room.addresses
        words[self._shape_words] = self._shapes
        words[self._past_row_words] = self._rows
        words[self._layout.room] = self._room.rows
        words[self._layout.last_rows] = self._last_rows

    def note_rows(self, words: Array) -> None:
        self._rows = words[self._present_row_words]

    def _room_for(self, rows: int) -> int:
        return self._least_room if max(rows, 1) <= self._least_room else room_for(rows)

    def _move(self, room: Room) -> None:
        old = self._room  # which keeps its block mapped
        moves = old.moves_to(room, self._rows.tolist())
        self._room = room
        finish(moves)
