import pytest
from compatibility.observations import RELEASES


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The test runs there, with an empty default database."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STROP_DB", str(tmp_path / "default.db"))


@pytest.fixture(params=sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)
def release(request, empty_folder):
    """The folder that `record.py` wrote for a release."""
    return request.param
