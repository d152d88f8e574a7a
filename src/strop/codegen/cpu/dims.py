"""The `dims` of a program with open sizes: the words through which a caller and `main` tell each other of sizes.

    general     the five words below
    inputs      the size of every axis of every input, as the caller gives them
    outputs     the size of every axis of every output, as `main` writes them

`main` checks sizes before it allocates anything for them. If it refuses them, its status is negative.

Where a program has caches or data decides something, the words of a `Layout` follow. An output is *late* if only the
run tells its shape. The caller offers a buffer for it. If that is too small, `main` writes to memory of its own, which
lasts until the next run, and puts that address in the output's place in `buffers`.

A caller that sets `Layout.room` gives one buffer as both the past and the present of each cache. It is row-major, with
that many rows along the cache's axis. The shapes in `dims` still count only the rows that are in use.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from strop.codegen.program import Manifest
from strop.errors import Listing, ShapeError
from strop.graph.courses import Course
from strop.graph.open_sizes import OpenSizes, Requirement
from strop.ir.dtypes import INDEX
from strop.ir.formulas import symbols_in
from strop.ir.sizes import LARGEST_SYMBOL, Dim, value_of
from strop.ir.tensor import TensorType

# What the caller sets
ONLY_SIZES = 0  # if not 0, `main` returns as soon as it has checked the sizes and written those of the outputs
ALLOWED_BYTES = 1  # the most that the inputs, the outputs and the working memory may take together
KEPT_BYTES = 2  # the least working memory to hold, so that runs which need no more never allocate
# What `main` writes
NEEDED_BYTES = 3  # of the inputs, the outputs and the working memory
WORKING_BYTES = 4  # of the arena and every thread's scratch
FIRST_SIZE = 5
NOT_YET_KNOWN = -1  # each size of a late output, until the run ends

# Why `main` refuses sizes
WRONG_SHAPE = -2  # a fixed axis has another size, an open one is negative, or a cache in place would change its form
TOO_LARGE = -3  # beyond what the arithmetic on sizes can hold; or negative, if data has decided it
OVER_LIMIT = -4  # NEEDED_BYTES exceeds ALLOWED_BYTES
FIRST_UNMET = -5  # FIRST_UNMET - n stands for requirement n. The `later` ones are numbered after the others
NO_ROOM = -(1 << 30)  # a cache has more rows than `Layout.room`. No requirement's status is as low

BYTES_CEILING = 1 << 50  # no run is allowed more. Offsets stop growing there, so sums of them cannot overflow


def shape_slices(tensors: Iterable[TensorType]) -> list[slice]:
    """Return where in `dims` each tensor's shape lies. `tensors` are the inputs, and may go on with the outputs."""
    ends = accumulate((len(tensor.shape) for tensor in tensors), initial=FIRST_SIZE)
    return [slice(start, end) for start, end in pairwise(ends)]


class Layout(NamedTuple):
    """Where the words after the outputs' shapes start."""

    # One word each, if the program has caches
    room: int  # set by the caller: 0, or the rows of each cache's one buffer
    last_rows: int  # set by the caller: 0, or how many of the last positions the other outputs are wanted for
    needed_room: int  # written by `main` before it returns `NO_ROOM`
    # If data decides something. The caller sets the first three, and `main` the others
    capacities: int  # for each output, if it is late: the bytes of the buffer that is offered
    seed: int  # one word. With the next it decides the random numbers, if `Manifest.is_random`
    run: int  # one word: the number of runs since the seed was chosen
    decided: int  # for each decided symbol, its last value
    latest: int  # one word: 1 + the number of the symbol that was decided last, or 0
    visits: int  # for each segment that has kernels, how often it ran
    checks: int  # a byte for each check, which is not 0 if it has failed. That is the likely cause of a refusal
    length: int  # of all `dims`


def layout_of(manifest: Manifest) -> Layout:
    start = FIRST_SIZE + sum(len(tensor.shape) for _, tensor in (*manifest.inputs, *manifest.outputs))
    check_words = -(-len(manifest.checks) // INDEX.bytes)
    counts = (len(manifest.outputs), 1, 1, len(manifest.sizes.decided), 1, manifest.segments, check_words)
    for_caches = [1 if manifest.caches else 0] * 3
    for_data = counts if manifest.sizes.decided else [0] * len(counts)
    return Layout(*accumulate((*for_caches, *for_data), initial=start))


def dims_length(manifest: Manifest) -> int:
    return layout_of(manifest).length


def axis_values(sizes: OpenSizes, shapes: Mapping[str, Sequence[int]]) -> list[int]:
    """Return the value of each of a model's symbols, given its inputs' shapes."""
    return [shapes[axis.input][axis.axis] for axis in sizes.axes]


def input_shapes_in(manifest: Manifest, words: Sequence[int]) -> dict[str, Sequence[int]]:
    inputs = dict(manifest.inputs)
    return {name: words[own] for name, own in zip(inputs, shape_slices(inputs.values()))}


def course_of(manifest: Manifest, words: Sequence[int]) -> Course:
    """Return what a run has decided, given its `dims`."""
    layout = layout_of(manifest)
    shapes = input_shapes_in(manifest, words)
    values = (*axis_values(manifest.sizes, shapes), *words[layout.decided : layout.latest])
    values += manifest.sizes.plain_settings
    return Course(values, tuple(words[layout.visits : layout.visits + manifest.segments]))


def requirement_text(requirement: Requirement, sizes: OpenSizes) -> str:
    """Return words such as: node 'sum' (Add) needs a.shape[1] to equal b.shape[1]."""

    def spelled(dim: Dim) -> str:
        def axis_text(found: re.Match[str]) -> str:
            number = int(found[1])
            if number >= len(sizes.axes):
                return str(sizes.decided[number - len(sizes.axes)])
            axis = sizes.axes[number]
            return f"{axis.input}.shape[{axis.axis}]"

        return re.sub(r"\bn(\d+)", axis_text, str(dim))

    condition = requirement.condition
    left = spelled(condition.left)
    right = spelled(condition.right)
    if condition.relation == "<=" and isinstance(condition.left, int):
        return f"{requirement.origin} needs {right} to be at least {left}"
    wording = {"==": "to equal", "<=": "to be at most", "broadcasts to": "to be 1 or to equal"}
    return f"{requirement.origin} needs {left} {wording[condition.relation]} {right}"


def size_error(
    status: int, sizes: OpenSizes, shapes: Mapping[str, Sequence[int]], needed: int, allowed: int
) -> ShapeError:
    """Explain a negative status other than `WRONG_SHAPE`, or `OUT_OF_MEMORY`. `needed` is `NEEDED_BYTES`."""
    if status <= FIRST_UNMET:
        return _unmet_error(sizes.requirements[FIRST_UNMET - status], sizes, shapes)
    cause = _memory_in_words(status, needed, allowed)
    inputs = _listed(shapes, [axis.input for axis in sizes.axes])
    return ShapeError(f"a run with {inputs} would take {cause}. Give smaller inputs.").quoting(inputs)


def run_error(status: int, manifest: Manifest, shapes: Mapping[str, Sequence[int]], words: Sequence[int]) -> ShapeError:
    """As `size_error`, for a run that may have decided sizes. `words` are its `dims`."""
    sizes = manifest.sizes
    layout = layout_of(manifest)
    checks = np.array(words[layout.checks : layout.length], np.int64).view(np.uint8)[: len(manifest.checks)]
    if checks.any():  # the kernels went on with clamped indices, so the size that was refused means nothing
        return ShapeError(f"{manifest.checks[checks.argmax()]}.")
    if status == WRONG_SHAPE and manifest.caches and words[layout.room]:
        return ShapeError("the run would change the batch size, or another axis, of a cache. Use a new state for it.")
    needed = words[NEEDED_BYTES]
    allowed = words[ALLOWED_BYTES]
    values = [*axis_values(sizes, shapes), *words[layout.decided : layout.latest]]
    later = FIRST_UNMET - status - len(sizes.requirements)
    if later >= 0:
        requirement = sizes.later[later]
        sides = (requirement.condition.left, requirement.condition.right)
        found = " and ".join(str(value_of(side, values)) for side in sides if symbols_in(side))
        return ShapeError(f"{requirement_text(requirement, sizes)}, but got {found}. Give inputs that meet that.")
    if not sizes.decided or not words[layout.latest]:
        return size_error(status, sizes, shapes, needed, allowed)
    blamed = _likely_cause(values, words[layout.latest] - 1)
    if blamed < len(sizes.axes):
        return size_error(status, sizes, shapes, needed, allowed)
    decided = f"{sizes.decided[blamed - len(sizes.axes)]} is {values[blamed]:,}"
    if values[blamed] < 0:
        return ShapeError(f"{decided}, but a size cannot be negative. Check the inputs that decide it.")
    cause = _memory_in_words(status, needed, allowed)
    return ShapeError(f"{decided}, and the run would take {cause}. Check the inputs that decide it.")


def _likely_cause(values: Sequence[int], latest: int) -> int:
    """Return the symbol to blame for a refusal: the `latest` if it is negative, and otherwise the greatest."""
    if values[latest] < 0:
        return latest
    # The trip count of a loop that only its condition ends is `LARGEST_SYMBOL`.
    others = (number for number, value in enumerate(values) if value != LARGEST_SYMBOL)
    return max((latest, *others), key=values.__getitem__)


def _memory_in_words(status: int, needed: int, allowed: int) -> str:
    if status == TOO_LARGE:
        return "more memory than any machine has"
    if status == OVER_LIMIT:
        return f"{needed:,} bytes of memory, and may use {allowed:,}"
    return f"{needed:,} bytes of memory, which the system refuses"


def _unmet_error(requirement: Requirement, sizes: OpenSizes, shapes: Mapping[str, Sequence[int]]) -> ShapeError:
    condition = requirement.condition
    values = axis_values(sizes, shapes)
    concerned = sorted(requirement.symbols)
    inputs = _listed(shapes, [axis.input for axis in (*(sizes.axes[number] for number in concerned), *sizes.axes)])
    found = " and ".join(str(value_of(side, values)) for side in (condition.left, condition.right) if symbols_in(side))
    return ShapeError(
        f"the sizes of {inputs} do not fit: {requirement_text(requirement, sizes)}, but got {found}. "
        "Give inputs whose sizes meet that."
    ).quoting(inputs)


def _listed(shapes: Mapping[str, Sequence[int]], names: Iterable[str]) -> Listing:
    return Listing(f"input {name!r} {list(shapes[name])}" for name in dict.fromkeys(names))
