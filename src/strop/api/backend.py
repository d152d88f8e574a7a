"""The interface of `onnx.backend`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from strop.compiler.driver import compile_model
from strop.compiler.prepare import Options
from strop.errors import InputError, UnsupportedError
from strop.frontends.onnx import Binding
from strop.frontends.onnx.refusals import NEWEST_OPSET, DataDependentError
from strop.ir.loops import Array
from strop.runtime import Model


class Representation(base.BackendRep):
    """Compiles on the first run, and again if the inputs' shapes change, or the values of those that decide shapes."""

    def __init__(self, model: onnx.ModelProto, threads: int | None = None, target: str | None = None) -> None:
        self._model = model
        self._options = Options.of(None, target, threads)
        stored = {tensor.name for tensor in model.graph.initializer}
        self._names = [info.name for info in model.graph.input if info.name not in stored]
        self._latest: tuple[Binding, Model] | None = None

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """`inputs` is a list in the order of the model's inputs, a dict by name, or one array."""
        if not isinstance(inputs, Mapping):
            listed = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
            if len(listed) != len(self._names):
                raise InputError(f"{len(listed)} inputs were given. Give one for each of {self._names}.")
            inputs = dict(zip(self._names, listed))
        if not all(isinstance(value, np.ndarray | np.generic) for value in inputs.values()):
            raise UnsupportedError("Strop takes only tensors as inputs. Give a NumPy array for each.")
        outputs = self._compiled({name: np.asarray(value) for name, value in inputs.items()}).run(None, inputs)
        names = [output.name for output in self._model.graph.output]
        return tuple.__new__(base.namedtupledict("Outputs", names), outputs)

    def _compiled(self, feeds: Mapping[str, Array]) -> Model:
        shapes = {name: array.shape for name, array in feeds.items()}
        values: dict[str, Array] = {}  # of the inputs that turn out to decide shapes
        latest = self._latest
        if latest:
            binding, model = latest
            if binding.shapes == shapes and all(feeds[n].tobytes() == v.tobytes() for n, v in binding.values.items()):
                return model
        while True:
            binding = Binding(shapes, values=values)
            try:
                program, _ = compile_model(self._model, replace(self._options, binding=binding), None, strict=False)
            except DataDependentError as error:
                if error.decider is None or error.decider not in feeds:
                    raise
                values[error.decider] = feeds[error.decider].copy()
            else:
                model = Model(program, self._options.threads)
                self._latest = binding, model
                return model


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Representation:
        if not cls.supports_device(device):
            raise InputError(f"there is no device {device!r}. Give 'CPU'.")
        return Representation(model, kwargs.get("threads"), kwargs.get("target"))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Array, ...]:
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", min(onnx.defs.onnx_opset_version(), NEWEST_OPSET)))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)
