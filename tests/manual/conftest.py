import pytest


@pytest.fixture
def reader(tmp_path, monkeypatch, db):
    """A reader starts in an empty folder, with no tuning records."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STROP_DB", str(db))
