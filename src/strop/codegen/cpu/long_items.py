"""Let a run stop inside a work item that may take long, such as a whole recurrence. The pool stops between the others.

The function of such a stage takes two more arguments, `must_stop` and `pool`, and returns as soon as
`must_stop(pool)` is true.
"""

import math

from strop.codegen.cpu.expressions import ExpressionWriter
from strop.codegen.cpu.statements import StatementWriter
from strop.ir.expr import Var, limits
from strop.ir.loops import If, Loop, Stage, Statement
from strop.ir.matrices import MatrixSetUp
from strop.ir.sizes import LARGEST_SYMBOL, is_open

STOP_PARAMETERS = "ptr %must_stop, ptr %pool"

# Work is counted in statements that run, and is infinite if it grows with an open size.
_LONG_LOOP = 1 << 30  # a few tenths of a second
_LONG_TURN = 1 << 20  # is worth asking before each
_SHORT_TURN = 64  # would be slowed by asking at all
_TURNS_BETWEEN_QUESTIONS = 16  # otherwise. It is a power of two


def long_loops(stage: Stage) -> dict[Var, int]:
    """Return the variable of each loop that should ask whether to stop, with the number of turns between questions."""
    found: dict[Var, int] = {}

    def work_of(statements: list[Statement], is_whole_stage: bool) -> float:
        total = 0.0
        for statement in statements:
            if isinstance(statement, MatrixSetUp):
                break  # asking may run a user's signal handler, which may use the matrix unit too
            if isinstance(statement, Loop):
                turn = work_of(statement.body, is_whole_stage=False)
                work = _most_turns(statement) * max(turn, 1)
                # With open sizes, templates keep their items short, unless one item has to do everything.
                is_long = is_whole_stage if work == math.inf else work > _LONG_LOOP
                if statement.may_be_long or (is_long and turn > _SHORT_TURN):
                    found[statement.var] = 1 if _LONG_TURN < turn < math.inf else _TURNS_BETWEEN_QUESTIONS
                total += work
            else:
                total += work_of(statement.body, is_whole_stage) if isinstance(statement, If) else 1
        return total

    work_of(stage.body, is_whole_stage=stage.items == 1)
    return found


def _most_turns(loop: Loop) -> float:
    """A loop whose length only data tells counts as one turn."""
    _, most = limits(loop.stop - loop.start)
    if is_open(most):
        return math.inf
    return max(most, 1) if most < LARGEST_SYMBOL else 1


class StoppableWriter(StatementWriter):
    def __init__(self, expressions: ExpressionWriter, asking_loops: dict[Var, int]) -> None:
        super().__init__(expressions)
        self._asking_loops = asking_loops

    def begin_turn(self, var: Var, counter: str) -> None:
        if var not in self._asking_loops:
            return
        body = self.body
        ask = body.fresh("ask")
        period = self._asking_loops[var]
        phase = body.effect(f"and i64 {counter}, {period - 1}")
        body.do(f"br i1 {body.effect(f'icmp eq i64 {phase}, {period - 1}')}, label %{ask}, label %{ask}.go_on")
        body.label(ask)
        body.do(f"br i1 {body.effect('call i1 %must_stop(ptr %pool)')}, label %{ask}.stop, label %{ask}.go_on")
        body.label(f"{ask}.stop")
        body.do("ret void")
        body.label(f"{ask}.go_on")
