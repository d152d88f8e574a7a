"""The product with weights that stay packed in 2, 4 or 8 bits. `ops/packed.py` describes how they lie in memory."""

from strop.templates.cpu.packed.template import PackedProduct

__all__ = ["PackedProduct"]
