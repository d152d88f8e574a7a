"""The page on the Python interface, from the names in `__all__` and their docstrings."""

import inspect
from types import ModuleType
from typing import Any

import strop
from references.definitions import docstring, fields, methods, signature
from references.text import code_block, convert, item, paragraph
from strop.ops.base import Op

HEAD = """\
# The Python interface

<!-- `make references` writes this page from the docstrings. Edit those, not this file. -->

This page describes each public function and class. In Python, `help(strop.compile)` and the like show the same text.
"""

ORT = """\
## strop.ort

This module stands in for `onnxruntime`: `import strop.ort as ort`. It has [a page of its own](onnxruntime.md).
"""

# These come first, in the order in which a program uses them. The other names follow alphabetically.
FIRST = ("tune", "compile", "load", "Model", "State", "InferenceSession")

# Members that are there for Strop's own modules, and that the page leaves out.
INTERNAL = {
    "Cluster": {"checked_url", "tls_files"},
    "Pass": {"checked"},
    "Space": {"has_special_template", "is_usual", "named", "of_template", "parse", "within"},
    "StoredPlan": {"error_limit", "generator", "kernels", "layouts", "pipeline", "structure"},
    "Template": {"essence", "expected_cycles", "is_within", "lower"},
    "Tolerance": {"allows_default", "error", "is_usual", "largest_error", "measure", "of", "overall"},
    "Workload": {"checked", "checked_points", "kernel_variant", "origin", "point", "weighted", "weights"},
}
INTERNAL_OF_OPS = {"is_task", "prefers_channels_last"}
# Classes that only Strop's functions create, so their constructors are not shown.
NOT_CONSTRUCTED = {"CompiledOperator", "Element", "KernelBuilder", "Model", "Operands", "Operator", "Representation"}
NOT_CONSTRUCTED |= {"Space", "State", "TaskList", "Tensor"}


def _public(module: ModuleType) -> dict[str, Any]:
    names = [name for name in FIRST if name in module.__all__]
    names += sorted(set(module.__all__) - set(FIRST))
    return {name: getattr(module, name) for name in names}


def _text(text: str | None) -> list[str]:
    return convert(inspect.cleandoc(text or ""), "python").blocks


def _callable(heading: str, name: str, function: Any) -> list[str]:
    return [f"{heading} {name}\n", code_block("text", signature(name, function)), *_text(docstring(function))]


def _class(name: str, kind: type, documented: set[type]) -> list[str]:
    blocks = [f"### class {name}\n"]
    constructor = vars(kind).get("__init__")
    is_written = inspect.isfunction(constructor) and constructor.__code__.co_filename == inspect.getfile(kind)
    if is_written and kind.__name__ not in NOT_CONSTRUCTED:
        blocks.append(code_block("text", signature(name, constructor)))
    text = convert(docstring(kind), "python")
    blocks += text.blocks

    left_out = INTERNAL.get(kind.__name__, set()) | text.described
    if issubclass(kind, Op):
        left_out |= INTERNAL_OF_OPS
    others = [field for field in fields(kind, documented) if field.name not in left_out]
    explained = [item(f"`{field.name}` (`{field.type}`)", field.meaning) for field in others if field.meaning]
    plain = ", ".join(f"`{field.name}` (`{field.type}`)" for field in others if not field.meaning)
    if explained and text.described and blocks[-1].startswith("- "):
        blocks[-1] += "".join(explained)
    elif explained:
        blocks.append("".join(explained))
    if plain:
        blocks.append(paragraph(f"{'Other attributes' if explained or text.described else 'Attributes'}: {plain}."))

    if issubclass(kind, Op):  # a pass reads an operator's attributes, and only the compiler calls its methods
        return blocks
    for method_name, method in methods(kind, documented).items():
        if method_name not in left_out:
            blocks += _callable("####", f"{kind.__name__}.{method_name}", method)
    return blocks


def _functions(prefix: str, names: dict[str, Any]) -> list[str]:
    blocks = []
    for name, function in names.items():
        if inspect.isroutine(function) and function.__name__ != "<lambda>":
            blocks += _callable("###", f"{prefix}.{name}", function)
    return blocks


def _classes(prefix: str, names: dict[str, Any]) -> list[str]:
    classes = {name: x for name, x in names.items() if inspect.isclass(x) and not issubclass(x, Exception)}
    blocks = []
    for name, kind in classes.items():
        blocks += _class(f"{prefix}.{name}", kind, set(classes.values()))
    return blocks


def _error_rows(base: type[Exception]) -> list[str]:
    rows = []
    for error in base.__subclasses__():
        if getattr(strop, error.__name__, None) is error:
            rows.append(f"| `strop.{error.__name__}` | `{base.__name__}` | {docstring(error)} |\n")
            rows += _error_rows(error)
    return rows


def _errors() -> list[str]:
    table = "| Error | Its base class | Meaning |\n|---|---|---|\n" + "".join(_error_rows(strop.StropError))
    return ["## Errors\n", "### class strop.StropError\n", *_text(docstring(strop.StropError)), table]


def _backend() -> list[str]:
    """Its functions are the methods of `Backend`, so they are described once, with that class."""
    names = _public(strop.backend)
    functions = ", ".join(f"`{name}`" for name, x in names.items() if inspect.isroutine(x))
    listing = paragraph(f"The module's functions are {functions}. Each is the method of `Backend` with that name.")
    return ["## strop.backend\n", *_text(strop.backend.__doc__), listing, *_classes("strop.backend", names)]


def _extend() -> list[str]:
    names = {name: x for name, x in _public(strop.extend).items() if getattr(strop, name, None) is not x}
    shared = ", ".join(f"`{name}`" for name in strop.extend.__all__ if name not in names)
    arithmetic = ", ".join(f"`{name}`" for name, x in names.items() if x.__name__ == "<lambda>")
    return [
        "## strop.extend\n",
        *_text(strop.extend.__doc__),
        paragraph(f"It also offers {shared}, which is described above."),
        paragraph(f"These functions compute on elements inside an operator or a template: {arithmetic}."),
        *_functions("strop.extend", names),
        *_classes("strop.extend", names),
    ]


def page() -> str:
    names = _public(strop)
    blocks = [HEAD, *_text(strop.__doc__)]
    blocks += ["## Functions\n", *_functions("strop", names)]
    blocks += ["## Classes\n", *_classes("strop", names)]
    return "\n".join([*blocks, *_errors(), ORT, *_backend(), *_extend()])
