"""The exporter's tables: which of PyTorch's operators it translates, and how it takes the others apart.

They are PyTorch's own, with a few additions and corrections.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from onnxscript import opset23 as op
from torch.onnx._internal.exporter import _decomp, _registration

from strop.frontends.torch.attention import attention
from strop.frontends.torch.corrections import corrections
from strop.frontends.torch.recurrent import plain_rnn_translations

OPSET = 23  # the first with `Attention` and `RMSNormalization`

aten = torch.ops.aten

# PyTorch's own decompositions of these are right, and their translations are not.
_TAKEN_APART = (
    aten._native_batch_norm_legit_functional.default,  # in its running statistics
    aten.cross_entropy_loss.default,  # with label smoothing
    aten.logaddexp.default,  # which overflows
    aten.logaddexp2.default,
)
# These have no decomposition, so they are refused.
_MISTRANSLATED = (aten.logcumsumexp.default,)  # it gives -inf before an element that is far larger


@cache
def registry() -> _registration.ONNXRegistry:
    define_quantized_operators()
    translations = _registration.ONNXRegistry.from_torchlib(opset_version=OPSET)
    for operator in (*_TAKEN_APART, *_MISTRANSLATED):
        translations.functions.pop(operator.name(), None)
    added: dict[Any, Callable[..., Any]] = {
        aten.scaled_dot_product_attention.default: attention,
        torch._sym_sqrt: lambda x: op.Sqrt(x),
        **plain_rnn_translations(),
    }
    for operator, correction in corrections().items():
        originals = [entry for entry in translations.get_decomps(operator) if not entry.is_complex]
        if originals:
            added[operator] = partial(correction, originals[0].onnx_function)
    for operator, translation in added.items():
        translations.register_op(operator, translation)
    return translations


def define_quantized_operators() -> None:
    """PyTorch defines the operators of quantised programs only when this module is imported."""
    import_module("torch.ao.quantization.fx._decomposed")


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the rules that take apart each operator that has no translation. Do not change the result."""
    translated = set(_decomp.get_onnx_implemented_overloads(registry()))
    return dict(_decomp.create_onnx_friendly_decomposition_table(translated))
