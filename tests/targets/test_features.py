"""A target is an architecture and a set of features, and all else follows from them."""

import pytest

from strop.codegen.back_ends import back_end_of
from strop.codegen.cpu.machine import assembly
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import fma
from strop.targets import TARGETS, Target, host
from strop.targets.facts import Facts
from strop.targets.features import ARCHITECTURES, X86_64_V3, X86_64_V4
from strop.targets.target import target_named


@pytest.mark.parametrize(
    ("name", "cpu", "lanes", "registers", "has_fma", "has_rounding"),
    [
        ("avx512", "x86-64-v4", 16, 32, True, True),
        ("avx2", "x86-64-v3", 8, 16, True, True),
        ("sse4", "x86-64-v2", 4, 16, False, True),
        ("sse2", "x86-64", 4, 16, False, False),
        ("neon", "generic", 4, 32, True, True),
    ],
)
def test_what_follows_from_the_features(name, cpu, lanes, registers, has_fma, has_rounding):
    target = TARGETS[name]
    assert (target.cpu, target.llvm_features(), target.lanes, target.registers) == (cpu, "", lanes, registers)
    assert (target.has_fma, target.has_rounding) == (has_fma, has_rounding)


def test_more_features_widen_a_target():
    target = TARGETS["avx2"].with_features("wider", *X86_64_V4, "avx512vnni")
    assert (target.cpu, target.llvm_features(), target.lanes, target.registers) == ("x86-64-v4", "+avx512vnni", 16, 32)


def test_a_machine_runs_the_targets_whose_features_it_has():
    machine = Facts("x86_64", "Alder Lake", X86_64_V3 | {"avxvnni"}, cores=4, caches={})
    assert machine.runs(TARGETS["avx2"].with_features("vnni", "avxvnni"))
    assert not machine.runs(TARGETS["avx2"].with_features("vnni", "avx512vnni"))
    assert not machine.runs(TARGETS["neon"])


def test_a_feature_reaches_the_generated_code_and_its_digest():
    k = KernelBuilder(arguments=1)
    for _ in k.parallel(1):
        values = k.argument(0, FLOAT32, "values")
        k.store(values, fma(values.load(4), (values + 4).load(4), (values + 8).load(4)))
    kernel = k.finish()
    plain = back_end_of(TARGETS["sse4"])
    fused = back_end_of(TARGETS["sse4"].with_features("fused", "avx", "fma"))
    assert "vfmadd" in fused.listings(kernel).asm and "vfmadd" not in plain.listings(kernel).asm
    assert fused.render(kernel).digest != plain.render(kernel).digest


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_llvm_knows_every_feature(architecture, capfd):
    """It only warns of one that it does not know, and goes on without it."""
    target = Target.of("all", architecture, ARCHITECTURES[architecture].features)
    assembly(f'define void @f() "target-features"="{target.llvm_features()}" {{ ret void }}', target)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("present", "full_name"),
    [((), "neon"), (("DotProd", "FP16"), "neon-fp16"), (("DotProd", "FP16", "I8MM", "BF16"), "neon-bf16")],
)
def test_an_arm_host_asks_its_system_for_extensions(monkeypatch, present, full_name):
    monkeypatch.setattr("strop.system.host.SYSTEM", "darwin")
    monkeypatch.setattr("strop.system.host.ARCHITECTURE", "aarch64")
    monkeypatch.setattr("strop.system.host._sysctl", lambda name: str(int(name.endswith(present))))
    monkeypatch.setattr(host, "_features", host._features.__wrapped__)
    assert host._native_name() == full_name


def test_extensions_for_floats_leave_the_records_of_integers_under_their_name():
    names = {"avx512-bf16": "avx512-vbmi", "avx512-amx": "avx512-amx", "neon-bf16": "neon-i8mm", "avx2": "avx2"}
    assert {name: target_named(name).integer_name for name in names} == names
