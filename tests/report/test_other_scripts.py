import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import decoders
import pytest
from networks import convolutions, saved

pytestmark = pytest.mark.system

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def table(script, *arguments):
    """The rows that a script prints for the tiny model, by their first cell."""
    done = subprocess.run([sys.executable, BENCHMARKS / script, "zoo:tiny", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    return {first: cells for first, *cells in rows[1:]}


def test_memory_has_a_row_for_each_way_to_load(need):
    need("onnxruntime")
    rows = table("memory.py")
    assert len(rows) == 4
    assert all(float(increase) < float(total) for increase, total in rows.values())


def test_the_curve_keeps_its_text(need, tmp_path):
    need("onnxruntime", "matplotlib")
    rows = table("curve.py", "--budgets", "0.5", "--seconds", "0", "--threads", "1", "--svg", tmp_path / "curve.svg")
    assert len(rows["zoo:tiny"]) == 3  # untuned, tuned, error
    assert {"zoo:tiny", "ONNX Runtime", "0.5"} <= set(ElementTree.parse(tmp_path / "curve.svg").getroot().itertext())


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores and Linux")
def test_contention_has_a_row_for_each_case(need):
    need("onnxruntime")
    rows = table("contention.py", "--seconds", "0")
    assert list(rows) == ["1 thread", "2 threads", "2 threads, one core busy", "2 threads on one core"]


def test_streams_has_a_table_for_each_cost_of_open_sizes(need, tmp_path):
    need("onnxruntime")
    model = saved(convolutions((8, 3), batch="n"), tmp_path / "net.onnx")
    brief = ["--parts", "first,exact,startup,memory", "--threads", "1", "--requests", "4", "--sizes", "8"]
    brief += ["--seconds", "0"]
    done = subprocess.run([sys.executable, BENCHMARKS / "streams.py", model, *brief], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| net |") == 4


def test_language_has_tables_of_accuracy_and_of_starting(need, tmp_path):
    need("onnxruntime")
    model = saved(decoders.decoder("grouped"), tmp_path / "tiny.onnx")
    brief = ["--parts", "accuracy,startup", "--threads", "1", "--prompt", "4", "--steps", "2", "--accuracy-steps", "5"]
    done = subprocess.run([sys.executable, BENCHMARKS / "language.py", model, *brief], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| tiny |")]
    assert len(rows) == 3 + 3
    (accuracy,) = (cells for cells in rows if cells[1] == "Strop, state")
    assert float(accuracy[4]) < 2e-4


def test_many_cores_has_an_efficiency_for_each_thread_count():
    rows = table("many_cores.py", "--threads", "4,16", "--repeats", "1", "--kernels", "1")
    assert [cell.count("%") for cell in rows["zoo:tiny"]] == [0, 2, 2]
    assert "all" in rows
