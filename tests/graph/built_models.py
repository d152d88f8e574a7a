"""Compile what a `GraphBuilder` made, and a small decoder that is built with it. Nothing here may import ONNX."""

import numpy as np

from strop.compiler.driver import compile_model
from strop.compiler.options import Options
from strop.frontends.custom.language import compute, maximum
from strop.frontends.custom.tracing import Tracer
from strop.graph.builder import GraphBuilder
from strop.graph.composites.attention import Mask, attend, merge_heads, split_heads
from strop.graph.composites.movement import gather, split
from strop.graph.composites.normalization import layer_norm
from strop.ir.dtypes import FLOAT32, INT64
from strop.ir.tensor import TensorType
from strop.ops import Normalize
from strop.runtime import Model

WORDS, TOKENS, HEADS, SIZE = 11, 6, 2, 16
WIDTH = HEADS * SIZE

_noise = np.random.default_rng(0)
TABLE = _noise.standard_normal((WORDS, WIDTH), "float32")
GAIN = _noise.standard_normal(WIDTH, "float32")
PROJECTION = _noise.standard_normal((WIDTH, 3 * WIDTH), "float32") / WIDTH


def compile_graph(graph):
    program, _ = compile_model(graph, Options.of(threads=1), db=None, strict=False)
    return Model(program, 1)


def at_least(x, floor):
    return compute(x.shape, lambda *i: maximum(x[i], floor))


def decoder():
    g = GraphBuilder()
    ids = g.input("ids", TensorType((1, TOKENS), INT64))
    with g.origin("embed", "Embedding"):
        g.check_indices(ids, WORDS)
        x = gather(g, g.constant(TABLE), ids, 0)
    with g.origin("norm", "LayerNorm"):
        normal = layer_norm(g, x, Normalize((2,)), g.constant(GAIN), g.scalar(0.5, FLOAT32))
    with g.origin("attention", "SelfAttention"):
        packed = g.matmul(normal, g.constant(PROJECTION))
        queries, keys, values = (split_heads(g, part, HEADS) for part in split(g, packed, 2, [WIDTH] * 3))
        mask = Mask(g, queries, keys)
        mask.allow_window(0, None, 0)
        x = g.apply("add", x, merge_heads(g, attend(g, queries, keys, values, mask).output))
    with g.origin("floor", "AtLeast"):
        (y,) = Tracer(at_least, "at_least").build(g, [x], {"floor": -1.0})
    g.output("y", y)
    return g.finish()


def decoder_in_numpy(ids):
    x = TABLE[ids[0]].astype("float64")
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * GAIN + 0.5
    queries, keys, values = (normal @ PROJECTION).reshape(TOKENS, 3, HEADS, SIZE).transpose(1, 2, 0, 3)
    weights = np.tril(np.exp(queries @ keys.transpose(0, 2, 1) / SIZE**0.5))
    attended = weights / weights.sum(2, keepdims=True) @ values
    return np.maximum(x + attended.transpose(1, 0, 2).reshape(TOKENS, WIDTH), -1)[None]


def check_decoder():
    ids = np.array([[3, 0, 10, -1, 7, 3]])
    (y,) = compile_graph(decoder()).run(None, {"ids": ids})
    np.testing.assert_allclose(y, decoder_in_numpy(ids), rtol=1e-4, atol=1e-5)
