"""Running a model step by step, while what it carries from one run to the next stays with Strop."""

import numbers
import threading
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.feeds import as_array, check_names, checked_open_array, shape_text
from strop.codegen.interface import CachesInPlace, Rows
from strop.codegen.program import Signature
from strop.errors import InputError, Listing, ShapeError
from strop.graph import limits
from strop.ir.dtypes import DType
from strop.ir.loops import Array
from strop.runtime.state_plan import Axis, Pair, StatePlan
from strop.runtime.tensor_info import TensorInfo


class _Model(Protocol):
    """What a state needs of its `Model`."""

    _signature: Signature

    def get_inputs(self) -> list[TensorInfo]: ...

    def get_outputs(self) -> list[TensorInfo]: ...

    def run(self, names: None, feeds: Mapping[str, ArrayLike], run_options: object, /) -> list[Array]: ...

    def _caches_in_place(self, room: int) -> CachesInPlace | None: ...


class _Contents(NamedTuple):
    """What a state holds. No array in it is ever written, so forks share them, and one assignment commits a run."""

    length: int
    tensors: Mapping[str, Array]  # of the pairs that are not in place, by input
    rows: Rows  # of the caches that are in place
    mask: Array | None  # of all positions; None stands for ones
    batch: Mapping[Axis, int]  # the sizes that the tensors took from the first run's inputs
    has_past: bool  # whether a run or the user has filled it


class State:
    """What a model carries from run to run: the cache of a language model, or the memory of a streaming model.

    `Model.new_state` makes one. A call that fails leaves the state as it was. Calls from several threads take turns.
    """

    def __init__(self, model: _Model, plan: StatePlan, initial: Mapping[str, ArrayLike], room: int) -> None:
        self._model = model
        self._plan = plan
        self._room = room
        self._lock = threading.Lock()
        self._ones: Array = np.ones(0)  # at least as many as a mask has
        self._inputs = {entry.name: entry for entry in model.get_inputs()}
        self._caches: CachesInPlace | None = model._caches_in_place(room) if plan.in_place else None
        self._in_place = tuple(cache.past for cache in plan.in_place) if self._caches else ()
        self._swapped = [pair for pair in plan.pairs if pair.input not in self._in_place]
        self._kept_inputs = frozenset(pair.input for pair in plan.pairs)
        self._logits = plan.logits
        self._growing = [pair for pair in plan.pairs if pair.axis is not None]

        outputs = [entry.name for entry in model.get_outputs()]
        kept_outputs = {pair.output for pair in plan.pairs}
        self._results = [name for name in outputs if name not in kept_outputs]
        unseen = {pair.output for pair in plan.pairs if pair.input in self._in_place}
        self._returned = [name for name in outputs if name not in unseen]
        self._initial = self._checked_initial(initial)
        self._contents: _Contents | None = None  # until the first run tells the batch
        if len(self._initial) == len(plan.pairs):
            self._contents = self._first_contents({})

    @property
    def length(self) -> int:
        """The number of positions that it holds. It stays 0 if the model takes no tokens and has no cache."""
        contents = self._contents
        return contents.length if contents else self._rows_of(self._initial)

    @property
    def pairs(self) -> dict[str, str]:
        """Each input that it keeps, and the output that replaces or extends it."""
        return {pair.input: pair.output for pair in self._plan.pairs}

    @property
    def in_place(self) -> tuple[str, ...]:
        """The inputs to which a run appends without copying what they hold."""
        return self._in_place

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: object = None,
        *,
        last_only: bool = False,
    ) -> list[Array]:
        """Run the model as `Model.run` does, but without the inputs and outputs that the state keeps.

        The state supplies `attention_mask`, `position_ids`, `cache_position` and `use_cache_branch` if you leave them
        out. A mask of your own must cover the positions that the state holds, and then the new ones.

        last_only: Return only the last new position of outputs such as the logits. Its axis stays, with size 1.
        """
        names = self._checked_names(output_names) if output_names else self._results
        if type(input_feed) is not dict or not self._kept_inputs.isdisjoint(input_feed):
            self._check_feeds(input_feed)
        with self._lock:
            before = self._contents or self._first_contents(input_feed)
            feeds: dict[str, Any] = {**input_feed, **before.tensors}
            for axis, size in before.batch.items():
                self._require_batch(feeds, axis, size)
            added, mask = self._supply(feeds, before)
            try:
                if self._caches:
                    arrays, rows = self._caches.run(before.rows, feeds, run_options, last_only and self._plan.may_cut)
                else:
                    arrays, rows = self._model.run(None, feeds, run_options), ()
            except InputError as error:
                raise self._explained(error, input_feed, before.length, added) from None

            outputs = dict(zip(self._returned, arrays))
            if self._logits and added and not outputs[self._logits].shape[self._plan.position_axes[self._logits]]:
                cause = ShapeError("the model gives no logits for them, so it has no more positions.")
                raise self._explained(cause, input_feed, before.length, added)
            tensors = {pair.input: _next_value(pair, before, outputs) for pair in self._swapped}
            if added is None:
                added = (rows[0] if rows else self._rows_of(tensors)) - before.length
            if last_only and added > 1:
                self._keep_last_positions(outputs, names, added)
            self._contents = _Contents(before.length + added, tensors, rows, mask, before.batch, has_past=True)
        if len(set(names)) < len(names):  # writing to one must not change its twin
            return [deepcopy(outputs[name]) for name in names]
        return [outputs[name] for name in names]

    def reset(self) -> None:
        """Go back to the first values. The state keeps its memory, and the next run may have another batch size."""
        with self._lock:
            self._contents = None
            if len(self._initial) == len(self._plan.pairs):
                self._contents = self._first_contents({})

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` positions. Nothing is copied. Every kept tensor must be a cache."""
        with self._lock:
            if not isinstance(length, numbers.Integral) or not 0 <= length <= self.length:
                raise InputError(f"the state cannot be cut to {length!r}. Give a whole number from 0 to {self.length}.")
            self._require_rows(needs_all=length != self.length or not self._plan.tokens)
            if length == self.length:
                return
            contents = self._contents
            if contents is None:
                raise InputError("the state cannot be cut before its first run. Give `initial` for all that it keeps.")
            if length == 0 and not self._initial:
                self._contents = None
                return
            tensors = {pair.input: _first_rows(pair, contents.tensors[pair.input], length) for pair in self._swapped}
            rows = [int(length)] * len(contents.rows)
            mask = None if contents.mask is None else contents.mask[:, :length]
            self._contents = contents._replace(length=int(length), tensors=tensors, rows=rows, mask=mask)

    def fork(self) -> "State":
        """Return an independent copy of the state. The caches are copied too."""
        twin = object.__new__(State)
        with self._lock:
            vars(twin).update(vars(self), _lock=threading.Lock())
            if self._caches:
                twin._caches = self._model._caches_in_place(self._room)
                twin._fill_caches(self._cache_views())
        return twin

    def tensors(self) -> dict[str, Array]:
        """Return a copy of each tensor, by its input's name. Before the first run there are only the initial ones."""
        with self._lock:
            held = {**self._contents.tensors, **self._cache_views()} if self._contents else self._initial
            return {pair.input: held[pair.input].copy() for pair in self._plan.pairs if pair.input in held}

    def __copy__(self) -> "State":
        return self.fork()

    def __deepcopy__(self, _: object) -> "State":
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes the model along, and only the rows that are in use."""
        with self._lock:
            caches = {name: view.copy() for name, view in self._cache_views().items()}
            return State, (self._model, self._plan, self._initial, self._room), (self._contents, caches)

    def __setstate__(self, pickled: tuple[_Contents | None, Mapping[str, Array]]) -> None:
        self._contents, caches = pickled
        self._fill_caches(caches)

    def __repr__(self) -> str:
        return f"<strop.State of {len(self._plan.pairs)} tensors and {self.length} positions>"

    # The tensors

    def _cache_views(self) -> dict[str, Array]:
        if self._caches is None or self._contents is None:
            return {}
        return self._caches.views(self._contents.rows)

    def _fill_caches(self, tensors: Mapping[str, Array]) -> Rows:
        return self._caches.fill(tensors) if self._caches and tensors else ()

    def _first_contents(self, feeds: Mapping[str, Any]) -> _Contents:
        """Start each tensor as the user has given it, or as zeros whose batch is that of `feeds`."""
        zeroed = [pair for pair in self._plan.pairs if pair.input not in self._initial]
        axes = {size for pair in zeroed for size in pair.first_shape if isinstance(size, Axis)}
        batch = {axis: self._shape_of(feeds, axis.input)[axis.axis] for axis in axes}
        tensors = dict(self._initial)
        for pair in zeroed:
            shape = [batch[size] if isinstance(size, Axis) else size for size in pair.first_shape]
            tensors[pair.input] = _filled(pair.input, shape, pair.dtype, 0)
        length = self._rows_of(tensors)
        rows = self._fill_caches({name: tensors.pop(name) for name in self._in_place})
        return _Contents(length, tensors, rows, None, batch, has_past=length > 0)

    def _rows_of(self, tensors: Mapping[str, Array]) -> int:
        """Return the positions that they hold. Of a decoder's caches, some may have dropped their oldest rows."""
        rows = [tensors[x.input].shape[x.axis or 0] for x in self._growing if x.input in tensors]
        return max(rows if self._plan.tokens else rows[:1], default=0)

    def _keep_last_positions(self, outputs: dict[str, Array], names: Sequence[str], added: int) -> None:
        """Cut the outputs that the program has not cut itself."""
        for name in names:
            axis = self._plan.position_axes.get(name)
            if axis is not None and outputs[name].shape[axis] == added:
                outputs[name] = outputs[name].take([-1], axis)

    # The inputs that it supplies

    def _supply(self, feeds: dict[str, Any], before: _Contents) -> tuple[int | None, Array | None]:
        """Complete the feeds. Return the number of new positions if the tokens tell it, and the mask to remember."""
        supplied = self._plan.supplied
        if supplied.has_past and supplied.has_past not in feeds:
            feeds[supplied.has_past] = np.array([before.has_past])
        elif supplied.has_past and before.has_past and not np.all(feeds[supplied.has_past]):
            raise InputError(f"with {supplied.has_past!r} false, the model ignores the state. Leave it out, or reset.")
        if self._plan.tokens is None:
            return None, None

        batch, added = self._shape_of(feeds, self._plan.tokens)[:2]
        seen = before.length
        mask = self._supply_mask(feeds, supplied.mask, before, batch, added) if supplied.mask else None
        if supplied.position_ids and supplied.position_ids not in feeds:
            positions = _empty(supplied.position_ids, (batch, added), self._inputs[supplied.position_ids].dtype)
            if mask is None:
                positions[:] = np.arange(seen, seen + added)
            else:  # padding takes no position
                positions[:] = np.maximum(np.cumsum(mask != 0, axis=1)[:, seen:] - 1, 0)
            feeds[supplied.position_ids] = positions
        if supplied.cache_position and supplied.cache_position not in feeds:
            dtype = self._inputs[supplied.cache_position].dtype
            feeds[supplied.cache_position] = np.arange(seen, seen + added, dtype=dtype)
        return added, mask

    def _supply_mask(self, feeds: dict[str, Any], name: str, before: _Contents, batch: int, added: int) -> Array | None:
        shape = (batch, before.length + added)
        if name in feeds:
            mask = as_array(name, feeds[name], DType.of(self._inputs[name].dtype))
            if mask.shape != shape:
                raise ShapeError(
                    f"input {name!r} has shape {list(mask.shape)}, but must cover the state's {before.length} "
                    f"positions and {added} new ones. Give shape {list(shape)}, or leave it out."
                )
            if self._plan.pads_only_first and before.length and not mask[:, before.length :].all():
                raise InputError(
                    f"input {name!r} hides a new position, and the model would then write over earlier ones. "
                    "It takes padding only in its first run. Give ones there, or use a state for each sample."
                )
            return None if (mask == 1).all() else mask.copy()
        if self._ones.size <= batch * shape[1]:
            self._ones = _filled(name, (batch + 1, shape[1] + 1), self._inputs[name].dtype, 1)
        feeds[name] = np.ndarray(shape, self._ones.dtype, self._ones)
        if before.mask is None:
            return None
        if len(before.mask) != batch:
            raise _batch_error(self._plan.tokens or name, batch, len(before.mask))
        feeds[name] = mask = np.array(feeds[name])
        mask[:, : before.length] = before.mask
        return mask

    # Checks

    def _shape_of(self, feeds: Mapping[str, Any], name: str) -> tuple[int, ...]:
        value = feeds.get(name)
        if type(value) is np.ndarray and value.ndim == len(self._inputs[name].shape):
            return tuple(value.shape)
        if value is None:
            self._check_feeds({x: feeds[x] for x in feeds if x not in self._kept_inputs})
        return self._checked_array(name, value).shape

    def _checked_array(self, name: str, value: Any) -> Array:
        entry = self._inputs[name]
        return checked_open_array(name, value, DType.of(entry.dtype), tuple(entry.shape))

    def _require_batch(self, feeds: Mapping[str, Any], axis: Axis, size: int) -> None:
        given = self._shape_of(feeds, axis.input)[axis.axis]
        if given != size:
            raise _batch_error(axis.input, given, size)

    def _check_feeds(self, feeds: Mapping[str, Any]) -> None:
        """Refuse wrong names, types and ranks, in words that ask only for what the caller must give."""
        given = feeds if isinstance(feeds, Mapping) else {}
        for name in self._kept_inputs.intersection(given):
            raise InputError(f"the state keeps input {name!r}. Leave it out, or give it to new_state as `initial`.")
        wanted = {
            name: f"{entry.dtype}{shape_text(entry.shape, ',')}"
            for name, entry in self._inputs.items()
            if name not in self._kept_inputs
            and (name in given or not (name in self._plan.supplied or entry.is_optional))
        }
        check_names(feeds, wanted, self._model._signature)
        for name in wanted:
            if not (self._inputs[name].is_sequence or self._inputs[name].is_optional):
                self._checked_array(name, feeds[name])

    def _checked_names(self, names: Sequence[str]) -> Sequence[str]:
        if isinstance(names, str):
            raise InputError(f"output names must be a list. Pass [{names!r}], or None for all outputs.")
        for name in names:
            if name not in self._results:
                if name in self.pairs.values():
                    raise InputError(f"the state keeps output {name!r}. Read it with state.tensors().")
                known = Listing(map(repr, self._results))
                raise InputError(f"the model has no output {name!r}. Choose from {known}.").quoting(known)
        return list(names)

    def _checked_initial(self, initial: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if not isinstance(initial, Mapping):
            raise InputError("initial must be a dict of arrays, by the names of inputs that the state keeps.")
        for name in initial:
            if name not in self._kept_inputs:
                kept = Listing(map(repr, self.pairs))
                raise InputError(f"the state does not keep {name!r}. Give initial values for {kept}.").quoting(kept)
        return {name: self._checked_array(name, value).copy() for name, value in initial.items()}

    def _require_rows(self, needs_all: bool) -> None:
        """Refuse to cut a state in which some tensor mixes the positions."""
        contents = self._contents
        if contents is None or not needs_all:
            return
        rows = dict(zip(self._in_place, contents.rows))
        rows |= {x.input: contents.tensors[x.input].shape[x.axis] for x in self._swapped if x.axis is not None}
        for pair in self._plan.pairs:
            if not pair.is_written_once and rows.get(pair.input) != contents.length:
                raise InputError(
                    f"the state cannot be cut, since {pair.input!r} does not have a row for each position. "
                    "Reset it, or keep a fork from the point to which you will return."
                )

    def _explained(self, error: InputError, feeds: Mapping[str, Any], length: int, added: int | None) -> InputError:
        """Return the model's error with what the state knows of its cause."""
        try:
            self._check_feeds(feeds)
        except InputError as plainer:
            return plainer
        if added is None:
            return error
        return type(error)(
            f"the state holds {length:,} positions, and could not take {added:,} more: {error} "
            "The state is as it was. If it has reached a limit of the model or of memory, truncate or reset it."
        ).quoting(error)


def _next_value(pair: Pair, before: _Contents, outputs: Mapping[str, Array]) -> Array:
    """After the first run, a model gives an encoder's keys back as they are, or gives an empty tensor for them."""
    held = before.tensors[pair.input]
    return held if pair.is_written_once and before.has_past and held.size else outputs[pair.output]


def _first_rows(pair: Pair, tensor: Array, length: int) -> Array:
    return tensor if pair.axis is None else tensor[(slice(None),) * pair.axis + (slice(length),)]


def _filled(name: str, shape: Sequence[int], dtype: str, value: int) -> Array:
    tensor = _empty(name, shape, dtype)
    tensor.fill(value)
    return tensor


def _empty(name: str, shape: Sequence[int], dtype: str) -> Array:
    """The caller's array may be a view that stands for more elements than any memory holds."""
    try:
        array = np.empty(shape, dtype)
        if array.nbytes <= limits.MOST_BYTES // 2:
            return array
    except (MemoryError, ValueError):
        pass
    raise ShapeError(f"at these sizes, input {name!r} alone is beyond memory. Give smaller inputs.")


def _batch_error(name: str, given: int, held: int) -> ShapeError:
    return ShapeError(
        f"input {name!r} has a batch of {given}, and the state of {held}. Reset the state to change that."
    )
