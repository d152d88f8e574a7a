"""Seeds for property tests. STROP_SOAK=N gives each of them N times as many draws."""

import os

import pytest


def draws(count):
    """Run a test once for each `seed`, so that a failure's id is enough to repeat it."""
    return pytest.mark.parametrize("seed", range(count * int(os.environ.get("STROP_SOAK") or 1)))
