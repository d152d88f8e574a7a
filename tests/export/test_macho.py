"""Merged Mach-O code is run without a Mac."""

import platform
import sys
from ctypes import c_void_p

import numpy as np
import pytest
from mock_system import load_object

import strop
from strop.api.compiling import seeded_feeds

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="stands in for macOS")


def test_x86_64_gives_the_same_answers_as_on_linux(tmp_path):
    here = strop.compile("zoo:tiny", target="sse4", threads=2)
    strop.save_library(strop.compile("zoo:tiny", target="sse4-macos"), tmp_path / "m.o")
    library = load_object(tmp_path / "m.o", "darwin", {})

    feeds = seeded_feeds(here, 0)
    (want,) = here.run(None, feeds)
    got = np.zeros_like(want)
    handle = library.create(2)
    inputs, outputs = ((c_void_p * 1)(array.ctypes.data) for array in (feeds["x"], got))
    assert library.run(handle, inputs, outputs) == 0
    library.destroy(handle)
    np.testing.assert_allclose(got, want, atol=2e-5 * np.abs(want).max())
