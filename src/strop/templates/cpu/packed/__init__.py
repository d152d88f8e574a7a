"""The product with packed weights. `ops/packed.py` describes how they lie in memory."""

from strop.templates.cpu.packed.template import PackedProduct

__all__ = ["PackedProduct"]
