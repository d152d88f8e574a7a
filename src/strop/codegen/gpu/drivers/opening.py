"""Open a GPU's driver. Its library is imported only then."""

import threading

from strop.codegen.gpu.drivers.driver import Driver
from strop.targets import Target
from strop.targets.host_gpus import devices, gpu_like, refuse_after_fork

_drivers: dict[tuple[str, int], Driver] = {}
_opening = threading.Lock()


def driver_of(target: Target) -> Driver:
    """Return the driver of the target's GPU, or of the one here that is most like it. A process opens each once."""
    assert target.gpu
    refuse_after_fork()
    api = target.name
    number = gpu_like(api, target.gpu).number
    with _opening:
        if (api, number) not in _drivers:
            _, handle = devices(api)[number]
            _drivers[api, number] = _open(api, handle)
        return _drivers[api, number]


def _open(api: str, handle: object) -> Driver:
    if api == "opencl":
        from strop.codegen.gpu.drivers.opencl import OpenCl

        return OpenCl(handle)
    from strop.codegen.gpu.drivers.webgpu import WebGpu

    return WebGpu(handle)
