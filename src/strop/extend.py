"""The parts from which you write your own operator, template, graph pass or search strategy.

Start with docs/extending/README.md, which has a page and an example for each.
"""

from strop.api.extensions.knobs import Knobs
from strop.api.operators import CompiledOperator, Operator, operator
from strop.codegen.space import Space
from strop.frontends.custom.language import (
    Element,
    Tensor,
    cast,
    ceil,
    clamp,
    compute,
    cos,
    erf,
    exp,
    floor,
    fma,
    log,
    maximum,
    minimum,
    power,
    reduce,
    rint,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from strop.frontends.custom.language import absolute as abs
from strop.graph.graph import Constant, Graph, Input, Node, Value
from strop.graph.passes.base import Pass, graph_pass
from strop.graph.patterns import Match, matches
from strop.graph.pipeline import Pipeline
from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, constant, lane, with_lanes
from strop.ir.loops import Packing
from strop.ir.sizes import equals, greatest, is_open, least, maybe, surely
from strop.ops import (
    AveragePool,
    Concat,
    Conv,
    ConvTranspose,
    Elementwise,
    MatMul,
    MaxPool,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    Transpose,
)
from strop.ops.base import require
from strop.ops.custom import Custom
from strop.templates.operands import Operands, is_float32
from strop.templates.register_tile import Panels, RegisterTile, Sums, register_tiles
from strop.templates.template import Template, Workload, knob
from strop.tuning.strategies.strategy import Strategy

__all__ = [
    "AveragePool",
    "CompiledOperator",
    "Concat",
    "Constant",
    "Conv",
    "ConvTranspose",
    "Custom",
    "Element",
    "Elementwise",
    "Expr",
    "Graph",
    "Input",
    "KernelBuilder",
    "Knobs",
    "MatMul",
    "Match",
    "MaxPool",
    "Node",
    "Operands",
    "Operator",
    "Packing",
    "Panels",
    "Pass",
    "Pipeline",
    "Reduce",
    "RegisterTile",
    "Reshape",
    "Slice",
    "Softmax",
    "Space",
    "Strategy",
    "Sums",
    "Template",
    "Tensor",
    "Transpose",
    "Value",
    "Variant",
    "Workload",
    "abs",
    "cast",
    "ceil",
    "clamp",
    "compute",
    "constant",
    "cos",
    "equals",
    "erf",
    "exp",
    "floor",
    "fma",
    "graph_pass",
    "greatest",
    "is_float32",
    "is_open",
    "knob",
    "lane",
    "least",
    "log",
    "matches",
    "maximum",
    "maybe",
    "minimum",
    "operator",
    "power",
    "reduce",
    "register_tiles",
    "require",
    "rint",
    "sigmoid",
    "sin",
    "sqrt",
    "surely",
    "tanh",
    "where",
    "with_lanes",
]
