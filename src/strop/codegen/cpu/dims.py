"""The `dims` of a program with open sizes: the words through which a caller and `main` tell each other of sizes.

    general     the five words below
    inputs      the size of every axis of every input, as the caller gives them
    outputs     the size of every axis of every output, as `main` writes them

`main` checks sizes before it allocates anything for them. If it refuses them, its status is negative.

Where a program has caches or data decides something, the words of a `DimsLayout` follow. An output is *late* if only
the run tells its shape. The caller offers a buffer for it. If that is too small, `main` writes to memory of its own,
which lasts until the next run, and puts that address in the output's place in `buffers`.

A caller that sets the word `room` gives one buffer as both the past and the present of each cache. It is row-major,
with that many rows along the cache's axis. The shapes in `dims` still count only the rows that are in use.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from strop.codegen.program import Manifest
from strop.graph.courses import Course
from strop.graph.open_sizes import OpenSizes
from strop.ir.dtypes import INDEX
from strop.ir.loops import ceil_div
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
NO_ROOM = -(1 << 30)  # a cache has more rows than `DimsLayout.room`. No requirement's status is as low

BYTES_CEILING = 1 << 50  # no run is allowed more. Offsets stop growing there, so sums of them cannot overflow


def shape_slices(tensors: Iterable[TensorType]) -> list[slice]:
    """Return where in `dims` each tensor's shape lies. `tensors` are the inputs, and may go on with the outputs."""
    ends = accumulate((len(tensor.shape) for tensor in tensors), initial=FIRST_SIZE)
    return [slice(start, end) for start, end in pairwise(ends)]


class DimsLayout(NamedTuple):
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


def layout_of(manifest: Manifest) -> DimsLayout:
    start = FIRST_SIZE + sum(len(tensor.shape) for _, tensor in (*manifest.inputs, *manifest.outputs))
    check_words = ceil_div(len(manifest.checks), INDEX.bytes)
    counts = (len(manifest.outputs), 1, 1, len(manifest.sizes.decided), 1, manifest.segments, check_words)
    for_caches = [1 if manifest.caches else 0] * 3
    for_data = counts if manifest.sizes.decided else [0] * len(counts)
    return DimsLayout(*accumulate((*for_caches, *for_data), initial=start))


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
