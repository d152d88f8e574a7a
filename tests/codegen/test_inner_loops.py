"""The assembly of the loops that multiply, for targets that this machine may not run."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from strop.targets import TARGETS
from strop.templates.cpu.sliding import DepthwiseConv
from strop.templates.register_tile import RegisterTile, register_tiles

with pytest.MonkeyPatch.context() as patch:  # left on the path, the scripts would hide tests/gpu and tests/devices
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from inner_loops import CORES, LAYERS, MCA, product_loops, schedules, shares_of_peak

NEON = TARGETS["neon"]
BY_LANE = re.compile(r"fmla v\d+\.4s, v\d+\.4s, v\d+\.s\[([0-3])\]")


def check_neon(layer, schedule):
    loops = product_loops(LAYERS[layer][1], schedule, NEON)
    assert loops and not any(loop.spills for loop in loops), schedule
    if LAYERS[layer][0] is not DepthwiseConv:  # which has no scalar factor
        assert all(map(BY_LANE.fullmatch, loops[0].multiply_adds)), schedule
        assert not any(line.startswith(("dup", "ld1r")) for line in loops[0].instructions), schedule
    return loops[0]


@pytest.mark.parametrize("tile", [(10, 2), (6, 4), (5, 5)])
def test_neons_fullest_tiles_use_every_register_and_load_four_steps_at_once(tile):
    assert tile in register_tiles(NEON, 1000, 1000)
    loop = check_neon("matmul", replace(schedules("matmul", NEON)[0], tile=RegisterTile(*tile), unroll=4))
    assert {BY_LANE.fullmatch(line)[1] for line in loop.multiply_adds} == set("0123")
    assert len(set(re.findall(r"\bv\d+", " ".join(loop.instructions)))) == NEON.registers


@pytest.mark.parametrize("layer", ["direct 3x3, blocked", "depthwise 5x5, stride 2", "auto"])
def test_neons_defaults_do_not_spill(layer):
    check_neon(layer, schedules(layer, NEON)[0])


@pytest.mark.parametrize("name", ["avx512", "avx2"])
def test_the_default_matrix_product_does_not_spill_on_x86(name):
    loops = product_loops(LAYERS["matmul"][1], schedules("matmul", TARGETS[name])[0], TARGETS[name])
    assert loops and not any(loop.spills for loop in loops)


def test_a_tile_that_is_too_large_is_seen_to_spill():
    for target in NEON, TARGETS["avx512"]:
        schedule = replace(schedules("matmul", target)[0], tile=RegisterTile(8, 4), unroll=2)
        assert product_loops(LAYERS["matmul"][1], schedule, target)[0].spills


@pytest.mark.system
@pytest.mark.parametrize(
    "layer", ["direct 3x3", "winograd", "strassen", "attention", "depthwise 5x5, stride 2", "groups of 4"]
)
def test_no_offered_neon_tile_spills(layer):
    for schedule in schedules(layer, NEON):
        check_neon(layer, schedule)


@pytest.mark.system
def test_no_offered_avx512_tile_spills():
    for schedule in schedules("direct 3x3", TARGETS["avx512"]):
        assert not any(loop.spills for loop in product_loops(LAYERS["direct 3x3"][1], schedule, TARGETS["avx512"]))


@pytest.mark.system
@pytest.mark.skipif(not MCA, reason="llvm-mca is not installed")
@pytest.mark.parametrize("name", CORES)
def test_default_tiles_are_near_the_modelled_peak(name):
    target, layers = TARGETS[name], ("direct 3x3", "matmul", "winograd")
    loops = [product_loops(LAYERS[layer][1], schedules(layer, target)[0], target)[0] for layer in layers]
    for core in CORES[name]:
        in_order = core == "cortex-a55"  # it waits for every load
        assert min(shares_of_peak(loops, target, core)) > (0.4 if in_order else 0.85), core
