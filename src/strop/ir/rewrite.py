"""Walking and rewriting expressions. Both visit a shared subexpression once."""

from collections.abc import Callable, Container, Iterator, Mapping
from operator import is_

from strop.ir.expr import Call, Const, Expr, Linear, linear, maximum, minimum, require_dim, where, within
from strop.ir.loops import Load, Parameter
from strop.ir.tensor import Read, Tensor


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Call():
            return expr.args
        case Linear():
            return tuple([atom for atom, _ in expr.terms])
        case Read():
            return expr.indices
        case Load():
            return (expr.offset,) if expr.active is None else (expr.offset, expr.active)
    return ()


def walk(expr: Expr) -> Iterator[Expr]:
    """Yield an expression and everything inside it."""
    seen = {id(expr)}
    pending = [expr]
    while pending:
        current = pending.pop()
        yield current
        for child in children(current):
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)


def rewrite(expr: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuild from the leaves up, replacing each node for which `rule` returns an expression."""
    return _Rewriter(rule).from_leaves(expr)


def rewrite_from_root(expr: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Replace the largest parts for which `rule` returns an expression, without looking inside them."""
    return _Rewriter(rule).from_root(expr)


class _Rewriter:
    """As closures that call themselves, its methods would leave a cycle for the garbage collector with each rewrite."""

    def __init__(self, rule: Callable[[Expr], Expr | None]) -> None:
        self._rule = rule
        self._done: dict[int, Expr] = {}

    def from_leaves(self, node: Expr) -> Expr:
        if id(node) not in self._done:
            rebuilt = _map_children(node, self.from_leaves)
            # A node that was simplified into another kind consists of parts that the rule has seen already.
            replacement = self._rule(rebuilt) if type(rebuilt) is type(node) else None
            self._done[id(node)] = rebuilt if replacement is None else replacement
        return self._done[id(node)]

    def from_root(self, node: Expr) -> Expr:
        if id(node) not in self._done:
            replacement = self._rule(node)
            self._done[id(node)] = _map_children(node, self.from_root) if replacement is None else replacement
        return self._done[id(node)]


def _map_children(node: Expr, function: Callable[[Expr], Expr]) -> Expr:
    """Apply a function to each child. If it changes none, return the node itself, so that it stays shared."""
    old = children(node)
    if not old:
        return node
    new = tuple(map(function, old))
    if all(map(is_, old, new)):
        return node
    match node:
        case Call():
            return rebuild(node, new)
        case Linear():
            return linear(zip(new, (coefficient for _, coefficient in node.terms)), node.offset)
        case Read():
            return node.tensor[new]
    assert isinstance(node, Load)
    return Load(node.dtype, max(node.lanes, new[0].lanes), node.base, new[0], node.stride, *new[1:])


class ParameterTracker:
    """Tells which expressions are computed from nothing but parameters and numbers."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Expr, bool]] = {}  # keeping the expression keeps its id from being reused

    def is_fixed(self, expr: Expr) -> bool:
        """Numbers alone do not count."""
        if not isinstance(expr, Call):
            return isinstance(expr, Parameter)
        if id(expr) not in self._known:
            operands = [arg for arg in expr.args if not isinstance(arg, Const)]
            self._known[id(expr)] = expr, bool(operands) and all(map(self.is_fixed, operands))
        return self._known[id(expr)][1]


def substitute(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace variables, all at once."""
    return rewrite(expr, lambda node: None if children(node) else values.get(node))


def dependencies(output: Tensor, known: Container[Tensor] = ()) -> list[Tensor]:
    """Return `output` and every tensor that it is computed from, producers first.

    What only a scan or a `known` tensor reads is left out.
    """
    ordered: dict[Tensor, None] = {}
    _add_dependencies(output, known, ordered)
    return list(ordered)


def _add_dependencies(tensor: Tensor, known: Container[Tensor], ordered: dict[Tensor, None]) -> None:
    """As a closure that calls itself, this would keep `known` and its arrays alive until the next collection."""
    if tensor in ordered:
        return
    if tensor.body is not None and tensor not in known:
        for node in walk(tensor.body):
            if isinstance(node, Read):
                _add_dependencies(node.tensor, known, ordered)
    ordered[tensor] = None


def rebuild(call: Call, args: tuple[Expr, ...]) -> Expr:
    """Return the same operation on other operands, simplified again."""
    match call.name:
        case "floordiv":
            return args[0] // require_dim(args[1])
        case "mod":
            return args[0] % require_dim(args[1])
        case "lt":
            return args[0] < args[1]
        case "le":
            return args[0] <= args[1]
        case "min":
            return minimum(*args)
        case "max":
            return maximum(*args)
        case "within":
            return within(args[0], require_dim(args[1]))
        case "select":
            return where(*args)
        case "and":
            return args[0] & args[1]
        case "mul":
            return args[0] * args[1]
        case "iota" | "resize" | "lane" | "shuffle" | "dot" | "pick":
            return Call(call.dtype, call.lanes, call.name, args)
    return Call(call.dtype, max(arg.lanes for arg in args), call.name, args)
