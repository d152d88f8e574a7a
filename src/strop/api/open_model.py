"""The fallback for open dimensions that one program cannot serve: compiling for each shape that a run brings."""

import os
import pickle
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

from numpy.typing import ArrayLike

from strop.codegen.back_ends import back_end_of
from strop.codegen.feeds import as_array, check_names, shape_text
from strop.compiler.driver import compile_prepared
from strop.compiler.options import Options
from strop.compiler.prepare import prepare, signature_of
from strop.compiler.weights import SharedWeights
from strop.errors import Listing, OpenSizeError, ShapeError
from strop.frontends.onnx import read_model
from strop.frontends.onnx.inputs import UNNAMED, Declared
from strop.frontends.onnx.interface import open_inputs, open_outputs
from strop.frontends.onnx.source import Loaded
from strop.graph.open_sizes import OpenSizes
from strop.ir.dtypes import DType
from strop.ir.loops import Array
from strop.ir.tensor import Shape
from strop.measure.pickling import pickled
from strop.records.exchange import open_records
from strop.runtime import Model, Program, TensorInfo
from strop.runtime.model import as_declared
from strop.runtime.state_plan import Pairs, StatePlan, plan_state
from strop.runtime.structured import as_tensors
from strop.system.files import PathLike
from strop.system.forking import compiling


class OpenModel(Model):
    """It has no program of its own, and hands each run to the `Model` for that run's shapes."""

    def __init__(
        self, loaded: Loaded, options: Options, db: PathLike | None, strict: bool, max_shapes: int, reason: str
    ) -> None:
        """`reason` says why one program cannot serve every size."""
        open_records(db).close()  # a bad database is refused now, and not in some later run
        self._reason = reason
        self._loaded = loaded.for_rereading()
        self._options = options
        self._strict = strict
        self._max_shapes = max_shapes
        self._db = db and os.path.abspath(os.path.expanduser(db))
        self._declared = open_inputs(self._loaded, options.binding)
        self._open_names = [entry.name for entry in self._declared if entry.is_open]
        self._signature = signature_of(self._loaded, options.binding, [entry.name for entry in self._declared])
        self._weights = SharedWeights()
        self._back_end = back_end_of(options.target)
        self._workspaces = self._back_end.new_workspaces()
        # A model lives for as long as `_find_model` keeps it in its cache. A look-up that fails evicts nothing.
        self._by_shapes: WeakValueDictionary[tuple[Shape, ...], Model] = WeakValueDictionary()
        self._find_model = lru_cache(max_shapes)(self._by_shapes.__getitem__)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes the source, and compiles each shape again. Plugins go by value, as they do to workers."""
        arguments = (self._loaded, pickled(self._options), self._db, self._strict, self._max_shapes, self._reason)
        return _unpickled, arguments, {"_sources": self._sources}

    @property
    def threads(self) -> int:
        return self._options.threads

    @property
    def target(self) -> str:
        return self._options.target.name

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target,)

    def get_inputs(self) -> list[TensorInfo]:
        return list(as_declared(map(_describe, self._declared), self._signature.structured_inputs).values())

    def get_outputs(self) -> list[TensorInfo]:
        tensors = list(map(_describe, self._declared_outputs))
        outputs = as_declared(tensors, self._signature.structured_outputs)
        return [outputs[tensor.name] for tensor in tensors]

    @cached_property
    def _declared_outputs(self) -> list[Declared]:
        return open_outputs(self._loaded, self._options.binding, self._declared)

    def _programs_to_save(self) -> Sequence[Program]:
        entries = Listing((str(entry) for entry in self._declared if entry.is_open), "; ")
        raise ShapeError(
            f"this model is compiled for each shape, because {self._reason}. A saved one then holds fixed shapes, "
            f"but {entries}. Bind them with shapes= or dims= in strop.compile."
        ).quoting(entries)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike], run_options: object = None
    ) -> list[Array]:
        """As `Model.run`. The first call with each new shape compiles for it."""
        feeds: Mapping[str, Any] = input_feed
        if self._signature.structured_inputs:
            shapes = {entry.name: entry.dims or () for entry in self._declared}
            feeds = as_tensors(feeds, self._signature.structured_inputs, shapes)
        try:
            key = tuple([feeds[name].shape for name in self._open_names])
            model: Model | None = self._find_model(key)
        except (AttributeError, LookupError, TypeError):
            model = None  # compiled outside this handler, so that its errors stand alone
        return (model or self._model_for(feeds)).run(output_names, feeds, run_options)

    def _state_plan(self, pairs: Pairs | None) -> StatePlan:
        return plan_state(self.get_inputs(), self.get_outputs(), self._open_sizes, (), pairs)

    @cached_property
    def _open_sizes(self) -> OpenSizes:
        """What the operators demand of the sizes tells with which shapes a state must start."""
        try:
            with warnings.catch_warnings(action="ignore"):
                binding = replace(self._options.binding, is_open=True)
                return read_model(self._loaded, binding, self._options.operators).sizes
        except OpenSizeError:
            return OpenSizes()

    def _model_for(self, feeds: Mapping[str, Any]) -> Model:
        tensors = map(_describe, self._declared)
        check_names(feeds, {x.name: f"{x.dtype}{shape_text(x.shape, ',')}" for x in tensors}, self._signature)
        shapes = {x.name: as_array(x.name, feeds[x.name], DType.of(x.dtype)).shape for x in self._declared}
        key = tuple(shapes[name] for name in self._open_names)
        with suppress(KeyError):  # shapes that are known never wait for others to compile
            return self._find_model(key)
        with compiling:
            model = self._by_shapes.get(key) or self._specialised(shapes)  # another thread may have been first
            self._by_shapes[key] = model
            return self._find_model(key)

    def _specialised(self, shapes: Mapping[str, Shape]) -> Model:
        for entry in self._declared:
            shape = shapes[entry.name]
            if not entry.admits(shape):
                raise ShapeError(f"{entry}, which {list(shape)} does not fit. Keep the sizes that are numbers.")
        options = replace(self._options, binding=replace(self._options.binding, shapes=shapes))
        program, _ = compile_prepared(prepare(self._loaded, options), options, self._db, self._strict, self._weights)
        return Model(program, options.threads, self._workspaces)


def _unpickled(loaded: Loaded, options: bytes, *others: Any) -> OpenModel:
    return OpenModel(loaded, pickle.loads(options), *others)


def _describe(entry: Declared) -> TensorInfo:
    return TensorInfo(entry.name, [None if dim == UNNAMED else dim for dim in entry.dims or ()], str(entry.dtype))
