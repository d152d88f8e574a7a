"""Finding this machine's GPUs. Their libraries are imported only when one is asked for."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from strop.errors import InputError, StropError
from strop.extras import how_to_install
from strop.system import host
from strop.targets.gpu import BINDING_ALIGNMENT, LANGUAGES, Gpu
from strop.targets.target import KIB, GpuTarget

_DRIVERS = {
    "opencl": "Install your GPU's OpenCL driver; on Debian, `apt install pocl-opencl-icd` runs on the processor",
    "vulkan": "Install your GPU's Vulkan driver; on Debian, `apt install mesa-vulkan-drivers libvulkan1`",
    "metal": "Metal needs a Mac. Elsewhere, use --target vulkan",
}
_LLVMPIPE_TURNS = 65535
_MOST_LOCAL_BYTES = 48 * KIB
_MOST_THREADS = 1024
_LARGEST_ARGUMENT = (1 << 31) - 1  # bytes; WGSL counts them in 32 bits
_NO_DISPLAY = "NODEVICE_SELECT"

_users: set[int] = set()  # the process that has loaded a driver


def refuse_after_fork() -> None:
    """A driver's threads do not survive a fork, so the child would hang."""
    if _users - {os.getpid()}:
        raise StropError(
            "a GPU cannot be used in a process that was forked after one was opened. "
            "Start processes with multiprocessing's 'spawn' method, or fork before the first use."
        )


def _library(api: str) -> Any:
    name, extra = ("pyopencl", "opencl") if api == "opencl" else ("wgpu", "webgpu")
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"--target {api} needs {name}. {how_to_install(extra)}") from None


def _opencl_devices(cl: Any) -> list[tuple[Gpu, Any]]:
    handles = []
    with suppress(cl.Error):  # there is no driver
        for platform in cl.get_platforms():
            with suppress(cl.Error):  # a broken driver must not hide those after it
                handles += platform.get_devices()
    return [(_describe_opencl(cl, device), device) for device in handles]


def _describe_opencl(cl: Any, device: Any) -> Gpu:
    return Gpu(
        "opencl",
        " ".join(device.name.split()),
        is_cpu=bool(device.type & cl.device_type.CPU),
        units=device.max_compute_units,
        vector_lanes=min(max(device.preferred_vector_width_float, 1), 16),
        most_threads=min(device.max_work_group_size, device.max_work_item_sizes[0], _MOST_THREADS),
        local_bytes=min(device.local_mem_size, _MOST_LOCAL_BYTES),
        most_arguments=device.max_parameter_size // 16,  # each takes a pointer and an offset
        argument_bytes=device.max_mem_alloc_size,
        buffer_bytes=device.max_mem_alloc_size,
        has_float64="cl_khr_fp64" in device.extensions,
    )


@contextmanager
def _without_display() -> Iterator[None]:
    """Mesa asks the desktop which GPU to list first, and complains on stderr where there is none."""
    if "XDG_RUNTIME_DIR" in os.environ or _NO_DISPLAY in os.environ:
        yield
        return
    os.environ[_NO_DISPLAY] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_DISPLAY]


def _webgpu_devices(wgpu: Any, api: str) -> list[tuple[Gpu, Any]]:
    with _without_display():
        with suppress(RuntimeError):  # wgpu has started already, and keeps its settings
            import_module("wgpu.backends.wgpu_native.extras").set_instance_extras(backends=["Vulkan", "Metal"])
        adapters = wgpu.gpu.enumerate_adapters_sync()
    return [(_describe_webgpu(x), x) for x in adapters if x.info["backend_type"].lower() == api]


def _describe_webgpu(adapter: Any) -> Gpu:
    name = adapter.info["device"]
    kind = adapter.info["adapter_type"]
    limits = adapter.limits
    guessed_units = {"CPU": host.logical_processors(), "DiscreteGPU": 48}  # WebGPU does not report them
    return Gpu(
        "wgsl",
        " ".join(name.split()),
        is_cpu=kind == "CPU",
        units=guessed_units.get(kind, Gpu.units),
        most_threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
        local_bytes=min(limits["max-compute-workgroup-storage-size"], _MOST_LOCAL_BYTES),
        most_arguments=limits["max-storage-buffers-per-shader-stage"] - 2,  # Metal counts two more
        # A binding may have to start before its tensor, to be aligned.
        argument_bytes=min(limits["max-storage-buffer-binding-size"], _LARGEST_ARGUMENT) - BINDING_ALIGNMENT,
        buffer_bytes=limits["max-buffer-size"],
        most_turns=_LLVMPIPE_TURNS if "llvmpipe" in name else None,
    )


@cache
def devices(api: str) -> list[tuple[Gpu, Any]]:
    """Return each device with its library's own handle. Real GPUs come before processors, and the largest first."""
    refuse_after_fork()
    library = _library(api)
    _users.add(os.getpid())
    found = _opencl_devices(library) if api == "opencl" else _webgpu_devices(library, api)
    found.sort(key=lambda pair: (pair[0].is_cpu, -pair[0].units))
    return [(replace(gpu, number=number), handle) for number, (gpu, handle) in enumerate(found)]


def names_gpu(name: str) -> bool:
    """Return whether a target's name starts with that of a GPU interface. This looks for no device."""
    return re.split(r"[:\s]", name.strip().lower())[0] in LANGUAGES


def gpus_of(api: str) -> list[Gpu]:
    if not devices(api):
        raise InputError(f"this machine has no {api} device. {_DRIVERS[api]}.")
    return [gpu for gpu, _ in devices(api)]


def gpu_like(api: str, wanted: Gpu) -> Gpu:
    """Return that very GPU if this machine has it, else one with the same name, else the first."""
    return min(gpus_of(api), key=lambda gpu: (gpu.name != wanted.name, gpu != wanted))


def gpu_target(name: str) -> GpuTarget:
    """Return the GPU that a name such as `opencl`, `vulkan:1` or `opencl:radeon` picks."""
    without_options = re.split(r"\s-", name.lower())[0]  # those of a TVM string are ignored
    api, _, wanted = map(str.strip, without_options.partition(":"))
    if api not in LANGUAGES:
        raise InputError(f"there is no target {name!r}. Choose among GPUs like opencl:1 or vulkan:radeon.")
    gpus = gpus_of(api)
    chosen = [gpu for gpu in gpus if (str(gpu.number) == wanted if wanted.isdigit() else wanted in gpu.name.lower())]
    if not chosen:
        listed = ", ".join(f"{api}:{gpu.number} ({gpu.name})" for gpu in gpus)
        raise InputError(f"this machine has no device {name!r}. Choose from {listed}.")
    return as_target(api, chosen[0])


def as_target(api: str, gpu: Gpu) -> GpuTarget:
    return GpuTarget.on(api, gpu, host.SYSTEM)
