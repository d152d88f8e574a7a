"""From an `ExportedProgram` or an `ONNXProgram` to the model that the ONNX front end reads.

These are the steps of `torch.onnx.export` without its optimiser, which takes longer than Strop's passes and copies
the weights. Its tables are built only once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from onnxscript import version_converter
from torch.export import ExportedProgram, _trace
from torch.fx.experimental import _config as shape_config
from torch.onnx._internal.exporter import _core, _fx_passes

from strop.errors import Listing, UnsupportedError
from strop.frontends.onnx.source import Loaded
from strop.frontends.torch.corrections import correct_views
from strop.frontends.torch.failures import exporting
from strop.frontends.torch.names import Interface, interface_of, name_axes, name_interface, name_nodes, users_path
from strop.frontends.torch.recurrent import whole_recurrent_layers
from strop.frontends.torch.sizes import equal_axes, limits_of
from strop.frontends.torch.translations import OPSET, decompositions, registry
from strop.frontends.torch.weights import serialized


def load_program(program: ExportedProgram, name: str = "model") -> Loaded:
    """Return the program as an ONNX model, whose weights share the memory of the program's tensors."""
    loaded = load_decomposed(decomposed(program, name), name, interface_of(program))
    return replace(loaded, limits=limits_of(program, [info.name for info in loaded.proto.graph.input]))


def decomposed(program: ExportedProgram, name: str) -> ExportedProgram:
    with _tracing_again(name):
        return program.run_decompositions(dict(decompositions()))


def load_decomposed(program: ExportedProgram, name: str = "model", interface: Interface | None = None) -> Loaded:
    """As `load_program`, for a program that has been through `decompositions`. Its graph is changed.

    The caller answers for the program's guards. Only axes that share a symbol are required to be equal.
    """
    _require_no_state(program, name)
    with _tracing_again(name):
        for part in program.graph_module.modules():
            correct_views(part.graph)
        # A cast may take a result's place, as after a sum of float16, and the exporter finds results by their names.
        with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
            _fx_passes.insert_type_promotion_nodes(program.graph_module)
        _fx_passes.remove_assertion_nodes(program.graph_module)
        model = _core._exported_program_to_onnx_program(program, registry=registry()).model
        version_converter.convert_version(model, OPSET)
    name_interface(model, interface or interface_of(program))
    name_axes(model)
    name_nodes(model)
    return replace(serialized(model, name), limits=equal_axes(program, [value.name for value in model.graph.inputs]))


def load_onnx_program(program: torch.onnx.ONNXProgram, name: str = "model") -> Loaded:
    """It is an ONNX model already, so it keeps the names of its inputs, outputs and sizes, and has no guards."""
    if program.exported_program is not None:
        _require_no_state(program.exported_program, name)
    model = program.model.clone()
    name_nodes(model)
    return serialized(model, name)


@contextmanager
def _tracing_again(name: str) -> Iterator[None]:
    """Keep PyTorch from assuming more: that no size is 0 or 1, or that a batch suits one library for convolutions."""
    with (
        exporting(name),
        shape_config.patch(backed_size_oblivious=True),
        _trace._ignore_backend_decomps(),
        whole_recurrent_layers(),
    ):
        yield


def _require_no_state(program: ExportedProgram, name: str) -> None:
    """The exporter drops what a call writes to buffers, so every call but the first would give a wrong result."""
    signature = program.graph_signature
    changed = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    if changed:
        listed = Listing(repr(users_path(path)) for path in changed)
        raise UnsupportedError(
            f"{name} changes its own {listed} in each call, and a compiled model keeps nothing between calls. "
            "Call .eval() on the module if it is in training mode. Otherwise make that state an input and an output."
        ).quoting(listed)
