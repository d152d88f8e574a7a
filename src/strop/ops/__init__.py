"""Each operator once: its attributes, its shape rule and its definition."""

from strop.ops.base import Op
from strop.ops.conv import Conv, ConvTranspose
from strop.ops.elementwise import Elementwise
from strop.ops.matmul import MatMul
from strop.ops.movement import Concat, Expand, Reshape, Slice, Transpose
from strop.ops.pool import AveragePool, MaxPool, Pool
from strop.ops.reduction import Reduce, Softmax

__all__ = [
    "AveragePool",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Elementwise",
    "Expand",
    "MatMul",
    "MaxPool",
    "Op",
    "Pool",
    "Reduce",
    "Reshape",
    "Slice",
    "Softmax",
    "Transpose",
]
