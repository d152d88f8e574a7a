"""The `options=` and `mode=` of `torch.compile`, as calls of `strop.tune` and `strop.compile`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self
from weakref import WeakValueDictionary

import torch

from strop.api.compiling import compile
from strop.api.extensions.plugins import options_of
from strop.api.tasks import checked_seconds
from strop.api.tuning import tune
from strop.compiler.expected import SizeHints
from strop.compiler.samples import Feeds
from strop.compiler.usual_sizes import Bounds
from strop.errors import InputError
from strop.frontends.onnx.source import Loaded
from strop.runtime import Model
from strop.suggestions import did_you_mean

_OF_CODE = ("tolerance", "exact", "threads", "target", "opt_level", "pipeline", "plugins")
_OF_TUNING = ("time", "trials", "skip_tuned", "progress")
_OPTIONS = (*_OF_CODE, *_OF_TUNING, "db", "strict", "dims", "freeze")
_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_MODES = ("default", "reduce-overhead", *_TUNING_MODES)

# By target and thread count. With a pool for each part, one part's threads would spin while the next part runs.
_workspaces: WeakValueDictionary[tuple[str | None, int], Any] = WeakValueDictionary()


@dataclass(frozen=True)
class BackendOptions:
    shared: Mapping[str, Any]  # the arguments that `tune` and `compile` both take
    tuning: Mapping[str, Any] | None  # those of `tune` alone, or None for no tuning
    strict: bool
    ranges: Mapping[str, Bounds]  # the sizes to expect, by places such as `x.shape[1]`
    freeze: bool  # whether weights are compiled in

    @classmethod
    def of(cls, options: Mapping[str, Any] | None, mode: str | None) -> Self:
        """From a caller's arguments, which are checked."""
        if mode is not None and mode not in _MODES:
            raise InputError(f"Strop has no mode {mode!r}.{did_you_mean(str(mode), _MODES)} {_choices(_MODES)}")
        for name in options or {}:
            if name not in _OPTIONS:
                near = did_you_mean(str(name), _OPTIONS)
                raise InputError(f"Strop has no option {name!r}.{near} {_choices(_OPTIONS)}")
        given = {name: value for name, value in (options or {}).items() if value is not None}
        given.setdefault("threads", torch.get_num_threads())  # PyTorch compiles again when that changes
        of_code = {name: given[name] for name in _OF_CODE if name in given}
        options_of(**of_code)  # which refuses wrong values
        return cls(
            shared={**of_code, "db": given.get("db")},
            tuning=_tuning(given, mode),
            strict=bool(given.get("strict")),
            ranges=_ranges(given.get("dims", {})),
            freeze=bool(given.get("freeze", True)),
        )

    @property
    def has_tolerance(self) -> bool:
        return "tolerance" in self.shared

    def for_part(self, share: float, ranges: Mapping[str, Bounds]) -> Self:
        """Return the options for a part of a graph, which gets that share of the budget and has those sizes."""
        if self.tuning is None:
            return replace(self, ranges=ranges)
        tuning = dict(self.tuning)
        if "time" in tuning:
            tuning["time"] *= share
        if "trials" in tuning:
            tuning["trials"] = math.ceil(tuning["trials"] * share)
        return replace(self, tuning=tuning, ranges=ranges)

    def tune(self, loaded: Loaded, feeds: Feeds) -> None:
        if self.tuning is not None:
            tune(loaded, **self.shared, **self.tuning, **self._expecting(feeds))

    def compile(self, loaded: Loaded, feeds: Feeds) -> Model:
        model = compile(loaded, strict=self.strict, **self.shared, **self._expecting(feeds))
        if type(model) is not Model:  # it compiles for each shape
            return model
        workspaces = _workspaces.setdefault((self.shared.get("target"), model.threads), model._workspaces)
        return model if workspaces is model._workspaces else Model(model._program, model.threads, workspaces)

    def _expecting(self, feeds: Feeds) -> dict[str, Any]:
        """Real inputs judge an error better than noise does. As a sample request, they leave the sizes open."""
        if self.ranges:
            return {"dims": self.ranges}
        if feeds and (self.has_tolerance or self.tuning is not None):
            return {"inputs": [feeds]}
        return {}


def _choices(names: tuple[str, ...]) -> str:
    return f"Choose from {', '.join(sorted(names))}."


def _tuning(given: Mapping[str, Any], mode: str | None) -> dict[str, Any] | None:
    tuning = {name: given[name] for name in _OF_TUNING if name in given}
    if "time" in tuning:
        tuning["time"] = checked_seconds(tuning["time"])
    if "trials" in tuning and not (isinstance(tuning["trials"], Integral) and int(tuning["trials"]) >= 1):
        raise InputError(f"trials must be a whole number from 1 up, not {tuning['trials']!r}.")
    return tuning if "time" in tuning or "trials" in tuning or mode in _TUNING_MODES else None


def _ranges(dims: object) -> Mapping[str, Bounds]:
    if not isinstance(dims, Mapping) or not all(isinstance(ends, tuple | list) for ends in dims.values()):
        raise InputError(
            "dims takes the range to expect of each open size, as in {'x.shape[1]': (8, 512)}. "
            "PyTorch decides which sizes are open."
        )
    return SizeHints.of(dims, ()).ranges
