"""Models and `.strop` files with code for several targets."""

import pickle
import re
from random import Random

import numpy as np
import pytest
from draws import draws
from graph.models import Net
from networks import fingerprint
from portable import WINDOWS

import strop
from strop import InputError
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from strop.runtime import read_programs
from strop.targets import TARGETS, can_run, host, resolve_target
from strop.targets.lists import split_targets

needs_sse4 = pytest.mark.skipif(not can_run(resolve_target("sse4")), reason="needs an x86-64 processor")
FOR_ARM = "-linux" if WINDOWS else ""  # there is no target for Windows on Arm
NEON = f"neon{FOR_ARM}"
HERE, ELSEWHERE = ("sse2", NEON) if can_run(resolve_target("sse2")) else (NEON, "sse2")
OTHER_SYSTEM = "linux" if resolve_target().system == "darwin" else "macos"


def scaling(dtype=FLOAT32):
    """Every target stores its scales alike, and packs its matrix in its own way."""
    net, noise = Net(), np.random.default_rng(0)
    scales = noise.standard_normal((1000, 40)).astype(dtype.numpy).astype(np.float32)
    matrix = noise.standard_normal((40, 40)).astype(np.float32)
    model = net.model(net.Mul(net.MatMul(net.input(1, 40), matrix), scales))
    (x,) = net.feeds.values()
    return model, net.feeds, x @ matrix * scales


MODEL, FEEDS, ANSWER = scaling()


def assert_answers(model, answer=ANSWER):
    np.testing.assert_allclose(model.run(None, FEEDS)[0], answer, atol=1e-4)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed") / "m.strop"
    model = strop.compile(MODEL, target=f"sse2, sse4-{OTHER_SYSTEM}, {NEON}, sse4", threads=2)
    model.save(path)
    return model, path


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (None, []),
        (" ", []),
        ("avx2,avx512", ["avx2", "avx512"]),
        (" avx2 ;\tavx512,\r\n", ["avx2", "avx512"]),
        ("avx2 avx512\nneon+sse4", ["avx2", "avx512", "neon", "sse4"]),
        ("['avx2', 'avx512']", ["avx2", "avx512"]),
        ("opencl:radeon pro, apple m1", ["opencl:radeon pro", "apple m1"]),
        ("vulkan:llvmpipe (LLVM 15.0.6, 256 bits),avx2", ["vulkan:llvmpipe (LLVM 15.0.6, 256 bits)", "avx2"]),
        ("opencl:Radeon(TM) (radeonsi, navi21, DRM 3.49)", ["opencl:Radeon(TM) (radeonsi, navi21, DRM 3.49)"]),
        ("('avx2', 'avx512')", ["avx2", "avx512"]),
        ("llvm -mattr=avx2,fma", ["llvm -mattr=avx2,fma"]),
        ("llvm -mattr=+avx2,fma -model=a,b", ["llvm -mattr=+avx2,fma -model=a,b"]),
        ("llvm -mattr=+avx,+avx2, +fma, sse4", ["llvm -mattr=+avx,+avx2, +fma", "sse4"]),
        ("llvm -mcpu=haswell,sse4", ["llvm -mcpu=haswell", "sse4"]),
        (("avx2,sse4", "opencl:1"), ["avx2", "sse4", "opencl:1"]),
        ("llvm -mattr=+avx2,+fma", ["llvm -mattr=+avx2,+fma"]),
        ("llvm -mattr='+avx2, +fma',sse4", ["llvm -mattr='+avx2, +fma'", "sse4"]),
        ("llvm -mcpu=haswell,llvm -mcpu=znver4", ["llvm -mcpu=haswell", "llvm -mcpu=znver4"]),
        ("opencl -keys=mali,opencl,gpu, neon", ["opencl -keys=mali,opencl,gpu", "neon"]),
        ("llvm -keys=arm_cpu,cpu,llvm -libs=cblas,mkl", ["llvm -keys=arm_cpu,cpu", "llvm -libs=cblas,mkl"]),
    ],
)
def test_spellings_of_a_list(given, names):
    assert split_targets(given) == names


@needs_sse4
def test_the_best_target_that_the_processor_runs_is_picked(mixed, monkeypatch):
    model, path = mixed
    assert model.targets == (f"sse4-{OTHER_SYSTEM}", "sse4", "sse2", NEON)
    for best in ("sse4", "sse2"):
        monkeypatch.setattr(host, "_features", lambda: TARGETS[best].features)
        loaded, copy = strop.load(path), pickle.loads(pickle.dumps(model))
        assert (loaded.target, loaded.targets) == (best, (best,))
        assert (copy.target, copy.targets, copy.threads) == (best, model.targets, 2)
        assert_answers(loaded)
        assert_answers(copy)


def test_a_forced_target_is_the_program_that_it_would_be_alone(mixed, tmp_path):
    strop.load(mixed[1], target=[ELSEWHERE, HERE]).save(tmp_path / "forced")
    strop.compile(MODEL, target=HERE, threads=2).save(tmp_path / "alone")
    assert fingerprint(tmp_path / "forced") == fingerprint(tmp_path / "alone")


def test_saving_a_loaded_model_says_what_is_lost(mixed, tmp_path):
    with pytest.warns(UserWarning, match=f"only the code for .*{ELSEWHERE}.* will be missing"):
        strop.load(mixed[1]).save(tmp_path / "m.strop")


def test_the_error_lists_what_the_file_has(mixed, tmp_path):
    with pytest.raises(InputError, match=f"has code for .*sse2, {NEON}. It has none for {ELSEWHERE} that"):
        strop.load(mixed[1], target=ELSEWHERE)
    with pytest.raises(InputError, match="there is no target 'sse5'"):
        strop.load(mixed[1], target="sse5")
    strop.compile(MODEL, target=[ELSEWHERE, f"sse4-{OTHER_SYSTEM}"]).save(tmp_path / "m.strop")
    with pytest.raises(InputError, match=f"has code for sse4-{OTHER_SYSTEM}, {ELSEWHERE}. This machine runs none"):
        strop.load(tmp_path / "m.strop")


def test_targets_with_the_same_code_are_held_once():
    assert strop.compile(MODEL, target=f"neon-dotprod{FOR_ARM},{NEON},arm64{FOR_ARM}").targets == (NEON,)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16])
def test_equal_weights_are_stored_once(dtype, tmp_path):
    source, _, answer = scaling(dtype)
    model = strop.compile(source, target=f"sse4-{OTHER_SYSTEM},sse2,{NEON}", threads=2)
    model.save(path := tmp_path / "m.strop")
    pickle.loads(pickle.dumps(model)).save(tmp_path / "again.strop")
    assert fingerprint(tmp_path / "again.strop") == fingerprint(path)
    programs = read_programs(path)
    code_bytes = sum(len(code) for program in programs for code in program.objects)
    assert path.stat().st_size - code_bytes < dtype.nbytes(answer.size) + 40_000
    for stored, compiled in zip(programs, model._programs, strict=True):
        assert np.array_equal(stored.weights, compiled.weights)
    assert_answers(strop.load(path), answer)


@draws(10)
def test_damage_is_found_unless_it_is_to_a_program_that_is_not_read(mixed, seed, tmp_path):
    whole, draw, path = mixed[1].read_bytes(), Random(seed), tmp_path / "m.strop"
    starts = [found.start() for found in re.finditer(b"\x89STROP", whole)]
    in_header = draw.choice(starts) + draw.randrange(24, 500)
    anywhere = draw.randrange(12, len(whole))

    def altered(at):
        return whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]

    for contents in (whole[:anywhere], whole[: draw.choice(starts[1:])], whole + b"\0", altered(in_header)):
        path.write_bytes(contents)
        with pytest.raises(InputError, match="truncated or damaged"):
            strop.load(path)
    path.write_bytes(altered(anywhere))
    with pytest.raises(InputError, match="truncated or damaged"):
        read_programs(path)


def test_damage_to_shared_weights_is_found(mixed, tmp_path):
    whole = bytearray(mixed[1].read_bytes())
    whole[whole.index(b"\x89STROP", 1) - 50_000] ^= 1  # among the scales, which only the first target stores
    (tmp_path / "m.strop").write_bytes(whole)
    with pytest.raises(InputError, match="truncated or damaged"):
        strop.load(tmp_path / "m.strop")


def test_what_takes_one_target_says_so(mixed, tmp_path):
    for function in (strop.tune, strop.bench, strop.run):
        with pytest.raises(InputError, match="only compile takes several targets"):
            function(MODEL, target="sse2,sse4")
    with pytest.raises(InputError, match="one architecture and one system"):
        strop.save_library(mixed[1], tmp_path / "libm.a")
    with pytest.raises(InputError, match="and not for avx2"):
        strop.save_library(mixed[1], tmp_path / "libm.a", target="avx2")
    assert "for sse4 or sse2 on" in strop.save_library(mixed[1], tmp_path / "libm.a", target="sse2,sse4").read_text()
