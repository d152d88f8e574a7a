"""Weights are compiled in, and every change to them is noticed."""

import gc
import sys
import weakref

import numpy as np
import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("error:Strop")]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(24, 24))
        self.register_buffer("shift", torch.randn(24))

    def forward(self, x):
        return x @ self.weight + self.shift


X = torch.ones(2, 24)


def check(layer, fast, x=X):
    torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-4)


def compiled(layer, **keywords):
    return torch.compile(layer, backend="strop", **keywords)


def optimizer_step(layer):
    layer.weight.grad = torch.ones(24, 24)
    torch.optim.SGD(layer.parameters(), lr=1).step()


CHANGES = [
    optimizer_step,
    lambda layer: layer.load_state_dict(Layer().state_dict()),
    lambda layer: layer.load_state_dict(Layer().state_dict(), assign=True),
    lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(24, 24))),
    lambda layer: setattr(layer.weight, "data", torch.randn(24, 24)),
    lambda layer: layer.weight.data[3, 5].add_(1),
    lambda layer: layer.weight.detach().numpy().__setitem__((7, 2), 9),
    lambda layer: layer.shift.data[5].add_(1),
    lambda layer: setattr(layer.weight, "data", torch.from_numpy(np.eye(24, dtype=np.float32))),
    lambda layer: layer.weight.data[3, 5].add_(1),
    lambda layer: layer.share_memory().weight.data[1, 1].add_(1),
]


def test_every_way_to_change_a_weight(models):
    layer = Layer()
    fast = compiled(layer)
    for change in CHANGES:
        for _ in range(50):  # so that no program counts as wasted
            fast(X)
        change(layer)
        check(layer, fast)
    assert [len(model.inputs) for model in models] == [1] * (len(CHANGES) + 1)


def test_an_array_from_before_the_first_call_and_inference_tensors():
    with torch.inference_mode():
        layer = Layer()
        array = layer.weight.detach().numpy()
        fast = compiled(layer)
        check(layer, fast)
        array[4, 4] += 1
        check(layer, fast)
        layer.weight[0, 1] += 1
        check(layer, fast)


def test_one_row_of_a_large_buffer_that_was_made_in_inference_mode():
    class Bank(nn.Module):
        def forward(self, x):
            return self.rows[x] * 2

    with torch.inference_mode():
        bank = Bank()
        bank.register_buffer("rows", torch.ones(12_000, 24))
        fast = compiled(bank)
        for _ in range(2):
            check(bank, fast, torch.tensor([5, 11_000]))
            bank.rows[5] += 1


def test_a_large_weight_in_numpys_memory_is_sampled():
    array = np.ones((12_000, 24), np.float32)
    table = nn.Embedding.from_pretrained(torch.from_numpy(array))
    fast = compiled(table)
    for _ in range(2):
        check(table, fast, torch.tensor([5, 11_000]))
        array *= 2


def mapped_table(path, shared=False):
    np.ones((12_000, 24), np.float32).tofile(path)
    rows = torch.from_file(str(path), shared, 12_000 * 24).view(-1, 24).detach()
    return nn.Embedding.from_pretrained(rows)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which memory is a file's")
def test_one_row_of_a_mapped_parameter(models, tmp_path):
    table = mapped_table(tmp_path / "weights")
    fast = compiled(table)
    for _ in range(2):
        for _ in range(2):
            check(table, fast, torch.tensor([5, 11_000]))
        table.weight.data[5] += 1
    assert len(models) == 2
    assert table.weight[4:6, 0].tolist() == [1, 3]


@pytest.mark.parametrize("shared", [False, True], ids=["with an array", "shared"])
def test_a_mapped_parameter_stays_where_others_see_it(tmp_path, shared):
    table = mapped_table(tmp_path / "weights", shared)
    array = np.memmap(tmp_path / "weights", np.float32) if shared else table.weight.detach().numpy()
    fast = compiled(table)
    for value in (1, 2):
        assert fast(torch.tensor([5, 11_000])).unique().tolist() == [value]
        array += 1


def test_other_strides_on_the_same_memory():
    layer = Layer()
    fast = compiled(layer)
    for _ in range(2):
        check(layer, fast)
        check(layer, fast)
        layer.weight.data = layer.weight.data.t()


def test_reading_weights_compiles_nothing(models):
    layer = Layer()
    fast = compiled(layer)
    check(layer, fast)
    layer.weight.detach().numpy()
    layer.load_state_dict(layer.state_dict())
    check(layer, fast)
    assert len(models) == 1
    layer.shift.resize_(1000).zero_()


def test_two_graphs_both_notice_one_write():
    layer = Layer()
    fast = compiled(layer, dynamic=False)
    for _ in range(2):
        check(layer, fast)
        check(layer, fast, torch.ones(3, 24))
        layer.weight.data[0, 0] += 1


def test_instances_share_a_graph_and_are_not_kept_alive(models):
    layers = [Layer() for _ in range(5)]
    for layer in layers * 2:
        check(layer, compiled(layer))
    assert [len(model.inputs) for model in models] == [1] * 5
    storage = weakref.ref(layers.pop(2).weight.untyped_storage())
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("change", [CHANGES[5], CHANGES[3]], ids=["written", "replaced"])
def test_weights_that_keep_changing_are_fed_until_they_rest(models, change):
    layer = Layer()
    fast = compiled(layer)
    for _ in range(120):
        change(layer)
        check(layer, fast)
    assert [len(model.inputs) for model in models] == [1, 1, 1, 2]
    for _ in range(100):
        check(layer, fast)
    assert [len(model.inputs) for model in models[4:]] == [1]


def test_without_freezing_weights_are_read_in_each_call(models):
    layer = Layer()
    fast = compiled(layer, options={"freeze": False})
    for _ in range(2):
        check(layer, fast)
        layer.weight.add_(1)
    assert [len(model.inputs) for model in models] == [3]
