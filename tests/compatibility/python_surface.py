"""The Python names that a program can use, and what would break a program that uses them.

A surface maps each dotted name to its parameters, or to None if it is not called. An object whose class is private is
named by the way to it, such as `io.target`, so that its class may be renamed or moved.
"""

import dataclasses
import inspect
import typing
from pathlib import Path

import msgspec
import numpy as np

import strop
from strop import extend

Parameter = inspect.Parameter

# Strop makes the instances of the other public classes, from private parts.
_MADE_BY_PROGRAMS = {"Cluster", "Database", "Device", "Pipeline"}
_MADE_BY_STROP_IN_EXTEND = {"CompiledOperator", "Element", "Expr", "Match", "Operands", "Operator", "Tensor"}
_OPERATORS = "abs add and bool call contains floordiv ge getitem gt invert iter le len lt mod mul neg or pow radd rand \
rfloordiv rmod rmul ror rpow rsub rtruediv rxor sub truediv xor"
_SPECIAL_METHODS = {f"__{name}__" for name in _OPERATORS.split()}

# These lack an underscore only because Strop's own modules share them. The manual names none, and most of them take
# or return objects that a program cannot make.
_INTERNAL = """
    as_view binding check_geometry checked_url define element essence expr inlined kept_extents local_workers pad
    padded_extents prefers_channels_last stage taps tls_files tracer
"""


def python_surface():
    surface = {}
    for module in (strop, strop.extend, strop.backend):
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                surface[path] = parameters_of(value)
                continue
            is_made_by_programs = name in _MADE_BY_PROGRAMS or (
                module is extend and name not in _MADE_BY_STROP_IN_EXTEND
            )
            surface[path] = parameters_of(value) if is_made_by_programs else None
            surface |= _members(path, value)
            if module is strop and not is_made_by_programs:
                surface |= _nested_results(path, value)
    for path, value in _handed_objects().items():
        surface |= _members(path, value)
    return surface


def promised(surface):
    """The part of a surface that later releases must keep."""
    return {path: entry for path, entry in surface.items() if path.rpartition(".")[2] not in _INTERNAL.split()}


def breaks(released, current):
    """Return a line for each name or call that worked with the `released` surface and fails with the `current` one."""
    found = []
    for path, old in released.items():
        if path not in current:
            found.append(f"{path} is gone")
        elif old is not None and current[path] is None:
            found.append(f"{path} can no longer be called")
        elif old is not None:
            found += [f"{path}: {problem}" for problem in _parameter_breaks(old, current[path])]
    return found


def _parameter_breaks(old, new):
    by_name = {parameter["name"]: parameter for parameter in new}
    kinds = {parameter["kind"] for parameter in new}
    positional = [parameter["name"] for parameter in new if parameter["kind"] == "positional"]
    for position, before in enumerate(old):
        name = before["name"]
        now = by_name.get(name)
        if before["kind"] in ("*", "**"):
            if before["kind"] not in kinds:
                yield f"{before['kind']}{name} is gone"
        elif now is None:
            yield f"the parameter {name} is gone"
        elif before["kind"] == "positional" and positional[position : position + 1] != [name]:
            yield f"{name} is no longer parameter number {position}"
        elif before["optional"] and not now["optional"]:
            yield f"{name} has lost its default"
        elif "default" in before and now.get("default", before["default"]) != before["default"]:
            yield f"the default of {name} was {before['default']!r} and is {now['default']!r}"
    known = {parameter["name"] for parameter in old}
    for parameter in new:
        if parameter["name"] not in known and not parameter["optional"]:
            yield f"the new parameter {parameter['name']} has no default"


def parameters_of(function):
    if not callable(function):
        return None
    kinds = {Parameter.KEYWORD_ONLY: "keyword", Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
    described = []
    for parameter in inspect.signature(function).parameters.values():
        kind = kinds.get(parameter.kind, "positional")
        is_optional = parameter.default is not Parameter.empty or kind in ("*", "**")
        entry = {"name": parameter.name, "kind": kind, "optional": is_optional}
        if isinstance(parameter.default, bool | int | float | str):
            entry["default"] = parameter.default
        described.append(entry)
    return described


def _members(path, value):
    """Of a class or an instance. What it inherits from Python's own types is left out."""
    owner = value if inspect.isclass(value) else type(value)
    names = {*dir(value), *_fields(owner)}
    members = {}
    for name in sorted(names):
        definer = next((base for base in owner.__mro__ if name in vars(base)), owner)
        if definer.__module__ == "builtins" or (name.startswith("_") and name not in _SPECIAL_METHODS):
            continue
        member = inspect.getattr_static(owner, name, None)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        if name in _SPECIAL_METHODS and not is_method:  # a struct has comparisons that only raise
            continue
        is_called_by_name = is_method and name not in _SPECIAL_METHODS
        members[f"{path}.{name}"] = parameters_of(getattr(value, name)) if is_called_by_name else None
    return members


def _fields(owner):
    if dataclasses.is_dataclass(owner):
        return [field.name for field in dataclasses.fields(owner)]
    return owner.__struct_fields__ if issubclass(owner, msgspec.Struct) else getattr(owner, "_fields", ())


def _nested_results(path, owner):
    """The members of the objects inside a result, such as `TuneResult.models.kernels.name`."""
    members = {}
    for name in _fields(owner):
        if not name.startswith("_"):
            for inner in _records_in(typing.get_type_hints(owner)[name]):
                members |= _members(f"{path}.{name}", inner)
                members |= _nested_results(f"{path}.{name}", inner)
    return members


def _records_in(annotation):
    if inspect.isclass(annotation) and _fields(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _records_in(argument)


def _handed_objects():
    """What Strop gives to a program's template, pass, operator and strategy, by the manual's names."""
    handed = {}

    def sizes(workload):
        handed["workload"] = workload
        return [1]

    @dataclasses.dataclass(frozen=True)
    class Probe(extend.Template):
        template = "probe"
        size: int = extend.knob(sizes, "unused")

        @classmethod
        def applies(cls, variant):
            return bool(variant.steps)

        def emit(self, k, io):
            handed.update({"k": k, "io": io, "io.inputs": io.inputs[0], "io.target": io.target})
            for _ in k.parallel(1):
                handed["k.scratch"] = k.scratch("probe", 4, "private")
                handed["k.register"] = k.register(extend.constant(0, "float32"))
                for tile in k.tiles(4, 2):
                    handed["k.tiles"] = tile

    class Search(extend.Strategy):
        def candidates(self):
            return iter(self.space)

    @extend.graph_pass(level=0)
    def probe(graph):
        handed["node.type"] = graph.nodes[0].type
        handed["match"] = next(extend.matches("x", graph.nodes[0]))
        return graph

    @extend.operator
    def copy(x):
        handed["tensor"] = x
        return extend.compute(x.shape, lambda i: handed.setdefault("element", x[i]))

    strop.explain("zoo:tiny", "conv", plugins=[Probe, probe])
    workload = handed["workload"]
    Probe(1).lower(workload.variant, workload.target)
    database = strop.Database(Path(__file__).parents[1] / "data" / "formats" / "v1" / "records.jsonl")
    compiled = copy.compile(np.ones(4, np.float32))
    return handed | {
        "variant.task": workload.task,
        "variant.inputs": workload.variant.inputs[0],
        "variant.steps": workload.variant.steps[0],
        "space": extend.Space(workload),
        "strategy": Search(extend.Space(workload), 0),
        "operator": copy,
        "compiled_operator": compiled,
        "pass": probe,
        "model": compiled.model,
        "model.get_inputs": compiled.model.get_inputs()[0],
        "database": database,
        "database.tasks": database.tasks()[0],
        "tasks": strop.tasks("zoo:tiny"),
    }
