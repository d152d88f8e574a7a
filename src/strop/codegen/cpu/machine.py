"""LLVM IR to object code or assembly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import llvmlite.binding as llvm

from strop.system.forking import compiling

if TYPE_CHECKING:  # a child that only compiles would take twice as long to start
    from strop.targets import Target


@cache
def target_machine(triple: str, cpu: str, level: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=level, reloc="pic", codemodel="small")


def _optimised(text: str, machine: Any, context: Any) -> Any:
    """Schedules have already made every choice, so only registers are promoted and waste removed."""
    module = llvm.parse_assembly(text, context)
    module.data_layout = str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@contextmanager
def _compiled(text: str, triple: str, cpu: str) -> Iterator[tuple[Any, Any]]:
    # A context of its own frees the module's constants and types when it is closed.
    with compiling, llvm.create_context() as context:
        machine = target_machine(triple, cpu)
        with _optimised(text, machine, context) as module:
            yield machine, module


def object_code(text: str, target: Target) -> bytes:
    return object_code_for(text, target.triple, target.cpu)


def object_code_for(text: str, triple: str, cpu: str) -> bytes:
    with _compiled(text, triple, cpu) as (machine, module):
        return bytes(machine.emit_object(module))


def baseline_object_code(text: str, target: Target) -> bytes:
    """Compile for the oldest processor of the target's architecture."""
    oldest = target.of("baseline", target.architecture)
    return object_code_for(text, target.triple, oldest.cpu)


def quick_object_code(text: str, target: Target) -> bytes:
    """Compile with no optimisation, which is many times quicker. It suits code that only passes arguments on."""
    with compiling, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = target_machine(target.triple, target.cpu, level=0)
        module.data_layout = str(machine.target_data)
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _compiled(text, target.triple, target.cpu) as (machine, module):
        return str(machine.emit_assembly(module))
