"""The course of a run: the sizes that it decides, the branches that it takes and the turns that its loops make.

Schedules are chosen for the courses that are expected. A run can tell its own, and before that they are guessed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strop.graph.flow import BranchStep, Flow, LoopStep, Segment, all_segments
from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.ir.formulas import symbols_in
from strop.ir.sizes import value_of


class Course(NamedTuple):
    values: SymbolValues  # of all the model's symbols. One inside a loop has that of a single turn
    visits: tuple[float, ...] = (1.0,)  # how often each segment runs
    weight: float = 1.0  # how often such a request comes. The mean over a model's expected courses is 1
    phase: str = ""  # of a decoder: "prompt" or "step". No request stands for one of another phase


def guessed_course(flow: Flow, sizes: OpenSizes, request: Sequence[int]) -> Course:
    """Return the course of a request, whose decided sizes are the usual ones unless it has its own.

    Where data picks a branch, the two count half each, unless the sizes suit only one.
    """
    values = sizes.completed(tuple(request))
    visits = [0.0] * len(all_segments(flow))

    def fits(segment: object) -> bool:
        assert isinstance(segment, Segment)
        return all(requirement.condition.holds(values) for requirement in segment.requirements)

    def follow(steps: Flow, count: float) -> None:
        for step in steps:
            if isinstance(step, Segment):
                if not fits(step):
                    return
                visits[step.number] = count
            elif isinstance(step, LoopStep):
                follow(step.body, count * values[step.turns])
            elif isinstance(step, BranchStep):
                bodies = [body for body in step.bodies if fits(body[0])]
                if max(symbols_in(step.condition)) < len(sizes.axes):
                    bodies = [step.bodies[0 if value_of(step.condition, values) else 1]]
                for body in bodies:
                    follow(body, count / len(bodies))

    follow(flow, 1.0)
    return Course(values, tuple(visits))
