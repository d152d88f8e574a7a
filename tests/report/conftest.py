from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import strop
from strop.frontends.onnx import load_proto


@dataclass(frozen=True)
class Tiny:
    compiled: Path
    onnx_file: Path
    feeds: dict[str, np.ndarray]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny model")
    onnx.save(load_proto("zoo:tiny"), folder / "tiny.onnx")
    strop.compile("zoo:tiny", db=folder / "empty.db").save(folder / "tiny.strop")
    x = np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
    return Tiny(folder / "tiny.strop", folder / "tiny.onnx", {"x": x})


@pytest.fixture
def need():
    """Skip without a peer. Importing it here would bypass the harness's block on usage reporting."""

    def check(*peers):
        for peer in peers:
            if find_spec(peer) is None:
                pytest.skip(f"{peer} is not installed: run make env")

    return check
