"""The interface of `onnx.backend`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from strop.api.compiling import compile
from strop.codegen.back_ends import back_end_of
from strop.compiler.driver import compile_model
from strop.compiler.options import Options
from strop.compiler.tolerance import Tolerance, ToleranceLike
from strop.errors import InputError, UnsupportedError
from strop.frontends.onnx import Binding, read_model
from strop.frontends.onnx.refusals import NEWEST_OPSET
from strop.graph.graph import Graph, Input, Value
from strop.graph.subgraphs import all_nodes
from strop.ir.loops import Array
from strop.ops.control import ReadSizes
from strop.ops.non_zero import CountTrue
from strop.runtime import Model


class Representation(base.BackendRep):
    """A model that `prepare` has returned. It is compiled on its first run."""

    def __init__(
        self,
        model: onnx.ModelProto,
        threads: int | None = None,
        target: str | None = None,
        tolerance: ToleranceLike = None,
    ) -> None:
        self._model = model
        self._target = target
        self._options = replace(Options.of(None, target, threads), tolerance=Tolerance.of(tolerance))
        stored = {tensor.name for tensor in model.graph.initializer}
        self._names = [info.name for info in model.graph.input if info.name not in stored]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """Return the model's outputs. `inputs` is a list in the model's order, a dict by name, or one array."""
        if not isinstance(inputs, Mapping):
            listed = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
            if len(listed) != len(self._names):
                raise InputError(f"{len(listed)} inputs were given. Give one for each of {self._names}.")
            inputs = dict(zip(self._names, listed))
        outputs = self._compiled.run(None, inputs)
        names = [output.name for output in self._model.graph.output]
        return tuple.__new__(base.namedtupledict("Outputs", names), outputs)

    @cached_property
    def _compiled(self) -> "Model | _FixedSizeModel":
        if back_end_of(self._options.target).handles_open_sizes:
            options = self._options
            return compile(self._model, target=self._target, threads=options.threads, tolerance=options.tolerance)
        return _FixedSizeModel(self._model, self._options)


class _FixedSizeModel:
    """For a GPU, which cannot read a size in mid-run: the inputs that decide sizes become constants.

    It compiles again when their values change, or any input's shape.
    """

    def __init__(self, model: onnx.ModelProto, options: Options) -> None:
        self._model = model
        self._options = options
        self._latest: tuple[Binding, Model] | None = None

    def run(self, output_names: None, inputs: Mapping[str, Any]) -> list[Array]:
        if not all(isinstance(value, np.ndarray | np.generic) for value in inputs.values()):
            raise UnsupportedError("A GPU takes only tensors as inputs. Give a NumPy array for each.")
        feeds = {name: np.asarray(value) for name, value in inputs.items()}
        return self._compiled(feeds).run(output_names, feeds)

    def _compiled(self, feeds: Mapping[str, Array]) -> Model:
        shapes = {name: array.shape for name, array in feeds.items()}
        if self._latest:
            binding, model = self._latest
            if binding.shapes == shapes and all(feeds[n].tobytes() == v.tobytes() for n, v in binding.values.items()):
                return model
        binding = Binding(shapes)
        while True:
            try:
                program, _ = compile_model(self._model, replace(self._options, binding=binding), None, strict=False)
            except UnsupportedError:
                deciding = _deciding_inputs(read_model(self._model, binding)) & feeds.keys() - binding.values.keys()
                if not deciding:
                    raise
                binding = Binding(shapes, values={name: feeds[name].copy() for name in (*binding.values, *deciding)})
            else:
                model = Model(program, self._options.threads)
                self._latest = binding, model
                return model


def _deciding_inputs(graph: Graph) -> set[str]:
    """Return the names of the inputs from which a run would compute the sizes that it reads.

    What a selection such as NonZero counts is left out: that is the operator's own work, and no argument.
    """
    needed: set[Value] = set()
    for node in reversed(list(all_nodes(graph))):
        if isinstance(node.op, ReadSizes) or (node in needed and not isinstance(node.op, CountTrue)):
            needed.update(node.inputs)
    return {value.name for value in needed if isinstance(value, Input)}


class Backend(base.Backend):
    """The functions of `strop.backend`, as the class that some tools ask for."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Return whether `device` is `"CPU"`. To use a GPU, give `prepare` a `target`."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Representation:
        """Return a model that is ready to run. `threads`, `target` and `tolerance` are as for `strop.compile`."""
        if not cls.supports_device(device):
            raise InputError(f"there is no device {device!r}. Give 'CPU'.")
        return Representation(model, kwargs.get("threads"), kwargs.get("target"), kwargs.get("tolerance"))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Array, ...]:
        """Run one node on these inputs. It takes `opset_version`, and the keyword arguments of `prepare`."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", min(onnx.defs.onnx_opset_version(), NEWEST_OPSET)))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)
