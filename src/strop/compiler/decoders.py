"""Recognise a decoder: a model that takes new tokens, and appends a row for each to its caches.

Its requests are of two kinds, its *phases*. A prompt brings many tokens, and a step brings one after a long past.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from strop.compiler.samples import Feeds
from strop.compiler.usual_sizes import symbol_groups
from strop.graph.caches import Cache
from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.ir.sizes import is_open, value_of
from strop.ir.tensor import TensorType

Phase: TypeAlias = Literal["prompt", "step"]
PHASES: tuple[Phase, ...] = ("prompt", "step")


class Lengths(NamedTuple):
    """The sizes of one request that matter to a decoder."""

    new: int
    past: int
    batch: int = 1

    @property
    def phase(self) -> Phase:
        return "step" if self.new == 1 else "prompt"


class PhaseSpeed(Struct, frozen=True):
    """How fast a decoder reads prompts, or takes single steps. Sizes and times are means over those requests."""

    phase: Phase
    tokens: float  # that are new, in all samples of the batch
    past: float  # positions that the caches hold already
    seconds: float
    tokens_per_s: float

    @property
    def label(self) -> str:
        if self.phase == "prompt":
            return f"Prompts of {self.tokens:,.0f} tokens"
        return f"Steps after {self.past:,.0f} tokens"

    @property
    def rate(self) -> str:
        """The tokens a second, with at least three digits."""
        return f"{self.tokens_per_s:,.0f}" if self.tokens_per_s >= 100 else f"{self.tokens_per_s:#.3g}"


def phase_speeds(timed: Iterable[tuple[Lengths, float, float]]) -> tuple[PhaseSpeed, ...]:
    """Sum up requests by phase. Each comes with its seconds and its weight."""
    rows: dict[Phase, list[tuple[float, ...]]] = {phase: [] for phase in PHASES}
    for lengths, seconds, weight in timed:
        rows[lengths.phase].append((lengths.new * lengths.batch, lengths.past, seconds, weight))
    speeds = []
    for phase, own in rows.items():
        if own:
            table = np.array(own)
            tokens, past, seconds = np.average(table[:, :-1], axis=0, weights=table[:, -1]).tolist()
            speeds.append(PhaseSpeed(phase, tokens, past, seconds, tokens / max(seconds, 1e-9)))
    return tuple(speeds)


@dataclass(frozen=True)
class Decoder:
    """What a decoder's symbols and inputs mean."""

    batch: tuple[int, ...]  # the symbols that have this size in a request. None has it, if the model fixes it
    new: tuple[int, ...]
    past: tuple[int, ...]
    total: tuple[int, ...]  # past + new
    windows: tuple[tuple[int, int], ...]  # the symbol and the rows of each past that always has a window's size
    fixed: Lengths  # where no symbol has a size
    tokens: str  # the input that has the new positions
    vocabulary: int  # 0 if that input holds no ids, or no output tells how many there are
    masks: tuple[str, ...]
    positions: tuple[str, ...]
    switches: tuple[str, ...]  # single booleans, which tell whether there is a past

    def lengths(self, request: SymbolValues) -> Lengths:
        groups = (self.new, self.past, self.batch)
        lengths = Lengths(*(request[symbols[0]] if symbols else size for symbols, size in zip(groups, self.fixed)))
        if self.total and not self.past:
            return lengths._replace(past=request[self.total[0]] - lengths.new)
        return lengths

    def sizes_at(self, new: int, past: int) -> dict[int, int]:
        """Return the value of each symbol that is one of the lengths."""
        groups = ((self.new, new), (self.past, past), (self.total, past + new))
        return {number: size for symbols, size in groups for number in symbols} | dict(self.windows)

    def with_lengths(self, request: SymbolValues, new: int, past: int) -> SymbolValues:
        changed = self.sizes_at(new, past)
        return tuple(changed.get(number, size) for number, size in enumerate(request))

    def made_valid(self, noise: Feeds, request: SymbolValues, seed: int) -> Feeds:
        """Return noise with any tokens, masks that hide nothing, and positions that follow those of the past."""
        lengths = self.lengths(request)
        feeds = dict(noise)
        if self.vocabulary:
            ids = feeds[self.tokens]
            feeds[self.tokens] = np.random.default_rng(seed).integers(0, self.vocabulary, ids.shape).astype(ids.dtype)
        for name in self.masks:
            is_added_to_scores = feeds[name].dtype.kind == "f" and feeds[name].ndim > 2
            feeds[name] = np.full_like(feeds[name], 0 if is_added_to_scores else 1)
        for name in self.positions:
            count = feeds[name].shape[-1]
            feeds[name] = np.full_like(feeds[name], np.arange(lengths.past, lengths.past + count))
        for name in self.switches:
            feeds[name] = np.full_like(feeds[name], lengths.past > 0)
        return feeds


def find_decoder(
    inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType], sizes: OpenSizes, caches: Sequence[Cache]
) -> Decoder | None:
    """Return None unless some input has a position for each row that a run appends to the caches."""
    model = _Interface(inputs, sizes, caches)
    if not model.past and not model.windows:
        return None
    for tokens, axis in model.possible_tokens():
        decoder = model.decoder(tokens, axis, _vocabulary(outputs) if inputs[tokens].dtype.is_integer else 0)
        new = 2 if decoder.new else decoder.fixed.new
        past = new + 1
        probe = sizes.completed(decoder.with_lengths((1,) * len(sizes.axes), new, past))
        presents = [(outputs[cache.present], cache.axis) for cache in caches if not cache.window]
        if not presents or sizes.decided_among(tensor for tensor, _ in presents):  # no formula tells their growth
            is_decoder = inputs[tokens].dtype.is_integer or "embed" in tokens.lower()
        else:
            is_decoder = all(value_of(tensor.shape[along], probe) == past + new for tensor, along in presents)
        if is_decoder:
            return decoder
    return None


def _vocabulary(outputs: Mapping[str, TensorType]) -> int:
    widths = (tensor.shape[-1] for name, tensor in outputs.items() if name == "logits" and tensor.shape)
    return next((width for width in widths if not is_open(width)), 0)


class _Interface:
    """A model's inputs, and which of their axes have one size."""

    def __init__(self, inputs: Mapping[str, TensorType], sizes: OpenSizes, caches: Sequence[Cache]) -> None:
        pasts = {cache.past for cache in caches}
        self._others = {name: tensor for name, tensor in inputs.items() if name not in pasts}
        self._numbers = {(axis.input, axis.axis): number for number, axis in enumerate(sizes.axes)}
        self._sizes = sizes
        places = {(cache.past, cache.axis): cache.window for cache in caches}
        windows = {self._numbers[place]: window for place, window in places.items() if place in self._numbers}
        self.past = tuple(number for number, window in windows.items() if not window)
        self.windows = {number: window for number, window in windows.items() if window}

    def possible_tokens(self) -> Iterator[tuple[str, int]]:
        """Yield each input that may hold the new tokens or their vectors, with its axis of positions."""
        for name, tensor in self._others.items():
            rank = len(tensor.shape)
            if _is_mask_by_name(name) or _is_positions(name, tensor):
                continue
            if tensor.dtype.is_integer and (rank >= 2 or (name, 0) in self._numbers):
                yield name, rank - 1
            elif tensor.dtype.is_float and rank >= 3:
                yield name, rank - 2

    def decoder(self, tokens: str, axis: int, vocabulary: int) -> Decoder:
        """Return the decoder that the model is, if that input holds its tokens."""
        shape = self._others[tokens].shape
        last_axes = {name: self._numbers.get((name, len(x.shape) - 1)) for name, x in self._others.items()}
        groups = self._groups(self._numbers.get((tokens, axis)), last_axes)
        new = groups.get(self._numbers.get((tokens, axis)), ())
        batch = groups.get(self._numbers.get((tokens, 0)), ()) if axis else ()
        past = tuple(sorted({number for own in self.past for number in groups[own]}))

        masks = []
        total: set[int] = set()
        for name, number in last_axes.items():
            symbols = groups.get(number, ())
            is_total = bool(symbols) and {*new, *batch, *past}.isdisjoint(symbols) and self._only_masks_have(symbols)
            if is_total:
                total.update(symbols)
            if is_total or _is_mask_by_name(name):
                masks.append(name)
        return Decoder(
            batch=batch,
            new=new,
            past=past,
            total=tuple(sorted(total)),
            windows=tuple(self.windows.items()),
            fixed=Lengths(1 if new else shape[axis], 0, shape[0] if axis and not batch else 1),
            tokens=tokens,
            vocabulary=vocabulary,
            masks=tuple(masks),
            positions=tuple(name for name, tensor in self._others.items() if _is_positions(name, tensor)),
            switches=tuple(name for name, tensor in self._others.items() if _is_switch(tensor)),
        )

    def _groups(self, new: int | None, last_axes: Mapping[str, int | None]) -> dict[int | None, tuple[int, ...]]:
        """Return each symbol's group. Exporters may give the three lengths one name, and they are kept apart."""
        apart = dict.fromkeys(self.past, (0, 0)) | dict.fromkeys(self.windows, (3, 3))
        if new is not None:
            apart[new] = (1, 1)
        for name, number in last_axes.items():
            if number is not None and _is_mask_by_name(name) and not self._is_equal_to(number, new):
                apart[number] = (2, 2)
        return {number: group for group in symbol_groups(self._sizes, apart) for number in group}

    def _is_equal_to(self, number: int, other: int | None) -> bool:
        """Whether the operators tie two symbols together, and nothing else."""
        ties = (entry for entry in self._sizes.requirements if entry.condition.relation != "<=")
        return any(entry.symbols == {number, other} for entry in ties)

    def _only_masks_have(self, symbols: Sequence[int]) -> bool:
        """An encoder's mask is as long as the encoder's output, or as the keys that were made of that."""
        names = {self._sizes.axes[number].input for number in symbols}
        return all(
            name in self._others
            and "encoder" not in name.lower()
            and (_is_mask_by_name(name) or not self._others[name].dtype.is_float)
            for name in names
        )


def _is_mask_by_name(name: str) -> bool:
    return "mask" in name.lower()


def _is_positions(name: str, tensor: TensorType) -> bool:
    return "pos" in name.lower() and tensor.dtype.is_integer and bool(tensor.shape)


def _is_switch(tensor: TensorType) -> bool:
    return tensor.dtype == "bool" and tensor.shape in ((), (1,))
