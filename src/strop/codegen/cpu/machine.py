"""LLVM IR to object code or assembly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from strop.system.forking import compiling
from strop.targets import Target


@cache
def target_machine(triple: str, cpu: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2, reloc="pic", codemodel="small")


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
def _compiled(text: str, target: Target) -> Iterator[tuple[Any, Any]]:
    # A context of its own frees the module's constants and types when it is closed.
    with compiling, llvm.create_context() as context:
        machine = target_machine(target.triple, target.cpu)
        with _optimised(text, machine, context) as module:
            yield machine, module


def object_code(text: str, target: Target) -> bytes:
    with _compiled(text, target) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _compiled(text, target) as (machine, module):
        return str(machine.emit_assembly(module))
