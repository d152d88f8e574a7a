"""Gather the user's own parts from objects, modules, files and entry points, and make options of them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from strop.api.extensions.plugin_files import load_file
from strop.api.extensions.templates import check_templates
from strop.compiler.options import Dims, Names, Options, Shapes
from strop.compiler.samples import Inputs
from strop.compiler.tolerance import Tolerance, ToleranceLike
from strop.errors import InputError, PluginError, blaming
from strop.frontends.custom.tracing import Tracer
from strop.graph.passes.base import Pass
from strop.graph.pipeline import Pipeline, ResolvedPipeline, one_or_many
from strop.ops.precision import FULL_PRECISION
from strop.system.files import PathLike
from strop.templates.template import Schedule, Scope, Template
from strop.tuning.strategies.strategy import Strategy
from strop.tuning.strategies.tuners import check_names

Plugin: TypeAlias = "OperatorPlugin | Pass | type[Template] | type[Strategy] | ModuleType | PathLike | Parts"
Plugins: TypeAlias = "Plugin | Iterable[Plugin]"

_ENTRY_POINTS = "strop.plugins"


class OperatorPlugin:
    """What reading a model needs of a user's operator. `extend.Operator` adds compiling and tuning it by itself."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        domain: str,
        op_type: str | None,
        handles_open_sizes: bool = False,
    ) -> None:
        if not callable(function):
            raise PluginError(f'{function!r} is not a function. Write @extend.operator(domain="...", op_type="...").')
        self.name = name or getattr(function, "__name__", "operator").strip("<>")
        if not re.fullmatch(r"\w[\w.-]{0,79}", self.name):
            raise PluginError(f"{self.name!r} cannot name an operator. Use letters, digits and underscores.")
        if domain and not op_type:
            raise PluginError(f"the operator {self.name!r} has a domain but no op_type. Add it.")
        self.domain = domain
        self.op_type = op_type
        self.tracer = Tracer(function, self.name, handles_open_sizes)

    @property
    def binding(self) -> str | None:
        """The ONNX nodes that it computes, as `domain.op_type`; None if it computes none."""
        from strop.frontends.onnx.functions import domain_of  # a program from the cache needs no onnx

        return f"{self.domain}.{self.op_type}" if domain_of(self.domain) else self.op_type


@dataclass(frozen=True)
class Parts:
    """All that a caller's plugins define, by kind, and checked."""

    operators: tuple[OperatorPlugin, ...]
    templates: tuple[type[Template], ...]
    passes: tuple[Pass, ...]
    strategies: tuple[type[Strategy], ...]
    files: tuple[Path, ...] = ()  # that were named as plugins

    @classmethod
    def of(cls, plugins: Plugins) -> Parts:
        if isinstance(plugins, Parts):
            return plugins
        listed = one_or_many(plugins)
        found = dict.fromkeys(part for plugin in listed for part in _parts_in(plugin))
        parts = cls(
            tuple(x for x in found if isinstance(x, OperatorPlugin)),
            tuple(x for x in found if _derives(x, Schedule)),
            tuple(x for x in found if isinstance(x, Pass)),
            tuple(x for x in found if _derives(x, Strategy)),
            tuple(Path(x).expanduser() for x in listed if isinstance(x, str | os.PathLike)),
        )
        check_templates(parts.templates)
        check_names(parts.strategies)
        return parts

    def bound_operators(self) -> dict[str, Tracer]:
        bound: dict[str, OperatorPlugin] = {}
        for operator in self.operators:
            if not operator.binding:
                continue
            first = bound.setdefault(operator.binding, operator)
            if first is not operator:
                raise PluginError(f"{first.name!r} and {operator.name!r} are both bound to {first.binding}. Keep one.")
        return {binding: operator.tracer for binding, operator in bound.items()}


def options_of(
    shapes: Shapes | None = None,
    target: str | None = None,
    threads: int | None = None,
    exact: bool = False,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    inputs: Inputs = None,
    tolerance: ToleranceLike = None,
) -> Options:
    """Turn the arguments that the public functions share into the compiler's options."""
    if not isinstance(pipeline, Pipeline | None):
        raise InputError(f"{pipeline!r} is not a pipeline. Write pipeline=strop.Pipeline(...).")
    if exact and tolerance is not None:
        raise InputError("exact allows no error to be traded for speed, and a tolerance allows some. Give only one.")
    if exact and pipeline and any(name != FULL_PRECISION for _, name in pipeline.precisions):
        raise InputError("exact allows no narrower precision, but one is forced. Give only one of the two.")
    parts = Parts.of(plugins)
    return replace(
        Options.of(shapes, target, threads, exact, dims, outputs, inputs),
        pipeline=ResolvedPipeline.of(pipeline or Pipeline(), opt_level, parts.passes),
        scope=Scope(parts.templates),
        operators=parts.bound_operators(),
        tolerance=Tolerance.of(tolerance),
    )


def installed_plugins() -> list[Parts]:
    """Load the plugins of installed packages. Each entry point names a module, a part, or a list of them."""
    found = []
    for entry in sorted(entry_points(group=_ENTRY_POINTS), key=lambda entry: entry.name):
        with blaming(f"the installed plugin {entry.name!r} ({entry.value})"):
            found.append(Parts.of(entry.load()))
    return found


def _derives(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _is_part(value: object) -> bool:
    return isinstance(value, OperatorPlugin | Pass) or _derives(value, Schedule) or _derives(value, Strategy)


def _parts_in(plugin: object) -> Iterator[Any]:
    if isinstance(plugin, Parts):
        yield from (*plugin.operators, *plugin.templates, *plugin.passes, *plugin.strategies)
    elif isinstance(plugin, ModuleType | str | os.PathLike):
        module = plugin if isinstance(plugin, ModuleType) else load_file(Path(plugin))
        parts = [value for name, value in vars(module).items() if name[0] != "_" and _is_offered(value)]
        if not parts:
            raise PluginError(
                f"{getattr(module, '__file__', module.__name__)} defines no operator, template, pass or strategy. "
                "Mark functions with @extend.operator or @extend.graph_pass, or derive a class."
            )
        yield from parts
    elif _is_part(plugin):
        yield plugin
    else:
        raise PluginError(
            f"{plugin!r} is not a plugin. Give an @extend.operator, an @extend.graph_pass, a subclass of Template "
            "or Strategy, or a module or Python file with some."
        )


def _is_offered(value: Any) -> bool:
    """Whether a module's variable is a part of its own, and neither imported from Strop nor a nameless base class."""
    if not isinstance(value, type) or not _is_part(value):
        return _is_part(value)
    is_named = ("template" if issubclass(value, Template) else "name") in vars(value)
    return (is_named or not value.__subclasses__()) and not value.__module__.startswith("strop.")
