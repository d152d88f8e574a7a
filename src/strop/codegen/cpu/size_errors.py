"""Explain to a user why `main` has refused the sizes of a run."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from strop.codegen.cpu.dims import (
    ALLOWED_BYTES,
    FIRST_UNMET,
    NEEDED_BYTES,
    OVER_LIMIT,
    TOO_LARGE,
    WRONG_SHAPE,
    axis_values,
    layout_of,
)
from strop.codegen.program import Manifest
from strop.errors import Listing, ShapeError
from strop.graph.open_sizes import OpenSizes, Requirement
from strop.ir.formulas import symbols_in
from strop.ir.sizes import LARGEST_SYMBOL, Dim, value_of


def requirement_text(requirement: Requirement, sizes: OpenSizes) -> str:
    """Return words such as: node 'sum' (Add) needs a.shape[1] to equal b.shape[1]."""

    def spelled(dim: Dim) -> str:
        def axis_text(found: re.Match[str]) -> str:
            number = int(found[1])
            if number >= len(sizes.axes):
                return str(sizes.decided[number - len(sizes.axes)])
            return sizes.axes[number].places[0]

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
        found = _open_sides(requirement, values)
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
    concerned = [sizes.axes[number] for number in sorted(requirement.symbols)]
    inputs = _listed(shapes, [axis.input for axis in (*concerned, *sizes.axes)])
    found = _open_sides(requirement, axis_values(sizes, shapes))
    return ShapeError(
        f"the sizes of {inputs} do not fit: {requirement_text(requirement, sizes)}, but got {found}. "
        "Give inputs whose sizes meet that."
    ).quoting(inputs)


def _open_sides(requirement: Requirement, values: Sequence[int]) -> str:
    """Return the value of each side of a requirement that is not a plain number, such as "7 and 9"."""
    sides = (requirement.condition.left, requirement.condition.right)
    return " and ".join(str(value_of(side, values)) for side in sides if symbols_in(side))


def _listed(shapes: Mapping[str, Sequence[int]], names: Iterable[str]) -> Listing:
    return Listing(f"input {name!r} {list(shapes[name])}" for name in dict.fromkeys(names))
