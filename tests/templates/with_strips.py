"""Build a graph whose joint kernels all have one schedule of strips."""

from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.compiler.link import link
from strop.runtime import Model
from strop.templates import Workload
from strop.templates.cpu.strips import Strips


def compiled_with(strips, graph, target, threads):
    plan = {}
    for kernel in graph.kernels:
        expected = tuple((kernel.symbol_values(course.values), 1.0) for course in graph.expected if kernel.symbols)
        workload = Workload(kernel.variant, target, expected=expected)
        plan[kernel.variant] = strips if Strips.applies(kernel.variant) else default_schedule(workload)
    program = link(graph, plan, {v: build(v, schedule, target) for v, schedule in plan.items()}, target, threads)
    return Model(program, threads)
