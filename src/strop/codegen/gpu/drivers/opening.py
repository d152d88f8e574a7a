"""Finding the GPU for a program, and its driver."""

import threading
from dataclasses import replace

import msgspec

from strop.codegen.gpu.shader import stages_of
from strop.errors import InputError
from strop.codegen.gpu.drivers.driver import Driver
from strop.codegen.program import Manifest, Program
from strop.targets import Target, resolve_target
from strop.targets.gpu import LANGUAGES
from strop.targets.host_gpus import devices, gpu_like, refuse_after_fork

_drivers: dict[tuple[str, int], Driver] = {}
_opening = threading.Lock()


def driver_of(target: Target) -> Driver:
    """One for each GPU in a process."""
    assert target.gpu
    refuse_after_fork()
    number = gpu_like(target.name, target.gpu).number
    with _opening:
        if (target.name, number) not in _drivers:
            _drivers[target.name, number] = _open(target.name, devices(target.name)[number][1])
        return _drivers[target.name, number]


def _open(api: str, handle: object) -> Driver:
    if api == "opencl":
        from strop.codegen.gpu.drivers.opencl import OpenCl

        return OpenCl(handle)
    from strop.codegen.gpu.drivers.webgpu import WebGpu

    return WebGpu(handle)


def placed(program: Program, name: str | None) -> Program:
    """A stored program on the GPU of that name; with none, on one like its own, else on the first that can run it."""
    manifest = program.manifest
    target = resolve_target(name) if name else _usual_target(manifest)
    if not (manifest.gpu and target.gpu and manifest.gpu.language == target.gpu.language):
        raise InputError(
            f"the model is compiled for {manifest.target}, not for {target.name}. "
            "Name no other target, or compile the model again."
        )
    if excess := _excess(program, target):
        raise InputError(f"{target.gpu.name} cannot run this model: {excess}. Compile it again for that device.")
    return replace(program, manifest=msgspec.structs.replace(manifest, target=target.name, gpu=target.gpu))


def _usual_target(manifest: Manifest) -> Target:
    assert manifest.gpu
    apis = (api for api, language in LANGUAGES.items() if language == manifest.gpu.language and devices(api))
    api = next(apis, manifest.target)
    return resolve_target(f"{api}:{gpu_like(api, manifest.gpu).number}")


def _excess(program: Program, target: Target) -> str | None:
    """The driver itself refuses what needs too much local memory, or a type that it lacks."""
    gpu, own = target.gpu, program.manifest.gpu
    assert gpu and own
    if gpu.most_turns and not 0 < (own.most_turns or 0) <= gpu.most_turns:
        return f"it leaves loops after {gpu.most_turns:,} turns, and {own.name} does not"
    for launch, _ in (stage for text in program.objects for stage in stages_of(text.decode())):
        for what, needed, allowed in (
            ("threads in a work-group", launch.threads, gpu.most_threads),
            ("operands", len(launch.arguments), gpu.most_arguments),
            ("bytes in an operand", max((x.length for x in launch.arguments), default=0), gpu.argument_bytes),
        ):
            if needed > allowed:
                return f"a kernel has {needed:,} {what}, and it allows {allowed:,}"
    return None
