"""Operators that are defined by other operators: the model's own functions, and those of the ONNX standard."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper
from onnx.defs import OpSchema

from strop.errors import OpenSizeError, unsupported
from strop.frontends.onnx.converters import CONVERTERS
from strop.frontends.onnx.converters.registry import Converter
from strop.frontends.onnx.order import node_name, subgraphs
from strop.frontends.onnx.refusals import NEWEST_OPSET, check_nesting, invalid
from strop.graph.limits import check_nodes
from strop.ir.sizes import is_open, nominal
from strop.ir.substitution import has_open_sizes, with_sizes
from strop.ir.tensor import TensorType

Opsets: TypeAlias = Mapping[str, int]  # by domain; the standard one is ""


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def operator_of(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else str(node.op_type)


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports if entry.version > 0}


@lru_cache(maxsize=1024)
def _schema(op_type: str, domain: str, version: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def schema_of(node: NodeProto, opsets: Opsets) -> OpSchema | None:
    return _schema(node.op_type, domain_of(node.domain), opsets.get(domain_of(node.domain), 1))


def is_function(schema: OpSchema | None) -> bool:
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


class Functions:
    def __init__(self, model: onnx.ModelProto, custom: Mapping[str, Converter]) -> None:
        """The user's `custom` converters win over built-in ones, and over the model's functions."""
        self.custom = custom
        self.converters = {**CONVERTERS, **custom}
        self._own = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}

    def own(self, node: NodeProto) -> FunctionProto | None:
        if operator_of(node) in self.custom:
            return None
        return self._own.get((domain_of(node.domain), node.op_type, node.overload))

    def unknown(self, node: NodeProto, opsets: Opsets, in_subgraphs: bool = False) -> list[tuple[str, str]]:
        """Return the operators that Strop lacks for a node, each with the name of its node or of the function's call.

        Sub-graphs are usually left until they are converted, since a branch may never be taken.
        """
        seen = set()
        missing = []
        pending = deque([(node, opsets, "")])
        while pending:
            node, opsets, call = pending.popleft()
            if in_subgraphs:
                pending += [(inner, opsets, call) for graph in subgraphs(node) for inner in graph.node]
            if function := self.own(node):
                if id(function) not in seen:
                    seen.add(id(function))
                    own_opsets = {**opsets, **read_opsets(function.opset_import)}
                    pending += [(inner, own_opsets, call or node_name(node)) for inner in function.node]
            elif operator_of(node) not in self.converters and not is_function(schema_of(node, opsets)):
                missing.append((operator_of(node), call or node_name(node)))
        return list(dict.fromkeys(missing))

    def check_size(self, nodes: Iterable[NodeProto]) -> None:
        sizes: dict[int, int] = {}

        def size(nodes: Iterable[NodeProto], depth: int) -> int:
            check_nesting(depth)
            total = 0
            for node in nodes:
                function = self.own(node)
                if function and id(function) not in sizes:
                    sizes[id(function)] = size(function.node, depth + 1)
                total += sizes[id(function)] if function else 0
                total += 1 + sum(size(graph.node, depth + 1) for graph in subgraphs(node))
                check_nodes(total)
            return total

        size(nodes, 0)

    def body(self, node: NodeProto, opsets: Opsets, inputs: Sequence[TensorType | None]) -> FunctionProto:
        """Return what a node stands for, with its attributes filled in."""
        function = FunctionProto()
        given = {attribute.name: attribute for attribute in node.attribute}
        if own := self.own(node):
            version = read_opsets(own.opset_import).get("", 0)
            if version > NEWEST_OPSET:
                raise unsupported(f"a function of opset {version}", f"Export it at the model's opset, {opsets['']}")
            function.CopyFrom(own)
            defaults = {attribute.name: attribute for attribute in own.attribute_proto}
            declared = {*own.attribute, *defaults}
        else:
            schema = schema_of(node, opsets)
            if schema is None or not is_function(schema):
                raise unsupported(f"the operator {operator_of(node)}")
            function.ParseFromString(_standard_body(schema, node, opsets.get(schema.domain, 1), inputs))
            defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
            declared = set(schema.attributes)
        if extra := sorted(given.keys() - declared):
            raise unsupported(f"the attribute {' or '.join(map(repr, extra))} here")
        if any(node.input[len(function.input) :]) or any(node.output[len(function.output) :]):
            raise invalid("it has more inputs or outputs than its function")
        _bind(function.node, defaults | given)
        return function


def _standard_body(schema: OpSchema, node: NodeProto, opset: int, inputs: Sequence[TensorType | None]) -> bytes:
    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_function:  # type: ignore[attr-defined]
        return bytes(schema.get_function_with_opset_version(nearest(schema.function_opset_versions)))  # type: ignore[attr-defined]
    types = [_type_proto(x) if x else onnx.TypeProto() for x in inputs]
    version = nearest(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
    try:
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    except onnx.shape_inference.InferenceError as error:
        raise invalid(str(error).removeprefix("[ShapeInferenceError] ").rstrip(".")) from None
    if not body and has_open_sizes(tuple(inputs)):
        _standard_body(schema, node, opset, with_sizes(tuple(inputs), nominal))  # which refuses what no size would cure
        raise OpenSizeError("ONNX defines this operator only where more of its inputs' sizes are numbers")
    if not body:
        raise unsupported("this operator with these attributes and types")
    return bytes(body)


def _type_proto(tensor: TensorType) -> onnx.TypeProto:
    shape = [str(size) if is_open(size) else size for size in tensor.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy), shape)


def _bind(nodes: Iterable[NodeProto], values: Mapping[str, AttributeProto]) -> None:
    """Replace each reference to a function's attribute by its value, or drop it if there is none."""
    for node in nodes:
        for graph in subgraphs(node):
            _bind(graph.node, values)
        for position, attribute in reversed(list(enumerate(node.attribute))):
            name = attribute.name
            reference = attribute.ref_attr_name
            if reference in values:
                attribute.CopyFrom(values[reference])
                attribute.name = name
            elif reference:
                del node.attribute[position]
