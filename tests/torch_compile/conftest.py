import logging
from types import SimpleNamespace

import pytest


def pytest_ignore_collect(collection_path, config):
    """These are all system tests, and even to collect them would import PyTorch."""
    return True if "not system" in config.option.markexpr else None


@pytest.fixture(autouse=True)
def _fresh_pytorch(monkeypatch):
    import torch

    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])  # with pytest's, PyTorch prints each graph
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def models(monkeypatch):
    """Each model that the back end compiles, in order. Its `runs` has the feeds and the results of each run."""
    from strop.api.torch.options import BackendOptions

    compiled = []
    compile = BackendOptions.compile

    def noting_compile(*arguments):
        model = compile(*arguments)
        note = SimpleNamespace(inputs=model.get_inputs(), threads=model.threads, accuracy=model.accuracy, runs=[])
        note.expected = model._program.manifest.expected
        compiled.append(note)

        def run(names, feeds):
            note.runs.append((feeds, model.run(names, feeds)))
            return note.runs[-1][1]

        return SimpleNamespace(run=run)

    monkeypatch.setattr(BackendOptions, "compile", noting_compile)
    return compiled
