"""Rates that pass the machine's peak are explained."""

import json
import re

import pytest
from manual.pages import command
from networks import convolutions, saved

import strop

pytestmark = pytest.mark.system


def test_winograd_shows_the_operations_that_it_really_does(tmp_path):
    path = str(saved(convolutions((64, 3), (64, 1), size=24, channels=64), tmp_path / "m.onnx"))
    kernels = {kernel.name: kernel for kernel in strop.profile(path, time=0.01, threads=1).kernels}
    size = re.match(r"winograd size=(\d)x(\d)", kernels["conv0"].schedule)
    rows, columns = map(int, size.groups())
    saving = 9 * rows * columns / ((rows + 2) * (columns + 2))
    assert kernels["conv0"].gflops / kernels["conv0"].executed_gflops == pytest.approx(saving)
    assert kernels["conv1"].gflops == kernels["conv1"].executed_gflops

    said = command("profile", path, "--time", "0.01", "--threads", "1")
    assert len(re.findall(r"\d+ \(\d+\)", said)) == 1 and "Winograd needs fewer" in said
    assert "Winograd" not in command("profile", path, "--time", "0.01", "--threads", "1", "--exact")

    strop.write_report(path, tmp_path / "r.html", time=0.01, threads=1)
    page = json.loads(re.search(r'type="application/json">(.*?)</script>', (tmp_path / "r.html").read_text("utf-8"))[1])
    executed = {kernel["name"]: kernel["executed_flops"] for kernel in page["kernels"]}
    assert executed["conv0"] == round(2 * 24 * 24 * 64 * 64 * 9 / saving)
    assert executed["conv1"] == 2 * 24 * 24 * 64 * 64
