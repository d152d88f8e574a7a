"""What Strop cannot run is left to PyTorch, with one warning."""

import warnings
from contextlib import contextmanager

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
assert_close = torch.testing.assert_close
pytestmark = pytest.mark.system


def compiled(model, **keywords):
    return torch.compile(model, backend="strop", **keywords)


@contextmanager
def one_warning(*phrases):
    with warnings.catch_warnings(record=True, action="always") as warned:
        yield
    (text,) = (str(warning.message) for warning in warned if "Strop" in str(warning.message))
    assert [phrase for phrase in phrases if phrase not in text] == [], text


@torch.library.custom_op("strop_tests::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


reverse.register_fake(torch.empty_like)


def test_the_rest_of_the_graph_runs_in_strop(models):
    layer = nn.Linear(8, 8)

    def function(x):
        y = reverse(layer(x).relu()) + torch.rand_like(x)
        return layer(torch.fft.rfft(y * 2).abs().repeat(1, 2)[:, :8]).view(x.shape[0] * 2, 4)

    fast = compiled(function, dynamic=True)
    with one_warning("strop_tests.reverse: PyTorch cannot translate", "complex64", "aten.rand_like: it draws"):
        for rows in (3, 5):
            x = torch.randn(rows, 8)
            torch.manual_seed(rows)
            result = fast(x)
            torch.manual_seed(rows)
            assert_close(result, function(x))
    assert [len(model.runs) for model in models] == [2, 2, 2]


def test_an_operator_that_strop_refuses_is_found(models, monkeypatch):
    from strop.frontends.onnx.converters import CONVERTERS

    monkeypatch.delitem(CONVERTERS, "Tanh")

    def function(x):
        return ((x + 1).relu().tanh() * 2).sum(1)

    x = torch.randn(3, 4)
    with one_warning("aten.tanh: Strop does not support ONNX's Tanh."):
        assert_close(compiled(function)(x), function(x))
    assert len(models) == 2


def test_a_wrong_translation_is_caught(monkeypatch):
    from strop.frontends.onnx.converters import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "Tanh", CONVERTERS["Softmax"])
    fast = compiled(lambda x: x.tanh())
    with one_warning("aten.tanh: Strop's first results differed"):
        for x in torch.randn(2, 8):
            assert_close(fast(x), x.tanh())


def test_graph_breaks_do_not_repeat_the_warning(models):
    def function(x):
        y = reverse(x) * 2
        torch._dynamo.graph_break()
        return reverse(y.view(-1)) + 1

    x = torch.randn(3, 4)
    with one_warning("strop_tests.reverse"):
        assert_close(compiled(function)(x), function(x))
    assert len(models) == 2


def test_other_devices(models):
    with one_warning("on the device meta"):
        assert compiled(lambda x: x.sin() + 1)(torch.ones(3, device="meta")).is_meta
    assert not models


def test_gradients_come_from_pytorch(models):
    layer = nn.Linear(4, 2)
    fast = compiled(layer)
    x = torch.randn(3, 4)
    with one_warning("need gradients", "torch.no_grad()"):
        with torch.enable_grad():
            for _ in range(2):
                fast(x).sum().backward()
        assert not models
        assert_close(layer.weight.grad, 2 * x.sum(0).expand(2, 4))
        assert_close(fast(x), layer(x))
    assert len(models) == 1


def test_a_bad_index_raises_what_pytorch_does(models):
    table = nn.Embedding(5, 4)
    fast = compiled(table)
    good = torch.tensor([1, 4])
    fast(good)
    for bad in (good + 1, good - 2):
        with pytest.raises(IndexError):
            fast(bad)
    assert_close(fast(good), table(good))
    assert len(models[0].runs) == 2
