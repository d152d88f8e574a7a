"""One converter for each ONNX operator. Importing a module registers its converters."""

from importlib import import_module
from pkgutil import iter_modules

from strop.frontends.onnx.converters.registry import CONVERTERS

__all__ = ["CONVERTERS"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
