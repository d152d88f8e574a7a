"""From an `ExportedProgram` or an `ONNXProgram` to the model that the ONNX front end reads."""

import torch
from torch.export import ExportedProgram

from strop.errors import Listing, UnsupportedError
from strop.frontends.onnx.source import Loaded
from strop.frontends.torch.failures import exporting
from strop.frontends.torch.names import name_interface, name_nodes
from strop.frontends.torch.weights import serialized

OPSET = 23  # the first with `Attention` and `RMSNormalization`


def load_program(program: ExportedProgram, name: str = "model") -> Loaded:
    """Return the program as an ONNX model, whose weights share the memory of the program's tensors."""
    with exporting(name):
        # The exporter's optimiser takes longer than Strop's passes, copies weights, and loses the modules' names.
        translated = torch.onnx.export(program, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
    assert translated is not None and translated.exported_program is not None
    _require_no_state(translated.exported_program, name)
    name_interface(translated.model, program)
    name_nodes(translated.model)
    return serialized(translated.model, name)


def _require_no_state(functional: ExportedProgram, name: str) -> None:
    """The exporter drops what a call writes to buffers, so every call but the first would give a wrong result."""
    signature = functional.graph_signature
    changed = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    if changed:
        listed = Listing(map(repr, changed))
        raise UnsupportedError(
            f"{name} changes its own {listed} in each call, and a compiled model keeps nothing between calls. "
            "Call .eval() on the module if it is in training mode. Otherwise make that state an input and an output."
        ).quoting(listed)
