"""Whole models that are made with the graph builder alone."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from graph.built_models import TOKENS, WORDS, compile_graph, decoder

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.graph.builder import GraphBuilder, ModelValue
from strop.graph.composites.einsum import einsum
from strop.graph.composites.quantization import dequantize
from strop.graph.composites.resize import resize_nearest, scaled_coordinates, stretches_to_sizes
from strop.ir.dtypes import FLOAT16, FLOAT32
from strop.ir.tensor import TensorType

X = np.arange(6, dtype="float32").reshape(2, 3)


def builder_with_input(dtype=FLOAT32):
    g = GraphBuilder()
    return g, g.input("x", TensorType(X.shape, dtype))


def test_a_model_is_built_and_run_where_onnx_cannot_be_imported():
    script = "import sys; sys.modules['onnx'] = None; from graph.built_models import check_decoder; check_decoder()"
    tests = str(Path(__file__).parents[1])
    result = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.append({tests!r}); {script}"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_composites_reach_the_fused_kernels_under_their_origins():
    kernels = prepare(decoder(), Options.of()).graph.kernels
    nodes = {kernel.variant.task.op.kind: kernel.nodes for kernel in kernels}
    assert nodes["attention"] == ("attention",)
    assert nodes["normalize"] == ("norm",)


def test_a_failed_check_names_its_node():
    with pytest.raises(strop.InputError, match=r"node 'embed' \(Embedding\): an index is out of range"):
        compile_graph(decoder()).run(None, {"ids": np.full((1, TOKENS), WORDS)})


def test_a_check_of_constants_fails_while_building():
    g = GraphBuilder()
    with pytest.raises(strop.ShapeError, match="Keep it within 0 to 2"):
        g.check_between(g.positions(4), 0, 2, "position")


def test_origins_nest_and_survive_an_error():
    g, x = builder_with_input()
    with g.origin("outer", "Block"):
        with pytest.raises(strop.ShapeError, match="cannot be multiplied"), g.origin("inner", "MatMul"):
            g.matmul(x, x)
        assert g.apply("neg", x).origins == ("outer",)
    assert g.reshape(x, [6]).origins == ("reshape",)


def test_float16_is_rounded_only_at_the_output():
    g, x = builder_with_input(FLOAT16)
    wide = g.widen(x, "x").value
    beyond_float16 = g.apply("mul", wide, 1e6)
    g.output("y", ModelValue(g.apply("div", beyond_float16, 1e6), FLOAT16))
    (y,) = compile_graph(g.finish()).run(None, {"x": X.astype("float16")})
    np.testing.assert_array_equal(y, X.astype("float16"), strict=True)


def test_asking_for_contents_leaves_quantised_weights_in_the_graph():
    g, x = builder_with_input()
    stored = g.constant(np.array([-2, 0, 4], "int8"))
    weights = dequantize(g, stored, g.scalar(0.5, FLOAT32), None)
    y = g.matmul(x, weights)
    g.output("y", y)
    assert g.contents(weights).tolist() == [-1, 0, 2]
    assert g.contents(y) is None
    assert g.source(y) is x
    assert g.finish().nodes[0].inputs[0] is stored


def test_nodes_that_change_nothing_or_that_nothing_reads_are_left_out():
    g, x = builder_with_input()
    g.apply("exp", x)
    same = g.slice(g.transpose(g.reshape(g.cast(x, FLOAT32), X.shape), (0, 1)), {0: range(2)})
    g.output("y", g.concat([g.broadcast(same, (3,))], 0))
    graph = g.finish()
    assert graph.nodes == ()
    assert graph.outputs == {"y": x}


def test_einsum_and_resize():
    g, x = builder_with_input()
    gram = einsum(g, "ij, kj -> ik", [x, x])
    coordinates = scaled_coordinates(g, stretches_to_sizes(g, gram, (1,), (6,)), "asymmetric")
    g.output("y", resize_nearest(g, gram, coordinates, "floor"))
    (y,) = compile_graph(g.finish()).run(None, {"x": X})
    np.testing.assert_array_equal(y, (X @ X.T).repeat(3, 1))
