"""The requests that are expected of a language model: prompts and single steps."""

import decoders
import numpy as np
import pytest
from frontends.support import make_model
from onnx import helper

from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.graph.catalog import ModelTraits
from strop.ops.attention import Attention


def prepared(model, **options):
    return prepare(model, Options.of(threads=1, **options))


def lengths_of(expected):
    return [expected.decoder.lengths(request) for request in expected.requests]


def renamed(model, **names):
    for value in model.graph.input:
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return model


@pytest.fixture(scope="module")
def plain():
    return prepared(decoders.decoder("plain", positions=100))


def test_a_decoder_gets_prompts_and_steps_that_are_weighted_as_in_a_generation(plain):
    totals = {"prompt": 0, "step": 0}
    for lengths, weight in zip(lengths_of(plain.expected), plain.expected.weights):
        totals[lengths.phase] += weight
        assert lengths.batch == 1 and lengths.new + lengths.past <= 100
        assert (lengths.past == 0) == (lengths.new > 1)
    assert totals["step"] == pytest.approx(32 * totals["prompt"])


def test_made_up_requests_have_whole_masks_and_the_positions_after_the_past(plain):
    for lengths, feeds in zip(lengths_of(plain.expected), plain.expected.feeds(seed=0)):
        total = lengths.past + lengths.new
        assert feeds["attention_mask"].tolist() == [[1] * total]
        assert feeds["position_ids"].tolist() == [list(range(lengths.past, total))]
        assert feeds["past_key_values.0.key"].shape[2] == lengths.past


def test_attention_is_timed_and_verified_in_both_phases(plain):
    traits = ModelTraits.by_variant(plain.graph, for_trials=True)
    (variant,) = (variant for variant in traits if isinstance(variant.task.op, Attention))
    for sizes in ([values for values, _ in traits[variant].expected], traits[variant].checked):
        assert {variant.at(values).task.inputs[0].shape[-2] > 1 for values in sizes} == {False, True}


def test_a_decoder_is_known_without_the_usual_names_and_keeps_to_the_ranges_given():
    model = renamed(decoders.decoder("grouped"), input_ids="idx", attention_mask="keep")
    expected = prepared(model, dims={"past_sequence_length": (300, 350), "batch_size": (2, 4)}).expected
    assert {lengths.phase for lengths in lengths_of(expected)} == {"prompt", "step"}
    for lengths, feeds in zip(lengths_of(expected), expected.feeds(seed=0)):
        assert 300 <= lengths.past <= min(350, decoders.POSITIONS - lengths.new) and 2 <= lengths.batch <= 4
        assert np.array_equal(feeds["keep"], np.ones((lengths.batch, lengths.past + lengths.new)))


def test_a_window_sized_cache_has_the_rows_of_its_window_in_both_phases():
    expected = prepared(decoders.decoder("grouped", local_window_size=50, sliding_window_cache=1)).expected
    assert {lengths.phase for lengths in lengths_of(expected)} == {"prompt", "step"}
    for lengths, feeds in zip(lengths_of(expected), expected.feeds(seed=0)):
        assert (lengths.past == 0) == (lengths.new > 1)
        assert feeds["attention_mask"].shape == (1, lengths.past + lengths.new)
        assert feeds["past_key_values.0.key"].shape[2] == 50


def test_the_one_prompt_among_many_samples_is_kept(plain):
    first = plain.expected.requests[0]
    requests = [plain.expected.decoder.with_lengths(first, *pair) for pair in [(5, 0), *((1, n) for n in range(5, 85))]]
    samples = [plain.expected.noise(request, 0) for request in requests]
    expected = prepared(decoders.decoder("plain", positions=100), inputs=samples).expected
    weights = dict(zip(lengths_of(expected), expected.weights))
    assert weights[5, 0, 1] / sum(weights.values()) == pytest.approx(1 / 81)


def test_a_model_that_appends_fewer_rows_than_it_takes_is_no_decoder():
    nodes = [
        helper.make_node("MaxPool", ["sound"], ["pooled"], kernel_shape=[2, 1], strides=[2, 1]),
        helper.make_node("Concat", ["past", "pooled"], ["y"], axis=2),
    ]
    model = prepared(make_model(nodes, {"sound": [1, 2, "frames", 4], "past": [1, 2, "seen", 4]}))
    assert model.graph.caches and model.expected.decoder is None
