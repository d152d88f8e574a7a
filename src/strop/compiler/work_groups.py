"""Fit a kernel's work-groups to what an OpenCL driver allows for that kernel.

The limit may be far below the device's own, as it depends on the registers that the kernel uses. It is known only
once the driver has compiled the kernel.
"""

from dataclasses import replace

from strop.compiler.build import BuiltKernel, build
from strop.graph.task import Variant
from strop.codegen.gpu.drivers.driver import GroupTooLarge, KernelRefused
from strop.codegen.gpu.drivers.opening import driver_of
from strop.targets import Target
from strop.templates import Schedule


def with_fitting_groups(kernel: BuiltKernel, variant: Variant, schedule: Schedule, target: Target) -> BuiltKernel:
    """The kernel itself if it fits, or else the same schedule built with smaller work-groups."""
    if not target.gpu or target.gpu.language != "opencl":
        return kernel
    driver = driver_of(target)
    while True:  # each turn lowers the limit, and `build` refuses groups that exceed it
        try:
            with driver.failures():
                driver.compiled(kernel.code.decode())
        except GroupTooLarge as refusal:
            lesser_gpu = replace(target.gpu, most_threads=refusal.most_threads)
            kernel = build(variant, schedule, replace(target, gpu=lesser_gpu))
        except KernelRefused:
            return kernel  # smaller groups would not help; loading reports it under the kernel's name
        else:
            return kernel
