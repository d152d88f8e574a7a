"""`strop.run`."""

from collections.abc import Mapping

from strop.api.compiling import fixed_model, seeded_feeds
from strop.api.devices import Devices, place_of
from strop.api.extensions.plugins import Plugins, options_of
from strop.compiler.prepare import Dims, Names, Shapes, with_shapes_of
from strop.frontends.onnx import Source
from strop.graph.pipeline import Pipeline
from strop.ir.loops import Array
from strop.measure.labs.devices import on_device
from strop.measure.work.models import run_program
from strop.system.files import PathLike


def run(
    model: Source,
    inputs: Mapping[str, Array] | None = None,
    *,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    device: Devices = None,
    seed: int = 0,
) -> list[tuple[str, Array]]:
    """Run a model or a `.strop` file once, on `inputs` or else on seeded noise. Returns each output with its name.

    device: where to run it, such as "ssh://user@host"; by default here.
    """
    options = options_of(
        with_shapes_of(inputs, shapes), target, threads, exact, dims, outputs, opt_level, pipeline, plugins
    )
    with place_of(options, device, target, threads) as place:
        compiled = fixed_model(model, place, db, target, threads)
        feeds = seeded_feeds(compiled, seed) if inputs is None else inputs
        program = compiled._program
        arrays = (
            on_device(place.worker, run_program, program, compiled.threads, feeds)
            if place.worker
            else compiled._loaded_program.run(feeds)
        )
    by_name = dict(zip(dict(program.manifest.outputs), arrays))
    return [(info.name, by_name[info.name]) for info in compiled.get_outputs()]
