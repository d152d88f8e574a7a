"""Each operator once: its attributes, its shape rule and its definition."""

from importlib import import_module
from pkgutil import iter_modules

from strop.ops.base import Op
from strop.ops.conv import Conv, ConvTranspose
from strop.ops.elementwise import Elementwise
from strop.ops.indexing import Gather, Pad
from strop.ops.matmul import MatMul
from strop.ops.movement import Concat, Expand, Reshape, Slice, Transpose
from strop.ops.normalize import Normalize
from strop.ops.pool import AveragePool, MaxPool, Pool
from strop.ops.reduction import Reduce, Softmax
from strop.ops.resize import Interpolate

__all__ = [
    "AveragePool",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Elementwise",
    "Expand",
    "Gather",
    "Interpolate",
    "MatMul",
    "MaxPool",
    "Normalize",
    "Op",
    "Pad",
    "Pool",
    "Reduce",
    "Reshape",
    "Slice",
    "Softmax",
    "Transpose",
]

for _module in iter_modules(__path__):  # so that every kind can be read from stored records
    import_module(f"{__name__}.{_module.name}")
