"""Modules with `example_inputs`."""

import logging
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

import strop

pytestmark = pytest.mark.system


@pytest.fixture
def network(torch, module_of):
    nn = torch.nn
    body = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(16), nn.ReLU())
    body[1].running_var.uniform_(0.5, 2)
    return module_of(lambda self, image: self.head(self.body(image).mean((2, 3))), body=body, head=nn.Linear(16, 32))


def test_a_module_is_tuned_and_compiled_and_its_kernels_have_its_names(torch, network, assert_agrees, db, capfd):
    x = torch.randn(1, 4, 8, 8)
    libraries = set()

    def note_libraries(_):
        for worker in psutil.Process().children(recursive=True):
            libraries.update(entry.path for entry in worker.memory_maps())

    strop.tune(network, inputs={"image": x}, trials=2, only="body.0", db=db, threads=1, progress=note_libraries)
    assert any("llvmlite" in path for path in libraries) and not any("libtorch" in path for path in libraries)
    model = strop.compile(network, example_inputs=x, db=db, threads=1)
    assert_agrees(model, network, x)
    tasks = strop.tasks(network, example_inputs={"image": x.numpy()})
    uses = {use.kernel: use.nodes for task in tasks for variant in task.variants for use in variant.kernels}
    assert {"body.0", "body.1", "body.2"} <= set(uses["body.0"]) and "head" in uses
    assert {trial.task for trial in strop.Database(db).trials()} == {task.id for task in tasks if task.op == "conv"}
    assert capfd.readouterr() == ("", "") and logging.root.manager.disable == logging.NOTSET

    before = model.run(None, {"image": x})[0]
    network.head.weight.data.zero_()
    np.testing.assert_array_equal(model.run(None, {"image": x})[0], before)


def test_each_form_of_a_module_has_the_same_plan(torch, network, tmp_path, monkeypatch):
    from strop.api import compiling

    keys = []
    compile_prepared = compiling.compile_prepared

    def note_key(prepared, *others):
        keys.append(prepared.key)
        return compile_prepared(prepared, *others)

    monkeypatch.setattr(compiling, "compile_prepared", note_key)
    x = torch.randn(1, 4, 8, 8)
    torch.export.save(torch.export.export(network, (x,)), tmp_path / "net.pt2")
    strop.compile(network, example_inputs=x, threads=1)
    strop.compile(tmp_path / "net.pt2", threads=1)
    with torch.no_grad():
        torch.compile(network, backend="strop", options={"threads": 1})(x)
    assert len(keys) == 3 and len(set(keys)) == 1


def test_names_come_from_the_call(torch, module_of):
    @dataclass(frozen=True)
    class Boxes:
        low: object
        high: object = None

    Pair = namedtuple("Pair", "left right")

    def forward(self, X, boxes, *rest, scale=1, **more):
        return {"total": (X + 2 * boxes.low - rest[0]) * scale, "pair": Pair(X, [None, X, 3]), "moved": Boxes(-X)}

    x = torch.randn(3)
    model = strop.compile(module_of(forward), example_inputs=(x, Boxes(x), x))  # one tensor, three inputs
    assert [info.name for info in model.get_outputs()] == ["total", "pair_left", "pair_right_1", "moved_low"]
    outputs = model.run(None, {"X": [1, 1, 1], "boxes_low": [1, 2, 3], "rest_0": [0, 0, 7]})
    assert [array.tolist() for array in outputs] == [[3, 5, 0], [1, 1, 1], [1, 1, 1], [-1, -1, -1]]

    keywords = module_of(lambda self, x, scale=1, **more: x * scale + more["b"])
    ((name, y),) = strop.run(keywords, {"x": x, "b": x}, example_inputs={"b": x, "scale": 4, "x": x})
    assert name == "output" and np.allclose(y, 5 * x.numpy())


def test_sizes_that_differ_among_examples_stay_open_in_one_attention_kernel(torch, module_of, assert_agrees):
    def call(batch, length):
        return torch.randn(batch, length, 16), torch.arange(length) >= length - torch.arange(batch)[:, None]

    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    module = module_of(lambda self, x, padding: self.layer(x, src_key_padding_mask=padding), layer=layer)
    model = strop.compile(module, example_inputs=[call(1, 4), call(2, 9)])
    assert type(model) is strop.Model and model.get_inputs()[1].shape == ["x.shape[0]", "x.shape[1]"]
    for sizes in ((1, 1), (3, 20)):
        assert_agrees(model, module, *call(*sizes))


def test_dims_open_an_axis_and_those_that_follow_it(torch, module_of):
    module = module_of(lambda self, x, mask: x * mask)
    examples = (torch.ones(1, 4), torch.ones(1, 4))
    tasks = strop.tasks(module, example_inputs=examples, dims={"x.shape[0]": (1, 6)})
    assert [str(dim) for dim in tasks.summary.open_dims["Net"]] == ["x.shape[0] 1 to 6"]
    with pytest.raises(strop.ShapeError, match=r"no axis 'batch'.*'x.shape\[0\]'"):
        strop.compile(module, example_inputs=examples, dims={"batch": (1, 6)})


def test_sizes_at_which_python_would_branch_otherwise_are_refused(torch, module_of, assert_agrees):
    def forward(self, x):
        if x.shape[0] == 1 or x.shape[0] % 3 == 0 or x.shape[0] > 10:
            return -x
        return x + x

    module = module_of(forward)
    model = strop.compile(module, example_inputs=[torch.zeros(2), torch.zeros(4)])
    assert_agrees(model, module, torch.randn(7))
    for size in (1, 6, 11):
        with pytest.raises(strop.ShapeError, match="do not fit"):
            model.run(None, {"x": torch.zeros(size)})
    with pytest.raises(strop.ShapeError, match="does not treat all sizes alike"):
        strop.compile(module, example_inputs=[torch.zeros(1), torch.zeros(4)])
    with pytest.raises(strop.ShapeError, match=r"x.shape\[0\] cannot stay open"):
        strop.compile(module_of(lambda self, x: x * len(x)), example_inputs=[torch.zeros(2), torch.zeros(4)])


def test_a_feature_map_may_shrink_to_one_pixel_unless_that_changes_a_rank(torch, module_of, assert_agrees):
    pool = torch.nn.MaxPool2d(4)
    examples = [torch.zeros(1, 2, 8, 8), torch.zeros(1, 2, 16, 12)]
    module = module_of(lambda self, x: self.mix(pool(x)).flatten(2), mix=torch.nn.Conv2d(2, 2, 1))
    model = strop.compile(module, example_inputs=[*examples, torch.zeros(2, 2, 8, 8)])
    assert_agrees(model, module, torch.randn(20, 2, 5, 4))  # at 16, PyTorch picks another library

    squeezing = module_of(lambda self, x: pool(x).relu().squeeze(2).softmax(2))
    model = strop.compile(squeezing, example_inputs=examples)
    assert_agrees(model, squeezing, torch.randn(1, 2, 8, 4))
    with pytest.raises(strop.ShapeError, match="do not fit"):
        model.run(None, {"x": torch.zeros(1, 2, 4, 8)})


def test_attention_broadcasts_as_in_pytorch(torch, module_of, assert_agrees):
    attend = torch.nn.functional.scaled_dot_product_attention

    def forward(self, q, k, mask):
        return (
            attend(q, k[:1], k[:1, ..., :3], mask),
            attend(q, k, k, mask[:, :1], scale=0.5),
            attend(q[0, 0], k[0, 0], k[1, 0], is_causal=True),
            attend(q[0], k[0, :1], k[1, :1], mask, enable_gqa=True),
        )

    mask = torch.rand(5, 7) > 0.4
    mask[2] = False
    call = (torch.randn(2, 2, 5, 8), torch.randn(2, 2, 7, 8), mask)
    assert_agrees(strop.compile(module_of(forward), example_inputs=call), module_of(forward), *call)


@pytest.mark.parametrize("kind", ["GRU", "RNN"])
def test_a_recurrent_layer_takes_any_length(torch, assert_agrees, kind):
    layer = getattr(torch.nn, kind)(
        4, 8, batch_first=True, **({"num_layers": 2, "bidirectional": True} if kind == "RNN" else {})
    ).eval()
    model = strop.compile(layer, example_inputs=torch.randn(2, 3, 4), dims={"input.1": (1, 9)})
    assert_agrees(model, layer, torch.randn(2, 11, 4))


def test_branches_buffers_and_tied_weights(torch, module_of, assert_agrees):
    def forward(self, tokens):
        x = self.embed(tokens) + self.shift
        return self.project(torch.cond(tokens.sum() > 9, torch.sin, torch.cos, (x,)))

    module = module_of(forward, embed=torch.nn.Embedding(40, 16), project=torch.nn.Linear(16, 40, bias=False))
    module.project.weight = module.embed.weight
    module.register_buffer("shift", torch.randn(16), persistent=False)
    model = strop.compile(module, example_inputs=torch.tensor([1, 2]))
    for tokens in ([1, 2], [30, 4]):
        assert_agrees(model, module, torch.tensor(tokens))


def test_floats_of_16_bits(torch, assert_agrees):
    layer = torch.nn.Linear(32, 32).to(torch.bfloat16).eval()
    x = torch.randn(2, 32, dtype=torch.bfloat16, requires_grad=True)
    assert_agrees(strop.compile(layer, example_inputs=x), layer, x, tolerance=2e-2)


def test_tensors_and_weights_are_read_in_place(torch):
    from strop.codegen.feeds import from_torch
    from strop.frontends.torch.modules import load_module

    for tensor in (torch.ones(4, requires_grad=True), torch.ones(4).bfloat16()):
        assert from_torch(tensor).ctypes.data == tensor.data_ptr()
    layer = torch.nn.Linear(64, 64).eval()
    loaded = load_module(layer, torch.ones(64))
    assert [data.ctypes.data for data in loaded.outside] == [layer.weight.data_ptr()]
    assert loaded.proto.ByteSize() < 4000 and not np.shares_memory(loaded.detached().outside[0], loaded.outside[0])


def test_refusals_name_the_cause_and_the_remedy(torch, module_of, capfd):
    def count(self, x):
        self.calls += 1
        return x * self.calls

    x = torch.ones(2, 2)
    layer = torch.nn.Linear(2, 2).eval()
    counter = module_of(count, calls=torch.nn.Buffer(torch.zeros(())))
    half_ready = module_of(lambda self, x: self.drop(x))
    half_ready.drop = torch.nn.Dropout()
    for module, examples, message in [
        (layer, None, "needs example_inputs"),
        (layer, (x, x), "do not fit Linear.forward"),
        (layer, [x, x], "one call as a tuple"),
        (layer, "x", "cannot be or list a str"),
        (layer, torch.ones(2, 3), r"cannot export Linear.*RuntimeError"),
        (torch.nn.Linear(2, 2), x, r"Linear is in training mode.*\.eval\(\)"),
        (half_ready, x, "'drop' of Net is in training mode"),
        (torch.nn.Linear(2, 2, device="meta").eval(), x.to("meta"), "no values"),
        (counter, x, "changes its own 'calls'"),
        (module_of(lambda self, x: x if x.sum() > 0 else -x), x, r"values decide.*test_modules.py, line.*torch.cond"),
        (module_of(lambda self, x: torch.linalg.eigvalsh(x)), x, r"aten.*eigh.*torch.compile"),
        (module_of(lambda self, x: (x, object())), x, "returns a object as 'output_1'"),
        (module_of(lambda self, x: None), x, "returns no tensor"),
        ("zoo:resnet18", x, "only for a PyTorch module"),
    ]:
        with pytest.raises(strop.InputError, match=message) as refusal:
            strop.compile(module, example_inputs=examples)
        assert len(str(refusal.value)) < 500
    assert counter.calls == 0 and half_ready.drop.training and capfd.readouterr() == ("", "")
