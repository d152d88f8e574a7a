"""Small models with weights of a few bits, written node by node."""

import numpy as np
from frontends.support import make_model
from onnx import helper

from strop.compiler.options import Options
from strop.compiler.prepare import prepare

MICROSOFT = {"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "SkipSimplifiedLayerNormalization"}


def in_bytes(fields, bits):
    """Pack the last axis, low bits first."""
    groups = 8 // bits
    padded = np.pad(fields, [(0, 0)] * (fields.ndim - 1) + [(0, -fields.shape[-1] % groups)])
    return (padded.reshape(*fields.shape[:-1], -1, groups) << np.arange(0, 8, bits)).sum(-1).astype("uint8")


class PackedModel:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes = []
        self.constants = {}

    def name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        self.constants[name := f"c{len(self.constants)}"] = operand
        return name

    def node(self, op, *operands, outputs=1, **attributes):
        """Operands that are not names become constants."""
        names = [f"{op}{len(self.nodes)}_{number}" for number in range(outputs)]
        domain = "com.microsoft" if op in MICROSOFT else ""
        self.nodes.append(helper.make_node(op, map(self.name, operands), names, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def floats(self, *shape, dtype="float32"):
        return self.random.standard_normal(shape).astype(dtype)

    def weights(self, depth, columns, bits=4, block=32, zeros=None, scales="float32", dtype="float32"):
        """The operands of `MatMulNBits`. `zeros` is "packed" or "float", and `scales` a type that fits them."""
        blocks = -(-depth // block)
        fields = in_bytes(self.random.integers(2**bits, size=(columns, blocks, block)), bits)
        steps = (self.floats(columns, blocks) * 3 / 2**bits / depth**0.5).astype(scales).astype(dtype)
        if zeros == "packed":
            return fields, steps, in_bytes(self.random.integers(2**bits, size=steps.shape), bits)
        return fields, steps, zeros and self.random.uniform(0, 2**bits, steps.shape).astype(dtype)

    def product(self, x, depth, columns, bits=4, block=32, level=0, bias=False, groups=None, weights=None, **form):
        operands = weights or self.weights(depth, columns, bits, block, **form)
        added = self.floats(columns, dtype=form.get("dtype", "float32")) if bias else None
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        return self.node("MatMulNBits", x, *operands, groups, added, accuracy_level=level, **sizes)

    def finish(self, inputs, *outputs):
        model = make_model(self.nodes, inputs, self.constants, outputs, opset=21)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        model.ir_version = 10
        return model


def kernels_of(model, **options):
    return prepare(model, Options.of(**options)).graph.kernels


def kinds_of(model, **options):
    return [kernel.variant.task.op.kind for kernel in kernels_of(model, **options)]


def constant_bytes(model):
    return prepare(model, Options.of()).graph.constant_bytes
