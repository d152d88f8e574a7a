"""Open a GPU's driver. Its library is imported only then."""

import threading

from strop.codegen.gpu.drivers.driver import Driver
from strop.targets import Target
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
