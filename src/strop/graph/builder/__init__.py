"""Build a graph, one operator at a time. Every front end calls this, and it knows no file format.

    g = GraphBuilder()
    x = g.input("x", TensorType((1, 64), FLOAT32))
    with g.origin("dense", "Linear"):
        y = g.apply("relu", g.matmul(x, g.constant(weights)))
    g.output("y", y)
    graph = g.finish()

A size may be open: `g.open_axis("x", 0)` in the place of the 1 above. What the operators need of such sizes becomes the
graph's requirements. Let `build` run the code, so that sizes which must be equal get one formula. `read_sizes` turns
data into sizes, and `composites/control.py` and `loops.py` build branches and loops.

`GraphBuilder` is written in layers, each a subclass of the one before: `nodes`, `tensors`, `checks` and `scopes`.
`strop.graph.composites` has the operators that are made of several others, such as attention.
"""

from strop.graph.builder.nodes import ModelValue, computed_dtype
from strop.graph.builder.operands import BOOLS, FLOATS, INTEGERS, NUMBERS, normalize_axes, normalize_axis, require_dtype
from strop.graph.builder.scopes import GraphBuilder, build
from strop.graph.builder.tensors import AxisRange

__all__ = [
    "BOOLS",
    "FLOATS",
    "INTEGERS",
    "NUMBERS",
    "AxisRange",
    "GraphBuilder",
    "ModelValue",
    "build",
    "computed_dtype",
    "normalize_axes",
    "normalize_axis",
    "require_dtype",
]
