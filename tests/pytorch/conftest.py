"""PyTorch is imported by fixtures, so that collecting the tests does not pay for it."""

import logging

import numpy as np
import pytest


@pytest.fixture
def torch(monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])  # with pytest's, PyTorch prints each graph
    torch.manual_seed(0)
    return torch


@pytest.fixture
def module_of(torch):
    """Make a module in evaluation mode from its `forward` and its parts."""

    def make(forward, **parts):
        module = type("Net", (torch.nn.Module,), {"forward": forward})()
        for name, part in parts.items():
            setattr(module, name, part)
        return module.eval()

    return make


@pytest.fixture
def assert_agrees(torch):
    """Run a compiled model on a call's tensors, in their order, and compare it with the module."""

    def check(model, module, *args, tolerance=1e-5):
        wanted = torch.utils._pytree.tree_leaves(module(*args))
        found = model.run(None, dict(zip([info.name for info in model.get_inputs()], args, strict=True)))
        for array, tensor in zip(found, wanted, strict=True):
            assert array.dtype.name == str(tensor.dtype).removeprefix("torch.")
            reference = tensor.detach().double().numpy()
            np.testing.assert_allclose(array.astype(np.float64), reference, tolerance, tolerance, strict=True)

    return check
