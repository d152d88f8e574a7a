"""Precisions that round the weights of products with a few rows, and those of packed products."""

import numpy as np
import pytest
from decoders import PlainLoop, decoder, merged_decoder, tokens
from graph.test_float_weights import IDS, WIDTH, WORDS, noise, saved_bytes, tied
from onnx import numpy_helper, parser

import strop
from strop.compiler.options import Options
from strop.compiler.precision_estimates import estimated_costs
from strop.compiler.prepare import prepare

# The bytes of a weight, and the least and the greatest error that one product may have.
PRECISIONS = {"weights_float16": (2, 2e-5, 1e-3), "weights_int8": (1.07, 1e-3, 2e-2), "int8": (1.07, 1e-3, 2e-2)}


def in_precision(model, precision):
    return strop.compile(model, threads=2, pipeline=strop.Pipeline(precisions=precision))


def error(got, want):
    return np.abs(got - want).max() / np.abs(want).max()


def classifier(weights, rows="batch"):
    depth, classes = weights.shape
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        head (float[{rows}, {depth}] x) => (float[{rows}, {classes}] y) {{ z = MatMul(x, w) y = Relu(z) }}
    """)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


def offered(model):
    options = Options.of(target="avx2")
    (offers,) = prepare(model, options).offers(options.target).values()
    return {name for name in offers if name.startswith("weights")}


@pytest.mark.parametrize(("precision", "size"), [("weights_float16", 1), ("weights_int8", 1e-20)])
def test_a_classifier_gets_smaller_weights(precision, size, tmp_path):
    weights = noise(701, 403) * np.float32(size)
    weights[:, 5] = 0
    model = in_precision(classifier(weights, rows=2), precision)
    x = noise(2, 701, seed=1)
    nbytes, least, most = PRECISIONS[precision]
    assert least < error(model.run(None, {"x": x})[0], np.maximum(x @ weights, 0)) < most
    assert saved_bytes(model, tmp_path) < 1.2 * nbytes * weights.size


def test_only_weights_that_fit_and_that_memory_holds_up_are_offered():
    weights = noise(300, 300)
    assert offered(classifier(weights)) == {"weights_float16", "weights_int8"}
    assert offered(classifier(weights, rows=100)) == set()
    assert offered(classifier(weights * 1e5)) == offered(classifier(weights * 1e-5)) == {"weights_int8"}
    weights[7, 7] = np.nan
    assert offered(classifier(weights)) == set()


@pytest.mark.parametrize("precision", ["weights_float16", "weights_int8"])
def test_a_precision_that_a_node_cannot_have_is_refused(precision):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        layer (float[1, 4, 8, 8] x, float[4, 4, 3, 3] w) => (float[1, 4, 6, 6] y) { y = Conv(x, w) }
    """)
    prepared = prepare(model, Options.of(target="avx2"))
    with pytest.raises(strop.InputError, match=f"node 'y' the precision {precision}, which that node cannot have"):
        prepared.narrowed({"y": precision})


@pytest.mark.system
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_tied_embedding_stays_tied(precision, tmp_path):
    table = noise(WORDS, 4 * WIDTH)
    model = in_precision(tied(table), precision)
    nbytes, least, most = PRECISIONS[precision]
    for ids in (IDS, IDS[:, :1]):
        assert least < error(model.run(None, {"ids": ids})[0], table[ids] @ table.T) < most
    assert saved_bytes(model, tmp_path) < 1.4 * nbytes * table.size


@pytest.mark.system
def test_a_state_goes_on_in_a_mixture_of_precisions():
    source = decoder(width=64)
    exact = PlainLoop(strop.compile(source), width=64)
    sites = prepare(source, Options.of()).precision_sites
    packed = [site for site, node in sites.items() if node.op.kind == "packed_matmul"]
    state = in_precision(source, dict(zip(packed, ["int16", "int8", "weights_int8", "weights_float16"]))).new_state()
    for ids in (tokens(1, 13), tokens(1, 1, seed=1), tokens(1, 2, seed=2)):
        assert 1e-4 < error(state.run(["logits"], {"input_ids": ids})[0], exact.step(ids)) < 5e-2


@pytest.mark.system
def test_every_precision_of_a_decoder_has_an_estimate():
    """Its attention has inputs that are no floats."""
    options = Options.of(target="avx2", threads=1)
    costs = estimated_costs(prepare(decoder(), options), options, most_error=1e-4)
    assert all(own["int16"].seconds > 0 for own in costs.values())
    assert costs


def test_precisions_are_checked_without_noise_in_the_caches_unless_a_branch_needs_it():
    for source, has_past in ((decoder(), False), (merged_decoder(), True)):
        expected = prepare(source, Options.of()).expected
        assert any(expected.decoder.lengths(request).past for request in expected.lifelike_requests) == has_past
