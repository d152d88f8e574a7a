"""Run a model on samples with more outputs, to see its activations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from strop.compiler.driver import compile_plan
from strop.compiler.options import Options
from strop.compiler.plan import choose_plan
from strop.compiler.prepare import Prepared
from strop.compiler.samples import Feeds
from strop.graph.fusion import fuse
from strop.graph.graph import Node, Value
from strop.graph.precision.calibrated.routes import Channels
from strop.ir.loops import Array
from strop.ir.sizes import nominal, value_of
from strop.measure.machines.loaded import LocalMachine
from strop.ops import Transpose
from strop.records import RecordStore
from strop.targets import resolve_target

_MOST_BYTES = 512 << 20  # of the activations that one run gives. For more, the samples are run again


def activations(
    model: Prepared, options: Options, tensors: Sequence[Channels], samples: Sequence[Feeds]
) -> Iterator[tuple[Channels, Array]]:
    """Yield each of these tensors of `model.wide` for each sample, with its channels last.

    They are computed in this process, whatever device the model is for.
    """
    here = replace(options, target=resolve_target(None), other_device=None) if options.other_device else options
    for batch in _batches(model, tensors):
        probe = _with_outputs(model, batch)
        with RecordStore(None) as no_records:
            program = compile_plan(probe, choose_plan(probe, here, no_records), here)
        loaded = LocalMachine().load_model(program, 1, samples[0])
        for feeds in samples:
            loaded.feed(feeds)
            yield from zip(batch, loaded.run(is_checked=False))


def _batches(model: Prepared, tensors: Sequence[Channels]) -> Iterator[list[Channels]]:
    batch: list[Channels] = []
    held = 0
    for x in tensors:
        size = x.value.type.nbytes
        nbytes = max((value_of(size, course.values) for course in model.graph.expected), default=nominal(size))
        if batch and held + nbytes > _MOST_BYTES:
            yield batch
            batch, held = [], 0
        batch.append(x)
        held += nbytes
    if batch:
        yield batch


def _with_outputs(model: Prepared, tensors: Sequence[Channels]) -> Prepared:
    outputs: dict[str, Value] = {}
    for number, x in enumerate(tensors):
        order = (*(other for other in range(len(x.value.shape)) if other != x.axis), x.axis)
        outputs[f"activation{number}"] = Node.of(Transpose(order), [x.value], ["calibration"])
    views = [node for node in outputs.values() if isinstance(node, Node)]
    graph = replace(model.wide.graph, nodes=(*model.wide.graph.nodes, *views), outputs=outputs, checks={})
    graph = graph.without_dead_nodes()
    fused = replace(model.wide, graph=graph, groups=fuse(graph, "fuse" in model.wide.kernel_passes))
    kernels = replace(fused.kernels(), expected=model.graph.expected)
    return replace(model, graph=kernels, fused=fused, open_sites={})
