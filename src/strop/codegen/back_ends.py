"""Find the back end of a target, of a target's name, or of a program."""

from dataclasses import replace
from functools import cache

from strop.codegen.cpu.back_end import CpuBackEnd
from strop.codegen.gpu.back_end import GpuBackEnd
from strop.codegen.interface import BackEnd
from strop.codegen.program import Manifest
from strop.errors import InputError
from strop.targets import TARGETS, Target
from strop.targets.features import ARCHITECTURES
from strop.targets.host_gpus import as_target, names_gpu
from strop.templates import Template


def built_in_templates() -> tuple[type[Template], ...]:
    return (*CpuBackEnd.templates, *GpuBackEnd.templates)


@cache
def back_end_of(target: Target) -> BackEnd:
    """Return the target's back end. There is one in a process, since it holds threads and loaded kernels."""
    return back_end_named(target.name)(target)


def back_end_named(target_name: str | None) -> type[BackEnd]:
    """Return the class of back end for a name such as `avx2` or `opencl:1`. This looks for no device."""
    return GpuBackEnd if names_gpu(target_name or "") else CpuBackEnd


def target_of(manifest: Manifest) -> Target:
    """Return the target that a program was compiled for, with only the extensions that it uses."""
    if manifest.gpu and names_gpu(manifest.target):
        return as_target(manifest.target, manifest.gpu)
    if manifest.target not in TARGETS:
        raise InputError(f"the model is compiled for {manifest.target}, which this Strop does not know. Upgrade Strop.")
    target = replace(TARGETS[manifest.target], system=manifest.system, extensions=frozenset(manifest.extensions))
    unknown = sorted(target.extensions - ARCHITECTURES[target.architecture].features.keys())
    if unknown:
        raise InputError(f"the model uses {', '.join(unknown)}, which this Strop does not know. Upgrade Strop.")
    return target
