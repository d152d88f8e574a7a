"""The examples of the explanations, taken from the pages."""

import numpy as np
import onnx
import onnx.parser
import pytest
from decoders import VOCABULARY, decoder, merged_decoder
from manual.pages import follow, page
from networks import convolutions

import strop

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("reader")]

OWN_MODEL = {"zoo:resnet18": "model.onnx"}  # which each test saves, as small as its page allows


def save_parsed(graph, path):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}'), path)


def test_tuning():
    onnx.save(convolutions((8, 1)), "model.onnx")
    follow(page("explanation/tuning.md"), 1, OWN_MODEL)
    assert len(list(strop.Database().trials())) == 1
    assert strop.load("resnet18.strop").get_outputs()[0].shape == [1, 8, 12, 12]


def test_layouts():
    onnx.save(convolutions((32, 1), (32, 1), (32, 1)), "model.onnx")
    (explained,) = follow(page("explanation/layouts.md"), 0, OWN_MODEL)
    assert "blocked" in explained


def test_open_sizes(capsys):
    encoder = """
        encoder (int64[batch_size, sequence_length] input_ids, int64[batch_size, sequence_length] attention_mask)
            => (float[batch_size, sequence_length] vectors) {
            visible = Mul(input_ids, attention_mask)
            vectors = Cast<to = 1>(visible)
        }"""
    save_parsed(encoder, "encoder.onnx")
    printed = follow(page("explanation/sizes.md"), 1)
    assert capsys.readouterr().out == "['batch_size', 'sequence_length']\n"
    assert printed.names["vectors"].shape == (1, 40)
    assert "sequence_length 8 to 128" in printed.by("strop tune")


def test_threads():
    onnx.save(convolutions((8, 1)), "model.onnx")
    assert "Threads" in follow(page("explanation/threads.md"), 0).by("strop profile")


def test_control_flow(capsys):
    follow(page("explanation/control-flow.md"), 0)
    assert capsys.readouterr().out.splitlines() == ["192.0", "[0. 0. 0. 1. 1.]", "stopped"]


def test_language_models(capsys):
    onnx.save(decoder("grouped", heads=1, kv_heads=1), "model.onnx")
    onnx.save(merged_decoder(), "decoder_model_merged.onnx")
    encoder = """
        encoder (float[1, 16, 6] input_features) => (float[1, 6, 16] last_hidden_state) {
            last_hidden_state = Transpose<perm = [0, 2, 1]>(input_features)
        }"""
    save_parsed(encoder, "encoder_model.onnx")
    logits = follow(page("explanation/language.md"), 0, {"80, 3000": "16, 6", "50258": "1"}).names["logits"]
    assert capsys.readouterr().out == "22\n"
    assert logits.shape == (1, 1, VOCABULARY) and np.isfinite(logits).all()


@pytest.mark.filterwarnings("ignore:model was tuned with the default pipeline")  # the last example forces precisions
def test_precision():
    onnx.save(convolutions((8, 1), (8, 1)), "model.onnx")
    printed = follow(page("explanation/precision.md"), 1, OWN_MODEL)
    assert "worst_score" in printed.names["model"].accuracy.tolerance
    assert "conv1" in printed.by("strop profile")
