"""What a state does with each input and output of a model. Python's `State` and a C library both follow this plan."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from strop.codegen.feeds import shape_text
from strop.errors import InputError
from strop.graph.caches import Cache
from strop.graph.open_sizes import OpenSizes
from strop.ir.sizes import Dim, symbol
from strop.runtime.tensor_info import TensorInfo
from strop.suggestions import did_you_mean

Pairs: TypeAlias = Mapping[str, str | None]  # from the user: an input's output, or None if the input is not to be kept

# Each rule is a pattern in an input's name, and what stands there in the name of its output.
_SURE_RULES = (
    ("past_key_values", "present"),
    ("past", "present"),
    (r"^([hc]|\w*state)_?0?$", r"\1n"),
    (r"^([hc]|\w*state)_?0?$", r"\1N"),
    (r"^([hc]|\w*state)_?0?$", r"\1_n"),
)
# These fit a model's first input too, which is its data.
_LATER_INPUT_RULES = (("^", "new_"), ("^", "next_"), ("^", "updated_"), ("$", "_new"), ("$", "_next"))
# These fit any input, such as `x_in` beside `x_out`, so its name must also tell of a state.
_STATE_WORD_RULES = ((r"(?<![a-z])in(put)?(?![a-z])", r"out\1"), ("^", "out_"), ("^", "output_"), ("$", "_out"))
_STATE_WORD = re.compile(r"state|cache|hidden|cell|memory|(?<![a-z])[hc](?![a-z])")
_ENCODER_CACHE = re.compile(r"past.*(\.encoder\.|_cross)")
_NAME_OF_A_LENGTH = re.compile(r"past|len|seq|time|total|cache", re.IGNORECASE)

_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_MASKS = ("decoder_attention_mask", "attention_mask")


class Axis(NamedTuple):
    """An axis of an input that the caller gives in each run."""

    input: str
    axis: int


@dataclass(frozen=True)
class Pair:
    """An input that a state keeps, and the output that is its value in the next run."""

    input: str
    output: str
    dtype: str
    first_shape: tuple[int | Axis, ...]  # of the zeros with which it starts
    axis: int | None  # on which it starts empty, and may get a row for each position
    is_written_once: bool  # by the first run, as the keys and values of an encoder's output are


class Supplied(NamedTuple):
    """The names of the inputs that a state makes if the caller leaves them out. None where the model has none."""

    mask: str | None = None  # [batch, all positions]
    position_ids: str | None = None  # [batch, new positions]
    cache_position: str | None = None  # [new positions]
    has_past: str | None = None  # one boolean


@dataclass(frozen=True)
class StatePlan:
    pairs: tuple[Pair, ...]
    in_place: tuple[Cache, ...]  # the pairs that the program appends to without a copy
    tokens: str | None  # the input whose first two axes are the batch and the new positions
    supplied: Supplied
    position_axes: Mapping[str, int]  # for each output that is not kept and may have a row for each new position
    may_cut: bool  # whether the program may compute only the last rows. Not if it would cut an output that is kept
    pads_only_first: bool  # whether padding in a later run would have the model write over tokens of the past

    @property
    def logits(self) -> str | None:
        """The output that must have a row for each new token of a decoder.

        A model that slices a table of positions goes on beyond its end with no rows at all. Only a program with caches
        in place refuses that by itself.
        """
        is_decoder = self.tokens and any(pair.axis is not None for pair in self.pairs)
        return "logits" if is_decoder and "logits" in self.position_axes else None


def plan_state(
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
    sizes: OpenSizes,
    caches: Sequence[Cache],
    given_pairs: Pairs | None,
    cut_outputs: Sequence[str] = (),
) -> StatePlan:
    """`caches` and `cut_outputs` are a manifest's. The plan has no pairs if the model has nothing to keep."""
    names = _pair_names(inputs, outputs, caches, given_pairs)
    others = {x.name: x for x in inputs if x.name not in names and _is_tensor(x)}
    tokens = next((name for name in _TOKENS if name in others and len(others[name].shape) >= 2), None)
    supplied = _supplied(others, tokens)
    given = [x for x in others.values() if x.name not in supplied]
    given.sort(key=lambda x: x.name != tokens)

    known = _known_sizes(sizes, given)
    cache_axes = {cache.past: cache.axis for cache in caches}
    pairs = [_pair(x, names[x.name], cache_axes.get(x.name), known, given) for x in inputs if x.name in names]
    if all(pair.axis is None for pair in pairs):
        supplied = supplied._replace(mask=None)  # with no past to look at, a mask is only about the new positions

    # A program appends in place to all its caches or to none.
    is_in_place = all(names.get(cache.past) == cache.present for cache in caches)
    is_in_place &= not any(pair.is_written_once and pair.input in cache_axes for pair in pairs)
    results = [x for x in outputs if x.name not in names.values() and _is_tensor(x)]
    axes = {x.name: _position_axis(x, given, tokens) for x in results}
    position_axes = {name: axis for name, axis in axes.items() if axis is not None}
    return StatePlan(
        pairs=tuple(pairs),
        in_place=tuple(caches) if is_in_place else (),
        tokens=tokens,
        supplied=supplied,
        position_axes=position_axes,
        may_cut=set(names.values()).isdisjoint(cut_outputs),
        pads_only_first=any(cache.follows_lengths for cache in caches),
    )


def _is_tensor(entry: TensorInfo) -> bool:
    return not (entry.is_sequence or entry.is_optional)


def _is_open(size: object) -> bool:
    return not isinstance(size, int)


# Which inputs are kept


def _pair_names(
    inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], caches: Sequence[Cache], given: Pairs | None
) -> dict[str, str]:
    """Return the name of each kept input's output."""
    results = {x.name: x for x in outputs}
    given = {} if given is None else given
    _check_pairs(given, {x.name: x for x in inputs}, results)
    names = {name: output for name, output in given.items() if output is not None}
    for entry in inputs:
        if entry.name not in given:
            free = (x for x in _usual_outputs(entry.name, entry is inputs[0]) if x not in names.values())
            output = next((x for x in free if x in results and _can_pair(entry, results[x])), None)
            if output:
                names[entry.name] = output
    if names or given:
        return names
    return {cache.past: cache.present for cache in caches}


def _usual_outputs(name: str, is_first_input: bool) -> Iterator[str]:
    rules: list[tuple[str, str]] = [*_SURE_RULES]
    if not is_first_input:
        rules += _LATER_INPUT_RULES
        if _STATE_WORD.search(name):
            rules += _STATE_WORD_RULES
    for pattern, replacement in rules:
        if re.search(pattern, name):
            yield re.sub(pattern, replacement, name, count=1)


def _can_pair(entry: TensorInfo, output: TensorInfo) -> bool:
    if not (_is_tensor(entry) and _is_tensor(output)) or output.dtype not in (entry.dtype, "undefined"):
        return False
    if not output.shape:  # which a model may leave undeclared
        return True
    fits = (_is_open(before) or _is_open(after) or before == after for before, after in zip(entry.shape, output.shape))
    return len(entry.shape) == len(output.shape) and all(fits)


def _check_pairs(pairs: Pairs, inputs: Mapping[str, TensorInfo], outputs: Mapping[str, TensorInfo]) -> None:
    if not isinstance(pairs, Mapping) or not all(isinstance(x, str | None) for x in pairs.values()):
        raise InputError("pairs must be a dict from an input's name to an output's, such as {'h': 'next_h'}.")
    for name, output in pairs.items():
        if name not in inputs:
            raise InputError(f"the model has no input {name!r} to keep.{_near(name, inputs)}")
        if output is None:
            continue
        if output not in outputs:
            raise InputError(f"the model has no output {output!r} to keep.{_near(output, outputs)}")
        if not _can_pair(inputs[name], outputs[output]):
            before, after = (f"{x.type}{shape_text(x.shape)}" for x in (inputs[name], outputs[output]))
            raise InputError(
                f"output {output!r} is {after}, so it cannot become input {name!r}, which is {before}. "
                "Pair tensors of one type and shape."
            )
        if list(pairs.values()).count(output) > 1:
            raise InputError(f"output {output!r} is paired with several inputs. Pair it with one.")


def _near(name: object, names: Mapping[str, object]) -> str:
    return did_you_mean(str(name), names) or " Each pair is an input's name and then an output's."


# The shapes with which they start


def _known_sizes(sizes: OpenSizes, given: Sequence[TensorInfo]) -> dict[Axis, int | Axis]:
    """Return the open axes that the model's operators make equal to a number, or to an axis of a given input."""
    axes = {symbol(number): Axis(axis.input, axis.axis) for number, axis in enumerate(sizes.axes)}
    conditions = (requirement.condition for requirement in sizes.all_requirements)
    equals = [(x.left, x.right) for x in conditions if x.relation == "=="]
    equals += [(right, left) for left, right in equals]
    names = {entry.name for entry in given}
    known: dict[Dim, int | Axis] = {dim: axis for dim, axis in axes.items() if axis.input in names}
    known |= {dim: dim for dim, _ in equals if isinstance(dim, int)}
    while added := {left: known[right] for left, right in equals if right in known and left not in known}:
        known |= added
    return {axis: known[dim] for dim, axis in axes.items() if dim in known}


def _pair(
    entry: TensorInfo,
    output: str,
    cache_axis: int | None,
    known: Mapping[Axis, int | Axis],
    given: Sequence[TensorInfo],
) -> Pair:
    """An open axis takes the size that the operators or its name demand. Of the rest, the first may be the batch."""
    batch = next((Axis(x.name, 0) for x in given[:1] if x.shape and _is_open(x.shape[0])), None)
    named = {
        size: Axis(x.name, axis)
        for x in reversed(given)
        for axis, size in enumerate(x.shape)
        if isinstance(size, str) and (axis == 0 or "batch" in size.lower())
    }
    shape: list[int | Axis | None] = []
    for axis, size in enumerate(entry.shape):
        if axis == cache_axis:
            shape.append(None)
        else:
            shape.append(known.get(Axis(entry.name, axis), named.get(size)) if _is_open(size) else size)

    empty = [axis for axis, size in enumerate(shape) if size is None]
    if batch and not any(isinstance(size, Axis) for size in shape):
        possible = (x for x in empty if x != cache_axis and not _NAME_OF_A_LENGTH.search(entry.shape[x] or ""))
        batch_axis = next(possible, None)
        if batch_axis is not None:
            shape[batch_axis] = batch
            empty.remove(batch_axis)
    is_written_once = bool(_ENCODER_CACHE.search(entry.name))
    growing_axis = cache_axis if cache_axis is not None or is_written_once else next(iter(empty), None)
    first_shape = tuple(0 if size is None else size for size in shape)
    return Pair(entry.name, output, entry.dtype, first_shape, growing_axis, is_written_once)


# The other inputs and outputs


def _supplied(inputs: Mapping[str, TensorInfo], tokens: str | None) -> Supplied:
    def with_rank(name: str, rank: int) -> str | None:
        return name if name in inputs and len(inputs[name].shape) == rank else None

    branch = inputs.get("use_cache_branch")
    has_past = branch.name if branch and branch.dtype == "bool" and branch.shape in ([], [1]) else None
    if tokens is None or not any(_is_open(size) for entry in inputs.values() for size in entry.shape):
        return Supplied(has_past=has_past)
    mask = next((name for name in _MASKS if with_rank(name, 2)), None)
    if mask:
        width = inputs[mask].shape[1]
        is_the_encoders = "encoder" in str(width) or (tokens.startswith("decoder") and not mask.startswith("decoder"))
        if is_the_encoders or not _is_open(width):
            mask = None
    return Supplied(mask, with_rank("position_ids", 2), with_rank("cache_position", 1), has_past)


def _position_axis(output: TensorInfo, given: Sequence[TensorInfo], tokens: str | None) -> int | None:
    """Return the axis with the name of the tokens' positions, or else the first open one after the batch."""
    if tokens:
        name = given[0].shape[1]
        if isinstance(name, str) and name in output.shape:
            return output.shape.index(name)
        taken = {size for entry in given for size in entry.shape if isinstance(size, str)}
    else:
        taken = set()
    return next((axis for axis, size in enumerate(output.shape) if axis and _is_open(size) and size not in taken), None)
