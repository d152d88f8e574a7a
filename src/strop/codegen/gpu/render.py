"""Render a kernel for a GPU, and refuse what the device cannot run."""

from strop.codegen.gpu.indices import TOO_LARGE
from strop.codegen.gpu.opencl import OpenClWriter
from strop.codegen.gpu.shader import Launch, Reach, joined
from strop.codegen.gpu.wgsl import WgslWriter
from strop.codegen.gpu.writer import Writer
from strop.codegen.kernel import Module
from strop.errors import UnsupportedError
from strop.ir.loops import LoopKernel, ceil_div
from strop.targets.gpu import Gpu

_PLACEHOLDER = "stage_name_"


def scratch_bytes(kernel: LoopKernel) -> int:
    """Every work item's private scratch follows the shared."""
    return kernel.shared_bytes + kernel.private_bytes * max((stage.items for stage in kernel.stages), default=0)


def render_for_gpu(kernel: LoopKernel, gpu: Gpu) -> Module:
    reaches = [(0, kernel.packings[at].nbytes) if at in kernel.packings else x for at, x in enumerate(kernel.reaches)]
    reaches.append((0, scratch_bytes(kernel)))
    stages = []
    for number, stage in enumerate(kernel.stages):
        writer = (OpenClWriter if gpu.language == "opencl" else WgslWriter)(kernel, stage, gpu)
        source = writer.source(name := f"{_PLACEHOLDER}{number}")
        groups = ceil_div(stage.items, stage.group_size) if stage.thread is None else stage.items
        launch = Launch(name, groups, stage.group_size, tuple(Reach(at, *reaches[at]) for at in writer.arguments))
        _check_limits(launch, writer, gpu)
        stages.append((launch, source))
    return Module.named_by_digest(joined(stages), _PLACEHOLDER, len(stages))


def _check_limits(launch: Launch, writer: Writer, gpu: Gpu) -> None:
    device, largest = gpu.name or "every such GPU", max((reach.length for reach in launch.arguments), default=0)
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
