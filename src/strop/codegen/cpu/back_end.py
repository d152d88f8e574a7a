"""The back end for processors."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from strop.codegen.cpu import probes
from strop.codegen.cpu.compilers import object_codes
from strop.codegen.cpu.in_place import NativeCaches
from strop.codegen.cpu.loaded import NativeProgram, Workspaces, require_runnable
from strop.codegen.cpu.machine import assembly, object_code
from strop.codegen.cpu.main import with_host_function
from strop.codegen.cpu.render import render_for_processor
from strop.codegen.cpu.runner import CpuRunner
from strop.codegen.interface import BackEnd, ImportedLater, Listings, Probe, Remark, wrong_target
from strop.codegen.kernel import BuiltKernel, Module
from strop.codegen.program import Program
from strop.ir.loops import ALIGNMENT, LoopKernel
from strop.targets import Device, Target, resolve_target
from strop.targets.facts import Facts
from strop.targets.target import FULL_NAMES, KIB
from strop.templates import Template, Workload


def _without_code(kernel: LoopKernel, module: Module) -> BuiltKernel:
    stages = tuple(zip(module.symbols, (stage.items for stage in kernel.stages)))
    rounds = tuple((symbol, stage.rounds) for symbol, stage in zip(module.symbols, kernel.stages) if stage.rounds != 1)
    threads = tuple((symbol, x.launch_threads) for symbol, x in zip(module.symbols, kernel.stages) if x.launch_threads)
    return BuiltKernel(
        module.digest,
        b"",
        stages,
        kernel.packings,
        kernel.shared_bytes,
        kernel.private_bytes,
        rounds=rounds,
        threads=threads,
        extensions=module.extensions,
    )


class CpuBackEnd(BackEnd):
    templates = ImportedLater[tuple[type[Template], ...]]("strop.codegen.cpu.template_list", "TEMPLATES")
    automatic_template = ImportedLater[type[Template]]("strop.codegen.cpu.template_list", "AUTOMATIC")
    skipped_passes = frozenset({"use_floats"})

    can_cross_compile = True
    handles_open_sizes = True
    makes_object_code = True
    may_refuse_kernels = False
    launches_on_threads = True
    alignment = ALIGNMENT

    needs_one_process = False
    least_call_seconds = 3e-9  # reading the clock alone takes several times as long
    most_timed_calls = 2000
    noise_calls = 200

    device_kind = "cpu"
    cache_names = ("L2", "L3")
    watched_memory = "scratch"  # inputs are read-only pages, and the oracle checks around the output
    slow_build_advice = "building them. Give Strop more cores or builders, or stop other programs"
    failure_advice = "Try an older --target, such as sse4"
    small_kernel_advice = "Try a larger batch, or --threads 1"

    def accepts(self, template: type[Template]) -> bool:
        return not template.for_gpu

    def strains_templates(self, workload: Workload) -> bool:
        from strop.templates.cpu.coverage import has_few_rows, has_poor_vectors  # it imports templates

        return has_poor_vectors(workload) or has_few_rows(workload)

    @property
    def channel_multiple(self) -> int:
        return self.target.lanes

    def target_of(self, device: Device) -> Target | None:
        return resolve_target(device.target) if device.target in FULL_NAMES else None

    def render(self, kernel: LoopKernel) -> Module:
        return render_for_processor(kernel, self.target)

    def build(self, kernel: LoopKernel, module: Module) -> BuiltKernel:
        return replace(_without_code(kernel, module), code=object_code(module.text, self.target))

    def build_together(self, kernels: Iterable[tuple[LoopKernel, Module]], count: int) -> list[BuiltKernel]:
        built = []

        def modules() -> Iterator[Module]:
            for kernel, module in kernels:
                built.append(_without_code(kernel, module))
                yield module

        codes = object_codes(modules(), count, self.target)
        return [replace(kernel, code=codes[kernel.digest]) for kernel in built]

    def complete(self, program: Program) -> Program:
        return with_host_function(program, self.target)

    def target_here(self, name: str | None) -> Target:
        if name and name.lower() != "native":
            wanted = resolve_target(name)
            if not wanted.covers(self.target):
                raise wrong_target(self.target, wanted)
        require_runnable(self.target)
        return self.target

    def new_workspaces(self) -> Workspaces:
        return Workspaces()

    def load(self, program: Program, threads: int, workspaces: Workspaces) -> NativeProgram:
        return NativeProgram(program, self.target, threads, workspaces)

    def caches_in_place(self, program: Program, loaded: NativeProgram, room: int) -> NativeCaches:
        return NativeCaches(program.manifest, loaded, room)

    def restart_draws(self, workspaces: Workspaces, seed: int | None, is_repeated: bool = False) -> None:
        workspaces.draws.restart(seed, is_repeated)

    @cached_property
    def runner(self) -> CpuRunner:
        return CpuRunner(self.target)

    def arithmetic_probe(self, threads: int, machine: Facts) -> Probe:
        return probes.arithmetic(self.target, threads, machine.is_emulated)

    def integer_probes(self, threads: int, machine: Facts) -> dict[str, Probe]:
        dots = *self.target.integer_dots, *self.target.narrow_float_dots
        return {dot.name: probes.narrow_products(self.target, dot, threads, machine.is_emulated) for dot in dots}

    def memory_probes(self, threads: int) -> list[Probe]:
        all_l2_bytes = self.target.l2_bytes * threads
        sizes = all_l2_bytes // 2, min(4 * all_l2_bytes, self.target.l3_bytes), self.target.cold_bytes
        return [probes.reading(self.target, threads, nbytes) for nbytes in sizes]

    def listings(self, kernel: LoopKernel) -> Listings:
        module = self.render(kernel)
        return Listings(llvm=module.text, asm=assembly(module.text, self.target), dots=tuple(sorted(module.dots)))

    def remarks(self, machine: Facts, threads: int) -> list[Remark]:
        processor = Remark("processor", machine.processor)
        if machine.is_emulated:
            remedy = "An emulator can check answers. Tune on the real device."
            processor = Remark("processor", f"{machine.processor} (emulated)", remedy)

        target = Remark("target", self.target.name)
        best = machine.target()
        if best.name != self.target.name:
            target = target._replace(remedy=f"It also runs {best.name}. Leave out --target.")

        instructions = ", ".join(dot.name for dot in (*self.target.integer_dots, *self.target.narrow_float_dots))
        integers = Remark("integers", f"{self.target.full_name}: {instructions}")
        if not self.target.extensions <= machine.features:
            remedy = f"It cannot run quantised models for that target. Give --target {best.full_name}."
            integers = integers._replace(remedy=remedy)
        elif best.name == self.target.name and best.extensions != self.target.extensions:
            integers = integers._replace(remedy=f"Narrow numbers are faster for {best.full_name}. Leave out --target.")

        cores = Remark("threads", f"{threads}, of {machine.cores} usable physical core(s)")
        if threads > machine.cores:
            cores = cores._replace(remedy=f"Threads that share a core slow each other. Give --threads {machine.cores}.")

        sizes = (f"L{level} {size // KIB} KiB" for level, size in sorted(machine.caches.items()))
        caches = Remark("caches", ", ".join(sizes))
        if not machine.caches:
            remedy = "Typical sizes are assumed, so defaults may be slower. Tuning makes up for it."
            caches = Remark("caches", "not reported", remedy)
        return [processor, target, integers, cores, caches]
