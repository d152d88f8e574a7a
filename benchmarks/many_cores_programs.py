"""Compile a model for some thread count, and count the bytes that each of its kernels moves."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from strop.codegen.cpu.loaded import NativeProgram
from strop.compiler.build import BuiltKernel
from strop.compiler.driver import build_all, plan_on_record
from strop.compiler.expected import SizeHints
from strop.compiler.expecting import expected_of_program
from strop.compiler.link import link
from strop.compiler.options import Options
from strop.compiler.prepare import Prepared
from strop.graph.kernels import Kernel
from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.ir.loops import Array
from strop.ir.sizes import value_of
from strop.runtime import Model, load

PROMPT_TOKENS = 128


class Traffic(msgspec.Struct, frozen=True):
    """The bytes of one kernel, each counted once however many threads read it."""

    weights: int  # as they are packed
    activations: int  # its inputs and its output
    scratch: int = 0  # that its threads share

    @property
    def footprint(self) -> int:
        return self.activations + self.scratch

    @property
    def moved(self) -> int:
        """All but the weights. Scratch is written and then read."""
        return self.activations + 2 * self.scratch


class Compiled(NamedTuple):
    model: Model  # loaded for one thread
    traffic: dict[str, list[Traffic]]  # by request, and by kernel


def given_sizes(sizes: OpenSizes, dims: Mapping[str, int]) -> dict[str, int]:
    """Return the part of `dims` that names a model's open axes."""
    return {name: dims[name] for axis in sizes.axes for name in (axis.name, *axis.places) if name in dims}


def _feeds(model: Model, dims: Mapping[str, int]) -> dict[str, Array]:
    """An open axis that `dims` does not name gets a middling size."""
    manifest = model._program.manifest
    ranges = {name: (size, size) for name, size in given_sizes(manifest.sizes, dims).items()}
    return dict(expected_of_program(manifest, SizeHints.of(ranges, ())).middling_noise(0))


def requests_of(model: Model, dims: Mapping[str, int]) -> dict[str, Callable[[], object]]:
    """Return functions that run the model. A decoder has two: a prompt, and the step after it."""
    if not model._program.manifest.caches:
        feeds = _feeds(model, dims)
        return {"": lambda: model.run(None, feeds)}
    tokens = np.random.default_rng(0).integers(0, 100, (1, PROMPT_TOKENS + 1))
    state = model.new_state(room=2 * PROMPT_TOKENS)

    def prompt() -> None:
        state.reset()
        state.run(None, {"input_ids": tokens[:, :-1]}, last_only=True)

    def step() -> None:
        state.truncate(PROMPT_TOKENS)
        state.run(None, {"input_ids": tokens[:, -1:]})

    prompt()
    return {"prompt": prompt, "step": step}


def compile_for(prepared: Prepared, options: Options, db: Path, dims: Mapping[str, int]) -> Compiled:
    plan = plan_on_record(prepared, options, db)
    graph = plan.joined
    schedules = {variant: plan.schedules[variant] for variant in graph.variants()}
    built = build_all(graph, schedules, options.target)
    model = Model(link(graph, schedules, built, options.target, options.threads), threads=1)
    traffic = {}
    for name, run in requests_of(model, dims).items():
        sizes: SymbolValues = ()
        if model._program.manifest.is_open:
            run()
            assert isinstance(model._loaded_program, NativeProgram)
            sizes = model._loaded_program.last_course().values
        if graph.caches and "last_rows" in graph.sizes.settings:  # a course has the settings of a plain run
            number = graph.sizes.first_setting + graph.sizes.settings.index("last_rows")
            sizes = (*sizes[:number], 1, *sizes[number + 1 :])
        traffic[name] = [_traffic(kernel, built[kernel.variant], sizes) for kernel in graph.kernels]
    return Compiled(model, traffic)


def _traffic(kernel: Kernel, code: BuiltKernel, sizes: SymbolValues) -> Traffic:
    values = kernel.symbol_values(sizes)
    variant = kernel.variant.at(values) if kernel.variant.is_open else kernel.variant
    most_elements = max(variant.task.flops, variant.output.type.size)  # a lookup reads only a part of its table
    weights = 0
    activations = variant.output.type.nbytes
    for position, operand in enumerate(variant.inputs):
        nbytes = operand.dtype.nbytes(min(operand.type.size, most_elements))
        if position in code.packings:
            weights += code.packings[position].nbytes
        elif operand.constant:
            weights += nbytes
        else:
            activations += nbytes
    return Traffic(weights, activations, value_of(code.shared_bytes, values))


def save(compiled: Compiled, path: Path) -> None:
    path.with_suffix(".json").write_bytes(msgspec.json.encode(compiled.traffic))
    compiled.model.save(path)


def read(path: Path) -> Compiled:
    traffic = msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=dict[str, list[Traffic]])
    return Compiled(load(path, threads=1), traffic)
