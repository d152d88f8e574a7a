import pytest

import strop
from strop.system import host
from strop.targets import TARGETS, can_run, host_device, resolve_target
from strop.targets.host import missing_extensions
from strop.targets.processors import PROCESSORS
from strop.targets.target import FULL_NAMES

HERE = host.SYSTEM
ARM_HERE = "linux" if HERE == "windows" else HERE


@pytest.mark.parametrize(
    ("text", "name", "system"),
    [
        *((name, name, ARM_HERE if name == "neon" else HERE) for name in TARGETS),
        ("x86-64", "sse2", HERE),
        ("x86-64-v2", "sse4", HERE),
        (" X86_64_V3 ", "avx2", HERE),
        ("x86-64-v4-linux", "avx512", "linux"),
        ("znver3", "avx2", HERE),
        ("icelake-server", "avx512", HERE),
        ("cortex-a72", "neon", ARM_HERE),
        ("neoverse-n1", "neon", ARM_HERE),
        ("graviton3-linux", "neon", "linux"),
        ("apple-m1", "neon", "darwin"),
        ("apple-m1-linux", "neon", "linux"),
        ("aarch64-linux", "neon", "linux"),
        ("aarch64-macos", "neon", "darwin"),
        ("avx2-macos", "avx2", "darwin"),
        ("aarch64-unknown-linux-gnu", "neon", "linux"),
        ("aarch64-linux-musl", "neon", "linux"),
        ("arm64-apple-darwin23.1.0", "neon", "darwin"),
        ("x86_64-pc-linux-gnu", "sse2", "linux"),
        ("x86_64-apple-macosx11.0", "sse2", "darwin"),
        ("avx2-windows", "avx2", "windows"),
        ("znver3-windows", "avx2", "windows"),
        ("x86_64-pc-windows-msvc", "sse2", "windows"),
        ("x86_64-w64-mingw32", "sse2", "windows"),
        ("x86_64-w64-windows-gnu", "sse2", "windows"),
        ("llvm -mtriple=x86_64-pc-windows-msvc -mcpu=core-avx2", "avx2", "windows"),
        ("llvm -mcpu=x86-64", "sse2", HERE),
        ("llvm -mcpu=core2 -mattr=+sse4.2", "sse4", HERE),
        ("llvm -mtriple=x86_64-linux-gnu", "sse2", "linux"),
        ("llvm -mcpu=apple-latest", "neon", ARM_HERE),
        ("llvm -mcpu=apple-m1 -mtriple=aarch64-linux-gnu", "neon", "linux"),
    ],
)
def test_names(text, name, system):
    target = resolve_target(text)
    assert (target.name, target.system) == (name, system)


@pytest.mark.parametrize(
    ("text", "full_name"),
    [
        *((name, name) for name in FULL_NAMES),
        ("skylake-avx512", "avx512"),
        ("cascadelake", "avx512-vnni"),
        ("tigerlake", "avx512-vbmi"),
        ("znver4", "avx512-bf16"),
        ("sapphirerapids", "avx512-amx"),
        ("alderlake", "avx2-vnni"),
        ("AVX512_VNNI-linux", "avx512-vnni"),
        ("apple-m1", "neon-fp16"),
        ("graviton3", "neon-bf16"),
        ("llvm -mcpu=core-avx2 -mattr=+avxvnni", "avx2-vnni"),
        ("llvm -mtriple=aarch64-linux-gnu -mattr=+neon,+v8.2a,+dotprod", "neon-dotprod"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1", "neon-bf16"),
    ],
)
def test_a_name_brings_its_extensions(text, full_name):
    target = resolve_target(text)
    assert (target.full_name, target.name) == (full_name, full_name.partition("-")[0])


def test_a_processor_means_the_same_in_a_tvm_string():
    for processor in PROCESSORS:
        assert resolve_target(f"llvm -mcpu={processor}").full_name == resolve_target(processor).full_name, processor


def test_a_target_for_another_machine_is_not_labelled_with_this_processor():
    other = resolve_target("aarch64-macos" if HERE == "linux" else "aarch64-linux")
    assert str(host_device(other, 4)) == "any aarch64 processor, neon, 4 threads"


def test_native_is_the_best_that_runs_here():
    best = next(x for x in map(resolve_target, FULL_NAMES) if can_run(x) and not missing_extensions(x.extensions))
    assert resolve_target() == resolve_target("") == resolve_target("native") == resolve_target("llvm") == best


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("avx-512", "Did you mean 'avx512'"),
        ("cortex-a27", "Did you mean 'cortex-a"),
        ("neoverse-nl", "Did you mean 'neoverse-n"),
        ("arch64-linux", "Did you mean 'aarch64-linux'"),
        ("neon-linx", "Did you mean 'neon-linux'"),
        ("llvm -mcpu=zenver3", "Did you mean 'znver3'"),
        ("aarch64-pc-windows-msvc", "and x86-64 on Windows"),
        ("neon-windows", "and x86-64 on Windows"),
        ("llvm -mtriple=aarch64-w64-mingw32", "and x86-64 on Windows"),
        ("aarch64-linux-android", "on Linux and macOS"),
        ("armv7l-linux-gnueabihf", "has x86-64 and AArch64"),
        ("riscv64-linux-gnu", "has x86-64 and AArch64"),
        ("-linux", "no target '-linux'"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(strop.InputError, match=message):
        resolve_target(text)


def test_a_model_for_another_system_is_compiled_but_never_run():
    model = strop.compile("zoo:tiny", target="aarch64-macos" if HERE == "linux" else "aarch64-linux")
    with pytest.raises(strop.InputError, match="cannot run code for neon"):
        model.run(None, {})


def test_on_windows_a_name_for_arm_means_linux(monkeypatch):
    monkeypatch.setattr(host, "SYSTEM", "windows")
    assert [resolve_target(name).system for name in ("cortex-a72", "apple-m1", "avx2")] == [
        "linux",
        "darwin",
        "windows",
    ]
