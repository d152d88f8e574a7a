"""Operators that PyTorch's exporter alone would refuse, or would translate to something else."""

import pytest

import strop

pytestmark = pytest.mark.system


def test_arguments_that_the_exporter_ignores(torch, module_of, assert_agrees):
    functional = torch.nn.functional

    def forward(self, x, index):
        row = x[0, 0, 0]
        return (
            functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False, divisor_override=2),
            functional.interpolate(x, scale_factor=0.75, mode="bilinear", antialias=True),
            functional.interpolate(x, scale_factor=0.75, mode="bicubic", antialias=True),
            functional.logsigmoid(x * 100),
            functional.cross_entropy(x[0, 0, :3], index, label_smoothing=0.2),
            row.scatter_reduce(0, index, row[3:6], "mean", include_self=False),
            (x > 1) + (x < -1),
        )

    call = (torch.randn(1, 1, 7, 10), torch.tensor([1, 1, 3]))
    assert_agrees(strop.compile(module_of(forward), example_inputs=call), module_of(forward), *call)


def test_arithmetic_on_open_sizes(torch, module_of, assert_agrees):
    module = module_of(lambda self, x: torch.arange(x.shape[0]) * x.shape[0] ** -0.5 + x / torch.sym_sqrt(x.shape[0]))
    assert_agrees(strop.compile(module, example_inputs=[torch.ones(2), torch.ones(3)]), module, torch.randn(7))

    rounding = module_of(lambda self, x: x * int(x.shape[0] * 1.5))
    model = strop.compile(rounding, example_inputs=torch.ones(4), dims={"x.0": (2, 8)})
    assert_agrees(model, rounding, torch.randn(4))
    with pytest.raises(strop.ShapeError, match="to equal 4"):
        model.run(None, {"x": torch.ones(6)})


def test_strided_views(torch, module_of):
    pool = module_of(lambda self, x: torch.nn.functional.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1))
    assert [task.op for task in strop.tasks(pool, example_inputs=torch.ones(1, 5, 5, 8))] == ["reduce"]
    with pytest.raises(strop.UnsupportedError, match="as_strided on a tensor that is not contiguous"):
        strop.compile(module_of(lambda self, x: x.T.as_strided((2, 2), (3, 1))), example_inputs=torch.ones(3, 4))


def test_only_subscripts_take_negative_indices(torch, module_of, assert_agrees):
    def forward(self, x, embedded, selected, gathered, subscript):
        return torch.embedding(x, embedded), x.index_select(0, selected), x[:, 0].gather(0, gathered), x[subscript]

    x, good, negative = torch.randn(5, 3), torch.tensor([0, 4]), torch.tensor([0, -1])
    model = strop.compile(module_of(forward), example_inputs=(x, good, good, good, good))
    assert_agrees(model, module_of(forward), x, good, good, good, negative)
    feeds = {"x": x, "embedded": good, "selected": good, "gathered": good, "subscript": good}
    for name in ("embedded", "selected", "gathered"):
        with pytest.raises(strop.InputError, match="within 0 to 4"):
            model.run(None, feeds | {name: negative})


def test_very_large_and_very_small_numbers(torch, module_of, assert_agrees):
    def forward(self, x, whole):
        small = x * 1e-8
        excess = [whole - whole.div(by, rounding_mode=mode) * by for by in (3, -3) for mode in ("trunc", "floor")]
        excess += [whole.to(dtype).div(2, rounding_mode="floor") % 64 for dtype in (torch.uint8, torch.int32)]
        return x.logaddexp(x - 1), x.logaddexp2(x - 1), small.expm1() * 1e8, small.log1p() * 1e8, excess

    call = (torch.tensor([-200.0, 1.0, 200.0]), torch.tensor([-7, 2**24 + 1, 2**40 + 1]))
    assert_agrees(strop.compile(module_of(forward), example_inputs=call), module_of(forward), *call)
    with pytest.raises(strop.UnsupportedError, match="logcumsumexp"):
        strop.compile(module_of(lambda self, x: x.logcumsumexp(0)), example_inputs=call[0])


def test_a_product_ignores_what_it_adds_0_times(torch, module_of, assert_agrees):
    module = module_of(lambda self, x, y: (x.baddbmm(y, y, beta=0, alpha=0.5), y.baddbmm(y, y, beta=2)))
    call = (torch.full((2, 3, 3), torch.nan), torch.randn(2, 3, 3))
    assert_agrees(strop.compile(module, example_inputs=call), module, *call)
