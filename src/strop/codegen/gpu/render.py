"""Render a kernel for a GPU, and refuse what the device cannot run."""

from strop.codegen.gpu.indices import TOO_LARGE
from strop.codegen.gpu.opencl import OpenClWriter
from strop.codegen.gpu.shader import Reach, ShaderLaunch, joined
from strop.codegen.gpu.wgsl import WgslWriter
from strop.codegen.gpu.writer import Writer
from strop.codegen.kernel import Module
from strop.errors import UnsupportedError
from strop.ir.loops import LoopKernel, ceil_div
from strop.targets.gpu import Gpu, Language

_PLACEHOLDER = "stage_name_"


_WRITERS: dict[Language, type[Writer]] = {"opencl": OpenClWriter, "wgsl": WgslWriter}


def scratch_bytes(kernel: LoopKernel) -> int:
    """Return the size of a kernel's one scratch buffer: the shared part, then a private part for every work item."""
    return kernel.shared_bytes + kernel.private_bytes * max((stage.items for stage in kernel.stages), default=0)


def render_for_gpu(kernel: LoopKernel, gpu: Gpu) -> Module:
    reaches = _reaches(kernel)
    stages = []
    for number, stage in enumerate(kernel.stages):
        name = f"{_PLACEHOLDER}{number}"
        writer = _WRITERS[gpu.language](kernel, stage, gpu)
        source = writer.source(name)
        # A work item is a whole group if the stage numbers its threads, and otherwise one thread.
        groups = ceil_div(stage.items, stage.group_size) if stage.thread is None else stage.items
        launch = ShaderLaunch(name, groups, stage.group_size, tuple(reaches[position] for position in writer.arguments))
        _check_limits(launch, writer, gpu)
        stages.append((launch, source))
    return Module.named_by_digest(joined(stages), _PLACEHOLDER, len(stages))


def _reaches(kernel: LoopKernel) -> list[Reach]:
    """Return the memory behind each argument: the inputs, the output and the scratch."""
    reaches = [Reach(position, before, length) for position, (before, length) in enumerate(kernel.reaches)]
    for position, packing in kernel.packings.items():
        reaches[position] = Reach(position, 0, packing.nbytes)
    return [*reaches, Reach(len(reaches), 0, scratch_bytes(kernel))]


def _check_limits(launch: ShaderLaunch, writer: Writer, gpu: Gpu) -> None:
    device = gpu.name or "every such GPU"
    largest = launch.largest_argument
    if len(launch.arguments) > gpu.most_arguments:
        raise UnsupportedError(
            f"it has {len(launch.arguments)} operands, and {device} allows {gpu.most_arguments}. Try --opt-level 1"
        )
    if largest > gpu.argument_bytes:
        raise UnsupportedError(
            f"it has an operand of {largest:,} bytes, and {device} allows {gpu.argument_bytes:,}. Use smaller shapes"
        )
    if launch.threads > gpu.most_threads or writer.local_bytes > gpu.local_bytes:
        raise UnsupportedError(
            f"its work-groups have {launch.threads} threads and {writer.local_bytes:,} bytes of local memory, and "
            f"{device} allows {gpu.most_threads} and {gpu.local_bytes:,}. Use another schedule"
        )
    if max(launch.groups * launch.threads, writer.kernel.private_bytes * writer.stage.items) >= 1 << 31:
        raise UnsupportedError(TOO_LARGE)
    if gpu.most_turns and writer.turns > gpu.most_turns:
        raise UnsupportedError(
            f"its loops take up to {writer.turns:,} turns, and {device} stops after {gpu.most_turns:,}. "
            "Choose another target"
        )
