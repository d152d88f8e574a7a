"""The back end for GPUs."""

from dataclasses import replace
from functools import cached_property

import msgspec

from strop.codegen.gpu import probes
from strop.codegen.gpu.drivers.driver import LEAST_DISPATCH_SECONDS, GroupTooLarge, KernelRefused
from strop.codegen.gpu.drivers.opening import driver_of
from strop.codegen.gpu.loaded import Activations, GpuProgram
from strop.codegen.gpu.render import render_for_gpu, scratch_bytes
from strop.codegen.gpu.runner import GpuRunner
from strop.codegen.gpu.shader import stages_of
from strop.codegen.interface import BackEnd, ImportedLater, Listings, Probe, Remark, wrong_target
from strop.codegen.kernel import BuiltKernel, Module
from strop.codegen.program import Program
from strop.errors import InputError
from strop.ir.loops import LoopKernel
from strop.targets import Device, Target, resolve_target
from strop.targets.facts import Facts
from strop.targets.gpu import BINDING_ALIGNMENT, LANGUAGES, Gpu
from strop.targets.host_gpus import as_target, devices, gpu_like
from strop.targets.target import KIB, MIB
from strop.templates import Template


class GpuBackEnd(BackEnd):
    templates = ImportedLater[tuple[type[Template], ...]]("strop.codegen.gpu.template_list", "TEMPLATES")
    automatic_template = ImportedLater[type[Template]]("strop.codegen.gpu.template_list", "AUTOMATIC")
    # These passes serve a processor's hardware.
    skipped_passes = frozenset(
        {"pack_weights", "pack_float_weights", "use_integers", "fuse_ranges", "fuse_means", "strips", "layout_search"}
    )

    can_cross_compile = False
    handles_open_sizes = False
    makes_object_code = False
    may_refuse_kernels = True
    launches_on_threads = False
    alignment = BINDING_ALIGNMENT  # with less, the bindings of neighbours could overlap, which costs WebGPU a copy

    needs_one_process = True  # each would compile every kernel again, and one that hung would stall the others
    least_call_seconds = LEAST_DISPATCH_SECONDS
    most_timed_calls = 24  # the device times each by itself, and queueing one takes longer than a small kernel
    noise_calls = 50

    device_kind = "gpu"
    cache_names = ("its cache",)
    watched_memory = "output and scratch"
    slow_build_advice = "building them, which the GPU's driver does. Narrow the search with --top, or give more time"
    failure_advice = "Check its driver"
    small_kernel_advice = "Try a larger batch"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        assert target.gpu
        self.gpu = target.gpu

    def accepts(self, template: type[Template]) -> bool:
        return template.for_gpu

    def target_of(self, device: Device) -> Target | None:
        if device.target not in LANGUAGES:
            return None
        if (device.target, device.processor) == (self.target.name, self.gpu.name):
            return self.target
        # Another GPU may not be in this machine, so it is taken to be a typical one.
        return as_target(device.target, Gpu(LANGUAGES[device.target], device.processor))

    def render(self, kernel: LoopKernel) -> Module:
        return render_for_gpu(kernel, self.gpu)

    def build(self, kernel: LoopKernel, module: Module) -> BuiltKernel:
        """The driver compiles the text when the kernel is loaded, and has a cache of its own."""
        stages = tuple(zip(module.symbols, (stage.items for stage in kernel.stages)))
        code = module.text.encode()
        return BuiltKernel(module.digest, code, stages, kernel.packings, scratch_bytes(kernel), private_bytes=0)

    def stricter_target(self, kernel: BuiltKernel) -> Target | None:
        """An OpenCL driver may allow a kernel far smaller work-groups than the device's own limit.

        That depends on the registers that the kernel uses, so it is known only once the driver has compiled it.
        """
        if self.gpu.language != "opencl":
            return None
        driver = driver_of(self.target)
        try:
            with driver.failures():
                driver.compiled(kernel.code.decode())
        except GroupTooLarge as refusal:
            return replace(self.target, gpu=replace(self.gpu, most_threads=refusal.most_threads))
        except KernelRefused:
            pass  # smaller groups would not help; loading reports it under the kernel's name
        return None

    @property
    def largest_buffer(self) -> int:
        return self.gpu.buffer_bytes

    def complete(self, program: Program) -> Program:
        """Record the device, so that loading can find one like it."""
        return _for_device(program, self.target)

    @property
    def load_seconds(self) -> float:
        return 0.7 if self.gpu.is_cpu or self.gpu.language == "opencl" else 0.3

    def target_here(self, name: str | None) -> Target:
        """With no name, it takes a GPU like the one that the program was compiled for, or else the first."""
        target = resolve_target(name or self._usual_name())
        if not target.gpu or target.gpu.language != self.gpu.language:
            raise wrong_target(self.target, target)
        return target

    def place(self, program: Program, target: Target) -> Program:
        assert target.gpu
        if excess := self._excess(program, target.gpu):
            raise InputError(f"{target.gpu.name} cannot run this model: {excess}. Compile it again for that device.")
        return _for_device(program, target)

    def _usual_name(self) -> str:
        """WGSL runs through Vulkan or Metal, whichever this machine has."""
        present = (api for api, language in LANGUAGES.items() if language == self.gpu.language and devices(api))
        api = next(present, self.target.name)
        return f"{api}:{gpu_like(api, self.gpu).number}"

    def _excess(self, program: Program, other: Gpu) -> str | None:
        """Say which limit of another GPU the program exceeds. The driver itself checks local memory and types."""
        if other.most_turns and not 0 < (self.gpu.most_turns or 0) <= other.most_turns:
            return f"it leaves loops after {other.most_turns:,} turns, and {self.gpu.name} does not"
        for text in program.objects:
            for launch, _ in stages_of(text.decode()):
                for what, needed, allowed in (
                    ("threads in a work-group", launch.threads, other.most_threads),
                    ("operands", len(launch.arguments), other.most_arguments),
                    ("bytes in an operand", launch.largest_argument, other.argument_bytes),
                ):
                    if needed > allowed:
                        return f"a kernel has {needed:,} {what}, and it allows {allowed:,}"
        return None

    def new_workspaces(self) -> Activations:
        return Activations()

    def load(self, program: Program, threads: int, workspaces: Activations) -> GpuProgram:
        return GpuProgram(program, self.gpu, driver_of(self.target), workspaces)

    @cached_property
    def runner(self) -> GpuRunner:
        return GpuRunner(self.gpu, driver_of(self.target))

    @property
    def is_simulated(self) -> bool:
        return self.gpu.is_cpu

    def arithmetic_probe(self, threads: int, machine: Facts) -> Probe:
        return probes.arithmetic(self.gpu)

    def memory_probes(self, threads: int) -> list[Probe]:
        return [probes.reading(self.gpu, self.target.lanes, is_cached) for is_cached in (True, False)]

    def listings(self, kernel: LoopKernel) -> Listings:
        return Listings(shader=self.render(kernel).text)

    def remarks(self, machine: Facts, threads: int) -> list[Remark]:
        gpu = self.gpu
        remedy = "It can check answers. Its timings say nothing about a GPU." if gpu.is_cpu else ""
        group = f"{gpu.most_threads} threads and {gpu.local_bytes // KIB} KiB in a work-group"
        memory = f"{gpu.argument_bytes // MIB:,} MiB a tensor, {gpu.buffer_bytes // MIB:,} a buffer"
        return [Remark("gpu", gpu.description, remedy), Remark("limits", f"{group}; {memory}")]


def _for_device(program: Program, target: Target) -> Program:
    return replace(program, manifest=msgspec.structs.replace(program.manifest, target=target.name, gpu=target.gpu))
