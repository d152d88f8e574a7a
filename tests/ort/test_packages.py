"""Real packages give the same results with one line changed. `make test-systems` installs these two."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "packages.py"


@pytest.mark.system
@pytest.mark.parametrize("package", ["magika", "rapidocr_onnxruntime"])
def test_a_package_gives_the_same_results(package):
    if not find_spec(package):
        pytest.skip(f"needs the package {package}")
    ran = subprocess.run([sys.executable, SCRIPT, package, "--rounds", "0"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert f"| {package} | Strop |" in ran.stdout
