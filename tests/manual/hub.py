"""A stand-in for `hf download`, whose repository holds a tiny text encoder with the inputs of MiniLM."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import quantize_dynamic

WORDS = ["[PAD]", "[UNK]", "a", "the", "of", "is", "to", "and", "in", "cat", "kitten", "object", "type", "that", "."]
WIDTH = 96

_ENCODER = f"""
    <ir_version: 10, opset_import: ["": 18]>
    encoder (
        int64[batch_size, sequence_length] input_ids,
        int64[batch_size, sequence_length] attention_mask,
        int64[batch_size, sequence_length] token_type_ids
    ) => (float[batch_size, sequence_length, {WIDTH}] last_hidden_state) <int64[1] last = {{2}}> {{
        word_vectors = Gather(words, input_ids)
        type_vectors = Gather(types, token_type_ids)
        embedded = Add(word_vectors, type_vectors)
        product = MatMul(embedded, weights)
        mask = Cast<to = 1>(attention_mask)
        column = Unsqueeze(mask, last)
        last_hidden_state = Mul(product, column)
    }}
"""


def encoder():
    model = onnx.parser.parse_model(_ENCODER)
    random = np.random.default_rng(0)
    for name, rows in {"words": len(WORDS), "types": 2, "weights": WIDTH}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal((rows, WIDTH), "f"), name))
    return model


def _write_tokenizer(path):
    words = {"type": "WordLevel", "vocab": {word: token for token, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    path.write_text(json.dumps(tokenizer))


_FILES = {
    "onnx/model.onnx": lambda path: onnx.save(encoder(), path),
    "onnx/model_quantized.onnx": lambda path: quantize_dynamic(encoder(), path),
    "tokenizer.json": _write_tokenizer,
}


def hf(*arguments):
    verb, repository, *names, flag, folder = arguments
    assert (verb, repository, flag) == ("download", "Xenova/all-MiniLM-L6-v2", "--local-dir")
    for name in names:
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        _FILES[name](path)
