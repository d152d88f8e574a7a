"""Read signatures, fields and methods from Strop's source text.

The source reads the same on every version of Python, which the text of an evaluated annotation does not.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from references.text import WIDTH


@dataclass(frozen=True)
class Field:
    """An attribute, a class variable or a property."""

    name: str
    type: str
    meaning: str  # the comment at the end of its line, or a property's docstring


@cache
def _source(module: str) -> tuple[ast.Module, list[str]]:
    text = inspect.getsource(sys.modules[module])
    return ast.parse(text), text.splitlines()


def definition(thing: Any) -> Any:
    """Return the `def` or `class` statement of a function, method or class. Of overloads, that is the last."""
    node: Any = _source(thing.__module__)[0]
    for name in thing.__qualname__.split("."):
        node = [child for child in node.body if getattr(child, "name", None) == name][-1]
    return node


def docstring(thing: Any) -> str:
    """Return the docstring that was written for it, and not one that it inherits or that a dataclass makes up."""
    return ast.get_docstring(definition(thing)) or ""


def _annotation(node: ast.expr | None) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return ast.unparse(node) if node else ""


def _parameter(argument: ast.arg, default: ast.expr | None, value: object) -> str:
    """A default is shown as its value if that is plain: `3`, and not `Timer.repeat`."""
    text = f"{argument.arg}: {_annotation(argument.annotation)}"
    if default is None:
        return text
    is_plain = isinstance(value, int | float | str)
    return f"{text} = {repr(value) if is_plain else ast.unparse(default)}"


def signature(name: str, function: Any) -> str:
    """Return a function's signature under `name`, without `self`. A long one gets a line for each parameter."""
    node = definition(function)
    arguments = node.args
    values = {key: parameter.default for key, parameter in inspect.signature(function).parameters.items()}
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    parts = []
    for argument, default in zip(positional, defaults):
        if argument.arg not in ("self", "cls"):
            parts.append(_parameter(argument, default, values[argument.arg]))
        if argument in arguments.posonlyargs[-1:]:
            parts.append("/")
    if arguments.vararg:
        parts.append("*" + _parameter(arguments.vararg, None, None))
    elif arguments.kwonlyargs:
        parts.append("*")
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults):
        parts.append(_parameter(argument, default, values[argument.arg]))
    if arguments.kwarg:
        parts.append("**" + _parameter(arguments.kwarg, None, None))

    result = "" if node.name == "__init__" else f" -> {_annotation(node.returns)}"
    line = f"{name}({', '.join(parts)}){result}"
    if len(line) <= WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"


def _is_property(node: ast.FunctionDef) -> bool:
    return any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list)


def _statements(kind: type, documented: set[type]) -> Iterator[tuple[type, ast.stmt]]:
    """Yield the statements of a class and of its bases in Strop, except the bases that are `documented` themselves."""
    covered = {base for other in documented if other is not kind and issubclass(kind, other) for base in other.__mro__}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("strop.") and base not in covered:
            for statement in definition(base).body:
                yield base, statement


def fields(kind: type, documented: set[type]) -> list[Field]:
    """Return the public attributes of a class, and those of its properties that have a docstring."""
    found = {}
    for base, node in _statements(kind, documented):
        if isinstance(node, ast.AnnAssign):
            name = ast.unparse(node.target)
            last_line = _source(base.__module__)[1][(node.end_lineno or node.lineno) - 1]
            found[name] = Field(name, _annotation(node.annotation), last_line.partition("  # ")[2])
        elif isinstance(node, ast.FunctionDef) and _is_property(node) and ast.get_docstring(node):
            found[node.name] = Field(node.name, _annotation(node.returns), ast.get_docstring(node) or "")
    return [field for name, field in found.items() if not name.startswith("_")]


def methods(kind: type, documented: set[type]) -> dict[str, Any]:
    """Return the public methods of a class that have a docstring, by name."""
    found = {}
    for base, node in _statements(kind, documented):
        if isinstance(node, ast.FunctionDef) and not _is_property(node) and ast.get_docstring(node):
            found[node.name] = getattr(base, node.name)
    return {name: method for name, method in found.items() if not name.startswith("_")}
