"""Object code for every target, whether or not this machine can run it."""

import re
import struct
from dataclasses import replace
from io import BytesIO
from random import Random

import numpy as np
import pytest
from codegen.harness import automatic, plain_variant
from draws import draws
from elftools.elf.elffile import ELFFile
from templates import cases

from strop.codegen.back_ends import back_end_of
from strop.codegen.cpu.host import pool_object
from strop.compiler.build import build, code_digest
from strop.graph.standard import make_task, standard_variant
from strop.ir.tensor import TensorType
from strop.ops import Elementwise
from strop.targets import TARGETS
from strop.templates.cpu.winograd import Winograd
from strop.templates.register_tile import RegisterTile

each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))
MACHINES = {"x86_64": 62, "aarch64": 183}


def imports(code):
    symbols = ELFFile(BytesIO(code)).get_section_by_name(".symtab").iter_symbols()
    return {symbol.name for symbol in symbols if symbol.name and symbol["st_shndx"] == "SHN_UNDEF"}


@draws(1)
@each_target
@pytest.mark.parametrize("template", cases.TASKS, ids=lambda template: template.template)
def test_a_kernel_builds_and_imports_nothing(template, target, seed):
    draw = Random(f"{template.template} {target.name} {seed}")
    variant = cases.variant(draw, template)
    schedule = cases.schedule(draw, template, variant, target)
    built = build(variant, schedule, target)
    assert struct.unpack_from("<H", built.code, 18) == (MACHINES[target.architecture],)
    assert imports(built.code) == set()
    assert built.digest == code_digest(variant, schedule, target)


@each_target
def test_no_primitive_becomes_a_library_call(target):
    unary = ("floor", "ceil", "round", "sqrt", "hard_swish", "to_uint64", "to_int8")
    uses = [(function, dtype, 1) for function in unary for dtype in ("float32", "float64")]
    uses += [("erf", "float32", 1), ("to_float32", "uint64", 1), ("div", "int64", 2), ("identity", "uint8", 1)]
    for function, dtype, operands in uses:
        variant = plain_variant(Elementwise(function), *[np.zeros(4097, dtype)] * operands)
        assert imports(build(variant, automatic(variant, target), target).code) == set(), (function, dtype)


@each_target
def test_the_pool_needs_only_libc(target):
    others = {name for name in imports(pool_object(target)) if not name.startswith("pthread_")}
    assert others == {"clock_gettime", "sched_yield", "memcpy", "mmap", "munmap", "madvise"}


@each_target
def test_objects_for_macos_are_mach_o(target):
    target = replace(target, system="darwin")
    variant = plain_variant(Elementwise("tanh"), np.zeros(100, "float32"))
    assert pool_object(target)[:4] == build(variant, automatic(variant, target), target).code[:4] == b"\xcf\xfa\xed\xfe"


@pytest.mark.parametrize("tile", [(5, 2), (6, 2), (4, 3)])
def test_deeper_but_colder_loops_do_not_take_the_product_loops_registers(tile):
    """A strided Winograd kernel's transforms are nested deeper than its products."""
    task = make_task("conv", [TensorType((1, 128, 56, 56)), TensorType((128, 128, 3, 3))], {"strides": 2, "pads": 1})
    target = TARGETS["avx2"]
    kernel = Winograd((4, 4), RegisterTile(*tile), 72, False, True).lower(standard_variant(task), target)
    blocks = re.split(r"\n\.LBB|\tj\w+\t", back_end_of(target).listings(kernel).asm)
    products = [block for block in blocks if "prefetch" in block]
    assert products and not any(re.search(r"ymm.*%rsp|%rsp.*ymm", block) for block in products)
