"""Runs of a loaded program that append to its caches where they lie."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from numpy.typing import ArrayLike

from strop.codegen.cpu import dims
from strop.codegen.cpu.loaded import NativeProgram, NoRoomError
from strop.codegen.cpu.room import CacheForm, Room, finish, room_for
from strop.codegen.interface import Rows
from strop.codegen.program import Manifest
from strop.errors import InputError, ShapeError
from strop.ir.loops import Array


class NativeCaches:
    """A processor's `CachesInPlace`."""

    def __init__(self, manifest: Manifest, program: NativeProgram, least_room: int) -> None:
        self._caches = manifest.caches
        self._program = program
        self._least_room = least_room
        self._layout = dims.layout_of(manifest)

        inputs = {name: number for number, (name, _) in enumerate(manifest.inputs)}
        outputs = {name: number for number, (name, _) in enumerate(manifest.outputs, len(inputs))}
        shapes = dims.shape_slices(tensor for _, tensor in (*manifest.inputs, *manifest.outputs))
        self._pasts = [inputs[cache.past] for cache in self._caches]
        self._presents = [outputs[cache.present] for cache in self._caches]
        self._dtypes = [manifest.inputs[past][1].dtype.numpy for past in self._pasts]
        self._shape_words = [shapes[past] for past in self._pasts]
        self._past_row_words = [shapes[x].start + cache.axis for x, cache in zip(self._pasts, self._caches)]
        self._present_row_words = [shapes[x].start + cache.axis for x, cache in zip(self._presents, self._caches)]

        self._room = Room([], 0)
        # Of the run that is under way:
        self._rows: Rows = []
        self._last_rows = 0

    def fill(self, tensors: Mapping[str, Array]) -> Rows:
        arrays = [tensors[cache.past] for cache in self._caches]
        used = [array.shape[cache.axis] for array, cache in zip(arrays, self._caches)]
        forms = [
            CacheForm(array.shape[: cache.axis], array.shape[cache.axis + 1 :], dtype)
            for array, cache, dtype in zip(arrays, self._caches, self._dtypes)
        ]
        self._room = Room(forms, self._room_for(max(used)), self._room.block)
        if any(used):
            for view, array in zip(self._room.views(used), arrays):
                view[...] = array
        return used

    def views(self, rows: Rows) -> dict[str, Array]:
        return {cache.past: view for cache, view in zip(self._caches, self._room.views(rows))}

    def run(
        self, rows: Rows, feeds: Mapping[str, ArrayLike], run_options: object, last_only: bool
    ) -> tuple[list[Array], Rows]:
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

    def bind(self, buffers: Any, sizes: Any, bound: object) -> object:
        room = self._room
        if bound is not room.addresses:  # which stands for the room, but does not keep its memory
            for past, present, start in zip(self._pasts, self._presents, room.addresses):
                buffers[past] = buffers[present] = start
            for words, form in zip(self._shape_words, room.forms):
                sizes[words] = (*form.before, 0, *form.after)
            sizes[self._layout.room] = room.rows
        for word, rows in zip(self._past_row_words, self._rows):
            sizes[word] = rows
        sizes[self._layout.last_rows] = self._last_rows
        return room.addresses

    def note_rows(self, sizes: Any) -> None:
        self._rows = [sizes[word] for word in self._present_row_words]

    def _room_for(self, rows: int) -> int:
        return self._least_room if max(rows, 1) <= self._least_room else room_for(rows)

    def _move(self, room: Room) -> None:
        old = self._room  # which keeps its block mapped
        moves = old.moves_to(room, self._rows)
        self._room = room
        finish(moves)
