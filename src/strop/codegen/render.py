"""A kernel's loop IR in the language of its target."""

from strop.codegen.cpu.render import render_for_processor
from strop.codegen.gpu.render import render_for_gpu
from strop.codegen.module import Module
from strop.ir.loops import LoopKernel
from strop.targets import Target


def render(kernel: LoopKernel, target: Target) -> Module:
    return render_for_gpu(kernel, target.gpu) if target.gpu else render_for_processor(kernel, target)
