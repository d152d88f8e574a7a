"""Levels, passes, forced layouts and dumps, through every function that reads a model."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from networks import QUICK, convolutions, error_against_onnxruntime, saved

import strop
from strop import Pipeline, extend
from strop.graph.pipeline import KERNEL_PASSES, PASSES

MODEL = convolutions((16, 3), (16, 1), size=6)


@extend.operator
def rectify(x):
    return extend.compute(x.shape, lambda *i: extend.maximum(x[i], 0))


@extend.graph_pass
def own_relu(graph):
    def swap(node, _):
        return rectify.node(*node.inputs, origins=node.origins) if node.op == extend.Elementwise("relu") else node

    return graph.rewrite(swap)


def variants(**options):
    return {variant.id for task in strop.tasks(MODEL, **options) for variant in task.variants}


@pytest.mark.system
@pytest.mark.parametrize("pipeline", [*map(Pipeline, range(4)), Pipeline(passes=own_relu)], ids=[*"0123", "pass"])
def test_a_strict_compilation_finds_what_was_tuned(pipeline, db):
    model, options = convolutions((16, 3), size=6), {"pipeline": pipeline, "db": db}
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(strop.tune, model, trials=4, tuner="random", **options, **QUICK).result()
    assert error_against_onnxruntime(strop.compile(model, strict=True, threads=1, **options), model) < 1e-5
    listed = {task.id for task in strop.tasks(model, pipeline=pipeline)}
    assert {trial.task for trial in strop.Database(db).trials()} >= listed


@pytest.mark.parametrize("name", ["recognise_softmax", "caches"])
def test_a_users_pass_keeps_a_name_that_a_newer_built_in_one_has(name):
    renamed = replace(own_relu, name=name)
    assert variants(pipeline=Pipeline(passes=renamed)) == variants(pipeline=Pipeline(passes=own_relu)) != variants()


def test_steps_and_passes_go_by_name():
    assert variants(pipeline=Pipeline(disabled=["fuse", "channels_last"])) == variants(opt_level=1) != variants()
    assert variants(pipeline=Pipeline(0, passes=["fuse", "channels_last"])) == variants()
    assert variants(plugins=own_relu) == variants() != variants(plugins=own_relu, pipeline=Pipeline(passes="own_relu"))
    unasked = replace(own_relu, level=2)
    assert variants(plugins=unasked) != variants() == variants(plugins=unasked, pipeline=Pipeline(disabled="own_relu"))
    assert variants(plugins=unasked, opt_level=1) == variants(opt_level=1)


def test_each_pass_can_run_alone_or_be_left_out():
    for name in {*KERNEL_PASSES, *(graph_pass.name for graph_pass in PASSES)}:
        for pipeline in (Pipeline(0, passes=name), Pipeline(disabled=name)):
            assert strop.tasks("zoo:tiny", pipeline=pipeline, ops="conv")


def test_layouts_are_forced_by_name_or_glob():
    planar = variants(pipeline=Pipeline(layouts="planar"))
    assert planar == variants(pipeline=Pipeline(layouts={"conv0": "planar", "activation1": "planar"})) != variants()
    assert planar == variants(pipeline=Pipeline(layouts={"conv1": "planar", "*": "blocked", "*0": "planar"}))


def test_a_dump_shows_the_graph_after_each_pass(tmp_path):
    (tmp_path / "01-notes.txt").write_text("mine")
    first = extend.graph_pass(name="first", before="own_relu")(lambda graph: graph)
    strop.tasks(MODEL, pipeline=Pipeline(dump=tmp_path))
    passes = [replace(own_relu, after="merge_repeats"), first]
    strop.tasks(MODEL, pipeline=Pipeline(0, [*passes, "fold_batch_norm"], dump=tmp_path))
    texts = {path.stem: path.read_text() for path in tmp_path.iterdir()}
    assert sorted(texts) == ["00-imported", "01-first", "01-notes", "02-own_relu", "03-fold_batch_norm", "04-kernels"]
    assert "relu(%0)" in texts["01-first"] and "rectify(%0)" in texts["02-own_relu"]
    assert "kernel 'conv1'" in texts["04-kernels"]
    models = [saved(MODEL, tmp_path / "models" / f"{name}.onnx") for name in "ab"]
    strop.tasks(models, pipeline=Pipeline(dump=tmp_path / "many"))
    assert sorted(path.parent.name for path in tmp_path.glob("many/*/*kernels.txt")) == ["a", "b"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g: None, "returned NoneType"),
        (lambda g: g.nodes[99], r"test_pipeline.py, line \d+: IndexError"),
        (lambda g: replace(g, nodes=g.nodes[::-1]), "no earlier node computes"),
        (lambda g: replace(g, nodes=g.nodes * 2), "listed twice"),
        (lambda g: replace(g, inputs=()), "inputs"),
        (lambda g: g.outputs.clear() or g, "the outputs were"),
        (lambda g: replace(g, outputs={"a1": g.inputs[0]}), r"was float32\[1,16,6,6\]"),
        (lambda g: g.rewrite(lambda n, _: replace(n, origins=())), "no origins"),
        (lambda g: g.rewrite(lambda n, _: replace(n, type=g.inputs[0].type)), "but computes"),
        (lambda g: g.rewrite(lambda n, _: replace(n, inputs=(extend.Constant.of(np.ones(3)),))), "does not fit"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named(function, message):
    with pytest.raises(strop.PluginError, match=f"the pass 'vandal' .*{message}"):
        strop.compile(MODEL, pipeline=Pipeline(passes=extend.graph_pass(name="vandal")(function)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"passes": "fold_constant"}, "Did you mean 'fold_constants'"),
        ({"passes": "fuse", "disabled": "fuse"}, "both added and disabled"),
        ({"passes": replace(own_relu, name="fuse")}, "two passes are called"),
        ({"passes": replace(own_relu, after="fuse")}, "cannot run after 'fuse'"),
        ({"passes": replace(own_relu, before="own_relu")}, "cannot run before"),
        ({"passes": 3}, "not a pass"),
        ({"opt_level": 1}, "Give only one"),
        ({"layouts": "nchw"}, "no layout 'nchw'"),
        ({"layouts": {"conv7": "planar"}}, "Did you mean 'conv"),
        ({"dump": __file__}, "cannot dump"),
    ],
)
def test_a_bad_pipeline_is_refused(settings, message):
    with pytest.raises(strop.InputError, match=message):
        strop.tasks(MODEL, opt_level=3, pipeline=Pipeline(**settings))
