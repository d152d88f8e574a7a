"""The loop IR as a person would sketch it: the loops, and a line for what happens between them.

    parallel for item in range(24):  # 6 x 4
      for rows in range(up to 11):
        for step in range(16):
          acc[6 x 2 vectors of 8] += input0 * weights  # in registers; unrolled 4 times
        output[12 vectors of 8] = f(acc, input2)  # add, max

Addresses and temporaries are left out, and so are the extra versions of a loop that edges and remainders need.
An open length is shown as a formula in the kernel's symbols, such as `(n0 + 7) // 8`, or as `...` if that is long.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from strop.ir.dtypes import BOOL, INDEX, POINTER
from strop.ir.evaluate import PRIMITIVES
from strop.ir.expr import Call, Const, Expr, Linear, as_dim, bounds
from strop.ir.loops import (
    Address,
    Assign,
    Barrier,
    Buffer,
    If,
    Let,
    Load,
    Loop,
    LoopKernel,
    Prefetch,
    Register,
    Stage,
    Statement,
    Store,
)
from strop.ir.matrices import MatrixDot, MatrixLoad, MatrixRegister, MatrixStore
from strop.ir.rewrite import children
from strop.ir.sizes import Dim, is_open, nominal
from strop.ir.substitution import has_open_sizes

_MOVES = frozenset({"resize", "lane", "shuffle", "select", "bitcast"})  # they compute nothing
_ARITHMETIC = frozenset({"add", "sub", "mul", "floordiv", "mod", "min", "max"})
_MOST_CASES = 1 << 20  # of the outer indices, for which a loop's length is worked out
_LONGEST_LOOP = 1 << 40  # a longer one has no known bound
_LONGEST_OPEN_LOOP = 1 << 20  # a higher bound says only that an open size may be large
_OPEN_TURNS = 1024  # that a loop over an open size is taken to make
_NAMES_SHOWN = 6
_LONGEST_FORMULA = 40  # characters


def sketch(kernel: LoopKernel) -> str:
    return "\n".join(text for stage in kernel.stages for text in _Sketcher().stage(stage).printed(""))


@dataclass
class _Line:
    """A line of the sketch, and those that are indented below it."""

    text: str
    notes: list[str] = field(default_factory=list)
    effects: frozenset[object] = frozenset()  # what it computes, whatever the sizes
    body: list[_Line] = field(default_factory=list)
    work: int = 0  # about how many values it computes
    is_condition: bool = False
    has_versions: bool = False  # whether smaller blocks that do the same work were left out

    def printed(self, indent: str) -> Iterator[str]:
        notes = list(self.notes)
        if self.has_versions:
            notes.append("and likewise for edges or other parts")
        yield indent + self.text + (f"  # {'; '.join(notes)}" if notes else "")
        for line in self.body:
            yield from line.printed(indent + "  ")


@dataclass(frozen=True)
class _Origin:
    """What a value is computed from, and by which operations."""

    sources: frozenset[str] = frozenset()
    operations: frozenset[str] = frozenset()
    registers: frozenset[Register] = frozenset()

    @classmethod
    def joined(cls, parts: Iterable[_Origin]) -> _Origin:
        parts = list(parts)
        return cls(
            frozenset(name for part in parts for name in part.sources),
            frozenset(name for part in parts for name in part.operations),
            frozenset(register for part in parts for register in part.registers),
        )


class _Sketcher:
    def __init__(self) -> None:
        self.definitions: dict[Expr, Expr] = {}  # of the variables, and of the registers that hold addresses
        self.origins: dict[Expr, _Origin] = {}
        self.matrices: dict[MatrixRegister, str] = {}  # what each was last loaded from

    def stage(self, stage: Stage) -> _Line:
        body = self.block(stage.body)
        if stage.thread is not None:
            body = [_Line(f"together for thread in range({stage.group_size}):", body=body)]
        # A stage starts by splitting its item's number into an index for each parallel axis.
        axes = [s.var.high + 1 for s in stage.body if isinstance(s, Let) and s.var.name == "i" and s.var.dtype == INDEX]
        notes = [" x ".join(map(_length, axes))] if len(axes) > 1 and prod(axes) == stage.items else []
        if stage.rounds != 1:
            notes.append(f"in each of {_length(stage.rounds)} rounds")
        return _Line(f"parallel for item in range({_length(stage.items)}):", notes, body=body)

    def block(self, statements: Sequence[Statement]) -> list[_Line]:
        lines: list[_Line] = []
        run: list[Statement] = []
        for statement in _without_guards(statements):
            if isinstance(statement, Let):
                self.define(statement.var, statement.value)
            elif isinstance(statement, Assign) and statement.register.dtype == POINTER:
                self.define(statement.register, statement.value)
            elif isinstance(statement, Loop | If | Barrier):
                lines += self.straight_line(run)
                lines += self.nested(statement)
                run = []
            else:
                run.append(statement)
        return _without_repeats(_without_edge_versions(lines + self.straight_line(run)))

    def define(self, name: Expr, value: Expr) -> None:
        self.definitions[name] = value
        self.origins[name] = self.origin(value)  # now, so that a long chain of temporaries needs no deep recursion

    def nested(self, statement: Loop | If | Barrier) -> list[_Line]:
        if isinstance(statement, Barrier):
            return [_Line("barrier()")]
        body = self.block(statement.body)
        if not body:
            return []
        effects = frozenset(effect for line in body for effect in line.effects)
        work = sum(line.work for line in body)
        if isinstance(statement, If):
            return [_Line("in some cases:", [], effects, body, work, is_condition=True)]
        extent, turns = self.extent(statement.stop - statement.start)
        return [_Line(f"for {statement.var.name} in range({extent}):", [], effects, body, work * turns)]

    def extent(self, length: Expr) -> tuple[str, int]:
        """Return how to show the length of a loop, and about how many turns it makes."""
        dim = as_dim(length)
        if dim is not None and is_open(dim):
            _, most = bounds(length)
            return (f"up to {most}", most) if most < _OPEN_TURNS else (_length(dim), nominal(dim))
        least, most = self.limits(length)
        if most > _LONGEST_OPEN_LOOP and self.is_open(length):
            return "...", _OPEN_TURNS
        if most > _LONGEST_LOOP:
            return "...", 1
        return str(most) if least == most else f"up to {most}", most

    def straight_line(self, statements: Sequence[Statement]) -> list[_Line]:
        """One line for each buffer or kind of register that the statements write."""
        groups: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for statement in statements:
            match statement:
                case Store(pointer):
                    groups["store", _names(self.origin(pointer.base).sources)].append(statement)
                case Prefetch(pointer):
                    groups["prefetch", _names(self.origin(pointer.base).sources)].append(statement)
                case MatrixLoad(matrix, pointer):
                    self.matrices[matrix] = _names(self.origin(pointer.base).sources)
                case MatrixDot():
                    groups["multiply", "matrices"].append(statement)
                case MatrixStore(_, pointer):
                    groups["spill", _names(self.origin(pointer.base).sources)].append(statement)
                case Assign(register, value) if register in self.origin(value).registers:
                    groups["update", register.name].append(statement)
                case Assign(register, value) if self.origin(value).sources:
                    groups["set", register.name].append(statement)
        lines = []
        for (kind, name), group in groups.items():
            if kind == "prefetch":
                lines.append(_Line(f"prefetch({name})"))
            elif kind == "multiply":
                lines.append(self.matrix_products(group))
            elif kind == "spill":
                lines.append(_Line(f"{name} = matrices", effects=frozenset({(name, "matrices")})))
            elif kind == "update":
                lines.append(self.update(name, group))
            else:
                lines.append(self.write(name, [statement.value for statement in group]))
        return lines

    def matrix_products(self, products: Sequence[MatrixDot]) -> _Line:
        first = products[0]
        rows, columns, _ = first.sums.shape
        formula = f"{self.matrices[first.left]} @ {self.matrices[first.right]}"
        text = f"matrices[{len(products)} of {rows} x {columns}] += {formula}"
        return _Line(text, ["in the matrix unit"], frozenset({formula}), work=len(products) * rows * columns)

    def write(self, name: str, values: Sequence[Expr]) -> _Line:
        origin = _Origin.joined(map(self.origin, values))
        sources = _names(origin.sources)
        formula = f"f({sources or 'indices'})" if origin.operations else sources or "a constant"
        notes = [_names(origin.operations)] if origin.operations else []
        effects = frozenset({(name, origin.sources, origin.operations)})
        return _Line(f"{name}[{_amount(values)}] = {formula}", notes, effects, work=sum(x.lanes for x in values))

    def update(self, name: str, assignments: Sequence[Assign]) -> _Line:
        """Registers that each take in more values, such as a register tile."""
        first_values: dict[Register, Expr] = {}
        for assignment in assignments:
            first_values.setdefault(assignment.register, assignment.value)
        origin = _Origin.joined(self.origin(assignment.value) for assignment in assignments)
        sources = origin.sources - {name}
        amount = _amount(list(first_values))
        notes = ["in registers"]
        factors = _factors(first_values)
        if factors:
            left, right = factors
            if min(len(left), len(right)) > 1 and len(left) * len(right) == len(first_values):
                amount = amount.replace(str(len(first_values)), f"{len(left)} x {len(right)}", 1)
            formula = f"+= {self.operand(left)} * {self.operand(right)}"
        elif origin.operations == {"add"}:
            formula = f"+= {_names(sources) or 'a constant'}"
        elif len(origin.operations) == 1:
            formula = f"= {_names(origin.operations)}({_names(origin.sources)})"
        else:
            formula = f"= f({_names(origin.sources)})"
            if origin.operations:
                notes.insert(0, _names(origin.operations))
        turns = len(assignments) // len(first_values)
        if turns > 1:
            notes.append(f"unrolled {turns} times")
        effects = frozenset({(name, sources, origin.operations)})
        return _Line(f"{name}[{amount}] {formula}", notes, effects, work=sum(x.value.lanes for x in assignments))

    def operand(self, values: Iterable[Expr]) -> str:
        origin = _Origin.joined(map(self.origin, values))
        if origin.operations or len(origin.sources) > 1:
            return f"f({_names(origin.sources)})"
        return _names(origin.sources) or "a constant"

    def origin(self, value: Expr) -> _Origin:
        if value in self.origins:
            return self.origins[value]
        if isinstance(value, Buffer):
            origin = _Origin(frozenset({value.name}))
        elif isinstance(value, Register):
            origin = _Origin(frozenset({value.name}), registers=frozenset({value}))
        elif isinstance(value, Load | Address):
            origin = self.origin(value.base)
        else:
            origin = _Origin.joined(map(self.origin, children(value)))
            if isinstance(value, Call) and value.name not in _MOVES and value.dtype not in (INDEX, POINTER, BOOL):
                origin = _Origin.joined([origin, _Origin(operations=frozenset({value.name}))])
        self.origins[value] = origin
        return origin

    def limits(self, length: Expr) -> tuple[int, int]:
        """The least and greatest length of a loop.

        Its start and its end often depend on the same outer index. Bounding each alone would be far too loose, so
        the length is computed for every value of such indices.
        """
        ranges = {index: bounds(index) for index in self.free_indices(length)}
        if prod(high - low + 1 for low, high in ranges.values()) > _MOST_CASES or self.is_open(length):
            return bounds(length)
        axes = np.meshgrid(*(np.arange(low, high + 1) for low, high in ranges.values()), sparse=True)
        lengths = np.asarray(self.computed(length, dict(zip(ranges, axes))))
        return int(lengths.min()), int(lengths.max())

    def is_open(self, index: Expr) -> bool:
        """Whether an index depends on an open size."""
        if index in self.definitions:
            return self.is_open(self.definitions[index])
        return has_open_sizes(index) or any(map(self.is_open, children(index)))

    def is_arithmetic(self, index: Expr) -> bool:
        if index in self.definitions:
            return self.is_arithmetic(self.definitions[index])
        return isinstance(index, Const | Linear) or (isinstance(index, Call) and index.name in _ARITHMETIC)

    def free_indices(self, index: Expr) -> Iterator[Expr]:
        """The parts of an index that are not computed from others: loops' variables, and values read from memory."""
        if not self.is_arithmetic(index):
            yield index
            return
        for part in [self.definitions[index]] if index in self.definitions else children(index):
            yield from self.free_indices(part)

    def computed(self, index: Expr, free: dict[Expr, Any]) -> Any:
        if index in free:
            return free[index]
        if isinstance(index, Const):
            return int(index.value)
        if isinstance(index, Linear):
            return index.offset + sum(factor * self.computed(term, free) for term, factor in index.terms)
        if isinstance(index, Call):
            return PRIMITIVES[index.name](*(self.computed(argument, free) for argument in index.args))
        return self.computed(self.definitions[index], free)


def _without_guards(statements: Sequence[Statement]) -> Iterator[Statement]:
    """A condition with no loop inside it is a bounds check, which a sketch leaves out."""
    for statement in statements:
        if isinstance(statement, If):
            inside = list(_without_guards(statement.body))
            if not any(isinstance(inner, Loop | If) for inner in inside):
                yield from inside
                continue
        yield statement


def _factors(values: dict[Register, Expr]) -> tuple[set[Expr], set[Expr]] | None:
    """If each register adds a product to itself: the distinct left factors, and the distinct right ones."""
    left = set()
    right = set()
    for register, value in values.items():
        if not isinstance(value, Call) or value.name not in ("dot", "fma") or value.args[2] is not register:
            return None
        left.add(value.args[0])
        right.add(value.args[1])
    return left, right


def _without_edge_versions(lines: list[_Line]) -> list[_Line]:
    """Of neighbours that do the same work on other parts of the data, keep the one that does the most."""
    kept = list(lines)
    for line in sorted((line for line in lines if line.body), key=lambda line: -line.work):
        position = next((number for number, other in enumerate(kept) if other is line), None)
        if position is not None and line.effects:
            before = _without_versions(line, kept[:position][::-1])[::-1]
            after = _without_versions(line, kept[position + 1 :])
            kept = [*before, line, *after]

    result = []
    for line in kept:
        # A condition says nothing if it only chooses between versions, or guards all of its block.
        if line.is_condition and (line.has_versions or len(kept) == 1):
            largest = max(line.body, key=lambda inner: inner.work)
            largest.has_versions |= line.has_versions
            result += line.body
        else:
            result.append(line)
    return result


def _without_versions(line: _Line, neighbours: list[_Line]) -> list[_Line]:
    """Drop the nearest runs of neighbours that have the same effects as `line`, and note on it that there were some."""
    dropped = 0
    effects: frozenset[object] = frozenset()
    for count, neighbour in enumerate(neighbours, 1):
        effects |= neighbour.effects
        if not effects <= line.effects:
            break
        if effects == line.effects:
            line.has_versions = True
            dropped = count
            effects = frozenset()
    return neighbours[dropped:]


def _without_repeats(lines: list[_Line]) -> list[_Line]:
    """Write a run of lines once if it follows itself, as it does when a template unrolls an outer loop."""
    result = []
    start = 0
    while start < len(lines):
        for size in range(1, (len(lines) - start) // 2 + 1):
            run = lines[start : start + size]
            times = 1
            while lines[start + times * size : start + (times + 1) * size] == run:
                times += 1
            if times > 1:
                effects = frozenset(effect for line in run for effect in line.effects)
                work = times * sum(line.work for line in run)
                result.append(_Line(f"{times} times:", ["unrolled"], effects, run, work))
                start += times * size
                break
        else:
            result.append(lines[start])
            start += 1
    return result


def _length(dim: Dim) -> str:
    return str(dim) if len(str(dim)) <= _LONGEST_FORMULA else "..."


def _amount(values: Sequence[Expr]) -> str:
    """Such as "12 vectors of 8", or "1 value"."""
    lanes = max(value.lanes for value in values)
    plural = "s" if len(values) > 1 else ""
    if lanes == 1:
        return f"{len(values)} value{plural}"
    width = f"up to {lanes}" if any(value.lanes < lanes for value in values) else lanes
    return f"{len(values)} vector{plural} of {width}"


def _names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered if len(ordered) <= _NAMES_SHOWN else [*ordered[:_NAMES_SHOWN], "..."])
