"""The model that a command runs: one that is compiled now, or a `.strop` file that agrees with the options."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

from strop.api.devices import RunPlace
from strop.codegen.back_ends import target_of
from strop.codegen.feeds import fits_shape, shape_text
from strop.codegen.program import Accuracy
from strop.compiler.driver import compile_prepared
from strop.compiler.expected import ExpectedSizes, SizeHints
from strop.compiler.expecting import expected_of_program
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.errors import InputError, Listing
from strop.frontends.binding import SOLE_INPUT
from strop.ir.tensor import Shape
from strop.runtime import Model, load
from strop.runtime.choosing import programs_for
from strop.runtime.file import is_program, read_programs
from strop.system.files import PathLike
from strop.targets import Target
from strop.targets.facts import Facts

if TYPE_CHECKING:
    from strop.frontends.onnx.source import Source


def is_compiled(model: "Source") -> TypeGuard[PathLike]:
    return isinstance(model, str | os.PathLike) and (os.fspath(model).lower().endswith(".strop") or is_program(model))


def runnable_model(
    model: "Source", place: RunPlace, db: PathLike | None, target: str | None, threads: int | None
) -> tuple[Model, ExpectedSizes]:
    """Compile a model, or load a `.strop` file that agrees with the options. Also return the sizes to run it at.

    `target` and `threads` are as the caller gave them, since a file has defaults of its own.
    """
    options = place.options
    if not is_compiled(model):
        prepared = prepare(model, options)
        return Model(compile_prepared(prepared, options, db, strict=False)[0], options.threads), prepared.expected
    binding = options.binding
    if place.facts:
        loaded = _loaded_for(place.facts, model, threads, [options.target] if target else [])
    else:
        loaded = load(model, threads=threads, target=target)
    manifest = loaded._program.manifest
    is_same = all(_takes_shape(loaded, name, tuple(shape)) for name, shape in binding.shapes.items())
    is_reshaped = not is_same or (binding.dims and not manifest.is_open) or binding.outputs
    if is_reshaped or options.exact or not fits_tolerance(loaded.accuracy, options) or not options.pipeline.is_usual:
        listed = Listing(f"{name!r} of shape {shape_text(shape)}" for name, shape in loaded._input_shapes.items())
        raise InputError(
            f"{os.fspath(model)} is already compiled, for {loaded.target} and inputs {listed}. "
            "Give such inputs and no --exact, --tolerance, --dim, --outputs or options of the pipeline, "
            "or give the ONNX model."
        ).quoting(listed)
    return loaded, expected_of_program(manifest, _hints_for_file(loaded, options))


def fits_tolerance(accuracy: Accuracy | None, options: Options) -> bool:
    """Whether the options give no tolerance, or the one that a file was compiled with."""
    return options.tolerance is None or (accuracy is not None and accuracy.tolerance == str(options.tolerance))


def _hints_for_file(model: Model, options: Options) -> SizeHints:
    """A file's sizes are open for good. So a size that would bind a dimension is a range of just that size."""
    if options.has_inputs:
        return options.hints
    sizes = dict(options.binding.dims)
    for axis in model._program.manifest.sizes.axes:
        shape = options.binding.shapes.get(axis.input) or options.binding.shapes.get(SOLE_INPUT, ())
        if axis.axis < len(shape):
            sizes[axis.places[0]] = shape[axis.axis]
    return SizeHints.of({**options.hints.ranges, **{name: (size, size) for name, size in sizes.items()}}, ())


def _takes_shape(model: Model, name: str, shape: Shape) -> bool:
    """Whether a compiled model agrees with a shape that the caller gave for one of its inputs."""
    if name in (*model._signature.spare_inputs, *model._signature.stored_inputs):
        return True
    declared = [own for own_name, own in model._input_shapes.items() if name in (own_name, SOLE_INPUT)]
    return any(fits_shape(shape, own) for own in declared)


def _loaded_for(device: Facts, path: PathLike, threads: int | None, targets: Sequence[Target]) -> Model:
    """Return the best program of a file that a device runs, among those for the targets if any are given."""
    programs = programs_for(read_programs(path), targets, os.fspath(path))
    runnable = [program for program in programs if device.runs(target_of(program.manifest))]
    if not runnable:
        built = (target_of(program.manifest) for program in programs)
        listed = " or ".join(f"{target.name} on {target.system}" for target in built)
        raise InputError(f"{device.processor} cannot run code for {listed}. Compile the model with --device.")
    program = next((x for x in runnable if device.features.issuperset(x.manifest.extensions)), runnable[-1])
    device.require_extensions(target_of(program.manifest))
    return Model(program, threads or min(program.manifest.threads, device.cores))
