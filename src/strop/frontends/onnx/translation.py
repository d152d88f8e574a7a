"""Turn ONNX nodes into graph nodes, going into functions, branches and loops.

Converters see floats of 16 bits as float32, and 4-bit integers as bytes. This module keeps track of which values the
model takes to be of those types.
"""

from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import onnx
from onnx.defs import OpSchema

from strop.errors import ModelError, OpenSizeError, ShapeError, StropError, UnsupportedError, unsupported
from strop.frontends.onnx.forks import MOST_OPEN_FORKS, Fork, Reach, Sequel, divide, followed, join
from strop.frontends.onnx.functions import Functions, Opsets, operator_of, read_opsets, schema_of
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.order import names_used, needed_nodes, node_name
from strop.frontends.onnx.refusals import check_nesting, invalid
from strop.frontends.onnx.subgraph import Subgraph
from strop.frontends.onnx.tensors import read_constant
from strop.frontends.onnx.unsupported import Obstacles
from strop.graph.builder import GraphBuilder, ModelValue
from strop.graph.composites.control import RanksDiffer
from strop.graph.composites.items import Item, Optional
from strop.graph.composites.loops import Changes
from strop.graph.graph import Constant, Value
from strop.ir.dtypes import FLOAT32, DType
from strop.ir.tensor import TensorType

Path: TypeAlias = tuple[str, ...]  # names one graph, node or tensor, through the nodes around it
# Finishes a node that has nodes inside it. It takes a sequel, and the `shapes` of `branch`.
_Expansion: TypeAlias = Callable[[Sequel | None, Collection[int]], list[Item]]


@dataclass(frozen=True)
class Namespace:
    """The names and opsets that hold inside one graph, branch or function."""

    values: ChainMap[str, Item | None]  # None for a function's optional input that was left out
    opsets: Opsets
    path: Path = ()
    prefix: str = ""  # of the names of nodes inside one of the model's functions
    origin: str = ""  # the one name for all nodes inside a standard function

    def name_of(self, node: onnx.NodeProto) -> str:
        return self.origin or self.prefix + node_name(node)

    def path_of(self, node: onnx.NodeProto) -> Path:
        return (*self.path, next(filter(None, node.output)))


class Translator:
    """Gives each node to its converter, or converts the body of the function that it calls.

    A graph may be built several times, as its sizes become clearer. This keeps what need not be found out again.
    """

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self._weights: dict[Path, ModelValue] = {}
        self.start_again()

    def start_again(self) -> None:
        """Forget what may follow from sizes that are now known better."""
        self._changes: dict[Path, dict[Hashable, Changes]] = defaultdict(dict)
        self._reaches: dict[Path, Reach] = defaultdict(Reach)
        self._open_forks = 0

    def initializers(
        self, g: GraphBuilder, graph: onnx.GraphProto, used: Collection[str], path: Path = ()
    ) -> dict[str, Item | None]:
        if graph.sparse_initializer:
            raise unsupported("sparse initializers", "Export the model with dense weights")
        tensors = {tensor.name: tensor for tensor in graph.initializer if tensor.name in used}
        for name, tensor in tensors.items():
            if (*path, name) not in self._weights:
                self._weights[*path, name] = g.widen(read_constant(tensor, f"initializer {name!r}"), name)
        return {name: self._weights[*path, name] for name in tensors}

    def convert_nodes(
        self,
        g: GraphBuilder,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        namespace: Namespace,
        sequel: Sequel | None = None,
    ) -> list[Item]:
        """Convert nodes that are in order. Return the outputs, or what the sequel makes of them.

        Raise `Obstacles` with all that is unsupported, or `RanksDiffer` with the numbers of some of the results.
        """
        used = names_used(nodes, outputs)
        pending = deque(nodes)
        waiting: set[str] = set()  # the results of the forks that have let other nodes go first
        obstacles = Obstacles()
        while pending:
            node = pending.popleft()
            is_blocked = obstacles.is_blocked(node)
            unknown = self.functions.unknown(node, namespace.opsets, in_subgraphs=is_blocked and obstacles.is_refusal)
            if is_blocked or unknown:
                obstacles.add_unknown((operator, namespace.prefix + name) for operator, name in unknown)
                obstacles.block(node)
                continue
            try:
                expansion = self._convert(g, node, namespace, used)
                if expansion and obstacles.has_any:  # later nodes may be blocked, so none can go inside
                    self._store(node, namespace, used, expansion(None, ()))
                elif expansion:
                    results = self._expand(node, expansion, pending, waiting, outputs, namespace, used, sequel)
                    if results is not None:
                        return results
            except RanksDiffer:
                if not obstacles.has_any:
                    raise
                obstacles.block(node)
            except UnsupportedError as error:
                obstacles.add(error)
                obstacles.block(node)
        if obstacles.has_any:
            raise obstacles
        return followed(g, _values(g, namespace, outputs), sequel)

    def _expand(
        self,
        node: onnx.NodeProto,
        expansion: _Expansion,
        pending: deque[onnx.NodeProto],
        waiting: set[str],
        outputs: Sequence[str],
        namespace: Namespace,
        used: set[str],
        sequel: Sequel | None,
    ) -> list[Item] | None:
        """Finish a fork or a function, with as many `pending` nodes inside as it takes for the ranks to agree.

        If that takes the sequel too, return its results.
        """
        reach = self._reaches[namespace.path_of(node)]
        while True:
            before, inside, after = divide(pending, reach, {*node.output, *waiting}, outputs)
            if before:
                waiting.update(node.output)
                pending.clear()
                pending.extend([*before, node, *inside, *after])
                return None
            read_later = names_used(after, ()) if inside else used
            made = [name for each in (node, *inside) for name in each.output if name in read_later or name in outputs]
            results = outputs if reach.is_to_the_end else made
            shapes = [] if reach.is_to_the_end else [number for number, name in enumerate(made) if name not in outputs]
            rest = partial(self._inside_fork, node, inside, results, namespace, used)
            try:
                if reach.is_to_the_end:
                    return expansion(partial(rest, sequel), ())
                values = expansion(partial(rest, None) if inside else None, shapes)
            except RanksDiffer as error:
                if reach.is_to_the_end:
                    raise
                differing = [made[number] for number in error.numbers]
                if not names_used(after, ()).isdisjoint(differing):
                    reach.extend(differing, pending)
                elif sequel:
                    reach.is_to_the_end = True
                else:
                    error.numbers = [number for number, name in enumerate(outputs) if name in differing]
                    raise
            else:
                namespace.values.update(zip(made, values))
                waiting.difference_update(name for each in (node, *inside) for name in each.output)
                pending.clear()
                pending.extend(after)
                return None

    def _inside_fork(
        self,
        fork: onnx.NodeProto,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        namespace: Namespace,
        used: Collection[str],
        sequel: Sequel | None,
        g: GraphBuilder,
        results: list[Item],
    ) -> list[Item]:
        """Convert the nodes that follow one way of a fork."""
        if self._open_forks >= MOST_OPEN_FORKS:
            raise OpenSizeError("too many ranks differ from run to run at once. Export the model with fixed ranks")
        inside = replace(namespace, values=namespace.values.new_child())
        self._store(fork, inside, used, results)
        outer_forks = self._open_forks
        if nodes:
            self._open_forks += 1
        try:
            return self.convert_nodes(g, nodes, outputs, inside, sequel)
        except ModelError as error:
            if isinstance(error, UnsupportedError):
                raise
            raise ShapeError(error.args[0]) from None  # the nodes may be valid, but not for the ranks of this way
        finally:
            self._open_forks = outer_forks

    def _store(
        self, node: onnx.NodeProto, namespace: Namespace, used: Collection[str], results: Sequence[Item]
    ) -> None:
        namespace.values.update(zip((name for name in node.output if name in used), results))

    def _convert(
        self, g: GraphBuilder, node: onnx.NodeProto, namespace: Namespace, used: Collection[str]
    ) -> _Expansion | None:
        """Add the node's outputs to the namespace, or return the way to finish a fork or a function."""
        name = namespace.name_of(node)
        path = namespace.path_of(node)
        label = f"in its {node.op_type}" if namespace.origin else f"node {name!r} ({node.op_type})"
        wanted = [position for position, output in enumerate(node.output) if output in used]
        inputs = [_captured(g, namespace.values[value]) if value else None for value in node.input]

        def call(sequel: Sequel | None, shapes: Collection[int]) -> list[Item]:
            with _labelled(label):
                return self._inline_function(g, node, inputs, namespace, wanted, sequel)

        if path in self._weights:
            namespace.values[node.output[0]] = self._weights[path]
            return None
        if operator_of(node) not in self.functions.converters or self.functions.own(node):
            return call
        with _labelled(label):
            try:
                results = self._run_converter(g, node, inputs, namespace, wanted)
            except RanksDiffer as error:  # as in the body of a loop, where no later node can join them
                raise error.refusal() from None
            if not isinstance(results, Fork):
                for position in wanted:
                    if position not in results:
                        raise unsupported(f"output {position} ({node.output[position]!r}) of this operator")
                    namespace.values[node.output[position]] = results[position]
                weight = results[0] if operator_of(node) == "Constant" and not namespace.origin else None
                if isinstance(weight, ModelValue) and isinstance(weight.value, Constant):
                    self._weights[path] = weight
                return None

        def fork(sequel: Sequel | None, shapes: Collection[int]) -> list[Item]:
            with _labelled(label), g.origin(name, node.op_type):
                return join(g, results, sequel, shapes)

        return fork

    def _run_converter(
        self,
        g: GraphBuilder,
        node: onnx.NodeProto,
        inputs: Sequence[Item | None],
        namespace: Namespace,
        wanted: Sequence[int],
    ) -> dict[int, Item] | Fork:
        def subgraph(attribute: str, graph: onnx.GraphProto) -> Subgraph:
            inside = replace(namespace, path=(*namespace.path, f"{namespace.path_of(node)[-1]} {attribute}"))
            convert = partial(self._convert_subgraph, graph, inside)
            return Subgraph(graph, convert, namespace.values, self._changes[inside.path])

        name = namespace.name_of(node)
        onnx_node = OnnxNode(node, namespace.opsets[""], inputs, wanted, g, subgraph)
        with g.origin(name, node.op_type):
            result = self.functions.converters[operator_of(node)](g, onnx_node)
        onnx_node.refuse_unread()
        if isinstance(result, Fork):
            return result
        outputs: dict[int, Item] = {}
        tensors = list(map(_tensor_in, inputs))
        for position, value in enumerate([result] if isinstance(result, Value) else result):
            if isinstance(value, Item):
                outputs[position] = value
            elif value is not None and any(_is_widened_to(x, value.dtype) for x in tensors):
                schema = None if operator_of(node) in self.functions.custom else schema_of(node, namespace.opsets)
                outputs[position] = ModelValue(value, _declared_dtype(schema, tensors, position, value.dtype))
            elif value is not None:
                outputs[position] = g.widen(value, name)
        return outputs

    def _convert_subgraph(
        self,
        graph: onnx.GraphProto,
        namespace: Namespace,
        g: GraphBuilder,
        inputs: Mapping[str, Item],
        outputs: Sequence[str],
        sequel: Sequel | None,
    ) -> list[Item]:
        check_nesting(len(namespace.path))
        given = {value.name for value in (*graph.input, *graph.initializer)}
        nodes = needed_nodes(graph.node, outputs, given, namespace.values)
        weights = self.initializers(g, graph, names_used(nodes, outputs), namespace.path)
        inside = replace(namespace, values=namespace.values.new_child({**weights, **inputs}))
        return self.convert_nodes(g, nodes, outputs, inside, sequel)

    def _inline_function(
        self,
        g: GraphBuilder,
        node: onnx.NodeProto,
        inputs: Sequence[Item | None],
        namespace: Namespace,
        wanted: Sequence[int],
        sequel: Sequel | None,
    ) -> list[Item]:
        body = self.functions.body(
            node, namespace.opsets, [TensorType(x.value.shape, x.dtype) if x else None for x in map(_tensor_in, inputs)]
        )
        values = ChainMap[str, Item | None](dict.fromkeys(body.input) | dict(zip(body.input, inputs)))
        opsets = {**namespace.opsets, **read_opsets(body.opset_import)}
        name = namespace.name_of(node)
        origin = "" if self.functions.own(node) else name
        inside = Namespace(values, opsets, namespace.path_of(node), f"{name}/", namespace.origin or origin)
        check_nesting(len(inside.path))
        outputs = [body.output[position] for position in wanted]
        return self.convert_nodes(g, needed_nodes(body.node, outputs, values), outputs, inside, sequel)


@contextmanager
def _labelled(label: str) -> Iterator[None]:
    """Report whatever goes wrong under a node's name."""
    try:
        yield
    except Obstacles as obstacles:
        obstacles.label(label)
        raise
    except StropError as error:
        error.args = (f"{label}: {error.args[0]}",)
        raise
    except (ArithmeticError, LookupError, MemoryError, RuntimeError, TypeError, ValueError) as error:
        # No checker runs first, so a malformed node can fail in ways that no converter foresaw.
        raise ModelError(f"{label} cannot be read ({error}). Check the model with onnx.checker") from error


def _captured(g: GraphBuilder, given: Item | None) -> Item | None:
    """Return a value for use in a builder's graph, though it may be one of a graph around that.

    The values in a sequence or an optional are captured only when they are read.
    """
    return ModelValue(g.capture(given.value), given.dtype) if isinstance(given, ModelValue) else given


def _tensor_in(given: Item | None) -> ModelValue | None:
    content = given.content if isinstance(given, Optional) else given
    return content if isinstance(content, ModelValue) else None


def _values(g: GraphBuilder, namespace: Namespace, names: Sequence[str]) -> list[Item]:
    found = list(filter(None, (_captured(g, namespace.values[name]) for name in names)))
    if len(found) < len(names):
        raise invalid("an output is an input that was left out")
    return found


def _is_widened_to(x: ModelValue | None, dtype: DType) -> bool:
    return x is not None and x.dtype != dtype and x.value.dtype == dtype


def _declared_dtype(schema: OpSchema | None, inputs: Sequence[ModelValue | None], output: int, dtype: DType) -> DType:
    """Return the model's type for an output that is computed in `dtype`. It may be that of a widened input."""
    if schema is None:
        return next((x.dtype for x in inputs if x and dtype == FLOAT32 and _is_widened_to(x, dtype)), dtype)
    kind = schema.outputs[min(output, len(schema.outputs) - 1)].type_str
    alike = (x for formal, x in zip(schema.inputs, inputs) if formal.type_str == kind)
    return next((x.dtype for x in alike if x and _is_widened_to(x, dtype)), dtype)
