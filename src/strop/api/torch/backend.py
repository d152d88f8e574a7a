"""`torch.compile(model, backend="strop")`.

Dynamo hands over a graph of Python calls. AOTAutograd turns that into ATen operators with no side effects, and takes
care of inputs that are written to, of autocast and of tensor subclasses. Strop then gets as much of it as it can run.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from strop.api.torch.exporter import decomposing
from strop.api.torch.lowering import Lowering
from strop.api.torch.nodes import obstacle_of_tensor, operator_name, subgraph_of, value_of
from strop.api.torch.options import BackendOptions
from strop.api.torch.warning import Warner, reason_in
from strop.compiler.usual_sizes import Bounds
from strop.errors import Listing

_GRADIENTS = (
    "Strop leaves calls that need gradients to PyTorch. "
    "To run a model in Strop, call it under torch.no_grad() or torch.inference_mode()."
)
_WHOLE_GRAPH = "a whole graph"
_LARGEST_INFERENCE_BUFFER = 64 << 10  # bytes that are compiled in
# Dynamo's `L['self']._modules['fc']` is the user's `fc`.
_SOURCE_ROOT = re.compile(r"^(getattr\()*[LG]\[('(self|fn|kwargs)'\])?")
_SOURCE_CLUTTER = ("_modules", "_parameters", "_buffers")


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Return a function that computes one of Dynamo's graphs."""
    settings = BackendOptions.of(options, mode)
    warner = Warner.current()
    eager: Callable[..., Any] = graph.forward
    if _needs_gradients(graph):
        warner.say(_GRADIENTS)
        return eager
    compiler = _AtenCompiler(graph, example_inputs, settings, warner)
    try:
        with decomposing(keeps=_stays_as_it_is) as rules:
            trace = aot_autograd(
                inference_compiler=compiler.for_inference, fw_compiler=compiler.for_training, decompositions=rules
            )
            compiled: Callable[..., Any] = trace(graph, example_inputs)
    except RestartAnalysis:
        raise
    except Exception as error:
        warner.leave({_WHOLE_GRAPH: f"it cannot be traced ({reason_in(error)})"})
        return eager
    warner.leave(compiler.reasons)
    if compiler.remark:
        warner.say(compiler.remark)
    return compiled if compiler.has_parts else eager


def _needs_gradients(graph: GraphModule) -> bool:
    """Whether autograd records any operator, even of a result that only lands in an input."""
    inputs = {id(node.meta.get("example_value")) for node in graph.graph.find_nodes(op="placeholder")}
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    tensors = (value for value in values if isinstance(value, torch.Tensor) and id(value) not in inputs)
    return any(tensor.grad_fn is not None for tensor in tensors)


def _stays_as_it_is(operator: Any, arguments: Sequence[Any]) -> bool:
    """What PyTorch will run is not decomposed: it would be slower, and draw other random numbers."""
    is_foreign = any(obstacle_of_tensor(x) for x in arguments if isinstance(x, torch.Tensor))
    return is_foreign or torch.Tag.nondeterministic_seeded in operator.tags


class _AtenCompiler:
    """What AOTAutograd calls with the ATen graph."""

    def __init__(self, graph: GraphModule, inputs: Sequence[Any], options: BackendOptions, warner: Warner) -> None:
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._names = list(map(_name_of_input, placeholders))
        self._is_weight = list(map(_is_weight, placeholders, inputs))
        self._options = options
        self._warner = warner
        self.has_parts = False
        self.reasons: dict[str, str] = {}  # by the name of each operator that is left to PyTorch
        self.remark = ""

    def for_training(self, module: GraphModule, _: object) -> Any:
        """AOTAutograd has the last word on whether a graph needs gradients."""
        self.remark = _GRADIENTS
        return make_boxed_func(module.forward)

    def for_inference(self, module: GraphModule, _: object) -> Any:
        for node in module.graph.nodes:
            scopes = node.meta.get("nn_module_stack", {})
            node.meta["nn_module_stack"] = {key: (_in_users_words(path), kind) for key, (path, kind) in scopes.items()}
        lowering = Lowering(module, set(self._weights(module)))
        self.has_parts = bool(lowering.groups)
        self.reasons = {operator_name(node): reason for node, reason in lowering.obstacles.items() if reason}
        return make_boxed_func(lowering.joined(self._options, self._ranges(module), self._warner).forward)

    def _inputs(self, module: GraphModule) -> Iterator[tuple[Node, int]]:
        """Yield the placeholders that stand for inputs of Dynamo's graph, each with its position there."""
        for node in module.graph.find_nodes(op="placeholder"):
            if isinstance(node.meta.get("desc"), PlainAOTInput):
                yield node, node.meta["desc"].idx

    def _weights(self, module: GraphModule) -> Iterator[Node]:
        results = module.graph.output_node().meta.get("desc", ())
        written = [result.mutated_input for result in results if isinstance(result, InputMutationAOTOutput)]
        for node, position in self._inputs(module):
            is_fixed = self._is_weight[position] and all(isinstance(size, int) for size in value_of(node).shape)
            if is_fixed and node.meta["desc"] not in written:
                yield node
        yield from (node for node in module.graph.nodes if node.op == "get_attr" and not subgraph_of(node))

    def _ranges(self, module: GraphModule) -> dict[Any, Bounds]:
        """Return the option `dims` by PyTorch's symbols."""
        symbols = {
            f"{self._names[position]}.shape[{axis}]": size.node.expr
            for node, position in self._inputs(module)
            for axis, size in enumerate(getattr(value_of(node), "shape", ()))
            if isinstance(size, torch.SymInt) and size.node.expr.is_symbol
        }
        given = self._options.ranges
        if symbols and given and given.keys().isdisjoint(symbols):
            self.remark = f"Strop's option dims names none of a graph's open sizes, which are {Listing(symbols)}."
        return {symbols[place]: bounds for place, bounds in given.items() if place in symbols}


def _is_weight(placeholder: Node, value: object) -> bool:
    if isinstance(value, torch.nn.Parameter):
        return True
    is_buffer = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    if not is_buffer or not isinstance(value, torch.Tensor):
        return False
    # A buffer that was made in inference mode has no version, so only comparing all of it would show a write to a part.
    return not value.is_inference() or value.numel() * value.element_size() <= _LARGEST_INFERENCE_BUFFER


def _name_of_input(placeholder: Node) -> str:
    source = getattr(placeholder, "_dynamo_source", None)
    return _in_users_words(source.name) if source else str(placeholder.name)


def _in_users_words(source: str) -> str:
    words = re.findall(r"\w+", _SOURCE_ROOT.sub("", source))
    return ".".join(word for word in words if word not in _SOURCE_CLUTTER)
