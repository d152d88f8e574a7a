"""Give a program's named memory its place in one kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr
from strop.ir.loops import Load, Pointer
from strop.ir.rewrite import rewrite
from strop.templates.auto.flatten import Program
from strop.templates.auto.nest import Nest, Recurrence, extent
from strop.templates.operands import Operands


def placed_nests(k: KernelBuilder, io: Operands, program: Program) -> Iterator[tuple[Nest, Nest]]:
    """Each nest, inside the loops of its recurrences, and the same with addresses in the place of names."""
    memory = dict(zip(program.operands, (view.start for view in (*io.inputs, io.output))))
    memory |= {name: k.scratch(name.name, x.size, "shared", x.dtype) for name, x in program.scratch.items()}
    return _placed(k, program.steps, {name: x for name, x in memory.items() if name not in program.constants}, {})


def _placed(
    k: KernelBuilder, steps: Sequence[Nest | Recurrence], memory: Mapping[Expr, Pointer], times: Mapping[Expr, Expr]
) -> Iterator[tuple[Nest, Nest]]:
    def place(node: Expr) -> Expr | None:
        if isinstance(node, Load):
            return (memory[node.base] + node.offset).load() if node.base in memory else None
        return times.get(node) if times else None

    for step in steps:
        if isinstance(step, Recurrence):
            for time in k.sequence(extent(step.time)):
                yield from _placed(k, step.steps, memory, {**times, step.time: time})
        else:
            nest = step.mapped(lambda expr: rewrite(expr, place))
            yield step, replace(nest, destination=memory[nest.destination.base] + nest.destination.offset)
