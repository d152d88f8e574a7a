"""The order in which a model's kernels run, where data decides a size, a branch or the length of a loop.

A *segment* is a run of kernels whose sizes are all known when it starts. A model in which data decides nothing is one
segment. Between two segments, the host function takes one other step:

    Segment 0       y = relu(x); count = count_non_zero(y)
    ReadStep        n1 = count
    Segment 1       indices[n1] = ...
    BranchStep      if n1: Segment 2, else: Segment 3
    Segment 4       the rest

The steps name a tensor by its number in a table of *held* tensors, which are dense and row-major. What a branch or a
loop gives is not copied: a *variable* takes its address, and later kernels read it from there.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from strop.graph.open_sizes import Requirement
from strop.ir.dtypes import DType
from strop.ir.sizes import Dim


class MergedSize(Struct, frozen=True):
    """A symbol that takes one of two sizes, by the branch that ran."""

    symbol: int
    by_branch: tuple[Dim, Dim]


class CarriedSize(Struct, frozen=True):
    """A size that changes from turn to turn."""

    symbol: int  # inside the loop
    first: Dim
    next: Dim  # as a turn leaves it
    last: int  # the symbol that has it after the loop


class MergedTensor(Struct, frozen=True):
    variable: int
    by_branch: tuple[int, int]  # held tensors


class CarriedTensor(Struct, frozen=True):
    variable: int  # inside the loop, and after it
    first: int  # held tensors
    next: int


class StackPart(Struct, frozen=True):
    tensor: int  # held
    nbytes: Dim


class StackedTensor(Struct, frozen=True):
    """A tensor that a loop only adds to: a stack of its results, or a carried value that grows at its end."""

    variable: int  # inside the loop, and after it
    parts: tuple[StackPart, ...]  # that each turn adds
    first: StackPart | None = None  # what a carried value is before the first turn


class Segment(Struct, frozen=True):
    """Check some requirements, allocate, and run the kernels that have this number. It counts up in writing order."""

    number: int
    requirements: tuple[Requirement, ...] = ()


class ReadStep(Struct, frozen=True):
    symbols: tuple[int, ...]
    tensor: int
    dtype: DType


class DrawStep(Struct, frozen=True):
    """The fields are those of `ops.control.Draw`."""

    symbols: tuple[int, ...]
    seed: int | None


class BranchStep(Struct, frozen=True):
    condition: Dim
    bodies: tuple["Flow", "Flow"]
    sizes: tuple[MergedSize, ...]
    tensors: tuple[MergedTensor, ...]


class LoopStep(Struct, frozen=True):
    """The first fields are those of `subgraphs.Repeat`."""

    limit: Dim
    goes_on: Dim
    turn: int
    turns: int
    sizes: tuple[CarriedSize, ...]
    body: "Flow"
    carried: tuple[CarriedTensor, ...]
    stacked: tuple[StackedTensor, ...]
    checks: range  # the numbers of those in the body. The loop ends as soon as one fails


Step: TypeAlias = Segment | ReadStep | DrawStep | BranchStep | LoopStep
Flow: TypeAlias = tuple[Step, ...]  # it starts and ends with a segment

STRAIGHT: Flow = (Segment(0),)


def bodies_of(step: Step) -> tuple[Flow, ...]:
    if isinstance(step, BranchStep):
        return step.bodies
    return (step.body,) if isinstance(step, LoopStep) else ()


def all_steps(flow: Flow) -> Iterator[Step]:
    """Yield each step, followed by those inside it."""
    for step in flow:
        yield step
        for body in bodies_of(step):
            yield from all_steps(body)


def all_segments(flow: Flow) -> list[Segment]:
    """Return the segments in the order of their numbers."""
    return [step for step in all_steps(flow) if isinstance(step, Segment)]


def with_requirements(flow: Flow, added: Mapping[int, Sequence[Requirement]]) -> Flow:
    """Return a flow in which some segments, given by their numbers, check more."""

    def changed(step: Step) -> Step:
        if isinstance(step, Segment):
            return Segment(step.number, (*step.requirements, *added.get(step.number, ())))
        bodies = tuple(with_requirements(body, added) for body in bodies_of(step))
        if isinstance(step, BranchStep):
            return replace(step, bodies=bodies)
        return replace(step, body=bodies[0]) if isinstance(step, LoopStep) else step

    return tuple(map(changed, flow))
