import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _private_files(tmp_path_factory):
    """No test may read or change the user's own records or cached kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STROP_DB", str(tmp_path_factory.mktemp("records") / "unused.db"))
        patch.setenv("STROP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuning.db"
