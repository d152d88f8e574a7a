"""What goes into and comes out of `torch.compile(backend="strop")`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import strop

torch = pytest.importorskip("torch")
nn = torch.nn
assert_close = torch.testing.assert_close
pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("error:Strop")]


def compiled(model, **keywords):
    return torch.compile(model, backend="strop", **keywords)


def small_network():
    layers = nn.Conv2d(4, 8, 3, groups=2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(8, 3)).eval()
    network[1].running_mean.normal_()
    return network


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_network_is_one_program_that_reads_and_writes_in_place(models, memory_format):
    network = small_network().to(memory_format=memory_format)
    x = torch.randn(2, 4, 9, 9).to(memory_format=memory_format)
    fast = compiled(network)
    first = fast(x)
    fast(-x)
    assert_close(first, network(x))
    (model,) = models
    feeds, (result,) = model.runs[0]
    assert [array.ctypes.data for array in feeds.values()] == [x.data_ptr()]
    assert result.ctypes.data == first.data_ptr()
    assert model.threads == torch.get_num_threads()
    x.resize_(1000)


def test_results_have_the_strides_and_the_aliases_of_eager_pytorch(models):
    def function(images, transposed, sliced, expanded):
        total = sliced + expanded
        return images * 2, transposed + 1, total, total[1:].t(), total.clone(), sliced[0], None, total.sum()

    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    inputs = images, torch.randn(3, 4).t(), torch.randn(6, 9)[2:, 1::2], torch.randn(4).expand(4, 4)
    results = compiled(function)(*inputs)
    assert_close(results, function(*inputs), check_stride=True)
    storages = [x.untyped_storage().data_ptr() for x in (*results[2:6], inputs[2])]
    assert storages[0] == storages[1] != storages[2]
    assert storages[3] == storages[4]
    assert len(models) == 1


def test_writes_to_inputs_and_buffers_arrive(models):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            x[1:].mul_(2)
            self.total += x.sum(0)
            return self.norm(x) + self.total

    ours = Counting()
    theirs = copy.deepcopy(ours)
    fast = compiled(ours)
    for _ in range(3):
        x = torch.randn(4, 3)
        twin = x.clone()
        assert_close((fast(x), x, ours.state_dict()), (theirs(twin), twin, theirs.state_dict()))
    assert len(models) == 1


def test_every_kind_of_value(models):
    def function(flags, whole, half, double, scalar, empty):
        return ~flags, whole // 3, half * 2, double / 3, scalar + torch.tensor([1, 2]), empty + 1, whole * 0.5

    floats = torch.randn(5)
    inputs = floats > 0, torch.arange(-4, 4), floats.bfloat16(), floats.double(), torch.tensor(2.0), torch.ones(0, 3)
    with torch.inference_mode():
        assert_close(compiled(function)(*inputs), function(*inputs), rtol=1e-12, atol=0)
    assert len(models) == 1


@pytest.mark.parametrize("is_norm_first", [False, True])
def test_the_fast_path_of_a_transformer_layer(models, is_norm_first):
    activation = "gelu" if is_norm_first else "relu"
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, activation, batch_first=True, norm_first=is_norm_first).eval()
    x = torch.randn(2, 4, 8)
    masks = {"src_key_padding_mask": torch.arange(4) >= torch.tensor([[4], [2]])}
    if is_norm_first:
        masks["src_mask"] = torch.ones(4, 4, dtype=torch.bool).triu(1)
    assert_close(compiled(layer)(x, **masks), layer(x, **masks))
    assert len(models) == 1


def test_autocast(models):
    layer = nn.Linear(8, 4)
    x = torch.randn(2, 8)
    with torch.autocast("cpu"):
        assert_close(compiled(layer)(x), layer(x), rtol=0.02, atol=0.02)
    assert len(models) == 1


@pytest.mark.parametrize(("how", "programs"), [("dynamic", 1), ("marked", 1), ("automatic", 2)])
def test_open_sizes_give_one_program(models, how, programs):
    layer = nn.Linear(8, 8)

    def function(x):
        y = layer(x).view(2, x.shape[1], 2, 4).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(y, y, y).flatten(1) / x.shape[1], x.shape[1] * 2

    fast = compiled(function, dynamic=True if how == "dynamic" else None)
    for length in (5, 9, 3, 40):
        x = torch.randn(2, length, 8)
        if how == "marked":
            torch._dynamo.mark_dynamic(x, 1)
        assert_close(fast(x), function(x))
    assert len(models) == programs
    assert len(models[-1].inputs) == 1


def test_numbers_that_change_give_one_program(models):
    def function(x, count, factor):
        return (x[:count] + count) * factor

    fast = compiled(function, dynamic=True)
    x = torch.randn(9)
    for count, factor in ((3, 0.5), (5, -2.0), (7, 0.1)):
        assert_close(fast(x, count, factor), function(x, count, factor))
    assert len(models) == 1


def test_threads_and_copies(models):
    layer = nn.Linear(8, 4)
    fast = compiled(layer)
    inputs = list(torch.randn(40, 2, 8))
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(torch.no_grad()(lambda x: fast(x)), inputs)), list(map(layer, inputs)))
    twin = copy.deepcopy(fast)
    twin.bias.add_(1)
    assert_close(twin(inputs[0]), fast(inputs[0]) + 1)
    assert len(models) == 2


def test_programs_share_their_threads():
    layers = [compiled(nn.Linear(64, 64), dynamic=True, options={"threads": 3}) for _ in range(3)]
    x = torch.randn(500, 64)
    layers[0](x)
    threads = psutil.Process().num_threads()
    for layer in layers:
        assert_close(layer(x), nn.functional.linear(x, layer.weight, layer.bias))
    assert psutil.Process().num_threads() <= threads


def test_options_tune_and_reach_the_compiler(models, db):
    layer = nn.Linear(16, 16)
    options = {"trials": 2, "db": db, "threads": 1, "exact": True, "dims": {"x.shape[0]": (4, 20)}}
    x = torch.randn(6, 16)
    assert_close(compiled(lambda x: layer(x), dynamic=True, options=options)(x), layer(x))
    assert list(strop.Database(db).trials())
    assert models[0].threads == 1
    rows = {size for (size,) in models[0].expected}
    assert len(rows) > 2 and rows <= set(range(4, 21))


def test_a_tolerance_is_judged_on_the_first_call(models):
    layer = nn.Linear(16, 16)
    x = torch.randn(6, 16)
    assert_close(compiled(layer, dynamic=True, options={"tolerance": 1e-2})(x), layer(x), rtol=0, atol=0.03)
    assert models[0].accuracy.tolerance
    assert list(models[0].expected) == [(6,)]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"tolerence": 1e-3}}, "no option 'tolerence'. Did you mean 'tolerance'"),
        ({"options": {"time": -1}}, "not a length of time"),
        ({"options": {"threads": 0}}, "not a thread count"),
        ({"options": {"dims": {"x.shape[0]": 3}}}, "dims takes the range"),
        ({"mode": "autotune"}, "no mode 'autotune'. Did you mean 'max-autotune'"),
    ],
)
def test_wrong_options_are_refused(keywords, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        compiled(lambda x: x + 1, **keywords)(torch.ones(2))


def test_an_error_that_the_user_must_mend_is_not_hidden_by_a_fallback(db):
    db.touch()
    with pytest.raises(strop.NotTunedError):
        compiled(nn.Linear(16, 16), options={"strict": True, "db": db})(torch.ones(4, 16))


def test_a_sum_of_half_floats_keeps_their_type(models):
    def function(x):
        return x.sum(1), x.cumsum(0), x.amax(0), x.half().sum()

    x = torch.arange(6).view(2, 3).bfloat16()
    assert_close(compiled(function)(x), function(x))
    assert len(models) == 1
