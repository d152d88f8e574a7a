"""The requirements on a model's open sizes, and what follows from them.

Each run checks the requirements first, so the graph may take them as facts:

    n2 == n0                 n2 is written as n0
    n1 <= 512                min(n1, 512) is n1
    n1 - 3 >= 0              n1 is never 1, so it does not broadcast
    n2 broadcasts to n0      broadcast(n0, n2) is n0
"""

from math import gcd
from typing import cast

from msgspec.structs import replace

from strop.errors import ShapeError
from strop.graph.open_sizes import Requirement
from strop.ir.sizes import (
    LARGEST_SYMBOL,
    Atom,
    Condition,
    Dim,
    atoms_in,
    broadcast,
    broadcasts_to,
    equals,
    exact_quotient,
    from_atom,
    is_open,
    least,
    maybe,
    range_of,
    sole_atom,
    substitute,
    surely,
    symbol,
    symbols_in,
    terms_of,
)
from strop.ir.tensor import Shape

_MOST_TRIES = 1024  # sizes that are tried, from the least up, to find the first that meets a requirement


class SizeFacts:
    """Collects requirements, and answers questions about dims in their light. It outlives one reading of a model."""

    def __init__(self) -> None:
        self._equalities: list[Requirement] = []  # those that the replacements come from
        self._replacements: dict[Atom, Dim] = {}
        self._others: list[Requirement] = []  # with the replacements made in them
        self._answers: dict[Dim | Condition, Dim | bool] = {}  # the first to each question, since `forget_answers`
        self._forget_others()

    def _forget_others(self) -> None:
        self._limits: dict[int, tuple[int, int]] = {}  # of symbols, by their numbers
        self._lower_limits: dict[Dim, int] = {}  # of formulas that have no constant term and no common factor
        self._zeros: list[Dim] = []
        self._broadcasts: set[tuple[Dim, Dim]] = set()  # the first broadcasts to the second
        self._simplest: dict[Dim, Dim] = {}  # a cache

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        return (*self._equalities, *self._others)

    # Questions

    def simplified(self, dim: Dim) -> Dim:
        """Return the shortest formula known to be equal to `dim` in every run that meets the requirements."""
        if not is_open(dim):
            return dim
        answer = self._simplified(dim)
        self._answers.setdefault(dim, answer)
        return answer

    def decided(self, condition: bool) -> bool:
        """Return a comparison of dims as a bool if the requirements decide it, and otherwise in its simplest form."""
        if not isinstance(condition, Condition):
            return condition
        answer = self._decided(condition)
        self._answers.setdefault(condition, answer)
        return answer

    def surely(self, condition: bool) -> bool:
        return surely(self.decided(condition))

    def maybe(self, condition: bool) -> bool:
        return maybe(self.decided(condition))

    def has_better_answers(self) -> bool:
        """Whether a requirement that came after some question changes its answer."""
        return any(
            answer != (self._decided(question) if isinstance(question, Condition) else self._simplified(question))
            for question, answer in self._answers.items()
        )

    def forget_answers(self) -> None:
        self._answers.clear()

    def _simplified(self, dim: Dim) -> Dim:
        if not is_open(dim):
            return dim
        if dim not in self._simplest:
            atoms = set(atoms_in(dim))
            replaced = dim if atoms.isdisjoint(self._replacements) else substitute(dim, self._replacements)
            simpler = {atom: new for atom in set(atoms_in(replaced)) if (new := self._without(atom)) is not None}
            self._simplest[dim] = self._simplified(substitute(replaced, simpler)) if simpler else replaced
        return self._simplest[dim]

    def _without(self, atom: Atom) -> Dim | None:
        """Return a simpler dim in the place of a minimum, a maximum or a broadcast, if the facts allow one."""
        if atom.name in ("min", "max"):
            for lesser, greater in (atom.args, atom.args[::-1]):
                if self._range(greater - lesser)[0] >= 0:
                    return cast(Dim, lesser if atom.name == "min" else greater)
        if atom.name == "broadcast":
            members: Shape = atom.args
            for member in members:
                others = [other for other in members if other != member]
                if not self._can_be_equal(member, 1):
                    return member
                if any((member, other) in self._broadcasts for other in others):
                    return broadcast(others)
        return None

    def _range(self, dim: Dim) -> tuple[int, int]:
        low, high = range_of(dim)
        if not is_open(dim):
            return low, high
        limited = {}
        for number in symbols_in(dim) & self._limits.keys():
            lowest, highest = self._limits[number]
            above = symbol(number) if highest == LARGEST_SYMBOL else least(symbol(number), highest - lowest)
            limited[_symbol_atom(number)] = lowest + above
        if limited:
            limited_low, limited_high = range_of(substitute(dim, limited))
            low = max(low, limited_low)
            high = min(high, limited_high)
        core, factor, offset = _split(dim)
        if core in self._lower_limits:
            low = max(low, self._lower_limits[core] * factor + offset)
        if -core in self._lower_limits:
            high = min(high, -self._lower_limits[-core] * factor + offset)
        return low, high

    def _can_be_equal(self, left: Dim, right: Dim) -> bool:
        low, high = self._range(left - right)
        return low <= 0 <= high and maybe(equals(left, right))

    def _decided(self, condition: Condition) -> bool:
        left = self._simplified(condition.left)
        right = self._simplified(condition.right)
        if condition.relation == "<=":
            low, high = self._range(right - left)
            return low >= 0 if low >= 0 or high < 0 else left <= right
        is_equal = self._equal(left, right)
        if condition.relation == "==" or not self._can_be_equal(left, 1) or _is_limited(left, right):
            return is_equal
        if surely(is_equal) or (left, right) in self._broadcasts:
            return True
        if (right, left) in self._broadcasts:
            return is_equal
        return broadcasts_to(left, right) if maybe(is_equal) else self._equal(left, 1)

    def _equal(self, left: Dim, right: Dim) -> bool:
        gap = left - right
        if self._range(gap) == (0, 0) or any(exact_quotient(gap, zero) is not None for zero in self._zeros):
            return True
        if not self._can_be_equal(left, right):
            return False
        for choice, side in ((left, right), (right, left)):  # min(n, 512) == n says that n <= 512
            atom = sole_atom(choice)
            if atom and atom.name in ("min", "max") and side in atom.args:
                other: Dim = atom.args[1] if side == atom.args[0] else atom.args[0]
                return side <= other if atom.name == "min" else side >= other
        return equals(left, right)

    # Requirements

    def add(self, requirement: Requirement) -> None:
        """Take a requirement, unless it follows from those before it. Raise `UnmetError` if it contradicts them."""
        condition = self._decided(requirement.condition)
        if not isinstance(condition, Condition):
            if not condition:
                raise UnmetError(requirement, self.requirements)
            return
        requirement = replace(requirement, condition=condition)
        replacement = self._solved(condition)
        if replacement:
            self._equalities.append(requirement)
            self._replace(*replacement)
        elif all(condition != other.condition for other in self._others):
            self._learn(requirement)
            self._others.append(requirement)
            self._simplest.clear()

    def _solved(self, condition: Condition) -> tuple[Atom, Dim] | None:
        """Return a symbol or a broadcast size that an equality defines, with its formula in the others."""
        if condition.relation != "==":
            return None
        gap = condition.left - condition.right
        atoms = [monomial[0] for monomial in terms_of(gap) if len(monomial) == 1]
        broadcasts = [atom for atom in atoms if atom.name == "broadcast"]
        symbols = sorted((atom for atom in atoms if atom.name == "symbol"), key=lambda atom: -atom.args[0])
        for atom in (*broadcasts, *symbols):  # the last symbol goes, so that the first input keeps its own
            factor = terms_of(gap)[atom,]
            formula = exact_quotient(factor * from_atom(atom) - gap, factor)
            if formula is not None and atom not in set(atoms_in(formula)) and surely(formula >= 0):
                return atom, formula
        return None

    def _replace(self, atom: Atom, formula: Dim) -> None:
        new = {atom: formula}
        for old_atom, old_formula in self._replacements.items():
            old_formula = substitute(old_formula, {atom: formula})
            renamed = sole_atom(substitute(from_atom(old_atom), {atom: formula}))
            if renamed and renamed.name == old_atom.name and renamed not in set(atoms_in(old_formula)):
                new[renamed] = old_formula
        self._replacements = new
        others = self._others
        self._others = []
        self._forget_others()
        for requirement in others:
            self.add(requirement)

    def _learn(self, requirement: Requirement) -> None:
        condition = requirement.condition
        gap = condition.right - condition.left
        numbers = symbols_in(condition.left) | symbols_in(condition.right)
        if len(numbers) == 1:
            self._limit_symbol(numbers.pop(), requirement)
        if condition.relation == "broadcasts to":
            self._broadcasts.add((condition.left, condition.right))
            return
        for never_negative in (gap,) if condition.relation == "<=" else (gap, -gap):
            core, factor, offset = _split(never_negative)
            self._lower_limits[core] = -(offset // factor)
        if condition.relation == "==":
            self._zeros.append(gap)

    def _limit_symbol(self, number: int, requirement: Requirement) -> None:
        """Narrow the range of the one symbol that a requirement is about."""
        condition = requirement.condition
        lowest, highest = self._limits.get(number, (0, LARGEST_SYMBOL))
        core, factor, offset = _split(condition.right - condition.left)
        if condition.relation == "<=" and core == -symbol(number):
            highest = min(highest, offset // factor)
        values = [0] * (number + 1)
        for values[number] in range(lowest, lowest + _MOST_TRIES):
            if condition.holds(values):
                lowest = values[number]
                break
        else:
            lowest += _MOST_TRIES
        if lowest > highest:
            raise UnmetError(requirement, self.requirements)
        self._limits[number] = (lowest, highest)


class UnmetError(ShapeError):
    """No sizes meet a requirement together with those before it."""

    def __init__(self, requirement: Requirement, earlier: tuple[Requirement, ...]) -> None:
        def symbols(entry: Requirement) -> set[int]:
            return symbols_in(entry.condition.left) | symbols_in(entry.condition.right)

        related = [entry for entry in earlier if symbols(entry) & symbols(requirement)]
        needs = "; ".join(f"{entry.origin} needs {entry.condition}" for entry in (requirement, *related[-3:]))
        super().__init__(f"no sizes of the inputs fit the model: {needs}. Check the model's shapes")


def _symbol_atom(number: int) -> Atom:
    atom = sole_atom(symbol(number))
    assert atom
    return atom


def _split(dim: Dim) -> tuple[Dim, int, int]:
    """Return an open dim as `core * factor + offset`: `4*n0 - 2*n1 + 3` gives `(2*n0 - n1, 2, 3)`."""
    terms = terms_of(dim)
    offset = terms.get((), 0)
    factor = gcd(*(coefficient for monomial, coefficient in terms.items() if monomial))
    return (dim - offset) // factor, factor, offset


def _is_limited(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is `other` cut to some number above 1, so that it is 1 only when `other` is."""
    atom = sole_atom(dim)
    return atom is not None and atom.name == "min" and other in atom.args and any(surely(x > 1) for x in atom.args)
