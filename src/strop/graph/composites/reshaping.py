"""Reshape to sizes of which one may stand for whatever is left, and others for those of the input."""

from collections.abc import Sequence
from itertools import combinations, product
from math import gcd, prod

from strop.graph.builder import GraphBuilder
from strop.graph.graph import Value
from strop.ir.dtypes import INT64
from strop.ir.formulas import atoms_in, replace_atoms
from strop.ir.sizes import Dim, Size, equals, exact_quotient, from_atom, greatest, is_open, terms_of
from strop.ops import Gather, Reduce
from strop.ops.base import require


def reshape_to(g: GraphBuilder, x: Value, target: Value, copies_zeros: bool) -> Value:
    """Reshape to the sizes in a vector. One may be -1, and with `copies_zeros` a 0 keeps the size that the axis has."""
    known = [size if isinstance(size, int | Size) else None for size in g.known_elements(target)]
    words = ", ".join("?" if size is None else str(size) for size in known)
    problem = f"shape {list(x.shape)} cannot be reshaped to [{words}]"
    doubtful = [axis for axis, size in enumerate(known) if size is None or _may_be_special(g, x, size, copies_zeros)]
    shape = [1 if size is None or axis in doubtful else size for axis, size in enumerate(known)]
    if copies_zeros:
        require(0 not in shape[len(x.shape) :], problem)
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if not doubtful:
        return reshape(g, x, shape, problem)

    given = g.reshape(g.cast(target, INT64), (len(shape),))
    if copies_zeros:
        own = g.sizes([*x.shape, *[0] * len(shape)][: len(shape)])
        given = g.apply("where", g.apply("equal", given, 0), own, given)
    failure = f"{problem}. Check the inputs that decide its shape"
    if len(doubtful) == 1 and -1 not in shape and g.facts.surely(_cancelled(g, x.shape, shape)[1] > 0):
        # The other sizes leave it one value, so a run has nothing to read, and later kernels may see a number.
        (axis,) = doubtful
        y = reshape(g, x, [*shape[:axis], -1, *shape[axis + 1 :]], problem)
        size = g.pick(given, 0, axis)
        fits = g.apply("or", g.apply("equal", size, y.shape[axis]), g.apply("equal", size, -1))
        g.check(g.apply("not", fits), failure)
        return y

    if -1 not in shape:
        given = _with_rest(g, given, x.type.size, failure)
    picked = g.emit(Gather(0), given, g.sizes(doubtful))
    sizes = g.shortened(g.read_sizes(picked, "shape", _usual_sizes(x, shape, doubtful)), "shape")
    for axis, found in zip(doubtful, sizes):
        shape[axis] = found
    return reshape(g, x, shape, problem)


def _may_be_special(g: GraphBuilder, x: Value, size: Dim, copies_zeros: bool) -> bool:
    """Whether an open size may have to be read as -1 or as a 0 that copies.

    A 0 is taken at its word if `x` is then empty, or if it follows from the inputs' shapes: one of them is empty.
    """
    if not is_open(size) or exact_quotient(x.type.size, size // gcd(*terms_of(size).values())) is not None:
        return False
    may_copy = copies_zeros and g.depends_on_data(size) and g.facts.maybe(equals(size, 0))
    return may_copy or g.facts.maybe(equals(size, -1))


def _with_rest(g: GraphBuilder, sizes: Value, total: Dim, problem: str) -> Value:
    """Replace a -1 in a vector of sizes by what the others leave of `total` elements."""
    is_rest = g.apply("equal", sizes, -1)
    rests = g.emit(Reduce("sum", (0,)), g.cast(is_rest, INT64))
    g.check(g.apply("less", g.scalar(1, INT64), rests), problem)
    others = g.emit(Reduce("product", (0,)), g.apply("abs", sizes))
    return g.apply("where", is_rest, g.apply("div", g.sizes(total), g.apply("max", others, 1)), sizes)


def _usual_sizes(x: Value, shape: Sequence[Dim], doubtful: Sequence[int]) -> list[Dim]:
    """Guess sizes that fit: those of the input as far as they do, and then all that is left."""
    left = x.type.size // greatest(prod(size for size in shape if size != -1), 1)
    guesses = []
    for axis in doubtful:
        own = x.shape[axis] if axis < len(x.shape) else 1
        guess = own if own != 0 and exact_quotient(left, own) is not None else 1
        guesses.append(left if axis == doubtful[-1] and -1 not in shape else guess)
        left //= guess
    return guesses


def reshape(g: GraphBuilder, x: Value, shape: Sequence[Dim], problem: str) -> Value:
    """Reshape as NumPy does: one size may be -1, which stands for whatever is left."""
    given = list(shape)
    if -1 in given:
        given.remove(-1)
    g.require_sizes(given, problem)
    _require_whole_broadcasts(g, *_cancelled(g, x.shape, given), problem)
    total, rest = _cancelled(g, x.shape, given)
    if len(given) == len(shape):
        g.require(equals(total, rest), problem)
        return g.reshape(x, shape)
    g.require(rest > 0, problem)
    missing = total // rest
    g.require(equals(missing * rest, total), problem)
    return g.reshape(x, [missing if size == -1 else size for size in shape])


def _cancelled(g: GraphBuilder, old: Sequence[Dim], new: Sequence[Dim]) -> tuple[Dim, Dim]:
    """Return the numbers of elements of two shapes, without the open sizes that divide both."""
    total = g.facts.simplified(prod(old))
    rest = g.facts.simplified(prod(new))
    for size in map(g.facts.simplified, filter(is_open, (*new, *old))):
        if is_open(size) and 0 not in (total, rest):
            factor = size // gcd(*terms_of(size).values())
            less_total = exact_quotient(total, factor)
            less_rest = exact_quotient(rest, factor)
            if less_total is not None and less_rest is not None:
                total = less_total
                rest = less_rest
    return total, rest


def _require_whole_broadcasts(g: GraphBuilder, total: Dim, rest: Dim, problem: str) -> None:
    """Require that a size is not broadcast, if only then `rest` divides `total`.

    A model may take the batch size from its tokens, add a mask with a batch size of its own, and then reshape to
    `(batch, -1, features)`. That mixes the samples unless the tokens have the whole batch.
    """
    if exact_quotient(total, rest) is not None:
        return
    atoms = sorted({atom for size in (total, rest) for atom in atoms_in(size) if atom.name == "broadcast"})
    for count in (1, 2):
        for chosen in combinations(atoms, count):
            for members in product(*(atom.args for atom in chosen)):
                guess = dict(zip(chosen, members))
                if exact_quotient(replace_atoms(total, guess), replace_atoms(rest, guess)) is not None:
                    for atom, member in guess.items():
                        g.require(equals(from_atom(atom), member), problem)
                    return
