"""One converter for each ONNX operator. Importing a module registers its converters."""

from strop.frontend.converters import constants, elementwise, indexing, layers, movement, reduction, resize, windows
from strop.frontend.converters.registry import CONVERTERS

__all__ = ["CONVERTERS", "constants", "elementwise", "indexing", "layers", "movement", "reduction", "resize", "windows"]
