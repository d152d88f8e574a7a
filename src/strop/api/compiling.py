"""`strop.compile`."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from strop.api.devices import Devices
from strop.api.extensions.plugins import Plugins, options_of
from strop.api.fleet import RecordsOf, building_for_each, first_target
from strop.api.models import ExampleInputs, TorchModel, as_source
from strop.codegen.program import Program
from strop.compiler.driver import compile_model, compile_prepared
from strop.compiler.expected import SizeHints
from strop.compiler.expecting import expected_of_program
from strop.compiler.options import Dims, Names, Options, Shapes
from strop.compiler.prepare import Prepared, prepare, prepare_open
from strop.compiler.program_cache import MANY_OBJECTS, ProgramCache
from strop.compiler.samples import Inputs
from strop.compiler.several_targets import distinct_programs
from strop.compiler.tolerance import ToleranceLike
from strop.errors import InputError, OpenSizeError, UnsupportedError, noting_warnings
from strop.graph.pipeline import Pipeline
from strop.graph.straighten import require_no_sizes_from_data
from strop.ir.loops import Array
from strop.runtime import Model
from strop.runtime.model import model_of
from strop.system.files import PathLike
from strop.system.footprint import fewer_collections, release_compiler_memory
from strop.system.memory import unlock_mapped_files
from strop.targets.lists import Targets

if TYPE_CHECKING:
    from strop.frontends.onnx.inputs import Declared
    from strop.frontends.onnx.source import Loaded, Source

_TRIED_SIZE = 64  # for every open dimension; most models take it


def compile(
    model: "Source | TorchModel",
    *,
    example_inputs: ExampleInputs = None,
    inputs: Inputs = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    target: Targets = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    tolerance: ToleranceLike = None,
    strict: bool = False,
    max_shapes: int = 32,
    device: Devices = None,
    records_of: RecordsOf = None,
) -> Model:
    """Compile a model to native code, and return it ready to run.

    Each kernel gets the best schedule in the tuning database, or a good default if it was never tuned.

    Example:
        model = strop.compile("zoo:tiny", threads=1)
        model.save("tiny.strop")

    A dimension that you do not fix stays open, and the one program takes any size there. In three cases the model is
    compiled again for each new shape: on a GPU, with a plugin that does not declare `handles_open_sizes`, and with a
    node that needs a size as a number. See docs/explanation/sizes.md.

    model: A path, `zoo:NAME`, `hf://org/repo/file.onnx`, the bytes of an ONNX file, or an `onnx.ModelProto`. From
        PyTorch, it may be a module, an `ExportedProgram`, an `ONNXProgram` or the path of a `.pt2` file. See
        docs/reference/pytorch.md.
    example_inputs: For a PyTorch module, the arguments of one call: a tensor, a tuple, or a dict of keyword arguments.
        If you give a list of calls, the axes whose sizes differ stay open.
    inputs: One request, as a dict of arrays or an `.npz` file. It fixes the shapes. Or sample requests, as a list of
        such dicts or a folder of such files. They leave the shapes open, and say which sizes to expect.
    shapes: The shapes of inputs that have open dimensions, such as `{"x": (1, 3, 224, 224)}`.
    dims: The sizes of open dimensions, such as `{"batch": 1, "seq": (8, 512)}`. A number fixes the dimension. A range
        leaves it open, and says which sizes to expect.
    outputs: The names of tensors to compute instead of the model's own outputs.
    opt_level: Level 0 folds only what the shapes need. Level 1 also folds constants and batch norm. Level 2 adds fusion
        and the channels-last layout. Level 3, the default, adds the choices that are searched over the whole graph.
    pipeline: A `Pipeline`, which adds or disables passes and forces layouts or precisions.
    plugins: Operators, templates, passes and strategies made with `strop.extend`, or modules or Python files that hold
        them. See docs/extending/README.md.
    target: The instruction set, such as `"avx2"`. By default it is the best that this processor runs. For a GPU, give
        `"opencl"`, `"vulkan:1"` or `"metal"`. With a list, or text such as `"avx2,avx512"`, the model holds code for
        each target and runs the best that it can. See docs/reference/targets.md.
    threads: The number of threads. By default it is the number of physical cores that the process may use.
    db: The tuning database, as a path or a `Database`. By default it is the file that `STROP_DB` names, or else
        `tuning.db` in your data folder.
    exact: Turn off the templates `winograd`, `small_winograd`, `strassen` and `paired`, and ignore an `accuracy_level`
        of 4. The model is then slower, but closer to plain float32.
    tolerance: The error to allow in return for speed. A number such as `2e-3` is a share of an output's largest
        magnitude. Text such as `"cosine=1e-4"`, or a `Tolerance`, chooses another metric. Strop uses the fastest plan
        that was tuned for this tolerance or a tighter one. If there is none, it narrows the precision as far as a quick
        run on `inputs`, or on noise, shows to be safe. See docs/explanation/precision.md.
    strict: Raise `NotTunedError` if a task that can be tuned has no verified trial on this device. A model that is
        compiled for each shape raises it from the run that meets such a shape.
    max_shapes: If the model is compiled for each shape, the number of shapes whose code is kept.
    device: Build for another machine, such as `"ssh://user@host"`, with its target, threads and records. With a list,
        each kind of device gets its own code. See docs/reference/devices.md.
    records_of: Build for another machine without connecting to it. Give any part of its description in the records, or
        a list with one for each target. You may leave it out if this machine has no records for `target` and only one
        other device has.
    """
    first = first_target(target)
    options = options_of(shapes, first, threads, exact, dims, outputs, opt_level, pipeline, plugins, inputs, tolerance)
    each = building_for_each(options, device, records_of, target, threads, db)
    if not isinstance(max_shapes, int) or max_shapes < 1:
        raise InputError(f"max_shapes must be a whole number from 1 up, not {max_shapes!r}.")
    with fewer_collections():
        compiled = _cached_or_compiled(as_source(model, example_inputs, each[0]), each, db, strict, max_shapes)
    if type(compiled) is Model and len(compiled._program.objects) >= MANY_OBJECTS:
        release_compiler_memory()
    unlock_mapped_files()
    return compiled


def _cached_or_compiled(
    model: "Source", each: Sequence[Options], db: PathLike | None, strict: bool, max_shapes: int
) -> Model:
    """`each` has the options of each target."""
    caches = [ProgramCache(options, db, strict) for options in each]
    # Most models are one local file, and are found without being parsed. `zoo:` and `hf:` name no such file.
    if isinstance(model, str | os.PathLike) and ":" not in os.path.splitdrive(model)[1]:
        sources = (Path(model).absolute(),)
        found = [program for cache in caches if (program := cache.find(sources))]
        if len(found) == len(each):
            return _read_from(sources, _model_for(each, found))
    if len(each) == 1:
        return _for_one_target(model, each[0], caches[0], db, strict, max_shapes)
    return _for_several_targets(model, each, caches, db, strict)


def _for_one_target(
    model: "Source", options: Options, cache: ProgramCache, db: PathLike | None, strict: bool, max_shapes: int
) -> Model:
    """If one program cannot serve every size, the result compiles itself for each shape."""
    # These are imported only now, since onnx takes time and memory.
    from strop.api.open_model import OpenModel
    from strop.frontends.sources import load_model

    loaded = load_model(model)
    sources = loaded.files
    program = cache.find(sources)
    if program is None:
        with noting_warnings() as warned:
            prepared = _prepared_for_every_size(loaded, options)
            if isinstance(prepared, str):
                options = replace(options, hints=SizeHints(), feeds=None)  # each run will say what its sizes are
                return _read_from(sources, OpenModel(loaded, options, db, strict, max_shapes, reason=prepared))
            del loaded  # with any weights that the graph does not use
            program, _ = compile_prepared(prepared, options, db, strict)
            del prepared  # with the weights as they were before packing
        if not warned:
            cache.keep(sources, program)
    return _read_from(sources, _model_for([options], [program]))


def _for_several_targets(
    model: "Source", each: Sequence[Options], caches: Sequence[ProgramCache], db: PathLike | None, strict: bool
) -> Model:
    """If one program cannot serve every size, a `ShapeError` asks for the shapes."""
    from strop.frontends.sources import load_model

    loaded = load_model(model)
    programs = []
    for options, cache in zip(each, caches):
        program = cache.find(loaded.files)
        if program is None:
            with noting_warnings() as warned:
                program, _ = compile_model(loaded, options, db, strict)
            if not warned:
                cache.keep(loaded.files, program)
        programs.append(program)
    return _read_from(loaded.files, _model_for(each, programs))


def _model_for(each: Sequence[Options], programs: Sequence[Program]) -> Model:
    kept = distinct_programs([options.target for options in each], programs)
    return model_of(list(kept.values()), each[0].threads if len(each) == 1 else None)


def _read_from(sources: Sequence[PathLike], model: Model) -> Model:
    model._sources = sources
    return model


def _prepared_for_every_size(loaded: "Loaded", options: Options) -> Prepared | str:
    """Prepare one program for every size that the options leave open, or return the reason why there can be none."""
    from strop.frontends.onnx import read_model
    from strop.frontends.onnx.interface import open_inputs

    try:
        declared = open_inputs(loaded, options.binding)
    except UnsupportedError:
        read_model(loaded, options.binding, options.operators)  # whose refusal lists the other obstacles too
        raise
    if not any(entry.is_open for entry in declared):
        return prepare(loaded, options)
    reason = options.fixed_shape_reason
    if reason:
        try:  # what no size can cure is refused now, and not in some later run
            graph = read_model(loaded, replace(options.binding, is_open=True), options.operators)
        except OpenSizeError:
            _require_that_shapes_help(loaded, options, declared)
        else:
            require_no_sizes_from_data(graph, reason)
        return reason
    try:
        return prepare_open(loaded, options)
    except OpenSizeError as error:
        reason = str(error).rstrip(".")
    _require_that_shapes_help(loaded, options, declared)
    if all(entry.dims is not None for entry in declared):
        warnings.warn(f"{loaded.name} is compiled again for each new shape, which is slow: {reason}.", stacklevel=5)
    return reason


def _require_that_shapes_help(loaded: "Loaded", options: Options, declared: Sequence["Declared"]) -> None:
    """Refuse a model in which a size that is needed as a number stays open at fixed shapes, since a run decides it."""
    from strop.frontends.onnx import read_model

    shapes = {x.name: tuple(_TRIED_SIZE if isinstance(dim, str) else dim for dim in x.dims or ()) for x in declared}
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = read_model(loaded, replace(options.binding, shapes=shapes, dims={}), options.operators)
    except OpenSizeError as error:
        raise UnsupportedError(f"{error}. A run decides a size there, so fixed shapes would not help.") from None
    except InputError:
        return  # the model does not take these shapes, so only a run can tell
    if options.fixed_shape_reason:
        require_no_sizes_from_data(graph, options.fixed_shape_reason)


def seeded_feeds(model: Model, seed: int) -> dict[str, Array]:
    """Return noise for a model's inputs. Open sizes are the middling ones of those that it was compiled for."""
    return dict(expected_of_program(model._program.manifest, SizeHints()).middling_noise(seed))
