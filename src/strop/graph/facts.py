"""The requirements on a model's open sizes, and what follows from them.

Each run checks the requirements first, so the graph may take them as facts:

    n2 == n0                 n2 is written as n0
    n1 <= 512                min(n1, 512) is n1
    n1 - 3 >= 0              n1 is never 1, so it does not broadcast
    n2 broadcasts to n0      broadcast(n0, n2) is n0
"""

from bisect import bisect_left
from math import gcd
from typing import NamedTuple, cast

from msgspec.structs import replace

from strop.errors import ShapeError
from strop.graph.open_sizes import Requirement
from strop.ir.formulas import atoms_in, broadcast, replace_atoms, symbols_in
from strop.ir.sizes import (
    LARGEST_SYMBOL,
    Atom,
    Condition,
    Dim,
    broadcasts_to,
    compare,
    equals,
    exact_quotient,
    from_atom,
    is_open,
    least,
    linear_atoms,
    maybe,
    range_of,
    sole_atom,
    surely,
    symbol,
    symbol_atom,
    terms_of,
)
from strop.ir.tensor import Shape

_MOST_TRIES = 64  # sizes that are tried, from the least up, to find the first that meets the requirements
_MOST_CHOICES = 4  # minima and maxima in a requirement that is taken apart. Each doubles the parts


class SizeFacts:
    """Collects requirements, and answers questions about dims in their light. It outlives one reading of a model."""

    def __init__(self) -> None:
        self.first_decided = LARGEST_SYMBOL  # symbols from this number on get their values one by one, in mid-run
        self.turns: set[int] = set()  # the symbols that count the turns of the loops around the graph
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

    def before(self, count: int) -> "SizeFacts":
        """Return a copy that knows only of the first `count` symbols."""

        def is_kept(*dims: Dim) -> bool:
            return all(number < count for number in symbols_in(*dims))

        facts = SizeFacts()
        facts.first_decided = self.first_decided
        facts.turns = {number for number in self.turns if number < count}
        facts._equalities = [x for x in self._equalities if is_kept(x.condition.left, x.condition.right)]
        facts._replacements = {old: new for old, new in self._replacements.items() if is_kept(from_atom(old), new)}
        facts._others = [x for x in self._others if is_kept(x.condition.left, x.condition.right)]
        for requirement in facts._others:
            facts._learn(requirement.condition)
        return facts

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
            replaced = dim if atoms.isdisjoint(self._replacements) else replace_atoms(dim, self._replacements)
            simpler = {atom: new for atom in set(atoms_in(replaced)) if (new := self._without(atom)) is not None}
            self._simplest[dim] = self._simplified(replace_atoms(replaced, simpler)) if simpler else replaced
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
                if any((member, other) in self._broadcasts or _is_limited(member, other) for other in others):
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
            limited[symbol_atom(number)] = lowest + above
        if limited:
            limited_low, limited_high = range_of(replace_atoms(dim, limited))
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
        if isinstance(condition, Condition) and not self._solved(condition):
            for consequence in self._consequences(condition):
                if isinstance(consequence, Condition):
                    self.add(replace(requirement, condition=consequence))
                elif not consequence:
                    raise UnmetError(requirement, self.requirements)
            condition = self._decided(condition)  # they may say it all
        if isinstance(condition, Condition):
            self._keep(replace(requirement, condition=condition))
        elif not condition:
            raise UnmetError(requirement, self.requirements)

    def _consequences(self, condition: Condition) -> list[bool]:
        """Return simpler conditions that must hold if this one does."""
        if _plain_limit(condition):
            return []
        numbers = symbols_in(condition.left, condition.right)
        if len(numbers) == 1:
            return self._limits_for(numbers.pop(), condition)
        if condition.relation == "<=":
            gap = condition.right - condition.left
            # x <= min(a, b) needs both x <= a and x <= b
            binding = [x for x in linear_atoms(gap) if x.name == ("min" if terms_of(gap)[x,] > 0 else "max")]
            if len(binding) > _MOST_CHOICES:
                return []
            for atom in binding:
                if not _mentions(atom, gap - terms_of(gap)[atom,] * from_atom(atom)):
                    return [_with_replacement(condition, atom, side) for side in atom.args]
        return []

    def _limits_for(self, number: int, condition: Condition) -> list[bool]:
        """Return the limits that a condition puts on its one symbol: `(n + 15) // 48 == 1` needs n from 33 to 80."""
        size = symbol(number)
        lowest, highest = self._limits.get(number, (0, LARGEST_SYMBOL))

        def fails(values: Dim) -> bool:
            return not maybe(_with_replacement(condition, symbol_atom(number), values))

        if fails(size + highest):
            highest = bisect_left(range(highest), True, lowest, key=lambda first: fails(size + first)) - 1
        if fails(lowest):
            lowest = bisect_left(range(highest + 1), True, lowest, key=lambda last: not fails(least(size, last)))
        conditions = [condition, *(x.condition for x in self._others if x.symbols == {number})]
        tried = range(lowest, min(lowest + _MOST_TRIES, highest + 1))
        fitting = (value for value in tried if all(each.holds([value] * (number + 1)) for each in conditions))
        lowest = next(fitting, highest + 1 if tried.stop > highest else lowest)
        return [size >= lowest, size <= highest]

    def _keep(self, requirement: Requirement) -> None:
        condition = requirement.condition
        replacement = self._solved(condition)
        if replacement:
            self._replace(*replacement, requirement.origin)
            return
        if any(condition == other.condition for other in self._others):
            return
        limit = _plain_limit(condition)
        if limit:
            self._others = [x for x in self._others if not _are_limits_on_one_side(x.condition, condition)]
        self._others.append(requirement)
        self._learn(condition)
        self._simplest.clear()
        if limit:
            lowest, highest = self._limits[limit.symbol]
            if lowest == highest:
                self._replace(symbol_atom(limit.symbol), lowest, requirement.origin)

    def _solved(self, condition: Condition) -> tuple[Atom, Dim] | None:
        """Return a symbol or a broadcast size that an equality defines, with its formula in the others."""
        if condition.relation != "==":
            return None
        gap = condition.left - condition.right
        atoms = linear_atoms(gap)
        broadcasts = [atom for atom in atoms if atom.name == "broadcast"]
        symbols = sorted((atom for atom in atoms if atom.name == "symbol"), key=lambda atom: -atom.args[0])
        for atom in (*broadcasts, *symbols):  # the last symbol goes, so that the first input keeps its own
            factor = terms_of(gap)[atom,]
            formula = exact_quotient(factor * from_atom(atom) - gap, factor)
            if formula is None or _mentions(atom, formula) or not surely(formula >= 0):
                continue
            # A size cannot be written in symbols that get their values after it is needed.
            latest = max(symbols_in(formula), default=0)
            if latest < self.first_decided or latest <= max(symbols_in(from_atom(atom))):
                return atom, formula
        return None

    def _replace(self, atom: Atom, formula: Dim, origin: str) -> None:
        """Write `atom` as `formula` from now on, also in the requirements so far."""
        self._equalities.append(Requirement(Condition(from_atom(atom), "==", formula), origin))
        new = {atom: formula}
        for old_atom, old_formula in self._replacements.items():
            if not _mentions(atom, from_atom(old_atom), old_formula):
                new[old_atom] = old_formula
                continue
            new_atom = sole_atom(replace_atoms(from_atom(old_atom), {atom: formula}))
            new_formula = replace_atoms(old_formula, {atom: formula})
            if new_atom and new_atom.name == old_atom.name and not _mentions(new_atom, new_formula):
                new[new_atom] = new_formula
        self._replacements = new

        changed = [x for x in self._others if _mentions(atom, x.condition.left, x.condition.right)]
        self._others = [x for x in self._others if x not in changed]
        self._forget_others()
        for requirement in self._others:
            self._learn(requirement.condition)
        for requirement in changed:
            self.add(requirement)

    def _learn(self, condition: Condition) -> None:
        limit = _plain_limit(condition)
        if limit:
            lowest, highest = self._limits.get(limit.symbol, (0, LARGEST_SYMBOL))
            self._limits[limit.symbol] = (max(lowest, limit.lowest), min(highest, limit.highest))
            return
        if condition.relation == "broadcasts to":
            self._broadcasts.add((condition.left, condition.right))
            return
        gap = condition.right - condition.left
        for never_negative in (gap,) if condition.relation == "<=" else (gap, -gap):
            core, factor, offset = _split(never_negative)
            self._lower_limits[core] = -(offset // factor)
        if condition.relation == "==":
            self._zeros.append(gap)


class UnmetError(ShapeError):
    """No sizes meet a requirement together with those before it."""

    def __init__(self, requirement: Requirement, earlier: tuple[Requirement, ...]) -> None:
        related = [entry for entry in earlier if entry.symbols & requirement.symbols]
        needs = "; ".join(f"{entry.origin} needs {entry.condition}" for entry in (requirement, *related[-3:]))
        super().__init__(f"no sizes of the inputs fit the model: {needs}. Check the model's shapes")


def _with_replacement(condition: Condition, atom: Atom, formula: Dim) -> bool:
    left = replace_atoms(condition.left, {atom: formula})
    right = replace_atoms(condition.right, {atom: formula})
    return compare(left, condition.relation, right)


def _mentions(atom: Atom, *dims: Dim) -> bool:
    return any(atom.text in str(dim) and atom in atoms_in(dim) for dim in dims)  # the text rules most out quickly


class _Limit(NamedTuple):
    symbol: int
    lowest: int
    highest: int


def _are_limits_on_one_side(first: Condition, second: Condition) -> bool:
    """Whether both are lower limits of one symbol, or both upper limits."""
    if not _plain_limit(first):
        return False
    return first.left == second.left if is_open(second.left) else first.right == second.right


def _plain_limit(condition: Condition) -> _Limit | None:
    """If a condition is like `3 <= n0` or `n0 <= 512`, return the range that it allows."""
    if condition.relation != "<=":
        return None
    left = condition.left
    right = condition.right
    atom = sole_atom(right if is_open(right) else left)
    if atom is None or atom.name != "symbol" or (is_open(left) and is_open(right)):
        return None
    return _Limit(atom.args[0], 0, right) if is_open(left) else _Limit(atom.args[0], left, LARGEST_SYMBOL)


def _split(dim: Dim) -> tuple[Dim, int, int]:
    """Return an open dim as `core * factor + offset`: `4*n0 - 2*n1 + 3` gives `(2*n0 - n1, 2, 3)`."""
    terms = terms_of(dim)
    offset = terms.get((), 0)
    factor = gcd(*(coefficient for monomial, coefficient in terms.items() if monomial))
    return (dim - offset) // factor, factor, offset


def _is_limited(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is `other` cut to some number above 1, so that it is 1 only when `other` is."""
    atom = sole_atom(dim)
    if atom is None or atom.name != "min" or other not in atom.args:
        return False
    return all(surely(limit > 1) for limit in atom.args if limit != other)
